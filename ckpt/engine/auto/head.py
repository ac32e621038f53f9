"""From a stack's last layer until its backward: making room for the logits, and choosing how the loss is computed.

The layers leave room for the small loss, once a step has shown what that needs. When the head is called the number of
logits is known, and the usual loss runs if it fits too, or if dropping a few more values is quicker.

NOTE [A block for the logits]
Logits need one unbroken block. After a few batches of other lengths, the allocator cuts a forward's activations from
the blocks of earlier logits, and a layer's input in each keeps it from freeing any. The card can then have gigabytes
free and no such block. So where the card is the limit, a forward that records layers takes the block before its first
layer, and frees it just as the head is called. It counts as free for all that comes after that.
"""

from __future__ import annotations

import contextlib
import functools
import math
import weakref
from collections.abc import Iterator
from typing import Any

from torch import Tensor

from ckpt.compat import torch_modes
from ckpt.engine.auto import seconds
from ckpt.engine.auto.cpu_meter import CpuMeter
from ckpt.engine.auto.loss import SPARED_BYTES, USUAL_BYTES, Loss
from ckpt.engine.auto.memory import MARGIN, Memory
from ckpt.engine.auto.peak_meter import MeteredChunks, PeakMeter
from ckpt.engine.auto.run import ForwardPass
from ckpt.engine.call import inputs_of
from ckpt.engine.graph import storage
from ckpt.engine.small_loss.program import CHUNKS, Chunks, chunk_rows
from ckpt.engine.small_loss.tensors import can_watch
from ckpt.engine.small_loss.watcher import Watcher

# In bytes for each logit. A float32 copy may be cut from a cached block whose rest is too small for the next one.
_STRANDED_BY_USUAL = 8
_WITHOUT_GRADIENTS = 8  # bytes for each logit: its cast, and the log_softmax of that


class Head:
    """One for each model and device."""

    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.small_losses = 0  # how many forwards took it
        self._watcher = Watcher()
        # The last step's logits, which the program may hold until this forward returns.
        self._old_logits: weakref.ref[object] | None = None

    def begin(self, run: ForwardPass, node: Any, args: Any, kwargs: Any) -> None:
        """The last layer has run, with these arguments. `node` is its output's."""
        at_end = self.end  # only the graph holds this object, so a CPU's meter stops when the graph is freed
        if node is not None:
            node.register_prehook(at_end)
        if (counters := run.gauge.counters()) is None:
            with torch_modes.no_torch_function():
                given = [tensor.untyped_storage() for tensor in inputs_of(args, kwargs) if storage.is_plain(tensor)]
            run.cpu_meter = CpuMeter(run.batch.shape, [*given, *run.gauge.storages()], weakref.ref(at_end))
            run.cpu_meter.start()
            return
        run.meter = PeakMeter(run.gauge, counters)
        run.meter.leave_out(run.set_aside)  # that is a part of the head's need
        if (held := self._old_logits and self._old_logits()) is not None:
            weakref.finalize(held, _leave_out, weakref.ref(run.meter), held.nbytes())  # type: ignore[attr-defined]
        self._old_logits = None

    def foresee(self, run: ForwardPass) -> None:
        """The first layer is about to run. It is to leave room for the smallest exact loss that is known."""
        if self._watcher.why_not or not run.expect(Loss.SMALL):
            run.expect(Loss.USUAL)
        if not run.is_foreseen or (run.stack.policy.tile and not self._fits(run, run.head + run.all_inputs)):
            run.expect(Loss.CHUNKED)
        run.knows_loss = run.is_foreseen

    def set_block_aside(self, run: ForwardPass) -> None:
        """The first layer is about to be recorded. See NOTE [A block for the logits]."""
        nbytes, unit = int(run.forecast.logits_bytes * run.batch.elements), run.forecast.unit(run.batch)
        if (
            self.memory.limit is None
            and nbytes
            and unit
            and run.expected is Loss.SMALL
            and len(run.pool.waiting()) == 1
        ):
            nbytes *= max(int(run.head // nbytes), 1)  # with their gradient, if that does not overwrite them
            if self._fits(run, nbytes + run.all_inputs + run.forecast.needs(run.index, unit).work):
                run.block = run.gauge.allocate(nbytes)

    def choose(self, run: ForwardPass, hidden: Tensor, width: int, may_chunk: bool) -> Loss:
        """And make room for it. A head that is called on a slice of the tokens at a time goes by its first call."""
        run.block = None
        if run.logits:
            return run.loss
        run.logits, meter = math.prod(hidden.shape[:-1]) * width, run.meter
        is_as_foreseen = run.expected is Loss.USUAL and run.logits <= run.forecast.logits * run.batch.elements
        if is_as_foreseen and run.is_plain and not run.has_recorded:  # its room was made sure of at the first layer
            return run.loss
        needs = _needs(run, hidden.itemsize, width)
        if meter:
            meter.read()
        # What has been allocated since the last layer is part of each need.
        there = max(meter.last.current - meter.start, 0) if meter else 0
        more = self.memory.stranded(_STRANDED_BY_USUAL * run.logits) - there
        lacking = MARGIN * needs[Loss.USUAL] + more - self.memory.room(run)
        if not self._watcher.why_not and self._small_is_better(run, lacking):
            run.loss, more = Loss.SMALL, self.memory.stranded() - there
        if may_chunk and not self._fits(run, needs[run.loss] + more):
            run.loss = Loss.CHUNKED
        self.small_losses += run.loss is Loss.SMALL
        is_known, run.head = run.expect(run.loss), needs[run.loss]
        with leaving_out_drops(run):
            fits = self.memory.drop_for(run, MARGIN * run.head + more)
        if fits and is_known:
            run.foresee(self.memory.in_use(), run.head - there)
        return run.loss

    def _fits(self, run: ForwardPass, need: float) -> bool:
        return MARGIN * need <= self.memory.room(run) + run.pool.droppable()

    def _small_is_better(self, run: ForwardPass, lacking: float) -> bool:
        """`lacking` is what the usual loss would need to have dropped."""
        if lacking > 0 and lacking > run.pool.droppable():
            return True
        if run.expected is Loss.USUAL and run.is_foreseen and run.has_recorded:  # the layers kept less for that room
            lacking = math.inf
        spared, card = min(lacking, SPARED_BYTES * run.logits), run.gauge.card
        recomputing = seconds.of_recomputing(card, spared, run.batch.shape[-1], run.itemsize)
        return seconds.of_small_loss(card, run.logits, CHUNKS) < recomputing

    def after_logits(self, run: ForwardPass, logits: object) -> None:
        if not can_watch(logits):
            return
        if run.meter:
            self._old_logits = weakref.ref(logits.untyped_storage())
        if run.loss is Loss.SMALL:
            chunks: Any = functools.partial(MeteredChunks, meter=run.meter) if run.meter else Chunks
            self._watcher.watch(logits, chunks, functools.partial(_drop_all, weakref.ref(run)))
        elif run.loss is Loss.USUAL and run.pool.heap:  # a metric that starts late then finds room
            self._watcher.watch(logits, None, functools.partial(_drop_all, weakref.ref(run)))

    def after_logits_without_gradients(self, logits: object) -> None:
        """In evaluation, or for a reference model. Training that fits only by the small loss must fit there too."""
        if can_watch(logits) and MARGIN * _WITHOUT_GRADIENTS * logits.numel() > self.memory.free():
            self._watcher.watch(logits)

    def end(self, *_: object) -> None:
        """A stack's backward, or another forward, is about to begin. That ends each measurement on the device."""
        for run in self.memory.gauge.pool.waiting():
            self._end(run)

    def _end(self, run: ForwardPass) -> None:
        run.block = None
        if run.cpu_meter:
            run.cpu_meter.stop()
        if (meter := run.meter) is None or not meter.is_running:
            return
        meter.read()
        meter.is_running = False
        if meter.is_exact and (peak := meter.start + meter.bound) > run.peak:
            run.peak, run.need = peak, meter.bound


def _needs(run: ForwardPass, itemsize: int, width: int) -> dict[Loss, float]:
    """Now that the number of logits is known. A loss that has never run is guessed at from that."""
    forecast, batch, logits = run.forecast, run.batch, run.logits
    usual, small, chunked = (forecast.heads[loss].need(batch) for loss in Loss)
    unforeseen = max(logits - forecast.logits * batch.elements, 0)
    forecast.note_logits(logits / batch.elements, width / max(batch.shape[-1], 1))
    if usual is None:
        usual = USUAL_BYTES * (logits - unforeseen) if small is None else small + SPARED_BYTES * (logits - unforeseen)
    usual += USUAL_BYTES * unforeseen
    if small is not None:  # the autograd graph does not show a chunk
        chunk = 0 if run.meter else USUAL_BYTES * width * chunk_rows(logits // width)
        small = max(small + USUAL_BYTES * unforeseen, logits * itemsize) + chunk
    elif run.stack.policy.tile:  # where the guess decides whether the loss is exact
        small = (2 * itemsize + 1) * logits
    return {Loss.USUAL: usual, Loss.SMALL: small or usual, Loss.CHUNKED: chunked or usual}


@contextlib.contextmanager
def leaving_out_drops(run: ForwardPass) -> Iterator[None]:
    """For dropping values while the head is being measured."""
    if (meter := run.meter) is None or not meter.is_running:
        yield
        return
    meter.read()
    yield
    meter.leave_out_freed()


def _drop_all(ref: weakref.ref[ForwardPass]) -> None:
    """The layers left room for what earlier steps did with the logits. This call is new, and may take far more."""
    if (run := ref()) is not None and not run.is_done:
        with torch_modes.no_torch_function(), leaving_out_drops(run):
            run.pool.drop(math.inf)


def _leave_out(ref: weakref.ref[PeakMeter], nbytes: int) -> None:
    if (meter := ref()) is not None and meter.is_running:
        meter.read()
        meter.leave_out(nbytes)
