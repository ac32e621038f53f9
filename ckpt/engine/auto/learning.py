"""Learning from a backward what lay outside the layers of the forwards that it belongs to."""

from __future__ import annotations

from typing import Any

from ckpt.compat import frames, torch_autograd, torch_modes
from ckpt.compat.autograd_graph import nodes_behind
from ckpt.engine.auto import head_memory
from ckpt.engine.auto.memory import MARGIN
from ckpt.engine.auto.run import ForwardPass
from ckpt.engine.graph import storage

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
    # The loss can take more while the batch's shape stays the same, as when a head runs only on the labelled tokens.
    return any(run.cpu_meter.total > MARGIN * (run.outside.need + run.outside.before) for run in runs if run.cpu_meter)


def note_measures(run: ForwardPass) -> None:
    """In its backward, on an accelerator."""
    if (meter := run.meter) is not None and not meter.is_running:
        run.forecast.heads[run.loss].note_measure(run.batch, meter.bound, meter.is_exact)
        if run.unit is not None and not run.forecast.has_seen(run.batch):
            run.forecast.note_batch(run.batch, run.unit)


def survey(runs: list[ForwardPass], elsewhere: list[ForwardPass]) -> None:
    """`elsewhere` are the runs on the model's other devices, whose layers are no part of the head."""
    every = sorted((run for run in (*runs, *elsewhere) if run.spans), key=lambda run: run.spans[0].start)
    if not (roots := frames.backward_roots()) and runs:
        runs[0].stack.notices.warn("self-check", _NO_ROOTS)
    surveyed = head_memory.survey(roots, [run.spans for run in every], [run.batch.shape for run in every])
    for run, found in ((every[index], found) for index, found in surveyed.items() if every[index] in runs):
        found = run.cpu_meter.added_to(found) if run.cpu_meter else found
        if (unit := run.unit or run.forecast.unit(run.batch)) is not None:
            run.forecast.note_batch(run.batch, unit)
            run.forecast.heads[run.loss].note_survey(run.batch, found)
        if run.meter is None or not run.knows_loss:
            run.learn(found)


def saved_by_layer(outputs: Any, first_node: int) -> int:
    """What autograd holds for a layer that was not recorded, and its output, in bytes. Weights are left out."""
    with torch_modes.no_torch_function():
        made = storage.tensors_in(outputs)
        saved = (item for node in nodes_behind(made, first_node) for item in torch_autograd.saved_by(node))
        plain = filter(storage.is_plain, storage.tensors_in([made[:1], *saved]))
        return sum(
            held.nbytes() for held in {tensor.untyped_storage() for tensor in plain if not storage.is_parameter(tensor)}
        )
