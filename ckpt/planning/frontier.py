"""The choices for one layer that no other beats in both bytes kept and time.

A minimum cut finds the best choice for a price of bytes in seconds, so a sweep of prices finds the convex hull. That
leaves gaps: matmuls on inputs of one width cost the same per byte, and all flip at one price. A local search from the
hull's points fills them.
"""

from __future__ import annotations

import bisect
import heapq
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from ckpt.engine.partition import cut
from ckpt.planning.layer_graph import LayerGraph, members

# Bounds on the work, in operators visited, so that a layer with hundreds of experts is still quick.
_CUT_WORK, _SEARCH_WORK = 4_000, 3_000_000
# Choices that differ by less than this share of the saved bytes count as one.
_RESOLUTION = 1 / 512


class Point(NamedTuple):
    nbytes: int
    seconds: float
    kept: int


def frontier(graph: LayerGraph) -> list[Point]:
    """From keeping nothing to keeping all that is saved."""
    hull = _hull(graph)
    archive = _Archive(max(int(hull[-1].nbytes * _RESOLUTION), 1))
    pending = [point for point in hull if archive.admit(point)]
    work = _SEARCH_WORK // max(len(graph.operators), 1)
    seen = {point.kept for point in hull}
    later: list[Point] = []  # swaps are many, so they wait until no single change helps
    while (pending or later) and work > 0:
        swaps = not pending
        origin = (pending or later).pop(0)
        if not archive.has(origin):
            continue
        later += [] if swaps else [origin]
        for kept in _neighbours(graph, origin.kept, swaps):
            work -= 1
            kept, seconds = graph.price(kept)
            if kept not in seen:
                seen.add(kept)
                if archive.admit(point := Point(graph.bytes_of(kept), seconds, kept)):
                    pending.append(point)
            if work <= 0:
                break
    return _undominated([hull[0], *archive.points, hull[-1]])


def spread(points: Sequence[Point], count: int) -> list[Point]:
    """At most `count` of a frontier's points, with both ends. Those go first whose loss is least felt."""
    chosen = list(points)
    while len(chosen) > max(count, 2):
        losses = [
            (before.seconds - point.seconds) * (after.nbytes - point.nbytes)
            for before, point, after in zip(chosen, chosen[1:], chosen[2:], strict=False)
        ]
        del chosen[1 + losses.index(min(losses))]
    return chosen


def _point(graph: LayerGraph, kept: int) -> Point:
    kept, seconds = graph.price(kept)
    return Point(graph.bytes_of(kept), seconds, kept)


def _hull(graph: LayerGraph) -> list[Point]:
    """Each cut is at the price where two known neighbours tie. The widest gap goes first."""
    points = {_point(graph, 0), _point(graph, graph.saved)}
    gaps = [(0.0, min(points), max(points))]
    for _ in range(max(_CUT_WORK // max(len(graph.operators), 1), 4)):
        if not gaps:
            break
        _, lean, quick = heapq.heappop(gaps)
        if lean.nbytes < quick.nbytes and lean.seconds > quick.seconds:
            point = _point(graph, _cut(graph, (lean.seconds - quick.seconds) / (quick.nbytes - lean.nbytes)))
            if lean.nbytes < point.nbytes < quick.nbytes:
                points.add(point)
                for one, other in ((lean, point), (point, quick)):
                    heapq.heappush(gaps, ((one.nbytes - other.nbytes) * (one.seconds - other.seconds), one, other))
    return sorted(points)


def _cut(graph: LayerGraph, seconds_per_byte: float) -> int:
    steps = [
        cut.Edge([*members(reads)], [*members(makes)], round(16 * seconds / seconds_per_byte))
        for reads, makes, seconds, _ in graph.operators
    ]
    prices = {value: 16 * size for value, size in enumerate(graph.sizes)}
    return sum(1 << value for value in cut.minimum_cut(members(graph.saved), steps, prices))


def _neighbours(graph: LayerGraph, kept: int, swaps: bool) -> Iterator[int]:
    values = [1 << index for index in sorted(range(len(graph.sizes)), key=lambda index: -graph.sizes[index])]
    # Once a node runs, its other products come free, so they are also tried together.
    values += [operator.makes for operator in graph.operators if operator.makes.bit_count() > 1]
    if not swaps:
        return (kept ^ value for value in values)
    return (kept ^ one ^ other for one, other in itertools.combinations(values, 2) if kept & (one | other))


class _Archive:
    """The quickest point for each step of bytes, if no leaner one is as quick."""

    def __init__(self, step: int) -> None:
        self.step = step
        self.points: list[Point] = []

    def has(self, point: Point) -> bool:
        index = bisect.bisect_left(self.points, point)
        return self.points[index : index + 1] == [point]

    def admit(self, point: Point) -> bool:
        points, cell = self.points, point.nbytes // self.step
        end = bisect.bisect_right(points, cell, key=lambda other: other.nbytes // self.step)
        if end and (points[end - 1].seconds, points[end - 1].nbytes) <= (point.seconds, point.nbytes):
            return False
        start = end - bool(end and points[end - 1].nbytes // self.step == cell)
        while end < len(points) and points[end].seconds >= point.seconds:
            end += 1
        points[start:end] = [point]
        return True


def _undominated(points: Sequence[Point]) -> list[Point]:
    result: list[Point] = []
    for point in sorted(points):
        if not result or point.seconds < result[-1].seconds:
            result.append(point)
    return result
