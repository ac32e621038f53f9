"""Optimizers by name, and the bytes of their state."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from ckpt.engine.graph.storage import tensors_in
from ckpt.memory.optimizer_names import OF_BITSANDBYTES, OF_TORCH, usual_name

MakeOptimizer = Callable[[list[nn.Parameter]], torch.optim.Optimizer]


def optimizer_maker(optimizer: MakeOptimizer | str | None) -> MakeOptimizer | None:
    if optimizer is None or callable(optimizer):
        return optimizer
    if not isinstance(optimizer, str):
        raise TypeError(
            "optimizer= takes a name, or a function that makes an optimizer, so that yours is left alone: "
            "optimizer=lambda parameters: torch.optim.AdamW(parameters)."
        )
    name = usual_name(optimizer)
    if name == "none" or name in OF_BITSANDBYTES:
        return None if name == "none" else _of_bitsandbytes(name)
    kind: MakeOptimizer = next(
        getattr(torch.optim, one) for one in OF_TORCH if one.lower() == name.removeprefix("fused-")
    )
    return functools.partial(kind, fused=True) if name.startswith("fused-") else kind  # type: ignore[call-arg]


def _of_bitsandbytes(name: str) -> MakeOptimizer:
    try:
        from bitsandbytes.optim import adamw
    except ImportError:
        raise ValueError(f"{name} needs bitsandbytes. Install it with: pip install bitsandbytes") from None
    return getattr(adamw, OF_BITSANDBYTES[name])  # type: ignore[no-any-return]


def state_of(optimizer: torch.optim.Optimizer | None) -> list[Tensor]:
    return [] if optimizer is None else list(tensors_in(list(optimizer.state.values())))


def gradients_of(leaves: Iterable[Tensor]) -> list[Tensor]:
    """Megatron accumulates in `main_grad`."""
    found = (gradient for leaf in leaves for gradient in (leaf.grad, getattr(leaf, "main_grad", None)))
    return [gradient for gradient in found if gradient is not None]
