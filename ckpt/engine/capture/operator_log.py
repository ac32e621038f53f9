"""The dispatch mode around one call: which operators it runs, and which storages they read, make and write to."""

from __future__ import annotations

import collections
from collections.abc import Callable, Sequence, Sized
from typing import Any, NamedTuple
from weakref import ref

from torch import Tensor

from ckpt.compat import torch_modes
from ckpt.engine.graph import storage
from ckpt.engine.graph.op_info import OP_INFO, Kind, OpInfo, argument, draws, written_places
from ckpt.engine.graph.opaque import SUBCLASS, UNREPEATABLE_DRAW, Opaque
from ckpt.engine.runtime import outer_modes

_NONE: frozenset[int] = frozenset()


class Entry(NamedTuple):
    info: OpInfo
    inputs: list[Any]  # storages
    operands: list[frozenset[int]]  # of a matmul, each as the call's tensors that it is made from
    saves_before: int
    argument: int | None  # which of the call's tensors its first argument is, if any


class OperatorLog(outer_modes.OwnMode):
    """`tensors` are the call's. It holds no tensor that the call makes."""

    def __init__(
        self,
        tensors: Sequence[Tensor],
        saves: Sized,
        watchers: Sequence[Any] = (),
        before_write: Callable[[int, OpInfo], None] | None = None,
    ) -> None:
        self.tensors, self.saves, self.watchers, self.before_write = tensors, saves, watchers, before_write
        self.entries: list[Entry] = []
        self.given: dict[Any, list[int]] = collections.defaultdict(list)
        for index, tensor in enumerate(tensors):
            self.given[ref(tensor.untyped_storage())].append(index)
        self.sources = {key: frozenset(indices) for key, indices in self.given.items()}  # what each is made from
        self.origins: dict[Any, tuple[int, int]] = {}  # the entry that last wrote it, and as which of its results
        self.written: set[int] = set()
        self.reshaped: set[int] = set()
        self.drew = self.altered = False
        self.opaque: Opaque | None = None

    def around(self, function: Callable[..., Any]) -> Callable[..., Any]:
        def call(*args: Any, **kwargs: Any) -> Any:
            torch_modes.push_mode(self)
            try:
                return function(*args, **kwargs)
            finally:
                torch_modes.pop_mode()

        return call

    def explains(self, tensor: Tensor) -> bool:
        return ref(tensor.untyped_storage()) in self.origins

    @torch_modes.never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        info, kwargs = OP_INFO[op], kwargs or {}
        with torch_modes.no_torch_function():
            if info.kind is Kind.VIEW:
                self._storages(result := self._call(info, args, kwargs))
                return result
            if info.kind is Kind.RESHAPE_IN_PLACE:
                self._note_writes(args[:1], info, self.reshaped)
                return self._call(info, args, kwargs)
            targets = [argument(place, args, kwargs) for place in written_places(info, args, kwargs)]
            self._note_writes(targets, info, self.written)
            inputs = self._storages([args[info.reads_shape_only :], kwargs])
            operands = [self.sources.get(key, _NONE) for key in inputs[-2:]] if info.kind is Kind.MATMUL else []
            first = next((index for index, tensor in enumerate(self.tensors) if args and tensor is args[0]), None)
            self.entries.append(Entry(info, inputs, operands, len(self.saves), first))
            if info.own_dropout is not None and argument(info.own_dropout, args, kwargs):
                self.opaque = self.opaque or UNREPEATABLE_DRAW
            self.drew = self.drew or draws(info, args, kwargs)
            result = self._call(info, args, kwargs)
            sources = _NONE.union(*(self.sources.get(key, _NONE) for key in inputs))
            for position, key in reversed(list(enumerate(self._storages([result, targets])))):
                self.origins[key] = len(self.entries) - 1, position
                self.sources[key] = _NONE if info.masks and position else sources
            return result

    def _call(self, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        if not self.watchers:
            return info.call(*args, **kwargs)
        result, altered = outer_modes.call_through(self.watchers, info, args, kwargs)
        self.altered = self.altered or (altered and info.kind is not Kind.VIEW)
        return result

    def _storages(self, item: Any) -> list[Any]:
        tensors = storage.tensors_in(item)
        if not all(map(storage.is_plain, tensors)):
            self.opaque = SUBCLASS
        return [ref(tensor.untyped_storage()) for tensor in tensors if storage.is_plain(tensor)]

    def _note_writes(self, targets: Any, info: OpInfo, noted: set[int]) -> None:
        for key in self._storages(targets):
            if key not in self.given and key not in self.origins and noted is self.written:
                self.opaque = self.opaque or Opaque("a call writes to a tensor that it is not given")
            for index in self.given.get(key, ()):
                if index not in noted and self.before_write is not None:
                    self.before_write(index, info)
                noted.add(index)
