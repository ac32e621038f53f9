"""From a graph to placements: one partitioner for each kind of policy.

`full` saves nothing of its own. `selective` could simply save every weight matmul's result, but that holds both halves
of an adapter where their sum would do, and a last projection that nothing needs. So it takes a minimum cut, once, and
remembers the outcome by the values' names, which do not depend on shapes.
"""

from __future__ import annotations

import functools
from collections.abc import Collection

from ckpt.engine.graph.op_info import Kind
from ckpt.engine.graph.values import RECOMPUTE, SAVE, Graph, Node, Placement, Site, Value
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
    """That of `full`, `block` and `uniform`, and the base of the others. It recomputes all that can be recomputed."""

    needs_names = False
    labels: frozenset[str] | None = None  # if set, it recomputes whatever a cheap operator that is not among them makes
    solving = False
    keeps_nodes = False  # a value that it saves can still be dropped later
    places_saved = False  # it is to be asked `keeps_saved`

    def place(self, site: Site, name: ValueName | None) -> Placement:
        """Asked as each value is made, since one that is to be saved must be held before the layer lets go of it."""
        return RECOMPUTE

    def solve(self, graph: Graph, saved: Collection[Value]) -> Collection[Value] | None:
        """Called when the layer ends, if `solving`. Returns what to save in place of what it has placed, if anything.

        It can choose among the values that are held and those that autograd `saved`.
        """
        return None

    def keeps_saved(self, site: Site, name: ValueName | None) -> bool:
        """Asked when the layer ends, of each value that autograd saved and that was to be recomputed."""
        return False

    def never_recomputes(self, site: Site) -> bool:
        return False


class ListedPartitioner(Partitioner):
    """Saves what a plan lists. What the plan has not seen is recomputed, which costs time and never memory."""

    needs_names = True

    def __init__(self, listed: frozenset[ValueName]) -> None:
        self.listed = listed
        self.labels = _labels_of(listed) or None  # the planner lists nothing, and reads all the names

    def place(self, site: Site, name: ValueName | None) -> Placement:
        return SAVE if name in self.listed else RECOMPUTE


class SelectivePartitioner(Partitioner):
    """With no parts named, saves what is compute-intensive. With parts, saves everything else."""

    needs_names = True

    def __init__(self, parts: Parts | None, placements: Placements, solving: bool) -> None:
        self.parts, self.placements, self.solving = parts, placements, solving
        self.labels = placements.labels if parts is None else None
        self.places_saved = parts is not None and not solving

    def place(self, site: Site, name: ValueName | None) -> Placement:
        if self.solving:  # the candidates, beside what autograd saves
            return SAVE if site.compute_intensive or site.traits.sums else RECOMPUTE
        placement = self.placements.get(name)  # type: ignore[arg-type]
        if placement is None or site.traits.kind is _ATTENTION:
            return SAVE if self.never_recomputes(site) else RECOMPUTE
        return placement

    def never_recomputes(self, site: Site) -> bool:
        named = self.parts is not None and site.traits.kind is not Kind.ATTENTION and covers(self.parts, site.path)
        return site.compute_intensive and not named

    def keeps_saved(self, site: Site, name: ValueName | None) -> bool:
        return self.parts is not None and name not in self.placements and not covers(self.parts, site.path)

    def solve(self, graph: Graph, saved: Collection[Value]) -> Collection[Value]:
        named = set() if self.parts is None else nodes_in(self.parts, graph)
        barred = {node for node in graph.nodes if node.compute_intensive and node not in named}
        fixed = set() if self.parts is None else {value for value in saved if value.node not in named}
        held = {value for value in graph.values if value.held or value in saved}
        chosen = cheapest_to_save(graph, saved, held, barred, fixed)
        for value in graph.values:
            if value.node is not None:
                # Two kinds of call may need different matmuls. Holding one that is not needed costs only this layer.
                settled = value.node in barred and self.placements.get(value.name) is SAVE  # type: ignore[arg-type]
                if value.name is not None and not settled:
                    self.placements[value.name] = SAVE if value in chosen else RECOMPUTE
        self.placements.labels = frozenset(name[1] for name, placement in self.placements.items() if placement is SAVE)
        return chosen


@functools.lru_cache(1024)
def _labels_of(names: frozenset[ValueName]) -> frozenset[str]:
    return frozenset(name[1] for name in names)


def cheapest_to_save(
    graph: Graph,
    saved: Collection[Value],
    held: Collection[Value],
    barred: Collection[Node],
    fixed: Collection[Value] = (),
    avoided: Collection[Value] = (),
) -> set[Value]:
    """The fewest bytes among `held` from which all of `saved` can be had with no barred node.

    `fixed` ones are free, and `avoided` ones count for half as much again.
    """
    number = {value: index for index, value in enumerate(graph.values)}
    prices = {number[value]: value.nbytes * _BYTES_MOVED_PER_BYTE_SAVED for value in graph.values if value in held}
    prices |= {number[value]: prices[number[value]] * 3 // 2 for value in avoided}
    # What came from outside the layer is there anyway.
    outside = (value for value in graph.values if value in held and value.node is None and value.name is None)
    prices |= {number[value]: 0 for value in (*fixed, *outside) if not value.opaque or value in fixed}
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
