"""Nested groups: a run of layers that keeps one input, and holds a few others at a time during its backward.

This is Griewank's binomial checkpointing. With `slots` inputs held beside the one in use, and no input rebuilt more
than `repeats` times, a run can have C(slots + repeats, slots) layers.
"""

from __future__ import annotations

import itertools
import math


def fewest_slots(length: int, repeats: int) -> int:
    return next(slots for slots in itertools.count(1) if math.comb(slots + repeats, slots) >= length)


def advances(length: int, slots: int) -> int:
    """The fewest layer forwards that it takes to reach every input of a run, from the last to the first."""
    repeats = next(repeats for repeats in itertools.count() if math.comb(slots + repeats, slots) >= length)
    return repeats * length - math.comb(slots + repeats, slots + 1)


def schedule(length: int, slots: int) -> list[int]:
    """For each layer of the run, on which of its rebuilds its input is kept. The first is never dropped."""
    rebuilds = [0] * length
    pending = [(0, length, slots)]
    while pending:
        first, count, free = pending.pop()
        if count > 1:
            step = count - 1 if free == 1 else _best_step(count, free)
            for index in range(first + 1, first + step + 1):
                rebuilds[index] += 1
            pending += [(first, step, free), (first + step, count - step, free - 1)]
    return rebuilds


def _best_step(count: int, slots: int) -> int:
    return min(range(1, count), key=lambda step: step + advances(step, slots) + advances(count - step, slots - 1))
