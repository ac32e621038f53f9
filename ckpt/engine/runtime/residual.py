"""A storage held for recomputing, with the means to tell that nobody wrote to it since (rules 3 and 6)."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ckpt.compat import internals
from ckpt.engine.graph import storage
from ckpt.engine.parallel.units import Unit
from ckpt.errors import RecomputeError

# How to put a tensor away and get it back: outer saved-tensor hooks, or a split across ranks.
SavedTensorHooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]

# Lets a later forward find what earlier ones hold, and have it copied before a write.
_SEALED: storage.Followers[Residual] = storage.Followers()


class Residual:
    """Holds the forward's own tensors while a layer runs, and aliases with no graph after `seal`."""

    __slots__ = (
        "__weakref__",
        "checksum",
        "copied",
        "held",
        "layer",
        "nbytes",
        "shape",
        "stowed",
        "tensor",
        "unit",
        "witnesses",
    )

    def __init__(self, tensor: Tensor, layer: str) -> None:
        self.tensor = tensor
        self.layer = layer
        self.shape = tensor.shape
        self.held = tensor.untyped_storage()
        self.nbytes = self.held.nbytes()
        self.copied = False
        self.unit: Unit | None = None  # refills the storage, if sharding empties it
        self.checksum: storage.Checksum | None = None
        self.stowed: tuple[Any, Callable[[Any], Tensor], storage.Checksum | None] | None = None
        # One storage can have several version counters: parameters that lie in a flat buffer each have their own.
        self.witnesses = [_witness(tensor)]

    def watch(self, tensor: Tensor) -> None:
        if not self.copied and (witness := _witness(tensor))[0] is not self.witnesses[-1][0]:
            self.witnesses.append(witness)

    def window(self) -> Tensor:
        """Some window on the storage. The tensor that showed it may have been given other `.data` since."""
        return self.tensor if self.tensor.untyped_storage() is self.held else storage.bytes_in(self.held, self.tensor)

    def copy(self, made: Tensor | None = None) -> None:
        """Move to a private copy, because the original is about to be overwritten, or to one `made` in time."""
        whole = self.held.nbytes() >= self.nbytes
        if not self.copied and self.stowed is None and (made is not None or (whole and self.is_intact())):
            self.tensor = storage.copy_storage(self.window()) if made is None else made
            self.held = self.tensor.untyped_storage()
            self.witnesses, self.unit = [], None
            self.copied, self.checksum = True, None

    def seal(self) -> None:
        """Let go of the forward's graph, which holds this in turn: a cycle through C++ that no collector sees."""
        if self.copied:
            return
        # Memory that NumPy shares can be refilled with no version counter moving.
        if not self.held.resizable() and self.tensor.is_cpu and not storage.is_parameter(self.tensor):
            self.checksum = storage.checksum(self.window())
        self.witnesses = [(tensor.detach(), version) for tensor, version in self.witnesses]
        self.tensor = self.witnesses[0][0]
        self.tensor = self.window()
        _SEALED.add(self.held, [weakref.ref(self)])

    def stow(self, stowage: SavedTensorHooks, checked: bool) -> None:
        if self.stowed is None and self.nbytes % self.tensor.dtype.itemsize == 0:
            pack, unpack = stowage
            row = storage.whole(self.tensor, self.tensor.dtype).detach()
            self.stowed = pack(row), unpack, storage.checksum(row) if checked else None
            self.witnesses = [(storage.hollow(tensor), version) for tensor, version in self.witnesses]
            self.tensor = row.new_empty(0)
            self.held = self.tensor.untyped_storage()

    def is_intact(self) -> bool:
        for tensor, version in self.witnesses:
            if internals.version_of(tensor) != version:
                return False
        if self.stowed is not None:
            return True
        if self.unit is not None and not self.unit.is_gathered:
            return True
        return self.held.nbytes() >= self.nbytes and (
            self.checksum is None or storage.matches(self.tensor, self.checksum)
        )

    def is_freed(self) -> bool:
        """By sharding that the engine cannot undo."""
        return self.unit is None and self.stowed is None and self.held.nbytes() < self.nbytes

    def fetch(self) -> Tensor:
        if not self.is_intact():
            raise self._spoiled()
        if self.stowed is None:
            return self.window()
        packed, unpack, expected = self.stowed
        row = unpack(packed).contiguous()
        row = row.clone() if row.storage_offset() else row
        if row.dtype is not self.tensor.dtype or (expected is not None and not storage.matches(row, expected)):
            raise RecomputeError(
                f"{self.layer}: a tensor of shape {list(self.shape)} came back changed from the saved-tensor hooks "
                "around this layer, or from the other ranks, so recomputing from it would give other gradients. "
                "Use hooks that lose nothing. With sequence parallelism the ranks' inputs differ, and are split "
                "already: drop --distribute-saved-activations."
            )
        return row

    def _spoiled(self) -> RecomputeError:
        what = f"{self.layer}: a tensor of shape {list(self.shape)} that is needed for recomputing"
        if self.stowed is not None or self.held.nbytes() >= self.nbytes:
            return RecomputeError(
                f"{what} was modified in place after the forward read it. Pass the layer a clone, or make the "
                "change (an optimizer step, a refilled mask) after the backward."
            )
        return RecomputeError(
            f"{what} had its storage freed after the forward, as sharded weights do. Keep it allocated until this "
            "layer's backward, or use the policy full, which recomputes each layer inside its own backward."
        )


def _witness(tensor: Tensor) -> tuple[Tensor, int]:
    base = internals.base_of(tensor)
    return (base if base is not None and storage.is_plain(base) else tensor), internals.version_of(tensor)


def copy_for_earlier_forwards(written: torch.UntypedStorage) -> None:
    for keep in _SEALED.pop(written):
        keep.copy()
