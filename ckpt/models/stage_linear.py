"""The linear layers and norms of a Megatron stage. As in all of a stage, only the tensors' sizes matter."""

from __future__ import annotations

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckpt.models.launch import Launch


def gather(x: Tensor, ranks: int) -> Tensor:
    return x.repeat(ranks, *[1] * (x.dim() - 1)) if ranks > 1 else x


def scatter(x: Tensor, ranks: int) -> Tensor:
    return x.unflatten(0, (ranks, -1)).sum(0) if ranks > 1 else x


def norm(launch: Launch, width: int) -> nn.Module:
    return (nn.RMSNorm if launch.rms_norm else nn.LayerNorm)(width)


class _Product(torch.autograd.Function):
    """It saves `kept`: the input, or its copy in FP8. Under sequence parallelism both passes gather that anew."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, kept: Tensor, weight: Tensor, bias: Tensor | None, linear: Linear) -> Tensor:
        ctx.save_for_backward(kept, weight)
        ctx.linear = linear
        return _multiply(gather(x, linear.ranks), weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        for_x, for_weight, for_bias = _gradients(ctx.linear, grad, *ctx.saved_tensors)
        return for_x, None, for_weight, for_bias, None


class _NormAndProduct(torch.autograd.Function):
    """Transformer Engine's `LayerNormLinear`. The norm's result is made inside, so no policy can drop it alone."""

    stands_for_kernel = True  # so the engine records it as one node, as it does Transformer Engine's

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, scale: Tensor, shift: Tensor | None, weight: Tensor, bias: Tensor | None, linear: Linear
    ) -> Tensor:
        normed = x * scale if shift is None else torch.addcmul(shift, x, scale)
        statistics = x.new_empty(*x.shape[:-1], 1 if shift is None else 2, dtype=torch.float32)
        ctx.save_for_backward(normed.to(torch.float8_e4m3fn) if linear.saves_fp8 else normed, weight, x, statistics)
        ctx.linear = linear
        return _multiply(gather(normed, linear.ranks), weight, bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> Any:
        kept, weight, x, _ = ctx.saved_tensors
        for_normed, for_weight, for_bias = _gradients(ctx.linear, grad, kept, weight)
        for_norm = (x.new_empty(x.shape[-1]) if is_needed else None for is_needed in ctx.needs_input_grad[1:3])
        return for_normed.mul_(x), *for_norm, for_weight, for_bias, None


def _multiply(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    if weight.dim() == 2:
        return F.linear(x, weight, bias)
    return torch.bmm(x, weight.mT) if bias is None else torch.baddbmm(bias, x, weight.mT)


def _gradients(
    linear: Linear, grad: Tensor, kept: Tensor, weight: Tensor
) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Of the input, the weight and the bias."""
    x = gather(kept, linear.ranks).to(grad.dtype)
    for_x = scatter(grad @ weight, linear.ranks)
    if weight.dim() == 2:
        x, grad = x.flatten(0, -2), grad.flatten(0, -2)
    for_bias = None if linear.bias is None else grad.sum(-2, keepdim=weight.dim() > 2)
    if not (linear.accumulates and hasattr(linear.weight, "main_grad")):
        return for_x, grad.mT @ x, for_bias
    room = linear.weight.main_grad.view(grad.dtype)[..., : weight.shape[-1]]
    (torch.mm if weight.dim() == 2 else torch.bmm)(grad.mT, x, out=room)
    return for_x, None, for_bias


class Linear(nn.Linear):
    """One rank's share. It gathers tokens from `ranks` ranks. With `experts`, it is that many matrices side by side."""

    def __init__(self, launch: Launch, inputs: int, outputs: int, bias: bool, ranks: int = 1, experts: int = 0) -> None:
        super().__init__(inputs, outputs, bias)
        self.ranks, self.accumulates = ranks, launch.fused_accumulation
        self.in_fp8 = self.saves_fp8 = launch.fp8 is not None
        self.is_plain = ranks == 1 and not experts and not self.in_fp8
        if experts:
            self.weight = nn.Parameter(torch.empty(experts, outputs, inputs))
            if bias:
                self.bias = nn.Parameter(torch.empty(experts, 1, outputs))

    def forward(self, input: Tensor) -> Tensor:
        if self.is_plain:
            return super().forward(input)
        kept = input.detach().to(torch.float8_e4m3fn) if self.saves_fp8 else input
        return _Product.apply(input, kept, self.weight, self.bias, self)  # type: ignore[no-any-return]


class ColumnLinear(Linear):
    def __init__(self, launch: Launch, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__(launch, inputs, -(-outputs // launch.tensor_parallel), bias, launch.sequence_ranks)


class NormedLinear(ColumnLinear):
    def __init__(self, launch: Launch, inputs: int, outputs: int, bias: bool) -> None:
        super().__init__(launch, inputs, outputs, bias)
        self.layer_norm_weight = nn.Parameter(torch.empty(inputs))
        self.layer_norm_bias = None if launch.rms_norm else nn.Parameter(torch.empty(inputs))

    def forward(self, input: Tensor) -> Tensor:
        weights = self.layer_norm_weight, self.layer_norm_bias, self.weight, self.bias
        return _NormAndProduct.apply(input, *weights, self)  # type: ignore[no-any-return]


class IdentityNorm(nn.Identity):
    """It stands where a `NormedLinear` follows, so `selective:layernorm` is accepted there and saves nothing."""


class RowLinear(Linear):
    def __init__(self, launch: Launch, inputs: int) -> None:
        super().__init__(launch, inputs // launch.tensor_parallel, launch.hidden, launch.bias)
        self.scatters_over = launch.sequence_ranks

    def forward(self, input: Tensor) -> Tensor:
        return scatter(super().forward(input), self.scatters_over)


class OutputLinear(ColumnLinear):
    """Megatron's own, so never in FP8."""

    def __init__(self, launch: Launch) -> None:
        super().__init__(launch, launch.hidden, launch.vocabulary, bias=False)
        self.in_fp8 = self.saves_fp8 = self.is_plain = False
