"""Optimizers by name, and the bytes of their state."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable

import torch
from torch import Tensor, nn

from ckpt.engine.graph.storage import tensors_in
from ckpt.errors import suggest

MakeOptimizer = Callable[[list[nn.Parameter]], torch.optim.Optimizer]


def optimizer_maker(optimizer: MakeOptimizer | str | None) -> MakeOptimizer | None:
    if optimizer is None or callable(optimizer):
        return optimizer
    if not isinstance(optimizer, str):
        raise TypeError(
            "optimizer= takes a name, or a function that makes an optimizer, so that yours is left alone: "
            "optimizer=lambda parameters: torch.optim.AdamW(parameters)."
        )
    classes: dict[str, MakeOptimizer] = {
        name.lower(): kind
        for name, kind in vars(torch.optim).items()
        if isinstance(kind, type) and name not in ("Optimizer", "LBFGS")  # LBFGS needs a closure
    }
    classes |= {f"fused-{name}": functools.partial(classes[name], fused=True) for name in ("adam", "adamw", "sgd")}  # type: ignore[call-arg]
    name = optimizer.strip().lower()
    if name != "none" and name not in classes:
        raise ValueError(f"Unknown optimizer {optimizer!r}.{suggest(name, classes)} Use one of {', '.join(classes)}.")
    return classes.get(name)


def state_of(optimizer: torch.optim.Optimizer | None) -> list[Tensor]:
    return [] if optimizer is None else list(tensors_in(list(optimizer.state.values())))


def gradients_of(leaves: Iterable[Tensor]) -> list[Tensor]:
    """Megatron accumulates in `main_grad`."""
    found = (gradient for leaf in leaves for gradient in (leaf.grad, getattr(leaf, "main_grad", None)))
    return [gradient for gradient in found if gradient is not None]
