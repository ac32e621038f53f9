"""Finding the tensors that a real step reads, whoever owns them: a teacher's weights, a table, the batch."""

from __future__ import annotations

import weakref
from typing import Any

import torch

from ckpt.compat import torch_modes, torch_tensors
from ckpt.engine.graph.op_info import OP_INFO
from ckpt.engine.graph.storage import is_plain, tensors_in
from ckpt.engine.parallel.wrappers import any_wrapper


class Reads(torch_modes.Mode):
    """A dispatch mode that only watches. It keeps nothing alive."""

    def __init__(self) -> None:
        self.storages: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()

    def __enter__(self) -> Reads:
        torch_modes.push_mode(self)
        return self

    def __exit__(self, *error: object) -> None:
        torch_modes.pop_mode()

    @torch_modes.never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any_wrapper(types):  # its local operators come here next
            return NotImplemented
        with torch_modes.no_torch_function():
            tensors = (inner for tensor in tensors_in([args, kwargs]) for inner in torch_tensors.inner_tensors(tensor))
            self.storages.update(tensor.untyped_storage() for tensor in tensors if is_plain(tensor))
            return OP_INFO[op].call(*args, **kwargs or {})
