"""Filling in an allocation log for the layers that `layer_skipping.py` has skipped, which explains sample and twin.

In each forward or backward the log has the sample's ticks next to the twin's, and copies of the sample's go between.
If a block of the sample and the matching block of the twin are freed at the same tick, so are all their copies. If they
are freed one layer's ticks apart, each copy is freed that much after the one before.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterator
from typing import NamedTuple, cast

from ckpt.memory.timeline import Mark
from ckpt.simulation.allocation_log import NEVER, AllocationLog, Block


class LayersDiffer(Exception):
    """The skipped layers might not have done what the sample did."""


class Gap(NamedTuple):
    sample: int  # its first layer
    period: int  # the layers in the sample, in each copy and in the twin
    count: int  # type: ignore[assignment]

    @property
    def twin(self) -> int:
        return self.sample + self.period * (self.count + 1)

    def skipped(self) -> Iterator[tuple[int, int]]:
        """The index of each skipped layer, with that of the matching layer in the sample."""
        return (
            (at, self.sample + (at - self.sample) % self.period) for at in range(self.sample + self.period, self.twin)
        )


class _Pass(NamedTuple):
    """A forward or backward, as the ticks at which the sample and the twin begin. A backward has the twin first."""

    sample: int
    twin: int

    @property
    def step(self) -> int:
        return self.twin - self.sample

    @property
    def seam(self) -> int:
        return max(self)


def splice(
    log: AllocationLog,
    gap: Gap,
    inputs: list[Block | None],
    saved_for: dict[Block | None, str],
    read_outside: set[Block],
) -> None:
    """`inputs` has the input of each layer that ran in the last step. It and `saved_for` are filled in too."""
    log.settle_reuses()
    marks = cast(list[tuple[Mark, int]], log.marks)
    passes = _passes(marks, gap)
    seams = [each.seam for each in passes]
    added = [gap.count * sum(abs(each.step) for each in passes[:done]) for done in range(len(passes) + 1)]

    def moved(tick: int) -> int:
        return tick if tick == NEVER else tick + added[bisect.bisect_right(seams, tick)]

    def in_copy(each: _Pass, tick: int, number: int) -> int:
        """The tick in copy `number` that corresponds to a tick in or near the sample. The sample is copy 0."""
        return moved(each.sample) + tick - each.sample + number * each.step

    pairs = [(each, *pair) for each in passes for pair in _pairs(log, each, passes)]
    if any(sample in read_outside for _, sample, _, _ in pairs):  # an auxiliary loss would lack the skipped layers'
        raise LayersDiffer
    rows: dict[Block | None, list[Block]] = {}  # from the sample's block to the twin's
    ticks = [(born, ends, sample.born, sample.died) for born, sample, _, ends in pairs]
    for block in log.blocks:
        block.born, block.died = moved(block.born), moved(block.died)
    for (_, sample, twin, _), (born, ends, first, last) in zip(pairs, ticks, strict=True):
        rows[sample] = rows[twin] = row = [sample, *(sample.copy() for _ in range(gap.count)), twin]
        for number, block in enumerate(row):
            block.born = in_copy(born, first, number)
            block.died = moved(last) if ends is None else in_copy(ends, last, number)
        log.blocks += row[1:-1]
        saved_for.update(dict.fromkeys(row[1:-1], saved_for[sample]) if sample in saved_for else {})

    _splice_inputs(marks, gap, inputs, rows)
    copies = [
        (Mark(mark.event, mark.layer + number * gap.period), in_copy(each, tick, number))
        for each in passes
        for mark, tick in marks
        if 0 <= tick - each.sample < abs(each.step)
        for number in range(1, gap.count + 1)
    ]
    log.marks = sorted([*((mark, moved(tick)) for mark, tick in marks), *copies], key=lambda entry: entry[1])
    for each in reversed(passes):
        for series in (log.seconds, log.flops):
            series[each.seam : each.seam] = series[each.sample : each.sample + abs(each.step)] * gap.count  # type: ignore[assignment]
    log.tick += added[-1]


def _passes(marks: list[tuple[Mark, int]], gap: Gap) -> list[_Pass]:
    """The first forward, the second, and its backward."""
    found = []
    for event, shift, times in (("enter", 0, 2), ("backward", gap.period - 1, 1)):
        beyond = gap.twin + gap.period if event == "enter" else gap.sample - 1
        starts = [
            [tick for mark, tick in marks if mark == (event, layer)]
            for layer in (gap.sample + shift, gap.twin + shift, beyond)
        ]
        if any(len(ticks) != times for ticks in starts):
            raise LayersDiffer
        for sample, twin, end in zip(*starts, strict=True):
            if end - max(sample, twin) != abs(twin - sample):
                raise LayersDiffer
            found.append(_Pass(sample, twin))
    return found


def _pairs(log: AllocationLog, born: _Pass, passes: list[_Pass]) -> Iterator[tuple[Block, Block, _Pass | None]]:
    """Each block of the sample, the matching one of the twin, and the pass that frees them a layer apart, if any."""
    length = abs(born.step)
    samples, twins = ([block for block in log.blocks if 0 <= block.born - start < length] for start in born)
    if len(samples) != len(twins):
        raise LayersDiffer
    for sample, twin in zip(samples, twins, strict=True):
        is_alike = (sample.nbytes, sample.op, sample.role) == (twin.nbytes, twin.op, twin.role)
        if not is_alike or sample.born + born.step != twin.born:
            raise LayersDiffer
        near = (each for each in passes if abs(sample.died - each.sample) <= 2 * abs(each.step))
        ends = next((each for each in near if twin.died - sample.died == each.step), None)
        if ends is None and sample.died != twin.died:
            raise LayersDiffer
        yield sample, twin, ends


def _splice_inputs(
    marks: list[tuple[Mark, int]], gap: Gap, inputs: list[Block | None], rows: dict[Block | None, list[Block]]
) -> None:
    entered = [mark.layer for mark, _ in marks if mark.event == "enter"][-len(inputs) :]
    at = entered.index(gap.twin)
    given = inputs[at : at + gap.period]
    if not all(block in rows for block in given):
        raise LayersDiffer
    # The twin's first input was made by the sample, and stands for what the last copy makes.
    made_before = [block is rows[block][0] for block in given]
    inputs[at : at + gap.period] = [
        rows[block][number - earlier]
        for number in range(1, gap.count + 2)
        for block, earlier in zip(given, made_before, strict=True)
    ]
