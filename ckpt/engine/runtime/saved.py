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
from ckpt.engine.runtime.executor import Executor, current_executor
from ckpt.errors import RecomputeError


class Group:
    """Consecutive layer calls that are recomputed from one input. Only its saved tensors keep it alive."""

    __slots__ = ("__weakref__", "handover", "length", "saved")

    def __init__(self) -> None:
        self.saved: list[weakref.ref[Saved]] = []
        self.length = 0
        self.handover: Any = None  # the last layer's outputs, while another layer may join

    def dropped(self) -> list[tuple[int, Value]]:
        alive = [ref() for ref in self.saved]
        return [(id(saved), saved.value) for saved in alive if saved is not None and saved.value is not None]


class Saved:
    """It holds the tensor until the layer ends. Then it is dropped, and names a value and a layout, or it stays."""

    value: Value | None = None
    layout: storage.Layout | None = None  # None for a tensor that is not plain
    by_function = False  # a custom Function's backward may write over what it is given

    def __init__(self, tensor: Tensor, group: Group, layer: str) -> None:
        self.version = internals.version_of(tensor)
        self.group, self.layer = group, layer
        self.point_at(tensor)

    def point_at(self, tensor: Tensor) -> None:
        # A parameter is held as itself, as autograd would, so that a later `.data =` reaches the backward.
        self.tensor: Any = tensor if isinstance(tensor, torch.nn.Parameter) else tensor.detach()

    def drop(self, value: Value, plain: bool = True) -> None:
        """One that was modified stays, so that the backward fails as it does with no checkpointing."""
        tensor = self.tensor
        if internals.version_of(tensor) == self.version:
            self.layout = storage.layout_of(tensor) if plain else None
            self.device = tensor.device
            self.tensor, self.value = None, value
            self.group.saved.append(weakref.ref(self))

    @internals.never_compiled
    def unpack(self) -> Tensor:
        if self.value is None:
            if internals.version_of(self.tensor) != self.version:
                raise self.modified(self.tensor)
            return self.tensor  # type: ignore[no-any-return]
        executor = current_executor(self.device) or Executor()
        if executor.group is not self.group:
            self.group.handover = None
            executor.begin(self.group, self.group.dropped())
        return executor.take(id(self), self.value, self.layout, self.by_function)

    def modified(self, tensor: Tensor) -> RecomputeError:
        shape = "" if tensor.is_nested else f" of shape {list(tensor.shape)}"
        return RecomputeError(
            f"{self.layer}: a tensor{shape} that is needed for the gradient has been modified by an inplace "
            "operation since it was saved. This fails with no checkpointing too. Make the change on a clone, "
            "or after the backward."
        )


class SavedWrapper(Saved):
    """A DTensor, or a collective's pending result. All but `unpack` see its local tensor."""

    def __init__(self, wrapper: Tensor, group: Group, layer: str) -> None:
        super().__init__(local_of(wrapper), group, layer)
        self.wrapping = Wrapping(wrapper)

    @internals.never_compiled
    def unpack(self) -> Tensor:
        if not self.wrapping.is_intact():
            raise self.modified(self.wrapping.counter)
        return self.wrapping.around(super().unpack())


unpack = operator.methodcaller("unpack")
