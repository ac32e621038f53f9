"""Reading a layer's needs off one recorded call."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Hashable
from typing import NamedTuple

from ckpt.engine.auto.forecast import Needs
from ckpt.engine.auto.gauge import Gauge
from ckpt.engine.graph.op_info import Kind
from ckpt.engine.graph.values import Graph, Node, Value
from ckpt.engine.result import CallResult
from ckpt.engine.runtime.tape_graph import graph_of

_NBYTES = operator.attrgetter("nbytes")
# A weight's gradient is made before it is added, and autocast casts both. A quantized weight is unpacked.
_WEIGHT_COPIES, _UNPACKED = 2, 16
_MOST_KNOWN = 256
_GATHERED_LAYERS = 4  # FSDP holds this layer's weights, their gradients, and the next layer's in a flat buffer too


class LayerNeeds(NamedTuple):
    fixed: Needs
    scaled: Needs
    left: int  # of what it allocated, the bytes that outlive it: for the backward, or in a cache


def sizes_of(
    result: CallResult, gauge: Gauge, is_sharded: bool, known: dict[Hashable, tuple[Needs, Needs]]
) -> LayerNeeds:
    """The gauge is shown the storages that outlive the call. Like calls share their needs through `known`."""
    recording, sizes, left = result.recording, result.tape.sizes, 0
    alive = [residual.held for residual in result.kept.values() if residual.copied]
    for ref, slot in recording.storages.slots.items():
        if not slot.resident and (held := ref()) is not None:
            alive.append(held)
            left += 0 if slot.argument else sizes[slot.value]
    gauge.show(alive)
    key = len(sizes), len(recording.saves), len(result.kept), sum(sizes), is_sharded
    if key not in known:
        if len(known) >= _MOST_KNOWN:
            known.clear()
        graph = graph_of(result.tape, result.schedule.makers)
        saved = graph.values_at([*result.saved, *recording.dropped])
        known[key] = _for_weights(result, graph, saved, is_sharded), _for_activations(result, graph, saved)
    fixed, scaled = known[key]
    # Its offloaded input comes back for its backward, and on an accelerator so does what the layer before has moved.
    moved = sum(map(sizes.__getitem__, result.moved)) if result.moved and gauge.counters() is not None else 0
    more = moved + (result.inputs[0].nbytes if result.moved else 0) + (result.tiling.work if result.tiling else 0)
    return LayerNeeds(fixed, scaled._replace(work=scaled.work + more), left)


def _for_weights(result: CallResult, graph: Graph, saved: set[Value], is_sharded: bool) -> Needs:
    made = filter(_is_made, graph.values)
    largest, weights = max((value.nbytes for value in made if value.weight), default=0), 0
    for slot in result.recording.storages.entered:
        if slot.parameter:
            packed = (residual := slot.origin) is not None and not residual.tensor.is_floating_point()
            largest = max(largest, result.tape.sizes[slot.value] * (_UNPACKED if packed else 1))
            weights += result.tape.sizes[slot.value]
    casts = sum(value.nbytes for value in saved if value.weight)
    return Needs(casts, casts + _WEIGHT_COPIES * largest + is_sharded * _GATHERED_LAYERS * weights)


def _for_activations(result: CallResult, graph: Graph, saved: set[Value]) -> Needs:
    """Walks the graph backwards. At each node there is what was saved up to it, and the gradients that pass it by."""
    values = [value for value in graph.values if not value.weight]
    main = result.inputs[0].nbytes if result.inputs else 0
    there = {value for value in saved if _is_made(value)}.union(
        value for value in graph.values_at(result.kept) if value.node
    )
    held, peak = sum(value.nbytes for value in values if value in there), 0
    gradients: set[Value] = set()
    for _, products in itertools.groupby(reversed(values), lambda value: value.node or value):
        made = list(products)
        if not _is_made(made[0]):
            continue
        node = made[0].node
        sources = [value for value in node.inputs if not value.weight] if node else []
        gradients.difference_update(made)
        peak = max(peak, held + sum(map(_NBYTES, gradients)) + _for_node(node, made, sources, saved))
        gradients.update(filter(_is_made, sources))
        held -= sum(value.nbytes for value in made if value in there)
    # With the output, which the next layer keeps.
    return Needs(sum(value.nbytes for value in saved if not value.weight) + main, peak)


def _is_made(value: Value) -> bool:
    """By the layer. Its arguments are in use already."""
    return value.node is not None or value.opaque


def _for_node(node: Node | None, made: list[Value], sources: list[Value], saved: set[Value]) -> int:
    """What its backward adds: it is given one gradient, and makes two, or one and a temporary."""
    sizes = [value.nbytes for value in made + sources]
    if node is None or node.traits.verdict is not None or node.traits.softmax:
        return 3 * max(sizes)
    if node.traits.kind is Kind.MATMUL:  # no temporary, but a gradient may be copied into another layout
        return min(sum(sizes) + sizes[0], 3 * max(sizes))
    if len(sources) == 1 and saved.isdisjoint(made + sources):  # it is linear, as scaling is
        return sum(sizes)
    # A result that a later node saved has been freed by now. A node that saved its own makes just one gradient.
    return 3 * max(sizes) - (sizes[0] if made[0] in saved and len(made) == 1 else 0)
