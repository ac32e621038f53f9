"""Learning from a backward what lay outside the layers of the forwards that it belongs to."""

from __future__ import annotations

from ckpt.compat import frames
from ckpt.engine.auto import head_memory
from ckpt.engine.auto.memory import MARGIN, Memory
from ckpt.engine.auto.run import ForwardPass

_NO_ROOTS = (
    "The loss is not found from inside the backward, as that was not begun by Tensor.backward or torch.autograd on a "
    "tested torch. So auto cannot size the head and the loss, and keeps what full does. Use a plan or a fixed policy."
)


def has_news(runs: list[ForwardPass]) -> bool:
    """Whether the graph may tell something that is not known."""
    for run in runs:
        if (surveyed := run.forecast.heads[run.loss].surveyed_like(run.batch)) is None:
            return True
        # Where the allocator gives the need, one survey serves all batches of about one size.
        if run.meter is None and not (run.forecast.has_seen(run.batch) and run.batch.growth_from(surveyed) <= 1):
            return True
    if not runs or runs[-1].is_plain or runs[-1].meter:  # there was room to spare, or the allocator has told
        return False
    # A head that runs only on the labelled tokens can grow while the batch's shape stays the same.
    largest = head_memory.largest_after(frames.backward_roots(), runs[-1].spans[-1].stop)
    return largest > MARGIN * runs[-1].outside.largest


def note_measures(run: ForwardPass) -> None:
    """In its backward, on an accelerator."""
    if (meter := run.meter) is not None and not meter.is_running:
        run.forecast.heads[run.loss].note_measure(run.batch, meter.bound, meter.is_exact)
        if run.unit is not None and not run.forecast.has_seen(run.batch):
            run.forecast.note_batch(run.batch, run.unit)


def survey(runs: list[ForwardPass], elsewhere: list[ForwardPass], memory: Memory) -> None:
    """`elsewhere` are the runs on the model's other devices, whose layers are no part of the head."""
    every = sorted((run for run in (*runs, *elsewhere) if run.spans), key=lambda run: run.spans[0].start)
    if not (roots := frames.backward_roots()) and runs:
        runs[0].stack.notices.warn("self-check", _NO_ROOTS)
    surveyed = head_memory.survey(roots, [run.spans for run in every], [run.batch.shape for run in every])
    for run, found in ((every[index], found) for index, found in surveyed.items() if every[index] in runs):
        if (unit := run.unit or run.forecast.unit(run.batch)) is not None:
            run.forecast.note_batch(run.batch, unit)
            run.forecast.heads[run.loss].note_survey(run.batch, found)
        if not run.knows_loss:
            run.learn(found)
            memory.foreseen = max(memory.foreseen, int(run.peak))
