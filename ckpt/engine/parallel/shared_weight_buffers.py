"""Frozen weights that take turns in the same memory, as when hooks bring each layer's in from the host.

Such a layer is ready only for its own forward and its own backward, and the refill moves no version counter of its
weights. So it cannot be recomputed during the backward of a later layer, and its group has to end with it.
"""

from __future__ import annotations

import weakref
from collections.abc import Iterable

import torch
from torch import nn

from ckpt.compat import nn_modules
from ckpt.engine.graph import storage


class Places:
    """Where the frozen weights of a stack have been seen."""

    def __init__(self) -> None:
        # By storage and offset, the `id` of the one weight that lies there, or None if several have.
        self.owners: weakref.WeakKeyDictionary[torch.UntypedStorage, dict[int, int | None]]
        self.owners = weakref.WeakKeyDictionary()

    def note(self, weights: Iterable[nn.Parameter]) -> bool:
        """Whether each of the frozen ones lies where it lay before, and where no other has."""
        settled = True
        for weight in weights:
            if (
                not (weight.requires_grad or nn.parameter.is_lazy(weight))
                and storage.is_plain(weight)
                and weight.numel()
            ):
                owners, offset = self.owners.setdefault(weight.untyped_storage(), {}), int(weight.storage_offset())
                if owners.get(offset) != id(weight):
                    owners[offset], settled = None if offset in owners else id(weight), False
        return settled

    def may_take_turns(self, layer: nn.Module, is_checked: bool) -> bool:
        """Only a hook can refill them out of the engine's sight. A checked call just keeps the notes up to date."""
        hooked = nn_modules.has_forward_pre_hooks(layer) and nn_modules.CALL not in vars(layer)
        return (hooked or is_checked) and not self.note(layer.parameters()) and hooked
