"""What one rank of a Megatron run holds: a pipeline stage of a GPT, with its share of each layer.

It is for tracing, so only its tensors matter. A collective is a local operator with a result of the same size. It
follows megatron-core 0.19 and Transformer Engine 2.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ckpt.models import pipeline
from ckpt.models.launch import Launch
from ckpt.models.stage_attention import Attention, LatentAttention
from ckpt.models.stage_linear import ColumnLinear, IdentityNorm, Linear, OutputLinear, norm, scatter
from ckpt.models.stage_mlp import MLP, Mixture
from ckpt.models.transformer import dropout


class _CrossEntropy(torch.autograd.Function):
    """It turns one copy of the logits into the softmax, and that into their gradient. Float32 logits need no copy."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, fusion: str | None) -> Tensor:
        softmax = logits.clone() if fusion == "te" else logits.float()
        ctx.fusion, ctx.dtype = fusion, logits.dtype
        ctx.save_for_backward(softmax)
        return softmax.sum(-1)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        (softmax,) = ctx.saved_tensors
        if ctx.fusion == "native":  # compiled, its indexed write in place becomes a second tensor
            return (softmax * grad.unsqueeze(-1)).to(ctx.dtype), None
        return softmax.mul_(grad.unsqueeze(-1)), None


class TransformerLayer(nn.Module):
    def __init__(self, launch: Launch, routed: bool) -> None:
        super().__init__()
        self.dropout = launch.hidden_dropout
        experts = launch.experts if routed else None
        self.input_layernorm = (
            IdentityNorm() if launch.fused_norms and not launch.latent else norm(launch, launch.hidden)
        )
        self.self_attention = LatentAttention(launch, launch.latent) if launch.latent else Attention(launch)
        self.pre_mlp_layernorm = IdentityNorm() if launch.fused_norms and not experts else norm(launch, launch.hidden)
        self.mlp = Mixture(launch, experts) if experts else MLP(launch, launch.ffn, launch.fused_norms)

    def forward(self, x: Tensor, angles: Tensor | None) -> Tensor:
        x = x + dropout(self.self_attention(self.input_layernorm(x), angles), self.dropout, self.training)
        return x + dropout(self.mlp(self.pre_mlp_layernorm(x)), self.dropout, self.training)


class Prediction(nn.Module):
    """One step of multi-token prediction: a layer like the last, on its output and the next token's embedding."""

    def __init__(self, launch: Launch) -> None:
        super().__init__()
        self.launch = launch
        self.enorm, self.hnorm, self.final_layernorm = (norm(launch, launch.hidden) for _ in range(3))
        self.eh_proj = ColumnLinear(launch, 2 * launch.hidden, launch.hidden, bias=False)
        self.transformer_layer = TransformerLayer(launch, launch.is_routed(launch.layers - 1))

    def forward(self, x: Tensor, embedded: Tensor, angles: Tensor | None) -> Tensor:
        x = self.eh_proj(torch.cat([self.enorm(embedded), self.hnorm(x)], -1))
        x = scatter(x.repeat(1, 1, self.launch.tensor_parallel), self.launch.sequence_ranks)
        return self.final_layernorm(self.transformer_layer(x, angles))  # type: ignore[no-any-return]


class Stage(nn.Module):
    """Each chunk is a stack of its own, as it is to Megatron's `block` method. Tensors are by token, then by batch."""

    def __init__(self, launch: Launch, index: int) -> None:
        super().__init__()
        self.launch, self.first, self.last = launch, index == 0, index == launch.stages - 1
        embeds = self.first or (self.last and launch.predictions > 0)
        if embeds:
            self.word_embeddings = nn.Embedding(launch.vocabulary // launch.tensor_parallel, launch.hidden)
            self.position_embeddings = nn.Embedding(launch.positions, launch.hidden) if launch.positions else None
        self.stacks = [
            nn.ModuleList(TransformerLayer(launch, launch.is_routed(layer)) for layer in chunk)
            for chunk in pipeline.layers_of(launch, index)
        ]
        for chunk, stack in enumerate(self.stacks):
            self.add_module(f"chunk_{chunk}_layers" if len(self.stacks) > 1 else "layers", stack)
        if self.last:
            self.final_layernorm = norm(launch, launch.hidden)
            self.mtp = nn.ModuleList(Prediction(launch) for _ in range(launch.predictions))
            self.output_layer = OutputLinear(launch)
            if embeds and launch.tied:
                self.output_layer.weight = self.word_embeddings.weight

    def forward(self, tokens: Tensor, chunk: int) -> Tensor:
        launch = self.launch
        begins, ends = self.first and chunk == 0, self.last and chunk == len(self.stacks) - 1
        has_mask = launch.mask and (begins or ends)
        mask = torch.ones(launch.batch, launch.local_seq, launch.seq, dtype=torch.bool) if has_mask else None
        if begins:
            x = self._embed(tokens)
        else:  # received from the stage before
            size = launch.local_seq // launch.sequence_ranks, launch.batch, launch.hidden
            x = torch.zeros((), dtype=launch.dtype, requires_grad=True).expand(size).clone()
        rotated = launch.latent.rotary_size if launch.latent else launch.head_size * launch.rotary
        angles = torch.ones(launch.local_seq, 1, 1, rotated, dtype=x.dtype) if rotated else None
        for layer in self.stacks[chunk]:
            x = layer(x, angles)
        if ends:
            states = [self.final_layernorm(x)]
            for prediction in self.mtp:
                states.append(prediction(states[-1], self._embed(tokens), angles))
            x = torch.stack([self._loss(state) for state in (*states[1:], states[0])])
        del mask
        return torch.mean(x)  # its backward makes a gradient of the size that the next stage would send

    def _embed(self, tokens: Tensor) -> Tensor:
        x = self.word_embeddings(tokens)
        if self.position_embeddings is not None:
            x = x + self.position_embeddings(tokens)
        return dropout(scatter(x, self.launch.sequence_ranks), self.launch.hidden_dropout, self.training)

    def _loss(self, x: Tensor) -> Tensor:
        return _CrossEntropy.apply(self.output_layer(x), self.launch.fused_loss)  # type: ignore[no-any-return]


def _lasting_buffers(stage: Stage) -> dict[str, int]:
    """The bytes that Megatron and Transformer Engine allocate once, and keep."""
    launch, itemsize = stage.launch, stage.launch.dtype.itemsize
    linears = [module for module in stage.modules() if isinstance(module, Linear)]
    tokens = launch.local_seq * launch.batch
    # One buffer serves Megatron's own all-gathers and its own attention.
    shared = [0]
    if launch.sequence_parallel and (stage.last or not launch.transformer_engine):
        shared.append(tokens * launch.hidden)
    if launch.attention == "unfused" and not launch.transformer_engine:
        shared.append(tokens * launch.seq * launch.heads // launch.tensor_parallel)
    if (experts := launch.experts) and experts.gathers and experts.ranks > 1:
        shared.append(tokens // launch.sequence_ranks * experts.ranks * launch.hidden)
    # Where a gradient goes straight into `main_grad`, autograd is given a dummy: one for each shape.
    shapes = {linear.weight.shape[-2:] for linear in linears if linear.accumulates}
    in_fp8 = sum(linear.weight.numel() for linear in linears if linear.in_fp8)
    # Each earlier micro-batch that defers the head's weight gradient leaves its input, and the logits' gradient.
    deferred = 0
    if stage.last and launch.deferred_logits is not None:
        earlier = launch.micro_batches - 1 if launch.micro_batches else launch.deferred_logits
        each = launch.vocabulary // launch.tensor_parallel + launch.hidden // launch.sequence_ranks
        deferred = min(launch.deferred_logits or earlier, earlier) * tokens * each
    return {
        "deferred_logits": deferred * itemsize,
        "shared_buffer": max(shared) * itemsize,
        "dummy_gradients": sum(shape.numel() for shape in shapes) * itemsize,
        "fp8_weights": in_fp8 * launch.fp8.weight_copies if launch.fp8 else 0,
    }


def build(launch: Launch, index: int) -> tuple[Stage, Callable[[nn.Module], Tensor]]:
    """A stage on the meta device, and a step that gives the losses of the forwards that it holds, one at a time."""
    with torch.device("meta"):
        stage = Stage(launch, index).to(launch.dtype)
        for name, nbytes in _lasting_buffers(stage).items():
            stage.register_buffer(name, torch.empty(nbytes, dtype=torch.uint8) if nbytes else None)
        tokens = torch.empty(launch.local_seq, launch.batch, dtype=torch.int64)
    chunks = pipeline.held(launch, index)
    losses: list[Tensor] = []

    def step(model: nn.Module) -> Tensor:
        if not losses:  # all at once, since the last chunk's forward comes last and its backward first
            losses.extend([model(tokens, chunk) for chunk in chunks])
        return losses.pop()

    return stage, step


def count_parameters(launch: Launch) -> int:
    """Of the whole model, over all ranks."""
    experts = launch.experts and dataclasses.replace(launch.experts, parallel=1, tensor_parallel=1)
    whole = dataclasses.replace(launch, tensor_parallel=1, experts=experts, depths=((0,),))
    routed = sum(map(launch.is_routed, range(launch.layers)))
    with torch.device("meta"):
        parts = Stage(whole, 0), TransformerLayer(whole, False), TransformerLayer(whole, True)
    counts = (sum(weight.numel() for weight in part.parameters()) for part in parts)
    return sum(count * times for count, times in zip(counts, (1, launch.layers - routed, routed), strict=True))
