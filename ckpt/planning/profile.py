"""What each layer adds to a traced step: the bytes that it keeps, its own peak, and its time."""

from __future__ import annotations

import collections
import itertools
from typing import NamedTuple

from ckpt.memory.trace import Trace


class Cost(NamedTuple):
    kept: int
    peak: int  # while it runs, beside what other layers keep
    seconds: float

    def plus(self, other: Cost, times: int = 1) -> Cost:
        return Cost(
            self.kept + times * other.kept, self.peak + times * other.peak, self.seconds + times * other.seconds
        )


class Profile:
    def __init__(self, trace: Trace) -> None:
        calls = collections.Counter(mark.layer for mark, _ in trace.marks if mark.event == "enter")
        self.order = list(calls)  # the layers that ran, by their first call
        place = {layer: index for index, layer in enumerate(self.order)}
        kept = {layer: sum(block.nbytes for block in trace.kept.get(layer, ())) for layer in calls}
        peaks: dict[int, int] = dict.fromkeys(calls, 0)
        seconds: dict[int, float] = dict.fromkeys(calls, 0.0)
        self.forward_seconds: dict[int, float] = dict.fromkeys(calls, 0.0)
        self.between = [0] * (len(calls) + 1)

        held: dict[int, int] = collections.defaultdict(int)
        total = reached = 0
        spans = itertools.pairwise(tick for _, tick in trace.marks)
        for ((event, layer), _, peak), (start, end) in zip(trace.course.stretches, spans, strict=True):
            if event == "optimizer":
                total = reached = 0
            elif event in ("exit", "backward"):
                change = kept[layer] // calls[layer] * (1 if event == "exit" else -1)
                held[layer] += change
                total += change
                reached = place[layer] + (event == "exit")
            if event in ("enter", "backward"):
                peaks[layer] = max(peaks[layer], peak - total + held[layer])
                seconds[layer] += (time := sum(trace.ledger.seconds[start:end]))
                self.forward_seconds[layer] += time * (event == "enter")
            else:
                self.between[reached] = max(self.between[reached], peak - total)
        self.costs = {layer: Cost(kept[layer], peaks[layer], seconds[layer]) for layer in calls}
        self.follows = _followers(trace)


def _followers(trace: Trace) -> set[int]:
    """The layers whose input is, on every call, what the layer before them made."""
    entries = [(mark.layer, tick) for mark, tick in trace.marks if mark.event == "enter"]
    exits = [tick for mark, tick in trace.marks if mark.event == "exit"]
    strays = {layer for layer, _ in entries[:1]}
    for (before, start), end, (layer, _), block in zip(entries, exits, entries[1:], trace.inputs[1:], strict=False):
        if before != layer - 1 or block is None or not start < block.born < end:
            strays.add(layer)
    return {layer for layer, _ in entries} - strays
