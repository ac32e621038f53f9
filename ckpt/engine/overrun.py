"""Warning when a step outgrows the plan that it runs under.

A plan notes the size of each layer's input and of what the layer keeps and drops. Comparing those costs next to
nothing, where reading the allocator would tell only afterwards, and not why.
"""

from __future__ import annotations

import collections

from torch import Tensor

from ckpt.engine.extension import Extension
from ckpt.engine.layer import Layer
from ckpt.engine.result import CallResult
from ckpt.plans import LayerSizes, Plan
from ckpt.sizes import format_bytes


class SizesSeen:
    """Of one stack."""

    surplus = 0, 0  # the last layer that ran, and the bytes that this forward has kept beyond its plan

    def __init__(self) -> None:
        self.largest: dict[int, LayerSizes] = collections.defaultdict(LayerSizes)  # by the layers' places


class OverrunCheck(Extension):
    def after(self, result: CallResult) -> None:
        if result.inputs:
            kept, given = result.on_device(), [slot.first for slot in result.recording.storages.entered]
            made, dropped = result.bytes_of(kept.difference(given)), result.bytes_of(result.dropped(kept))
            _check(result.layer, result.inputs[0], LayerSizes(result.inputs[0].nbytes, made, dropped))


def _check(layer: Layer, main_input: Tensor, sizes: LayerSizes) -> None:
    stack, plan, seen = layer.stack, layer.stack.policy, layer.stack.state_of(SizesSeen)
    seen.largest[layer.index] = LayerSizes(*map(max, seen.largest[layer.index], sizes))
    if not isinstance(plan, Plan) or plan.sizes is None or (plan.target == "cpu") != main_input.is_cpu:
        return
    planned_input, planned_kept, planned_dropped = plan.sizes.layers[layer.index]
    last_index, surplus = seen.surplus
    surplus = (surplus if last_index < layer.index else 0) + sizes.kept - planned_kept
    seen.surplus = layer.index, surplus
    growth = main_input.nbytes / planned_input - 1 if planned_input else 0
    more_dropped = max(sizes.dropped - planned_dropped, 0)  # which this layer's backward makes again
    if (peak := plan.peak + max(surplus + more_dropped, int(growth * plan.sizes.activations))) <= plan.budget:
        return
    if growth > 0:
        cause = (
            f"this layer's input has {format_bytes(main_input.nbytes)}, and {format_bytes(planned_input)} was planned"
        )
        remedy = "Plan with the longest batch, in the precision that training uses"
    else:
        cause = f"the layers up to this one need {format_bytes(surplus + more_dropped)} more than was planned"
        remedy = "Plan again with the model as it is now; ckpt.status(model) shows what each layer keeps"
    stack.notices.warn(
        "over-budget",
        f"{layer.name}: this step may take {format_bytes(peak)} or more, over the plan's budget of "
        f"{format_bytes(plan.budget)}, as {cause}. {remedy}.",
    )
