"""What autograd holds in place of a saved tensor, and the group of layers that it belongs to."""

from __future__ import annotations

import operator
import weakref
from typing import Any

import torch
from torch import Tensor

from ckpt.compat import internals
from ckpt.engine.graph import storage
from ckpt.engine.graph.values import Value
from ckpt.engine.parallel.wrappers import Wrapping, local_of
from ckpt.engine.runtime import executor
from ckpt.engine.runtime.outer_modes import Unwatched
from ckpt.engine.runtime.settings import Settings
from ckpt.errors import RecomputeError


class Group:
    """Consecutive layer calls that are rebuilt from one input. Only its saved tensors keep it alive."""

    __slots__ = ("__weakref__", "handover", "length", "saved")

    def __init__(self) -> None:
        self.saved: list[weakref.ref[Saved]] = []
        self.length = 0
        self.handover: Any = None  # the last layer's outputs, while another layer may join

    def dropped(self) -> list[tuple[int, Value]]:
        alive = (ref() for ref in self.saved)
        return [(id(saved), saved.value) for saved in alive if saved is not None and saved.value is not None]


class Saved:
    """`tensor` is the saved tensor itself or, once `value` is set, an empty one with the same version counter."""

    __slots__ = ("__weakref__", "device", "group", "layer", "layout", "settings", "tensor", "value", "version")

    def __init__(self, tensor: Tensor, group: Group, layer: str, settings: Settings) -> None:
        self.version = internals.version_of(tensor)
        self.group = group
        self.layer = layer
        self.settings = settings
        self.point_at(tensor)

    def point_at(self, tensor: Tensor) -> None:
        # A parameter is held as itself, as autograd would, so that a later `.data =` reaches the backward.
        self.tensor = tensor if isinstance(tensor, torch.nn.Parameter) else tensor.detach()
        self.layout = storage.layout_of(tensor) if storage.is_plain(tensor) else None
        self.device = tensor.device
        self.value: Value | None = None

    def drop(self, value: Value) -> None:
        if self.value is None:
            if self.layout is None:  # a subclass cannot be emptied, so its version goes unchecked
                self.tensor, self.version = torch.empty(0, device="cpu"), 0
            else:
                parameter = isinstance(self.tensor, torch.nn.Parameter)
                self.tensor = storage.hollow(self.tensor.detach() if parameter else self.tensor)
        self.value = value

    def undrop(self, window: Tensor) -> None:
        """Hold the storage again, which `window` shows."""
        if self.value is not None and self.layout is not None:
            with internals.kernels_only():
                self.tensor.data = storage.view_of(window, self.layout)  # its version counter stays
            self.value = None

    @internals.never_compiled
    def unpack(self) -> Tensor:
        if internals.version_of(self.tensor) != self.version:
            raise self.modified()
        value = self.value
        if value is None:
            return self.tensor
        if value.keep is not None:
            tensor, layout = value.keep.fetch(), None
        elif value.node is None:
            raise executor.lost(self.layer)
        else:
            tensor, layout = self._workspace().take(id(self), value, self.settings)
        if self.layout is None or layout == self.layout:
            return tensor
        with Unwatched():
            return storage.view_of(tensor, self.layout)

    def modified(self) -> RecomputeError:
        shape = f" of shape {list(self.layout[1])}" if self.layout else ""
        return RecomputeError(
            f"{self.layer}: a tensor{shape} that is needed for the gradient has been modified by an inplace "
            "operation since it was saved. This fails with no checkpointing too. Make the change on a clone, "
            "or after the backward."
        )

    def _workspace(self) -> executor.Executor:
        workspace = executor.current_workspace(internals.current_stream(self.device))
        if workspace is None:
            return executor.Executor()
        if workspace.owner is not self.group:
            self.group.handover = None
            workspace.begin(self.group, self.group.dropped())
        return workspace


class SavedWrapper(Saved):
    """A DTensor, or a collective's pending result. All but `unpack` see its local tensor."""

    __slots__ = ("wrapping",)

    def __init__(self, wrapper: Tensor, group: Group, layer: str, settings: Settings) -> None:
        super().__init__(local_of(wrapper), group, layer, settings)
        self.wrapping = Wrapping(wrapper)

    @internals.never_compiled
    def unpack(self) -> Tensor:
        if not self.wrapping.is_intact():
            raise self.modified()
        return self.wrapping.around(super().unpack())


unpack = operator.methodcaller("unpack")

# Saved tensors that a layer dropped although it returned their storage, which a later layer may write to.
_RETURNED: storage.Followers[Saved] = storage.Followers()


def note_returned(output: Tensor, saved: list[weakref.ref[Saved]]) -> None:
    _RETURNED.add(output.untyped_storage(), saved)


def follow_write(tensor: Tensor) -> None:
    """Autograd would see a write through `.data` in what it saved, so that can no longer be rebuilt (rule 4)."""
    for saved in _RETURNED.pop(tensor.untyped_storage()):
        saved.undrop(tensor)
