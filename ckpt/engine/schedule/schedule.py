"""From the structure of a tape to what its layer keeps, and the cache of those answers.

A `Schedule` is a function of its `Structure` and of nothing else. It names tape entries by their numbers, and each call
supplies its own functions, arguments and tensors for them. So two calls with the same flow of data can share one
whatever their shapes, dtypes and flags, and no difference between them can make it wrong.
"""

from __future__ import annotations

import operator
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from ckpt.engine.schedule.requests import Dataflow, Entry, Requests

_MOST_SCHEDULES = 64  # for a stack; a transformer needs two or three


class Structure(NamedTuple):
    """The key of the cache. `runtime/tape.py` explains the first three fields."""

    entries: tuple[Entry, ...]
    parts: tuple[int, ...]
    other_makers: tuple[tuple[int, int | None], ...]
    held: tuple[int, ...]  # the values that have a residual
    from_earlier_layers: tuple[int, ...]  # inputs that the layers before can recompute
    holdable: tuple[int, ...]  # those that can still get a residual, should it turn out that nothing can make them
    wanted: frozenset[int]  # by autograd or by the next layer
    droppable: bool  # a held value may lose its residual later, so what it is made from is kept too


class Schedule:
    def __init__(self, structure: Structure) -> None:
        entries, held, earlier = structure.entries, set(structure.held), frozenset(structure.from_earlier_layers)
        # For each value, the node that can make it again.
        self.makers = makers = [index if isinstance(entry, tuple) else entry for index, entry in enumerate(entries)]
        self.flow = Dataflow(entries, makers, _wholes(structure), earlier)  # type: ignore[arg-type]
        for value, maker in structure.other_makers:
            makers[value] = maker
        for value in () if structure.droppable else held:
            makers[value] = None
        self.lost = self._cut_off_lost(held, set(structure.holdable))
        self.needed = self._needed_for(structure.wanted)
        self.kept = tuple(sorted(held & self.needed))
        self.to_hold = tuple(value for value in self.kept if value not in structure.held)
        self.recomputable = frozenset(value for value in self.needed if makers[value] is not None) | earlier
        self.missing = self.needed - self.recomputable - held
        self.read = frozenset(value for entry in entries if type(entry) is tuple for value in entry)
        nodes = {makers[value] for value in self.needed}
        self.unused_nodes = tuple(i for i, entry in enumerate(entries) if type(entry) is tuple and i not in nodes)
        self.sources_of = self._sources([*self.kept, *(earlier & self.needed)], nodes)
        self.requests = Requests(self.flow)

    def _cut_off_lost(self, held: set[int], holdable: set[int]) -> frozenset[int]:
        """The values that cannot be made again, as an input of their node is gone. They are held where they can be."""
        flow, lost = self.flow, set()
        for value, maker in enumerate(flow.makers):
            inputs = () if maker is None else flow.inputs[maker]
            if not all(flow.makers[v] is not None or v in held or v in flow.from_earlier_layers for v in inputs):
                flow.makers[value] = None
                lost.add(value)
            if flow.makers[value] is None and value in holdable:
                held.add(value)
        return frozenset(lost)

    def _needed_for(self, wanted: frozenset[int]) -> frozenset[int]:
        needed, pending = set(), list(wanted)
        while pending:
            if (value := pending.pop()) not in needed:
                needed.add(value)
                if (maker := self.flow.makers[value]) is not None:
                    pending += self.flow.inputs[maker]
        return frozenset(needed)

    def _sources(self, sources: list[int], nodes: set[Any]) -> dict[int, Callable[[Mapping[int, Any]], Any]]:
        """For each needed value, a function that picks the residuals that it is recomputed from out of all of them.

        A dropped tensor holds those, so each residual is freed when autograd lets go of the last one that needs it.
        """
        flow = self.flow
        bits = dict.fromkeys(self.needed, 0) | {value: 1 << index for index, value in enumerate(sources)}
        for value in sorted(self.needed):
            node = flow.makers[value]
            while node is not None and node in nodes:  # the backward may run the whole call in place of a part
                for source in flow.inputs[node]:
                    bits[value] |= bits[source]
                node = flow.wholes.get(node)
        getters: dict[int, Callable[[Mapping[int, Any]], Any]] = {0: lambda residuals: None}
        for chosen in set(bits.values()) - {0}:
            getters[chosen] = operator.itemgetter(*(v for index, v in enumerate(sources) if chosen >> index & 1))
        return {value: getters[chosen] for value, chosen in bits.items()}


def _wholes(structure: Structure) -> dict[int, int]:
    """The node after a part is the next larger part of the same call."""
    entries = structure.entries
    return {
        part: next(index for index in range(part + 1, len(entries)) if type(entries[index]) is tuple)
        for part in structure.parts
    }


class ScheduleCache:
    """The layers of a stack share one. When it is full, the schedule that was used longest ago goes."""

    def __init__(self) -> None:
        self._schedules: dict[Structure, Schedule] = {}

    def __len__(self) -> int:
        return len(self._schedules)

    def get(self, structure: Structure) -> tuple[Schedule, bool]:
        """With whether it was there."""
        schedules = self._schedules
        known = schedules.pop(structure, None)
        schedules[structure] = schedule = known or Schedule(structure)
        if len(schedules) > _MOST_SCHEDULES:
            schedules.pop(next(iter(list(schedules))), None)  # from a copy, as another thread may be adding one
        return schedule, known is not None
