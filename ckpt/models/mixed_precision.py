"""The tensors of Megatron's mixed-precision optimizers, for tracing. Their kernels are fused, and need no scratch."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor


class MixedPrecision(torch.optim.Optimizer):
    """Beside each weight: a float32 gradient, and over `ranks` its `moments` and, for 16 bits, a float32 copy."""

    def __init__(self, weights: list[Any], moments: int, ranks: int) -> None:
        super().__init__(weights, {})
        for weight in weights:
            weight.main_grad = weight.new_empty(weight.shape, dtype=torch.float32)
            weight.register_post_accumulate_grad_hook(_move_gradient)
            copies = moments + (weight.dtype is not torch.float32)
            share = -(-weight.numel() // ranks)
            self.state[weight] = {"moments": weight.new_empty(copies, share, dtype=torch.float32)}

    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for state in self.state.values():
            state["moments"].mul_(0.9)


def _move_gradient(weight: Any) -> None:
    gradient: Tensor = weight.grad
    weight.main_grad.add_(gradient)
    weight.grad = None
