"""What a step needs between a stack's last layer and that layer's backward: for the head, the loss, a teacher.

An accelerator's allocator is asked (see `head_meter.py`). A CPU has no counters, so there the need is worked out from
the autograd graph (see `head_memory.py`). The graph also says what stays allocated while a second forward runs.
"""

from __future__ import annotations

from collections.abc import Hashable
from typing import NamedTuple

from ckpt.engine.auto.batch import Batch, remember
from ckpt.engine.auto.head_memory import Outside

_SURPRISE = 1.05  # of the forecast
_FORGETS_AFTER = 64  # steps in a row that certainly needed less


class Measured(NamedTuple):
    batch: Batch
    nbytes: float  # at most; and exactly, for one of the `_peaks`
    unexplained: float = 0  # by the graph. It may be a teacher's attention, which grows with the square.
    was_surprise: bool = False


class HeadForecast:
    """For one way of computing the loss."""

    def __init__(self) -> None:
        self._surveyed: dict[Hashable, tuple[Batch, Outside]] = {}
        self._bounds: dict[Hashable, Measured] = {}
        self._peaks: dict[Hashable, Measured] = {}
        self._lighter_steps = 0

    def need(self, batch: Batch) -> float | None:
        """In bytes above what is in use at the last layer's end. None if no like batch has been seen."""
        if (bound := self._bound(batch)) is not None:
            return max(bound, self._least(batch))
        return None if (outside := self.outside(batch)) is None else outside.need

    # --- From the graph

    def surveyed_like(self, batch: Batch) -> Batch | None:
        found = self._surveyed.get(batch.place)
        return found and found[0]

    def note_survey(self, batch: Batch, outside: Outside) -> None:
        # The loss follows only one of a step's forwards, and may take only some of its tokens.
        if (before := self._surveyed.get(batch.place)) is not None:
            outside = Outside(*map(max, before[1].scaled(batch.growth_from(before[0], squares=False)), outside))
        remember(self._surveyed, batch.place, (batch, outside))

    def outside(self, batch: Batch) -> Outside | None:
        """A mask changes what the layers need, and not what the head does. So any batch of this rank tells."""
        alike = [found for found in self._surveyed.values() if len(found[0].shape) == len(batch.shape)]
        same = [found for found in alike if found[0].kind == batch.kind]
        if not alike:
            return None
        seen, outside = min(same or alike, key=lambda found: _distance(batch, found[0]))
        return outside.scaled(batch.growth_from(seen, squares=bool(outside.pairs)))

    # --- From the allocator

    def note_measure(self, batch: Batch, nbytes: float, is_exact: bool, is_linear: bool = False) -> None:
        place, expected, least = (batch.setting, batch.size_class), self._bound(batch), self._least(batch)
        surveyed = self.outside(batch)
        measured = Measured(batch, nbytes, 0 if is_linear else max(nbytes - (surveyed.need if surveyed else 0), 0))
        self._lighter_steps = self._lighter_steps + 1 if _SURPRISE * nbytes < least else 0
        if self._lighter_steps > _FORGETS_AFTER:  # it was a spike, as from `cudnn.benchmark`
            self._peaks.clear()
        if is_exact and nbytes >= least:
            was_surprise = expected is not None and nbytes > _SURPRISE * max(expected, least)
            was_surprise |= place in self._peaks and self._peaks[place].was_surprise
            remember(self._peaks, place, measured._replace(was_surprise=was_surprise))
        before = self._bounds.get(place)
        if is_exact or before is None or nbytes / batch.elements <= before.nbytes / before.batch.elements:
            remember(self._bounds, place, measured)

    def _bound(self, batch: Batch) -> float | None:
        """A need is a fixed part and parts that grow. So it lies under the line between any two that were measured."""
        size, alike = batch.elements, _alike(self._bounds, batch)
        smaller = [(seen.batch.elements, seen.nbytes) for seen in alike if seen.batch.elements < size]
        larger = [(seen.batch.elements, seen.nbytes) for seen in alike if seen.batch.elements >= size]
        bounds = [nbytes for _, nbytes in larger]
        bounds += [low + (high - low) * (size - x) / (y - x) for x, low in smaller for y, high in larger]
        bounds += [_grown(seen, batch) for seen in alike if seen.batch.elements < size]
        return min(bounds, default=None)

    def _least(self, batch: Batch) -> float:
        """Steps may differ. What one of them has needed, a later one may need again."""
        shares = ((seen, batch.elements / seen.batch.elements) for seen in _alike(self._peaks, batch))
        return max((seen.nbytes * (share if seen.was_surprise else min(share, 1)) for seen, share in shares), default=0)


def _alike(table: dict[Hashable, Measured], batch: Batch) -> list[Measured]:
    setting, rank = batch.setting, len(batch.shape)
    return [seen for seen in table.values() if seen.batch.setting == setting and len(seen.batch.shape) == rank]


def _grown(seen: Measured, batch: Batch) -> float:
    linear, squared = batch.growth_from(seen.batch, squares=False), batch.growth_from(seen.batch)
    return (seen.nbytes - seen.unexplained) * linear + seen.unexplained * squared


def _distance(batch: Batch, seen: Batch) -> float:
    """A larger batch is the better guide, since scaling it down assumes nothing."""
    growth = batch.growth_from(seen)
    return growth * 1e6 if growth > 1 else 1 / max(growth, 1e-6)
