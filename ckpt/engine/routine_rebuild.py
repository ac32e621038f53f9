"""Rebuilding by a routine. It runs and frees just what `Executor` would, from lists that were worked out once."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ckpt.compat import internals
from ckpt.engine.graph import storage
from ckpt.engine.graph.storage import Layout
from ckpt.engine.graph.values import Value
from ckpt.engine.routine import Operator, Routine
from ckpt.engine.runtime import executor
from ckpt.engine.runtime.outer_modes import OwnMode, Unwatched
from ckpt.engine.runtime.randomness import Draw
from ckpt.engine.runtime.residual import Residual
from ckpt.engine.runtime.saved import Group, Saved
from ckpt.engine.runtime.settings import Settings

_IN_ROUTINE = Value(0)


class RoutineGroup(Group):
    __slots__ = ("draws", "routine")

    def __init__(self, routine: Routine) -> None:
        super().__init__()
        self.routine = routine
        self.draws = [Draw(info, generator) for info, generator in routine.draws]


class RoutineSaved(Saved):
    """Once dropped it holds the keeps that it is rebuilt from, so that each goes with its last reader."""

    __slots__ = ("index", "keeps")
    group: RoutineGroup

    def __init__(self, tensor: Tensor, group: RoutineGroup, layer: str, settings: Settings) -> None:
        self.version = internals.counter_of(tensor)
        self.group, self.layer, self.settings = group, layer, settings
        self.tensor = tensor.detach() if type(tensor) is Tensor else tensor
        self.layout = self.value = None

    def drop_for(self, index: int, layout: Layout | None, keeps: dict[int, Residual]) -> None:
        self.index, self.layout, self.device = index, layout, self.tensor.device
        self.keeps = {kept: keeps[kept] for kept in self.group.routine.needs[index][1]}
        self.tensor, self.value = storage.hollow(self.tensor), _IN_ROUTINE

    @internals.never_compiled
    def unpack(self) -> Tensor:
        if internals.counter_of(self.tensor) != self.version:
            raise self.modified()
        if self.value is None or self.layout is None:
            return self.tensor
        if self.index in self.keeps:
            tensor = self.keeps[self.index].fetch()
        else:
            tensor = self._replay().take(self)
            if self.layout == self.group.routine.geometries[self.index]:
                return tensor
        if not internals.count_modes():
            return storage.view_of(tensor, self.layout)
        with Unwatched():
            return storage.view_of(tensor, self.layout)

    def _replay(self) -> _Replay:
        workspace = executor.current_workspace(internals.current_stream(self.device))
        if workspace is not None and workspace.owner is not self.group:
            workspace.begin(self.group, ())
            workspace.replay = _Replay(self.group)
        # Outside a backward, or read again as a custom Function may, it is rebuilt on its own.
        shared: _Replay | None = None if workspace is None else workspace.replay
        return _Replay(self.group) if shared is None or id(self) in shared.readers else shared


class _Replay:
    __slots__ = ("done", "draws", "readers", "routine", "tensors", "uses")

    def __init__(self, group: RoutineGroup) -> None:
        self.routine, self.draws = group.routine, group.draws
        self.uses = group.routine.uses.copy()
        self.tensors: dict[int, Tensor] = {}
        self.readers: set[int] = set()
        self.done = 0

    def take(self, saved: RoutineSaved) -> Tensor:
        index = saved.index
        self.readers.add(id(saved))
        if missing := self.routine.needs[index][0] & ~self.done:
            if internals.count_modes() or saved.settings.values != Settings().values:
                with Unwatched() as modes, saved.settings.restored():
                    self._run_all(missing, saved.keeps, [mode for mode in modes if not isinstance(mode, OwnMode)])
            else:
                self._run_all(missing, saved.keeps, ())
        self.uses[index] -= 1
        return self.tensors[index] if self.uses[index] else self.tensors.pop(index)

    def _run_all(self, missing: int, keeps: dict[int, Residual], watchers: Sequence[Any]) -> None:
        operators = self.routine.operators
        with internals.kernels_only():
            while missing:
                lowest = missing & -missing
                self._run(operators[lowest.bit_length() - 1], keeps, watchers)
                missing ^= lowest
                self.done |= lowest

    def _run(self, operator: Operator, keeps: dict[int, Residual], watchers: Sequence[Any]) -> None:
        node, inputs, reads, _, outputs, _ = operator
        tensors, uses = self.tensors, self.uses
        if reads is None or watchers:
            results = self._run_with_care(operator, keeps, watchers)
        else:
            args = node.args.copy()
            for at, index, layout in reads:
                if layout is None:
                    args[at] = tensors[index]
                else:
                    args[at] = storage.view_of(keeps[index].fetch() if index in keeps else tensors[index], layout)
            result = node.info.call(*args, **node.kwargs)
            results = (result,) if type(result) is Tensor else list(storage.tensors_in(result))
        for index in inputs:
            uses[index] -= 1
            if not uses[index]:
                tensors.pop(index, None)
        for position, index in outputs:
            tensors[index] = tensor = results[position]
            if (expected := self.routine.geometries[index]) is not None and tensor.stride() != expected[2]:
                raise node.mismatch("another layout")

    def _run_with_care(
        self, operator: Operator, keeps: dict[int, Residual], watchers: Sequence[Any]
    ) -> Sequence[Tensor]:
        node, inputs, _, overwrites, _, draw = operator
        contents: list[Any] = [
            (keeps[index].fetch(), None) if index in keeps else (self.tensors[index], self.routine.geometries[index])
            for index in inputs
        ]
        for at in overwrites:
            index = inputs[at]
            if index in keeps or self.routine.is_saved[index] or self.uses[index] > inputs.count(index):  # rule 3
                contents[at] = storage.copy_storage(contents[at][0]), None
        return node.run_with(contents, None if draw is None else self.draws[draw], watchers)
