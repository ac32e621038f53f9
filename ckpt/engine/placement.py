"""From a finished tape to its schedule: which values keep their residuals, and which are left to be recomputed.

On a steady call this is one look into the cache. A call that is `solving` first has its partitioner choose on a graph,
and one with an untried custom Function may have to take that Function's results back and look again.
"""

from __future__ import annotations

import operator
from collections.abc import Collection, Iterable, Sequence

from ckpt.engine.capture import determinism_check
from ckpt.engine.capture.recording import Recording
from ckpt.engine.capture.storages import Slot
from ckpt.engine.graph import storage
from ckpt.engine.runtime.saved import Saved
from ckpt.engine.runtime.tape_graph import graph_of
from ckpt.engine.schedule.schedule import Schedule, ScheduleCache

_VALUE_OF = operator.attrgetter("slot.value")
_FEW_INDICES = 4096  # bytes; keeping them is no reason for a rerun


class Placer:
    was_cached = True  # every schedule that it has asked for

    def __init__(self, recording: Recording, cache: ScheduleCache, handles: Sequence[Saved]) -> None:
        """`handles` are those of the activations that autograd saved."""
        self.recording, self.tape, self.cache = recording, recording.tape, cache
        self.saved = dict(zip(map(_VALUE_OF, handles), handles))  # noqa: B905 (a keyword doubles its cost)

    def place(self, kept_outputs: Iterable[Slot], passed_on: Iterable[Slot]) -> Schedule:
        """The first are kept if autograd saved them. The others are offered to the next layer of a group."""
        recording, tape, partitioner = self.recording, self.tape, self.recording.partitioner
        wanted = [*self.saved, *recording.dropped, *recording.read_later, *(slot.value for slot in passed_on)]
        if recording.storages.in_doubt:
            determinism_check.settle_doubts(recording)
        for slot in kept_outputs:
            if slot.value in self.saved and not slot.argument and self._hold(slot.value):
                tape.forget_maker(slot.value)
                tape.names.pop(slot.value, None)
        if partitioner.solving:
            self._solve(self.look_up(wanted).lost if recording.evicted else ())
        for value in self.saved if partitioner.places_saved else ():
            site = tape.sites.get(tape.maker_of(value) or 0)
            if site and partitioner.keeps_saved(site, tape.names.get(value)) and self._hold(value):
                tape.temporary.discard(value)
        schedule = self.look_up(wanted)
        while recording.has_untried and determinism_check.try_out(recording, schedule):
            schedule = self.look_up(wanted)
        return schedule

    def look_up(self, wanted: Iterable[int]) -> Schedule:
        tape = self.tape
        holdable = filter(self._can_hold, self.saved) if tape.has_lost else ()
        schedule, was_cached = self.cache.get(tape.structure(wanted, holdable))
        self.was_cached = self.was_cached and was_cached
        for value in schedule.to_hold:
            self._hold(value)
            tape.temporary.add(value)  # a later schedule of this call may not need it
        return schedule

    def waste(self, schedule: Schedule) -> str | None:
        """Why this schedule keeps an activation that the policy would drop, and that a rerun could make."""
        tape = self.tape
        for value in sorted(schedule.needed - schedule.recomputable):
            residual = tape.residuals.get(value)
            is_lost = value in schedule.lost and (residual is None or value in tape.temporary)
            is_few = residual and not residual.tensor.is_floating_point() and tape.sizes[value] <= _FEW_INDICES
            if is_few or (residual and residual.resident):
                continue
            if (why := tape.opaque.get(value)) and why.rerun_helps:
                return why.reason
            if is_lost:
                return self.recording.storages.rerun_reason
        return None

    def _solve(self, lost: Collection[int]) -> None:
        graph = graph_of(self.tape, lost=lost)
        if (chosen := self.recording.partitioner.solve(graph, graph.values_at(self.saved))) is None:
            return
        for value in (value for value in graph.values if value.node is not None):
            if value in chosen and self._hold(value.index):
                self.tape.temporary.discard(value.index)
            elif value.held:
                self.tape.temporary.add(value.index)

    def _can_hold(self, value: int) -> bool:
        """The nodes that read a value take its own tensor. Autograd may have saved only a view of that."""
        return value in self.tape.layouts or self.saved[value].slot.own() is not None

    def _hold(self, value: int) -> bool:
        """Give a value that autograd saved a residual, unless it has one."""
        if value not in self.tape.residuals:
            if value in self.tape.earlier_outputs or not self._can_hold(value):
                return False
            handle, layout = self.saved[value], self.tape.layouts.get(value)
            own = storage.view_of(handle.tensor.detach(), layout) if layout else handle.slot.own()
            self.recording.storages.hold(value, own)
        return True
