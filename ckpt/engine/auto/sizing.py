"""Reading a layer's needs off one recorded call."""

from __future__ import annotations

from typing import NamedTuple

from ckpt.engine.auto.forecast import Needs
from ckpt.engine.auto.gauge import Gauge
from ckpt.engine.ending import Ending

# Beside what was saved, a backward has a node's incoming gradient, the two that it makes, and those of the skip paths.
_GRADIENTS, _SKIP_GRADIENTS = 3, 2
# A weight's gradient is made before it is added, and autocast casts both. A quantized weight is unpacked.
_WEIGHT_COPIES, _UNPACKED = 2, 16
_GATHERED_LAYERS = 4  # FSDP holds this layer's weights, their gradients, and the next layer's in a flat buffer too


class Sizes(NamedTuple):
    fixed: Needs
    scaled: Needs
    left: int  # of what it allocated, the bytes that outlive it: for the backward, or in a cache


def sizes_of(ending: Ending, gauge: Gauge, is_sharded: bool) -> Sizes:
    """The gauge is shown the storages that outlive the call."""
    recording = ending.recording
    saved, largest = [0, 0], [0, 0]  # of activations, and of what is made from weights alone
    for value in {*ending.saved, *recording.dropped}:
        saved[value.weight] += value.nbytes
    for value in recording.graph.values:
        if value.node is not None or value.opaque is not None:
            largest[value.weight] = max(largest[value.weight], value.nbytes)
    weights, left, alive = 0, 0, [value.residual.held for value in ending.kept if value.residual.copied]
    for ref, slot in recording.storages.slots.items():
        if slot.parameter:
            packed = (residual := slot.origin) is not None and not residual.tensor.is_floating_point()
            largest[True] = max(largest[True], slot.value.nbytes * (_UNPACKED if packed else 1))
            weights += slot.value.nbytes
        elif not slot.resident and (held := ref()) is not None:
            alive.append(held)
            left += 0 if slot.argument else slot.value.nbytes
    gauge.show(alive)
    main = ending.inputs[0].nbytes if ending.inputs else 0
    saved[False] += main  # the output, which the next layer keeps
    fixed = Needs(saved[True], saved[True] + _WEIGHT_COPIES * largest[True] + is_sharded * _GATHERED_LAYERS * weights)
    scaled = Needs(saved[False], saved[False] + _GRADIENTS * largest[False] + _SKIP_GRADIENTS * main)
    return Sizes(fixed, scaled, left)
