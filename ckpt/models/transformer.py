"""The built-in stack of layers. Its GPT layer is the one that the paper's formulas describe, on every device."""

from __future__ import annotations

from collections.abc import Callable

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckpt.models import packaged_attention
from ckpt.models.shape import Shape


def dropout(x: Tensor, p: float, training: bool) -> Tensor:
    # On a CPU, F.dropout keeps a mask as wide as its input. This keeps one byte, as CUDA does.
    return torch.native_dropout(x, p, True)[0] if p and training else x


class RMSNorm(nn.Module):
    """Written out, since torch's own saves different tensors on each device."""

    def __init__(self, hidden: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(hidden))

    def forward(self, x: Tensor) -> Tensor:
        wide = x.float()
        return self.weight * (wide * torch.rsqrt(wide.square().mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


class Attention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.shape = shape
        bias = shape.arch == "gpt"
        self.query = nn.Linear(shape.hidden, shape.hidden, bias)
        self.key = nn.Linear(shape.hidden, shape.kv_width, bias)
        self.value = nn.Linear(shape.hidden, shape.kv_width, bias)
        self.core = packaged_attention.build(shape) if shape.attention in packaged_attention.KINDS else None
        self.output = nn.Linear(shape.hidden, shape.hidden, bias)

    def forward(self, x: Tensor, mask: Tensor | None, rotary: Tensor | None) -> Tensor:
        q, k, v = (linear(x).unflatten(-1, (-1, self.shape.head_size)) for linear in (self.query, self.key, self.value))
        if rotary is not None:
            q, k = _rotate(q, rotary), _rotate(k, rotary)
        if self.core is not None:
            return self.output(self.core(q, k, v))  # type: ignore[no-any-return]
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        context = self._fused(q, k, v) if mask is None else self._unfused(q, k, v, mask)
        return self.output(context.transpose(1, 2).flatten(2))  # type: ignore[no-any-return]

    def _fused(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        # The CPU's fused kernel has no dropout, and SDPA would fall back to the unfused one.
        p = self.shape.dropout if self.training and not q.is_cpu else 0.0
        grouped = self.shape.groups != self.shape.heads
        return F.scaled_dot_product_attention(q, k, v, dropout_p=p, is_causal=True, enable_gqa=grouped)

    def _unfused(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor) -> Tensor:
        repeats = self.shape.heads // self.shape.groups
        k, v = (item.unsqueeze(2).expand(-1, -1, repeats, -1, -1).flatten(0, 2) for item in (k, v))
        scores = torch.baddbmm(mask, q.flatten(0, 1), k.mT, alpha=self.shape.head_size**-0.5)
        weights = dropout(scores.softmax(-1), self.shape.dropout, self.training)
        return torch.bmm(weights, v).view(q.shape)


def _rotate(x: Tensor, rotary: Tensor) -> Tensor:
    first, second = x.chunk(2, -1)
    return x * rotary[0] + torch.cat([-second, first], -1) * rotary[1]


class MLP(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        gpt = shape.arch == "gpt"
        self.gate = None if gpt else nn.Linear(shape.hidden, shape.ffn, bias=False)
        self.up = nn.Linear(shape.hidden, shape.ffn, bias=gpt)
        self.down = nn.Linear(shape.ffn, shape.hidden, bias=gpt)

    def forward(self, x: Tensor) -> Tensor:
        return self.down(F.gelu(self.up(x)) if self.gate is None else F.silu(self.gate(x)) * self.up(x))  # type: ignore[no-any-return]


class Block(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        norm = nn.LayerNorm if shape.arch == "gpt" else RMSNorm
        self.dropout = shape.dropout
        self.attention_norm, self.attention = norm(shape.hidden), Attention(shape)
        self.mlp_norm, self.mlp = norm(shape.hidden), MLP(shape)

    def forward(self, x: Tensor, mask: Tensor | None, rotary: Tensor | None) -> Tensor:
        x = x + dropout(self.attention(self.attention_norm(x), mask, rotary), self.dropout, self.training)
        return x + dropout(self.mlp(self.mlp_norm(x)), self.dropout, self.training)


class Transformer(nn.Module):
    """Only the layers, with no embedding and no head, so that what is measured is what the formulas count."""

    mask: Tensor | None
    rotary: Tensor | None

    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.layers = nn.ModuleList(Block(shape) for _ in range(shape.layers))
        mask = rotary = None
        if shape.attention == "unfused":
            mask = torch.full((shape.seq, shape.seq), -torch.inf).triu(1)
        if shape.arch == "llama":
            rates = 10_000 ** -(torch.arange(0, shape.head_size, 2) / shape.head_size)
            angles = torch.outer(torch.arange(shape.seq), rates).repeat(1, 2).unsqueeze(1)
            rotary = torch.stack([angles.cos(), angles.sin()])
        self.register_buffer("mask", mask, persistent=False)
        self.register_buffer("rotary", rotary, persistent=False)

    def forward(self, x: Tensor) -> Tensor:
        for layer in self.layers:
            x = layer(x, self.mask, self.rotary)
        return x


def build(shape: Shape, device: torch.device | str) -> tuple[Transformer, Callable[[nn.Module], Tensor]]:
    """A model with random weights, and a step on a random batch. The loss keeps no activation of its own."""
    with torch.device(device):
        model = Transformer(shape).to(shape.dtype)
        batch = torch.randn(shape.batch, shape.seq, shape.hidden, dtype=shape.dtype)
        target = torch.randn_like(batch) / shape.hidden
        shift = torch.zeros(shape.hidden, dtype=shape.dtype, requires_grad=True)

    def step(model: nn.Module) -> Tensor:
        # The step makes its first layer's input, as an embedding would, so that it counts as an activation.
        output: Tensor = model(batch + shift)
        return (output * target).sum(dtype=torch.float32)

    return model, step
