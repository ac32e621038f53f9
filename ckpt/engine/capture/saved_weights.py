"""Giving a custom Function's backward the very weights that its forward saved.

Under saved-tensor hooks autograd hands back a new tensor on the same memory, without the attributes of the old one.
Megatron's linear reads `main_grad` and the like from the weight that it gets from `ctx.saved_tensors`.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor
from torch.nn import Parameter

from ckpt.engine.runtime.saved import Saved

_WEIGHTS = "_ckpt_weights"
_SUBCLASS = "_ckpt_with_weights"


def weights_among(saves: Sequence[Saved]) -> dict[int, Saved]:
    """Those that have attributes, by their places from the end: operators inside the forward may have saved first."""
    places = enumerate(saves, -len(saves))
    return {at: save for at, save in places if isinstance(save.tensor, Parameter) and vars(save.tensor)}


def hand_back(context: Any, weights: dict[int, Saved]) -> None:
    """`context` is the Function's autograd node. Only its class can stand in front of `saved_tensors`."""
    if _WEIGHTS not in vars(context):
        kind = type(context)
        if _SUBCLASS not in vars(kind):
            setattr(kind, _SUBCLASS, type(kind.__name__, (kind,), {"saved_tensors": property(_saved_tensors)}))
        vars(context)[_WEIGHTS] = weights
        context.__class__ = getattr(kind, _SUBCLASS)


def _saved_tensors(context: Any) -> tuple[Tensor | None, ...]:
    tensors = list(super(type(context), context).saved_tensors)
    places = [at for at, tensor in enumerate(tensors) if tensor is not None]  # no hook sees a saved `None`
    for at, save in vars(context)[_WEIGHTS].items():
        is_held = isinstance(save.tensor, Parameter) and save.wrapping is None  # and not dropped or evicted
        if is_held and -at <= len(places):
            tensors[places[at]] = save.tensor
    return tuple(tensors)
