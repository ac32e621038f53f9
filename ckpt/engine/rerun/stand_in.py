"""What a rerun's snapshot holds in place of each tensor."""

from __future__ import annotations

import weakref
from typing import Any

import torch
from torch import Tensor, nn

from ckpt.compat import internals
from ckpt.engine.capture.slots import Slot, Slots
from ckpt.engine.graph import storage
from ckpt.engine.graph.values import Content, Read, Value
from ckpt.engine.parallel.wrappers import Wrapping, local_of
from ckpt.errors import RecomputeError


class StandIn:
    """Holds no graph, and no data that the rerun gets from elsewhere."""

    def __init__(self, tensor: Tensor) -> None:
        self.requires_grad = tensor.requires_grad
        self.version = internals.version_of(tensor)
        self.original = weakref.ref(tensor)
        self.leaf = tensor.grad_fn is None
        self.tensor: Tensor | None = tensor if self.leaf else tensor.detach()
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, tensor.device
        local = local_of(tensor)
        self.layout = storage.layout_of(local) if storage.is_plain(local) else None
        self.wrapping = None if local is tensor else Wrapping(tensor)
        self.read: Read | None = None
        self.overwritten = False

    def bind(self, slots: Slots, sources: dict[Slot, Value]) -> None:
        assert self.tensor is not None
        if self.layout is None:
            return
        slot = slots.find(local_of(self.tensor))
        self.overwritten = slot is not None and slot.overwritten
        if slot is not None and slot.argument:
            self.read, self.tensor = Read(sources[slot], self.layout), None
        elif slot is None and not self.leaf:  # never read, as the other layers' entries in a cache
            self.tensor = None

    def thaw(self, contents: dict[Value, Content], layer: str) -> Tensor:
        tensor = self.read.open(contents) if self.read else self.tensor
        if self.read and self.wrapping and tensor is not None:
            tensor = self.wrapping.around(tensor)
        if tensor is None:
            tensor = self.original()
        if tensor is None:
            tensor = torch.zeros((), dtype=self.dtype, device=self.device).expand(self.shape)
        if self.layout is None and internals.version_of(tensor) != self.version:
            raise RecomputeError(
                f"{layer}: a {type(tensor).__name__} of shape {list(self.shape)} was modified in place after the "
                "forward read it. Make the change after the backward."
            )
        if tensor is self.tensor and self.leaf and tensor.requires_grad == self.requires_grad:
            return tensor
        if isinstance(tensor, nn.Parameter):
            return nn.Parameter(tensor.detach(), self.requires_grad)
        if self.requires_grad and self.overwritten and not self.leaf:
            return _NotALeaf.apply(tensor.detach(), torch.empty(0, requires_grad=True))  # type: ignore[no-any-return,no-untyped-call]
        return tensor.detach().requires_grad_(self.requires_grad)


class _NotALeaf(torch.autograd.Function):
    """Autograd refuses an in-place write to a leaf, and a clone would change the tensor's layout."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, anchor: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        return tensor
