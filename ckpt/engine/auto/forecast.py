"""What a stack needs for a batch, from the batches that it has seen. Each answer is meant as an upper bound."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from typing import NamedTuple

from ckpt.engine.auto.head_memory import Outside

_MOST_BATCHES = 128
_SIZES_PER_DOUBLING = 2


class Batch(NamedTuple):
    kind: Hashable  # all else that decides which path the layers take, such as whether there is a mask
    shape: Sequence[int]  # of the stack's input
    other_sides: Sequence[int]  # of its other inputs, such as the encoder's output that a decoder attends to

    def growth_from(self, seen: Batch, squares: bool = True) -> float:
        """The factor for bytes. Where it has grown, attention may have grown with the square."""
        ratios = [now / max(then, 1) for now, then in zip(self.shape, seen.shape, strict=True)]
        return math.prod(ratios) * (max(1, *ratios) if squares else 1)

    def layer_growth_from(self, seen: Batch) -> float:
        """The factor for a layer's bytes, between batches of one kind. Attention also grows with what it attends to."""
        sides = zip((*self.shape, *self.other_sides), (*seen.shape, *seen.other_sides), strict=True)
        return self.growth_from(seen, squares=False) * max(1, *(now / max(then, 1) for now, then in sides))

    @property
    def place(self) -> Hashable:
        """Batches of about one size share it."""
        return self.kind, *(round(_SIZES_PER_DOUBLING * math.log2(size or 1)) for size in self.shape)


class Needs(NamedTuple):
    """Of one call of a layer, in bytes."""

    saved: float  # all that autograd saves, which is what it keeps with no policy
    work: float  # the most that it has allocated at once in its backward, with nothing kept but its arguments


class Observed(NamedTuple):
    batch: Batch
    unit: float
    outside: Outside


class Forecast:
    """A layer's needs are a fixed part, for its weights, and a multiple of the batch's *unit*.

    The unit is what the stack's first layer saves. So that layer measures each batch for the others.
    """

    def __init__(self) -> None:
        self.fixed: dict[int, Needs] = {}  # by the layers' places in the stack
        self.multiples: dict[int, Needs] = {}
        self.observed: dict[Hashable, Observed] = {}
        self.gradients: dict[int, int] = {}
        self.communicating: set[int] = set()  # their recompute has collectives, so all ranks must choose the same
        self.leanest = 0.0  # the most that a forward and its backward have needed with only the inputs kept
        # In units of a layer's input: the most that one has held, and by a batch's place what tiles take if whole.
        self.held_inputs = 1.0
        self.whole_inputs: dict[Hashable, float] = {}

    def needs(self, index: int, unit: float) -> Needs:
        """A layer that has never run is taken to be like the largest."""
        if index not in self.fixed:
            return Needs(*map(max, zip((0, 0), *(self.needs(other, unit) for other in self.fixed), strict=True)))
        fixed, multiples = self.fixed[index], self.multiples[index]
        return Needs(fixed.saved + unit * multiples.saved, fixed.work + unit * multiples.work)

    def note_layer(self, index: int, fixed: Needs, scaled: Needs, unit: float | None) -> float:
        """Returns the unit, which the forward's first recorded layer sets."""
        before = self.multiples.get(index, Needs(0, 0))
        unit = unit or max(scaled.saved / (before.saved or 1), 1)
        self.multiples[index] = Needs(max(before.saved, scaled.saved / unit), max(before.work, scaled.work / unit))
        self.fixed[index] = fixed
        return unit

    def has_seen(self, batch: Batch) -> bool:
        found = self.observed.get(batch.place)
        return found is not None and batch.layer_growth_from(found.batch) <= 1

    def note_batch(self, observed: Observed) -> None:
        place = observed.batch.place
        before = self.observed.pop(place, None)
        if before is not None:  # the loss follows only one of a step's forwards, and may take only some of its tokens
            earlier = before.outside.scaled(observed.batch.growth_from(before.batch, squares=False))
            observed = observed._replace(outside=Outside(*map(max, earlier, observed.outside)))
        self.observed[place] = observed
        if len(self.observed) > _MOST_BATCHES:
            del self.observed[next(iter(self.observed))]

    def unit(self, batch: Batch) -> float | None:
        alike = (seen for seen in self.observed.values() if seen.batch.kind == batch.kind)
        return min((seen.unit * batch.layer_growth_from(seen.batch) for seen in alike), default=None)

    def outside(self, batch: Batch) -> Outside | None:
        """A mask changes what the layers need, and not what the head does. So any batch of this rank tells."""
        alike = [seen for seen in self.observed.values() if len(seen.batch.shape) == len(batch.shape)]
        same = [seen for seen in alike if seen.batch.kind == batch.kind]
        nearest = min(same or alike, key=lambda seen: _distance(batch, seen.batch), default=None)
        if nearest is None:
            return None
        return nearest.outside.scaled(batch.growth_from(nearest.batch, squares=bool(nearest.outside.pairs)))


def _distance(batch: Batch, seen: Batch) -> float:
    """A larger batch is the better guide, since scaling it down assumes nothing."""
    growth = batch.growth_from(seen)
    return growth * 1e6 if growth > 1 else 1 / max(growth, 1e-6)
