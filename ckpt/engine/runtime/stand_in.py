"""What a snapshot holds in place of each tensor."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Iterable, Iterator, Mapping

import torch
from torch import Tensor, nn

from ckpt.compat import torch_tensors
from ckpt.engine.graph import storage
from ckpt.engine.parallel.wrappers import Wrapping, local_of
from ckpt.engine.runtime.call_node import requiring_grad
from ckpt.errors import RecomputeError
from ckpt.integrations import deepspeed
from ckpt.undo import Undo


class StandIn:
    """Holds no autograd history. Once bound to a value of the tape, it holds no activation either."""

    value: int | None = None
    wrapping: Wrapping | None = None
    data: Tensor | None = None  # of a weight
    overwritten = False

    def __init__(self, tensor: Tensor) -> None:
        self.requires_grad = tensor.requires_grad
        self.version = torch_tensors.version_of(tensor)
        self.original = weakref.ref(tensor)
        self.leaf = _is_leaf(tensor)
        self.tensor: Tensor | None = tensor if self.leaf else tensor.detach()
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, tensor.device
        local = tensor if type(tensor) is Tensor else local_of(tensor)
        self.is_parameter = self.leaf and type(tensor) is not Tensor and isinstance(tensor, nn.Parameter)
        self.layout = storage.layout_of(local) if storage.is_plain(local) else None
        if local is not tensor:
            self.wrapping = Wrapping(tensor)
        elif self.layout is not None and self.is_parameter:
            self.data = tensor.data

    def bind(self, value: int) -> None:
        self.value = value
        if not self.is_parameter:
            self.tensor = None

    def leave_to_hooks(self) -> None:
        """For a weight that they bring in. What ZeRO-3's do in a rerun is not undone, as they keep account of it."""
        assert self.tensor is not None
        self.layout, self.data = None, None if deepspeed.is_sharded(self.tensor) else self.tensor.data.new_empty(0)

    def thaw(self, contents: Mapping[int, Tensor], layer: str) -> Tensor:
        """The original itself wherever it still shows the right content, since it may carry attributes."""
        tensor = self.original() if self.tensor is None else self.tensor
        if self.value is not None and self.layout is not None:
            content = contents[self.value]
            if not (self.leaf and tensor is not None and _shows(local_of(tensor), content, self.layout)):
                tensor = storage.view_of(content, self.layout)
                tensor = self.wrapping.around(tensor) if self.wrapping else tensor
        elif tensor is None:  # never read, as the other layers' entries in a cache
            tensor = torch.zeros((), dtype=self.dtype, device=self.device).expand(self.shape)
        elif self.layout is None and torch_tensors.version_of(tensor) != self.version:
            raise RecomputeError(
                f"{layer}: a {type(tensor).__name__} of shape {list(self.shape)} was modified in place after the "
                "forward read it. Make the change after the backward."
            )
        if self.leaf and tensor is self.original() and tensor.requires_grad == self.requires_grad:
            return tensor
        if self.is_parameter and self.tensor is not None:
            return nn.Parameter(tensor.detach(), self.requires_grad)
        return requiring_grad(tensor, self.overwritten and not self.leaf) if self.requires_grad else tensor.detach()


@contextlib.contextmanager
def weights_as_they_were(stand_ins: Iterable[StandIn]) -> Iterator[None]:
    """Hooks move and cast weights by assigning `.data`: since the snapshot, and again in code that runs under it."""
    weights = [
        (item.tensor, item.data, item.tensor.data)
        for item in stand_ins
        if item.data is not None and item.tensor is not None
    ]
    with Undo() as undo:
        undo.callback(_assign, [(weight, now) for weight, _, now in weights])
        _assign([(weight, then) for weight, then, _ in weights])
        yield


def _is_leaf(tensor: Tensor) -> bool:
    try:
        return tensor.grad_fn is None
    except RuntimeError:  # one of the views that `split` made, whose base has changed since
        return False


def _assign(pairs: Iterable[tuple[Tensor, Tensor]]) -> None:
    for weight, data in pairs:
        if not _is_same(weight, data):
            weight.data = data


def _is_same(one: Tensor, other: Tensor) -> bool:
    return one.untyped_storage() is other.untyped_storage() and bool(one.storage_offset() == other.storage_offset())


def _shows(tensor: Tensor, content: Tensor, layout: storage.Layout) -> bool:
    return tensor.untyped_storage() is content.untyped_storage() and storage.layout_of(tensor) == layout
