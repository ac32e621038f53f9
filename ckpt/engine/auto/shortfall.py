"""The warning for a step that passes the budget of `auto` even at its leanest."""

from __future__ import annotations

from ckpt.engine.auto.memory import Memory
from ckpt.engine.auto.run import Run
from ckpt.engine.layer import Layer
from ckpt.sizes import format_bytes

_SMALLER_BATCH = "Take fewer tokens in a micro-batch"


def warn_if_over(memory: Memory, run: Run, layer: Layer, recomputed: float) -> None:
    """At the stack's last layer, whose backward makes `recomputed` bytes again.

    Only what is certain counts here, so a budget that is merely tight gets no warning.
    """
    if layer.index + 1 in layer.stack.states:
        return
    head = 2 * run.outside.largest
    in_use, budget = memory.in_use(run), memory.budget or 0
    needed = max(in_use + max(recomputed, head), in_use - run.all_inputs + memory.missing + recomputed)
    if needed <= budget:
        return
    nbytes, cause, remedy = max(
        (in_use - run.all_inputs + memory.missing, "weights, gradients and optimizer state", "Shard or quantize them"),
        (run.all_inputs + recomputed, "the layers' inputs and one layer's backward", _SMALLER_BATCH),
        (head, "the head and the loss", f"{_SMALLER_BATCH}, or use ckpt.chunk_loss"),
    )
    layer.stack.notices.warn(
        "over-budget",
        f"{layer.name}: this step needs at least {format_bytes(needed)}, over the budget of {format_bytes(budget)}, "
        f"though each layer keeps only its input. The largest part, {format_bytes(nbytes)}, is {cause}. {remedy}, or "
        "raise the budget.",
    )
