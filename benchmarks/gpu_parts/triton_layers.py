"""RMSNorm and SwiGLU as Triton kernels inside custom autograd Functions, the way kernel libraries write them.

Such a kernel writes through a raw pointer. torch's dispatcher sees a tensor being allocated and never sees it filled,
so recomputing the operators that it saw would give garbage.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor, nn

_ELEMENTS = 1024  # that one program of an elementwise kernel handles


# Triton reads a kernel's annotations as its own types, so only the compile-time constants have one.
@triton.jit
def _norm_forward(x_ptr, weight_ptr, y_ptr, scale_ptr, width, eps, BLOCK: tl.constexpr):
    """One program for each row: y = x * scale * weight, where scale = 1 / sqrt(mean(x²) + eps)."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    x = tl.load(x_ptr + row * width + columns, mask=inside, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + columns, mask=inside, other=0.0).to(tl.float32)
    scale = 1.0 / tl.sqrt(tl.sum(x * x, axis=0) / width + eps)
    tl.store(scale_ptr + row, scale)
    tl.store(y_ptr + row * width + columns, (x * scale * weight).to(y_ptr.dtype.element_ty), mask=inside)


@triton.jit
def _norm_backward(dy_ptr, x_ptr, weight_ptr, scale_ptr, dx_ptr, dweight_rows_ptr, width, BLOCK: tl.constexpr):
    """With n = x * scale and g = dy * weight: dx = scale * (g - n * mean(g * n)). A row adds dy * n to dweight."""
    row = tl.program_id(0).to(tl.int64)
    columns = tl.arange(0, BLOCK)
    inside = columns < width
    at = row * width + columns
    scale = tl.load(scale_ptr + row)
    dy = tl.load(dy_ptr + at, mask=inside, other=0.0).to(tl.float32)
    normed = tl.load(x_ptr + at, mask=inside, other=0.0).to(tl.float32) * scale
    weighted = dy * tl.load(weight_ptr + columns, mask=inside, other=0.0).to(tl.float32)
    dx = scale * (weighted - normed * (tl.sum(weighted * normed, axis=0) / width))
    tl.store(dx_ptr + at, dx.to(dx_ptr.dtype.element_ty), mask=inside)
    tl.store(dweight_rows_ptr + at, dy * normed, mask=inside)


@triton.jit
def _swiglu_forward(gate_ptr, up_ptr, y_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    gate = tl.load(gate_ptr + at, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(up_ptr + at, mask=inside, other=0.0).to(tl.float32)
    tl.store(y_ptr + at, (gate / (1.0 + tl.exp(-gate)) * up).to(y_ptr.dtype.element_ty), mask=inside)


@triton.jit
def _swiglu_backward(dy_ptr, gate_ptr, up_ptr, dgate_ptr, dup_ptr, count, BLOCK: tl.constexpr):
    at = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)
    inside = at < count
    dy = tl.load(dy_ptr + at, mask=inside, other=0.0).to(tl.float32)
    gate = tl.load(gate_ptr + at, mask=inside, other=0.0).to(tl.float32)
    up = tl.load(up_ptr + at, mask=inside, other=0.0).to(tl.float32)
    sigmoid = 1.0 / (1.0 + tl.exp(-gate))
    dgate = dy * up * sigmoid * (1.0 + gate * (1.0 - sigmoid))
    tl.store(dgate_ptr + at, dgate.to(dgate_ptr.dtype.element_ty), mask=inside)
    tl.store(dup_ptr + at, (dy * gate * sigmoid).to(dup_ptr.dtype.element_ty), mask=inside)


class RMSNormFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        x = x.contiguous()
        width = x.shape[-1]
        y, scale = torch.empty_like(x), x.new_empty(x.shape[:-1], dtype=torch.float32)
        _norm_forward[(scale.numel(),)](x, weight, y, scale, width, eps, BLOCK=triton.next_power_of_2(width))
        ctx.save_for_backward(x, weight, scale)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor, None]:
        x, weight, scale = ctx.saved_tensors
        width = x.shape[-1]
        # torch sums the rows. Atomic additions in the kernel would come in a new order each time, and so not repeat.
        dx, dweight_rows = torch.empty_like(x), x.new_empty((scale.numel(), width), dtype=torch.float32)
        _norm_backward[(scale.numel(),)](
            dy.contiguous(), x, weight, scale, dx, dweight_rows, width, BLOCK=triton.next_power_of_2(width)
        )
        return dx, dweight_rows.sum(0).to(weight.dtype), None


class SwiGLUFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, gate: Tensor, up: Tensor) -> Tensor:
        gate, up = gate.contiguous(), up.contiguous()
        y = torch.empty_like(gate)
        _swiglu_forward[(triton.cdiv(y.numel(), _ELEMENTS),)](gate, up, y, y.numel(), BLOCK=_ELEMENTS)
        ctx.save_for_backward(gate, up)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, Tensor]:
        gate, up = ctx.saved_tensors
        dgate, dup = torch.empty_like(gate), torch.empty_like(up)
        grid = (triton.cdiv(gate.numel(), _ELEMENTS),)
        _swiglu_backward[grid](dy.contiguous(), gate, up, dgate, dup, gate.numel(), BLOCK=_ELEMENTS)
        return dgate, dup


class TritonRMSNorm(nn.Module):
    """In place of Transformers' LlamaRMSNorm."""

    def __init__(self, width: int, eps: float) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.ones(width))
        self.eps = eps

    def forward(self, x: Tensor) -> Tensor:
        return RMSNormFunction.apply(x, self.weight, self.eps)


class TritonMLP(nn.Module):
    """In place of Transformers' LlamaMLP."""

    def __init__(self, config: Any) -> None:
        super().__init__()
        self.gate_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.up_proj = nn.Linear(config.hidden_size, config.intermediate_size, bias=False)
        self.down_proj = nn.Linear(config.intermediate_size, config.hidden_size, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        return self.down_proj(SwiGLUFunction.apply(self.gate_proj(x), self.up_proj(x)))
