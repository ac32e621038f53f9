"""From a graph to placements: one partitioner for each kind of policy.

`full` saves nothing of its own. `selective` could simply save every weight matmul's result, but that holds both halves
of an adapter where their sum would do, and a last projection that nothing needs. So it takes a minimum cut, once, and
remembers the outcome by the values' names, which do not depend on shapes.
"""

from __future__ import annotations

import functools
from collections.abc import Collection

from ckpt.engine.graph.op_info import Kind
from ckpt.engine.graph.values import RECOMPUTE, SAVE, Graph, Node, Placement, Value
from ckpt.engine.partition import cut
from ckpt.engine.partition.parts import covers, nodes_in
from ckpt.engine.parts import Parts
from ckpt.plans import ValueName

_ATTENTION = Kind.ATTENTION
# Saving a byte is worth moving this many in a recompute. Bytes decide, but for values as small as a norm's statistics.
_BYTES_MOVED_PER_BYTE_SAVED = 512


class Placements(dict[ValueName, Placement]):
    """What `selective` has chosen for a layer."""

    labels: frozenset[str] = frozenset()  # the operators that make what is saved


class Partitioner:
    """Recomputes all that can be recomputed."""

    needs_names = False
    labels: frozenset[str] | None = None  # if set, it recomputes whatever a cheap operator that is not among them makes
    solving = False
    keeps_nodes = False  # a value that it saves can still be dropped later
    places_saved = False  # `finish` may place a value that is not held yet

    def place(self, node: Node, name: ValueName | None) -> Placement:
        """Asked as each value is made, since one that is to be saved must be held before the layer lets go of it."""
        return RECOMPUTE

    def finish(self, graph: Graph, saved: Collection[Value]) -> None:
        """The layer has ended. The values that autograd `saved` are still there, and may be placed anew."""

    def never_recomputes(self, node: Node) -> bool:
        return False


class ListedPartitioner(Partitioner):
    """Saves what a plan lists. What the plan has not seen is recomputed, which costs time and never memory."""

    needs_names = True

    def __init__(self, listed: frozenset[ValueName]) -> None:
        self.listed = listed
        self.labels = _labels_of(listed) or None  # the planner lists nothing, and reads all the names

    def place(self, node: Node, name: ValueName | None) -> Placement:
        return SAVE if name in self.listed else RECOMPUTE


class SelectivePartitioner(Partitioner):
    """With no parts named, saves what is compute-intensive. With parts, saves everything else."""

    needs_names = True

    def __init__(self, parts: Parts | None, placements: Placements, solving: bool) -> None:
        self.parts, self.placements, self.solving = parts, placements, solving
        self.labels = placements.labels if parts is None else None
        self.places_saved = solving or parts is not None

    def place(self, node: Node, name: ValueName | None) -> Placement:
        if self.solving:  # the candidates, beside what autograd saves
            return SAVE if node.compute_intensive or node.traits.sums else RECOMPUTE
        placement = self.placements.get(name)  # type: ignore[arg-type]
        if placement is None or node.traits.kind is _ATTENTION:
            return SAVE if self.never_recomputes(node) else RECOMPUTE
        return placement

    def never_recomputes(self, node: Node) -> bool:
        named = self.parts is not None and node.traits.kind is not Kind.ATTENTION and covers(self.parts, node.path)
        return node.compute_intensive and not named

    def finish(self, graph: Graph, saved: Collection[Value]) -> None:
        if self.solving:
            self._solve(graph, saved)
        elif self.parts is not None:
            for value in saved:
                if value.node and value.name not in self.placements and not covers(self.parts, value.node.path):
                    value.placement = SAVE

    def _solve(self, graph: Graph, saved: Collection[Value]) -> None:
        named = set() if self.parts is None else nodes_in(self.parts, graph)
        barred = {node for node in graph.nodes if node.compute_intensive and node not in named}
        fixed = set() if self.parts is None else {value for value in saved if value.node not in named}
        held = {value for value in graph.values if value.residual is not None or value in saved}
        chosen = cheapest_to_save(graph, saved, held, barred, fixed)
        for value in graph.values:
            if value.node is not None:
                value.placement = SAVE if value in chosen else RECOMPUTE
                # Two kinds of call may need different matmuls. Holding one that is not needed costs only this layer.
                settled = value.node in barred and self.placements.get(value.name) is SAVE  # type: ignore[arg-type]
                if value.name is not None and not settled:
                    self.placements[value.name] = value.placement
        self.placements.labels = frozenset(name[1] for name, placement in self.placements.items() if placement is SAVE)


@functools.lru_cache(1024)
def _labels_of(names: frozenset[ValueName]) -> frozenset[str]:
    return frozenset(name[1] for name in names)


def cheapest_to_save(
    graph: Graph,
    saved: Collection[Value],
    held: Collection[Value],
    barred: Collection[Node],
    fixed: Collection[Value] = (),
) -> set[Value]:
    """The fewest bytes among `held` from which all of `saved` can be had with no barred node. `fixed` ones are free."""
    number = {value: index for index, value in enumerate(graph.values)}
    prices = {number[value]: value.nbytes * _BYTES_MOVED_PER_BYTE_SAVED for value in graph.values if value in held}
    # What came from outside the layer is there anyway.
    outside = (value for value in graph.values if value in held and value.node is None and value.name is None)
    prices |= {number[value]: 0 for value in (*fixed, *outside) if value.opaque is None or value in fixed}
    steps = [
        cut.Edge(
            [number[value] for value in node.inputs],
            [number[value] for value in made],
            1 + sum(value.nbytes for value in (*made, *node.inputs)),
        )
        for node, made in graph.products().items()
        if node not in barred
    ]
    needed = [number[value] for value in graph.values if value in saved]
    return {graph.values[index] for index in cut.minimum_cut(needed, steps, prices)} | set(fixed)
