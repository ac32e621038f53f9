"""Weights that are whole only while their module runs.

FSDP2's can be gathered for a rebuild. A frozen weight that a hook copies in is copied again. Any other that
hooks swap through `.data` is refused.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, Protocol

import torch
from torch import nn
from torch.nn.parameter import is_lazy

from ckpt.compat import distributed, nn_modules
from ckpt.errors import RecomputeError

SIMULATED = "_ckpt_unit"  # the attribute by which a simulation gives a module a unit


class Unit(Protocol):
    """Weights that are gathered and released together."""

    @property
    def is_gathered(self) -> bool: ...

    @property
    def is_prefetched(self) -> bool:
        """Its backward comes next, and its gather is under way."""

    @property
    def peers(self) -> Any:
        """The process group that it is sharded over, if any."""

    def storages(self) -> Sequence[torch.UntypedStorage]: ...

    def gather(self) -> None: ...

    def release(self) -> None: ...


def units_of(module: nn.Module) -> Sequence[Unit]:
    simulated = vars(module).get(SIMULATED)
    return distributed.fsdp_units(module) if simulated is None else [simulated]


def units_inside(module: nn.Module) -> list[distributed.FsdpUnit]:
    return [unit for inner in module.modules() if inner is not module for unit in distributed.fsdp_units(inner)]


def swapped_weight(layer: str, shape: Iterable[int]) -> RecomputeError:
    return RecomputeError(
        f"{layer}: a weight of shape {list(shape)} had its .data swapped for a smaller tensor after its use, as under "
        "DeepSpeed's ZeRO-3. Recomputing would keep every whole weight alive until the backward, which undoes the "
        "sharding. Shard with FSDP2 (fully_shard) or ZeRO stage 1 or 2, or call ckpt.remove and use DeepSpeed's own "
        "checkpointing."
    )


def refuse_swap_by_hooks(layer: str, module: nn.Module) -> None:
    """The layer's own hooks run after the engine, so one more looks at trainable weights after them, once."""
    if not nn_modules.has_forward_hooks(module):
        return
    shapes = [(weight, weight.shape) for weight in module.parameters() if weight.requires_grad and not is_lazy(weight)]

    def look(*_: Any) -> None:
        handle.remove()
        for weight, shape in shapes:
            if weight.numel() < shape.numel():
                raise swapped_weight(layer, shape)

    handle = module.register_forward_hook(look, always_call=True)
