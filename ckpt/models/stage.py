"""What one rank of a Megatron run holds: a pipeline stage of a GPT, with its tensor-parallel share of each layer.

It is for tracing, so only its tensors matter. A collective is a local operator with a result of the same size.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckpt.models.launch import Launch
from ckpt.models.transformer import dropout


class _GatheringLinear(torch.autograd.Function):
    """Under sequence parallelism a linear saves only its share of the input, and gathers it in both passes."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, ranks: int) -> Tensor:
        ctx.save_for_backward(x, weight)
        ctx.ranks = ranks
        return F.linear(x.repeat(ranks, 1, 1), weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        x, weight = ctx.saved_tensors
        gathered, rows = x.repeat(ctx.ranks, 1, 1), grad.flatten(0, 1)
        for_bias = rows.sum(0) if ctx.needs_input_grad[2] else None
        return _scatter(grad @ weight, ctx.ranks), rows.T @ gathered.flatten(0, 1), for_bias, None


class _SwiGLU(torch.autograd.Function):
    """Fused, it saves only its input."""

    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return torch.mul(*x.chunk(2, -1))

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return ctx.saved_tensors[0].unflatten(-1, (2, -1)).mul(grad.unsqueeze(-2)).flatten(-2)  # type: ignore[no-any-return]


class _CrossEntropy(torch.autograd.Function):
    """It turns one float32 copy of the logits into the softmax, and that into their gradient."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor) -> Tensor:
        softmax = logits.to(torch.float32, copy=True).exp_()
        ctx.save_for_backward(softmax)
        return softmax.sum(-1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Tensor:
        return ctx.saved_tensors[0].mul_(grad.unsqueeze(-1))  # type: ignore[no-any-return]


def _scatter(x: Tensor, ranks: int) -> Tensor:
    return x.unflatten(0, (ranks, -1)).sum(0) if ranks > 1 else x


def _sequence_ranks(launch: Launch) -> int:
    return launch.tensor_parallel if launch.sequence_parallel else 1


def _norm(launch: Launch) -> nn.Module:
    return (nn.RMSNorm if launch.rms_norm else nn.LayerNorm)(launch.hidden)


class ColumnLinear(nn.Linear):
    def __init__(self, launch: Launch, width: int, bias: bool) -> None:
        super().__init__(launch.hidden, width // launch.tensor_parallel, bias)
        self.ranks = _sequence_ranks(launch)

    def forward(self, input: Tensor) -> Tensor:
        if self.ranks == 1:
            return super().forward(input)
        return _GatheringLinear.apply(input, self.weight, self.bias, self.ranks)  # type: ignore[no-any-return,no-untyped-call]


class RowLinear(nn.Linear):
    def __init__(self, launch: Launch, width: int) -> None:
        super().__init__(width // launch.tensor_parallel, launch.hidden, launch.bias)
        self.ranks = _sequence_ranks(launch)

    def forward(self, input: Tensor) -> Tensor:
        return _scatter(super().forward(input), self.ranks)


class Attention(nn.Module):
    def __init__(self, launch: Launch) -> None:
        super().__init__()
        self.launch = launch
        width = (launch.heads + 2 * launch.groups) * launch.head_size
        self.linear_qkv = ColumnLinear(launch, width, launch.bias or launch.qkv_bias)
        self.linear_proj = RowLinear(launch, launch.heads * launch.head_size)

    def forward(self, x: Tensor, angles: Tensor | None) -> Tensor:
        launch, size = self.launch, self.launch.head_size
        repeats = launch.heads // launch.groups
        q, k, v = self.linear_qkv(x).unflatten(-1, (-1, (repeats + 2) * size)).split([repeats * size, size, size], -1)
        q = q.reshape(*q.shape[:2], -1, size)
        if angles is not None:
            q, k = q * angles, k * angles  # fused, the rotation makes one tensor and saves none
        if angles is not None or repeats > 1:
            k, v = k.contiguous(), v.contiguous()
        if launch.fused:
            q, k, v = (tensor.permute(1, 2, 0, 3) for tensor in (q, k, v))
            context = F.scaled_dot_product_attention(
                q, k, v, dropout_p=launch.attention_dropout, is_causal=True, enable_gqa=repeats > 1
            )
        else:
            context = self._unfused(q, *(t.repeat_interleave(repeats, 2) if repeats > 1 else t for t in (k, v)))
        return self.linear_proj(context.permute(2, 0, 1, 3).flatten(2))  # type: ignore[no-any-return]

    def _unfused(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        batch = q.shape[1]
        q, k, v = (tensor.flatten(1, 2).transpose(0, 1) for tensor in (q, k, v))
        weights = dropout(torch.bmm(q, k.mT).softmax(-1), self.launch.attention_dropout, self.training)
        return torch.bmm(weights, v).view(batch, -1, *q.shape[1:])


class MLP(nn.Module):
    def __init__(self, launch: Launch) -> None:
        super().__init__()
        self.gated = launch.gated
        self.linear_fc1 = ColumnLinear(launch, launch.ffn * (1 + launch.gated), launch.bias)
        self.linear_fc2 = RowLinear(launch, launch.ffn)

    def forward(self, x: Tensor) -> Tensor:
        x = self.linear_fc1(x)
        return self.linear_fc2(_SwiGLU.apply(x) if self.gated else F.gelu(x))  # type: ignore[no-any-return,no-untyped-call]


class TransformerLayer(nn.Module):
    def __init__(self, launch: Launch) -> None:
        super().__init__()
        self.dropout = launch.hidden_dropout
        self.input_layernorm, self.self_attention = _norm(launch), Attention(launch)
        self.pre_mlp_layernorm, self.mlp = _norm(launch), MLP(launch)

    def forward(self, x: Tensor, angles: Tensor | None) -> Tensor:
        x = x + dropout(self.self_attention(self.input_layernorm(x), angles), self.dropout, self.training)
        return x + dropout(self.mlp(self.pre_mlp_layernorm(x)), self.dropout, self.training)


class Stage(nn.Module):
    """Each chunk is a stack of its own, as it is to Megatron's `block` method. Tensors are by token, then by batch."""

    def __init__(self, launch: Launch, index: int) -> None:
        super().__init__()
        self.launch, self.first, self.last = launch, index == 0, index == launch.stages - 1
        depth = launch.layers // (launch.stages * launch.chunks)
        if self.first:
            self.word_embeddings = nn.Embedding(launch.padded_vocabulary // launch.tensor_parallel, launch.hidden)
            self.position_embeddings = nn.Embedding(launch.positions, launch.hidden) if launch.positions else None
        self.stacks = [nn.ModuleList(TransformerLayer(launch) for _ in range(depth)) for _ in range(launch.chunks)]
        for chunk, stack in enumerate(self.stacks):
            self.add_module(f"chunk_{chunk}_layers" if launch.chunks > 1 else "layers", stack)
        if self.last:
            self.final_layernorm = _norm(launch)
            self.output_layer = ColumnLinear(launch, launch.padded_vocabulary, bias=False)
            if self.first and launch.tied:
                self.output_layer.weight = self.word_embeddings.weight

    def forward(self, tokens: Tensor, chunk: int) -> Tensor:
        launch = self.launch
        if self.first and chunk == 0:
            x = self.word_embeddings(tokens)
            if self.position_embeddings is not None:
                x = x + self.position_embeddings(tokens)
            x = dropout(_scatter(x, _sequence_ranks(launch)), launch.hidden_dropout, self.training)
        else:  # received from the stage before
            size = launch.seq // _sequence_ranks(launch), launch.batch, launch.hidden
            x = torch.zeros((), dtype=launch.dtype, requires_grad=True).expand(size).clone()
        angles = torch.empty(launch.seq, 1, 1, launch.head_size, dtype=x.dtype).fill_(1) if launch.rotary else None
        for layer in self.stacks[chunk]:
            x = layer(x, angles)
        if self.last and chunk == launch.chunks - 1:
            x = _CrossEntropy.apply(self.output_layer(self.final_layernorm(x)))  # type: ignore[no-untyped-call]
        return torch.mean(x)  # its backward makes a gradient of the size that the next stage would send


def build(launch: Launch, index: int) -> tuple[Stage, Callable[[nn.Module], Tensor]]:
    """A stage on the meta device, and a step that runs the next of the forwards that it holds at once."""
    with torch.device("meta"):
        stage = Stage(launch, index).to(launch.dtype)
        tokens = torch.empty(launch.seq, launch.batch, dtype=torch.int64)
    # The interleaved schedule runs each chunk on as many micro-batches as there are stages, and then the next chunk.
    chunks = itertools.cycle([n // launch.stages % launch.chunks for n in range(launch.in_flight(index))])
    return stage, lambda model: model(tokens, next(chunks))
