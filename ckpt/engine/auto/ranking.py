"""Which of a layer's values `auto` holds while there is room, and how much recompute each one spares.

They are the fewest bytes with which no matmul is redone: what `selective` would save, and the products inside unfused
attention. Each keeps its node, so it can still be dropped later.

Work is counted for each byte of the layer's input, in units of its forward without attention.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from ckpt.engine.auto.matmul_costs import ByLength, MatmulCosts, is_unfused_sdpa
from ckpt.engine.graph.values import RECOMPUTE, SAVE, Graph, Node, Placement, Site, Value
from ckpt.engine.layer import Layer
from ckpt.engine.partition.partitioners import Partitioner, cheapest_to_save
from ckpt.plans import ValueName
from ckpt.simulation.targets import Target


class Worth(NamedTuple):
    density: ByLength  # the seconds spared for each byte, beside the layer's mean
    # The work of each matmul that runs again if the value is dropped, by the name of its result. Values may share one.
    matmuls: Mapping[ValueName | None, ByLength]

    def rank(self, shape: Sequence[int]) -> int:
        """The lowest is dropped first."""
        density = self.density.at(shape)
        return round(math.log2(density)) if density else -64


class Ranking(NamedTuple):
    worth: dict[ValueName, Worth | None]  # None for a compute-intensive result that is better recomputed from others
    labels: frozenset[str]
    forward: ByLength  # its work
    full: ByLength  # the part of that which `full` redoes


UNRANKED = Ranking({}, frozenset(), ByLength(1.0), ByLength(1.0))
UNKNOWN = Worth(ByLength(1.0), {})
_MOST_RANKINGS = 32


class Rankings(dict[int, Ranking]):
    """Of a stack's layers, by their places in it."""


def of(layer: Layer) -> Ranking:
    return layer.stack.state_of(Rankings).get(layer.index, UNRANKED)


class RankingPartitioner(Partitioner):
    needs_names = keeps_nodes = True

    def __init__(
        self,
        ranking: Ranking,
        holds: bool,
        solving: bool,
        known: dict[int, Ranking],
        card: Target,
        shape: Sequence[int],
    ) -> None:
        """Like layers share their ranking through `known`. `shape` is that of the stack's input."""
        self.card, self.shape = card, shape
        self.ranking, self.holds, self.solving, self.known = ranking, holds, solving, known
        self.labels = ranking.labels

    def place(self, site: Site, name: ValueName | None) -> Placement:
        return SAVE if self.holds and self.ranking.worth.get(name, site.compute_intensive) else RECOMPUTE  # type: ignore[arg-type]

    def solve(self, graph: Graph, saved: Collection[Value]) -> None:
        if 0 in self.shape:  # an empty batch shows no work
            return
        key = hash((self.shape, *((value.name, value.nbytes, value in saved) for value in graph.values if value.node)))
        if key not in self.known:
            if len(self.known) >= _MOST_RANKINGS:
                self.known.clear()
            self.known[key] = _rank(graph, saved, MatmulCosts(graph, self.card, self.shape), self.shape)
        found = self.known[key]
        # A name that this call lacks may come back, as an expert's does.
        self.ranking = found._replace(worth=self.ranking.worth | found.worth, labels=self.ranking.labels | found.labels)


def _rank(graph: Graph, saved: Collection[Value], costs: MatmulCosts, shape: Sequence[int]) -> Ranking:
    matmuls = costs.work.keys()
    chosen = _choose(graph, saved, matmuls)
    behind = {value: _nodes_behind(value, chosen) & matmuls for value in chosen if value.node and value.name}
    redone = matmuls & {value.node for value in graph.needed_for(saved) if value.node}  # under `full`
    unit = costs.work_of(matmuls).fixed or sum(costs.work.values()) or 1.0

    densities = _densities(behind, costs, shape)
    worth: dict[ValueName, Worth | None] = {v.name: None for v in graph.values if v.name and v.node in matmuls}
    for value, nodes in behind.items():
        assert value.name is not None
        spared = {costs.products[node][0].name: costs.work_of([node]).over(unit) for node in nodes & redone}
        worth[value.name] = Worth(densities[value], spared)

    scores = [*filter(is_unfused_sdpa, matmuls)]  # once more, for query times key, which is always redone
    forward = costs.work_of([*matmuls, *scores]).over(unit) if any(costs.work.values()) else UNRANKED.forward
    labels = frozenset(name[1] for name, found in worth.items() if found)
    return Ranking(worth, labels, forward, costs.work_of([*redone, *scores]).over(unit))


def _choose(graph: Graph, saved: Collection[Value], matmuls: Collection[Node]) -> set[Value]:
    """The fewest bytes with which no matmul is redone.

    `query @ key.T` may save copies of its operands, but can run again only from the operands themselves. So those are
    held in place of copies of the same size.
    """
    candidates = {value for value in graph.values if value.name is not None or value.held}
    products = {node for node in matmuls if not node.compute_intensive}  # of two activations
    copies = {value for value in candidates if value.node and value.node.whole in products}
    return cheapest_to_save(graph, saved, candidates, matmuls, avoided=copies)


def _densities(behind: Mapping[Value, set[Node]], costs: MatmulCosts, shape: Sequence[int]) -> dict[Value, ByLength]:
    """For each value, from the matmuls that it spares. See `Worth.density`."""
    tokenwise_bytes = sum(value.nbytes for value in behind if value.node not in costs.cores)
    mean = (costs.seconds_of(costs.seconds).fixed or 1.0) / (tokenwise_bytes or 1)
    nbytes: collections.Counter[ValueName | None] = collections.Counter()
    for value in behind:  # attention's two results have one name
        nbytes[value.name] += value.nbytes
    densities = {}
    for value, nodes in behind.items():
        density = costs.seconds_of(nodes).over(mean * max(nbytes[value.name], 1))
        is_scores = value.node in costs.cores  # whose bytes grow as their work does
        densities[value] = ByLength(density.at(shape)) if is_scores else density
    return densities


def _nodes_behind(value: Value, chosen: Collection[Value]) -> set[Node]:
    """Those that run to recompute this one value, if the other chosen ones are there."""
    pending, nodes = [value.node], set()
    while pending:
        if (node := pending.pop()) is not None and node not in nodes:
            nodes.add(node)
            pending += [source.node for source in node.inputs if source not in chosen]
    return nodes
