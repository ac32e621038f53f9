"""A tape as a graph of objects, with all that was noted of its values."""

from __future__ import annotations

from collections.abc import Collection, Sequence

from ckpt.engine.graph.values import Graph, Node, Site, Value
from ckpt.engine.runtime.tape import NO_RESULT, Tape
from ckpt.engine.schedule.requests import RERUN


def graph_of(tape: Tape, makers: Sequence[int | None] | None = None, lost: Collection[int] = ()) -> Graph:
    """As it was recorded, but for the values that are `lost`, or else with the `makers` of its schedule.

    A rerun of the whole layer is left out.
    """
    graph, there = Graph(), tape.residuals.keys() | tape.listing.keys() | tape.earlier_listing.keys()
    sizes = ((index, nbytes) for index, nbytes in enumerate(tape.sizes) if tape.entries[index] != RERUN)
    values = {index: Value(nbytes) for index, nbytes in sizes if nbytes != NO_RESULT}
    nodes: dict[int, Node] = {}
    part: Node | None = None
    for index, recorded in enumerate(tape.nodes):
        if recorded is not None and index != RERUN:
            site = tape.sites.get(index) or Site(recorded.traits)
            inputs = [values[source] for source in tape.inputs_of(index)]
            node = nodes[index] = Node(inputs, recorded.traits, site.path, site.compute_intensive)
            node.index, node.views = index, recorded.views
            graph.nodes.append(node)
            if part is not None:
                part.whole = node
        if type(tape.entries[index]) is tuple:
            part = nodes.get(index) if index in tape.parts else None
    for index, value in values.items():
        maker = None if index in lost else tape.maker_of(index) if makers is None else makers[index]
        value.index, value.node, value.position = index, nodes.get(maker), tape.positions.get(index, 0)  # type: ignore[arg-type]
        value.name, value.layout = tape.names.get(index), tape.layouts.get(index)
        value.held, value.weight, value.opaque = index in there, index in tape.weights, index in tape.opaque
        graph.values.append(value)
    return graph
