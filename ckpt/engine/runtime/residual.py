"""A tensor that is held for recomputing, with the means to tell that nobody wrote to it since.

Saved-tensor hooks switch off autograd's own version check, and a recompute reads tensors that autograd never saved.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any
from weakref import ref

from torch import Tensor

from ckpt.compat import torch_tensors
from ckpt.engine.graph import checksums, storage
from ckpt.engine.parallel.units import Unit
from ckpt.errors import RecomputeError

# How to put a tensor away and get it back: the hooks around the layer, a split across ranks, or an offload.
SavedTensorHooks = tuple[Callable[[Tensor], Any], Callable[[Any], Tensor]]


class Listing(dict[int, "ref[Residual]"]):
    """The residuals of one tape, by value. Each of them holds it, so it lasts as long as any does."""

    replay: Callable[[], Any] = type(None)  # a weak reference to the last backward's `Replay`; this one gives None


class Residual:
    """It is on the device, or behind saved-tensor hooks, or on the host, or sharded. It has no autograd history."""

    resident = False  # it is a weight or a buffer, and so is there anyway
    copied = False
    stepped = False  # by an optimizer, whose fused kernels move no version counter
    unit: Unit | None = None  # refills the storage, if sharding empties it
    made_on: Any = None  # the stream, if a backward recomputed it; autograd knows nothing of that order
    checksum: checksums.Checksum | None = None
    packed: tuple[Any, Callable[[Any], Tensor], storage.Layout, checksums.Checksum | None] | None = None
    # One storage can have several version counters: parameters that lie in a flat buffer each have their own.
    other_guards: Sequence[tuple[Tensor, int]] = ()
    listed_in: Listing

    def __init__(self, tensor: Tensor, layer: str) -> None:
        self.tensor = alias = tensor.detach()
        self.version = torch_tensors.version_of(alias)
        self.held = held = alias.untyped_storage()
        self.nbytes = held.nbytes()
        self.layer = layer

    def watch(self, tensor: Tensor) -> None:
        """Guard the version counter of another tensor on the same storage."""
        if not self.copied:
            self.other_guards = [*self.other_guards, (tensor.detach(), torch_tensors.version_of(tensor))]

    def copy(self, made: Tensor | None = None) -> None:
        """Move to a private copy, because the original is about to be overwritten, or to one `made` in time."""
        whole = self.held.nbytes() >= self.nbytes
        if not self.copied and self.packed is None and (made is not None or (whole and self.is_intact())):
            layout = storage.layout_of(self.tensor)
            self.tensor = storage.copy_storage(self.tensor) if made is None else storage.view_of(made, layout)
            self.held, self.version = self.tensor.untyped_storage(), torch_tensors.version_of(self.tensor)
            self.other_guards, self.unit, self.checksum, self.copied = (), None, None, True

    def pack(self, hooks: SavedTensorHooks, checked: bool) -> None:
        if self.packed is None and self.nbytes % self.tensor.dtype.itemsize == 0:
            row, layout = storage.whole(self.tensor, self.tensor.dtype).detach(), storage.layout_of(self.tensor)
            self.packed = hooks[0](row), hooks[1], layout, checksums.checksum(row) if checked else None
            self.other_guards = [(storage.hollow(tensor), version) for tensor, version in self.other_guards]
            self.tensor = storage.hollow(self.tensor.detach())
            self.held, self.nbytes, self.checksum = self.tensor.untyped_storage(), 0, None

    def release(self) -> bool:
        """Let go of the tensor, unless a backward is already counting on it. Its tape must be `droppable`."""
        if (listing := self.listed_in).replay() is not None:
            return False
        del listing[next(value for value, listed in listing.items() if listed() is self)]
        vars(self).clear()
        self.nbytes = 0
        return True

    def was_written(self) -> bool:
        if torch_tensors.version_of(self.tensor) != self.version:
            return True
        return bool(
            self.other_guards and any(torch_tensors.version_of(t) != version for t, version in self.other_guards)
        )

    def is_intact(self) -> bool:
        if (
            self.stepped
            or torch_tensors.version_of(self.tensor) != self.version
            or (self.other_guards and self.was_written())
        ):
            return False
        if self.held.nbytes() < self.nbytes:
            return self.unit is not None and not self.unit.is_gathered
        return self.checksum is None or checksums.matches(self.tensor, self.checksum)

    def is_freed(self) -> bool:
        """By sharding that the engine cannot undo."""
        return self.unit is None and self.held.nbytes() < self.nbytes

    def fetch(self) -> Tensor:
        if not self.is_intact():
            raise self._spoiled()
        if self.packed is None:
            return self.tensor
        packed, unpack, layout, expected = self.packed
        row = unpack(packed).contiguous()
        row = row.clone() if row.storage_offset() else row
        if row.dtype is not layout[0] or (expected is not None and not checksums.matches(row, expected)):
            raise RecomputeError(
                f"{self.layer}: a tensor of shape {list(layout[1])} came back changed from the saved-tensor hooks "
                "around this layer, or from the other ranks, so recomputing from it would give other gradients. "
                "Use hooks that lose nothing. With sequence parallelism the ranks' inputs differ, and are split "
                "already: drop --distribute-saved-activations."
            )
        return storage.view_of(row.detach(), layout)

    def _spoiled(self) -> RecomputeError:
        shape = self.tensor.shape if self.packed is None else self.packed[2][1]
        what = f"{self.layer}: a tensor of shape {list(shape)} that is needed for recomputing"
        if not self.is_freed():
            return RecomputeError(
                f"{what} was modified in place after the forward read it. Pass the layer a clone, or make the "
                "change (an optimizer step, a refilled mask) after the backward."
            )
        return RecomputeError(
            f"{what} had its storage freed after the forward, as sharded weights do. Keep it allocated until this "
            "layer's backward, or use the policy full, which recomputes each layer inside its own backward."
        )
