"""From a stack's last layer until its backward: making room for the logits, and choosing how the loss is computed.

The layers leave room for the small loss, once a step has shown what that needs. When the head is called the number of
logits is known, and the usual loss runs if it fits too, or if dropping a few more values is quicker.
"""

from __future__ import annotations

import math
import weakref

import torch
from torch import Tensor

from ckpt.compat import internals
from ckpt.engine.auto import seconds
from ckpt.engine.auto.head_meter import HeadMeter, MeteredChunks
from ckpt.engine.auto.memory import MARGIN, Memory
from ckpt.engine.auto.run import ForwardPass
from ckpt.engine.small_loss.program import Chunks
from ckpt.engine.small_loss.tensors import Watch

# In bytes for each logit: the most that a usual loss takes, and the most of that which the small loss spares.
USUAL_LOSS, _SPARED = 16, 12
_CHUNKS = 32
_MOST_COMPILATIONS = 3  # a teacher that is compiled takes two, for static and for dynamic shapes
_ROWS_ALIGNED = 16  # so that each row of a chunk begins as aligned as in the whole tensor


class Head:
    """One for each model."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.small_losses = 0  # how many forwards took it
        self.may_be_small = True
        self._compilations = 0  # in a row, each of which began while logits were watched
        # The last step's logits, which the program may hold until this forward returns.
        self._old_logits: weakref.ref[object] | None = None

    def begin(self, run: ForwardPass) -> None:
        """The last layer has run."""
        if (counters := run.gauge.counters()) is None:
            return
        run.meter = HeadMeter(run.gauge, counters)
        if (held := self._old_logits and self._old_logits()) is not None:
            weakref.finalize(held, _leave_out, weakref.ref(run.meter), held.nbytes())  # type: ignore[attr-defined]
        self._old_logits = None

    def before_logits(self, run: ForwardPass, hidden: Tensor, width: int) -> None:
        """A head that is called on a slice of the tokens at a time is planned for by its first call."""
        if run.logits:
            return
        forecast, batch, memory = run.forecast, run.batch, self.memory
        run.logits = logits = math.prod(hidden.shape[:-1]) * width
        unforeseen = USUAL_LOSS * max(logits - forecast.logits * batch.elements, 0)
        forecast.note_logits(logits / batch.elements, width / max(batch.shape[-1], 1))
        usual, small = (forecast.heads[is_small].need(batch) for is_small in (False, True))
        needs = {False: (small or 0) + _SPARED * logits * bool(small) if usual is None else usual}
        needs[False] += unforeseen
        needs[True] = needs[False] if small is None else max(small + unforeseen, logits * hidden.itemsize)
        if meter := run.meter:
            meter.read()
        there = max(meter.last.current - meter.start, 0) if meter else 0
        lacking = MARGIN * needs[False] - there - memory.room(run)
        run.is_small = self.may_be_small and self._suits(run, lacking, is_known=small is not None)
        run.expect_head(needs[run.is_small])
        self.small_losses += run.is_small
        if run.is_small and meter is None:  # the graph does not show a chunk
            run.head += USUAL_LOSS * width * _chunk_rows(logits // width)
        if memory.drop_for(run, MARGIN * run.head - there) and (small is not None or not run.is_small):
            memory.foresee(run, run.head - there)
        if meter and (now := run.gauge.counters()):
            meter.leave_out(meter.last.current - now.current)
            meter.read()

    def _suits(self, run: ForwardPass, lacking: float, is_known: bool) -> bool:
        """Whether to take the small loss. `lacking` is what the usual one would need to have dropped."""
        if lacking > 0 and lacking > run.pool.droppable():
            return True
        if not is_known and run.is_foreseen and run.has_recorded:  # the layers have kept less, to make that room
            lacking = math.inf
        spared = min(lacking, _SPARED * run.logits)
        recomputing = seconds.of_recomputing(run.device, spared, run.batch.shape[-1], run.itemsize)
        return seconds.of_small_loss(run.device, run.logits, _CHUNKS) < recomputing

    def after_logits(self, run: ForwardPass, logits: object) -> None:
        if type(logits) is not Tensor or logits.ndim < 2:  # a subclass has its own ways
            return
        with internals.no_torch_function():
            if run.meter:
                self._old_logits = weakref.ref(logits.untyped_storage())
            if run.is_small and logits.requires_grad and logits.numel():
                rows = _chunk_rows(logits.numel() // logits.shape[-1])
                run.watches.append(Watch(logits, MeteredChunks(rows, run.meter) if run.meter else Chunks(rows)))

    def after_loss(self, run: ForwardPass) -> None:
        """In the backward. A compiled loss would be compiled anew for each step's watched logits."""
        if run.watches:
            self._compilations = self._compilations + 1 if any(watch.met_compiler for watch in run.watches) else 0
        while run.watches:
            run.watches.pop().end()
        if torch.is_grad_enabled() or self._compilations >= _MOST_COMPILATIONS:  # the first is a second derivative
            self.may_be_small = False

    def end(self, run: ForwardPass) -> None:
        """Its last layer's backward, or another forward, is about to begin."""
        if (meter := run.meter) is None or not meter.is_running:
            return
        meter.read()
        meter.is_running = False
        if meter.is_exact and (peak := meter.start + meter.bound) > run.peak:
            run.peak, run.need = peak, meter.bound


def _chunk_rows(rows: int) -> int:
    return _ROWS_ALIGNED * max(math.ceil(rows / _CHUNKS / _ROWS_ALIGNED), 1)


def _leave_out(ref: weakref.ref[HeadMeter], nbytes: int) -> None:
    if (meter := ref()) is not None and meter.is_running:
        meter.read()
        meter.leave_out(nbytes)
