"""The least that a step needs once each layer keeps only its input, and which part of that is the largest."""

from __future__ import annotations

from ckpt.engine.auto.loss import Loss
from ckpt.engine.auto.memory import Memory
from ckpt.engine.auto.over_budget import SMALLER_BATCH, Consumer, Shortfall
from ckpt.engine.auto.run import ForwardPass
from ckpt.engine.result import CallResult
from ckpt.engine.runtime.tape_graph import graph_of


def at_leanest(memory: Memory, run: ForwardPass, result: CallResult) -> Shortfall:
    """At the end of the stack's last layer."""
    policy = run.stack.policy
    # The largest result and its gradient. The small loss may need only the logits, in half the bytes of their cast.
    copies = {Loss.USUAL: 0.5 if run.forecast.logits else 2, Loss.SMALL: 1, Loss.CHUNKED: 1}[run.expected]
    if (policy.tile and run.expected is not Loss.CHUNKED and run.forecast.logits) or (
        len(run.layers) < len(run.stack.states) and not run.forecast.logits
    ):
        copies = 0
    backward = _start_of_backward(result)
    in_use, waiting = memory.counted(run), run.pool.waiting() or [run]
    inputs = min(sum(other.all_inputs for other in waiting), in_use)
    lasting = min(other.began_with - other.input_bytes for other in waiting)
    options = "".join(f"+{option}" for option in ("tile", "offload") if not getattr(policy, option))
    for_layers = f"{SMALLER_BATCH}, add {options} to the policy" if options else SMALLER_BATCH
    if run.stack.in_stage:
        for_layers = f"Use the policy full, which keeps one input for each of this model's stages. {for_layers}"
    largest = max(
        Consumer(lasting + memory.missing, "weights, gradients and optimizer state", "Shard or quantize them"),
        Consumer(inputs + backward, "the layers' inputs and one layer's backward", for_layers),
    )
    # In the first layer's backward, only the later layers' gradients are there for certain.
    later = min(
        sum(nbytes for index, nbytes in run.forecast.gradients.items() if index > run.layers.start), memory.missing
    )
    at_end = lasting + max(memory.missing, later + backward)
    return Shortfall(result.layer, memory.budget or 0, max(in_use + backward, at_end), in_use, copies, largest)


def _start_of_backward(result: CallResult) -> int:
    """The saved values that are recomputed on the way to a late one, and a gradient for the largest of them."""
    graph = graph_of(result.tape, result.schedule.makers)
    saved = graph.values_at({*result.saved, *result.recording.dropped} - result.tape.listing.keys())
    dropped = [value for value in graph.values if value in saved and value.node]
    late = dropped[-1:] + sorted(dropped, key=lambda value: value.nbytes)[-1:]
    ways = [set(dropped)] if result.is_rerun else [graph.needed_for([value]).intersection(dropped) for value in late]
    together = max(ways, key=lambda way: sum(value.nbytes for value in way), default=set())
    sizes = [value.nbytes for value in together if not value.weight]
    return sum(sizes) + max(sizes, default=0)
