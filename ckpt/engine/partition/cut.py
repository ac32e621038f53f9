"""The minimum cut between what the backward needs and what it would cost to recompute.

`selective`, the compiler's marks and the planner all choose with it. They differ only in their prices.
"""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

# Not imported lazily: an import leaves garbage that holds the calling frames, and so a layer's tensors.
import networkx

_SOURCE, _SINK = (-1, 0), (-2, 0)  # a step is a pair too. With text in them, the order of a set would vary by process.


class Edge(NamedTuple):
    """A node that may run again. Values are numbers, since networkx has reference cycles and must hold no tensor."""

    reads: Sequence[int]
    makes: Sequence[int]
    price: int


def minimum_cut(needed: Iterable[int], steps: Sequence[Edge], prices: Mapping[int, int]) -> set[int]:
    """The values to save, so that all of `needed` can be had at the least total price.

    `prices` has the price of saving each value that can be saved. The source side of the cut holds what the backward
    needs: values, and the steps that it runs. A value that is cut off from its step is saved.
    """
    network = networkx.DiGraph()
    network.add_nodes_from((_SOURCE, _SINK))
    maker = {value: index for index, step in enumerate(steps) for value in step.makes}
    pending = list(dict.fromkeys(needed))
    network.add_edges_from((_SOURCE, value) for value in pending)
    reached = set(pending)
    while pending:
        value = pending.pop()
        step = (0, maker[value]) if value in maker else _SINK
        if step not in network:
            reads = steps[maker[value]].reads
            network.add_edge(step, _SINK, capacity=steps[maker[value]].price)
            network.add_edges_from((step, source) for source in reads)
            pending += [source for source in dict.fromkeys(reads) if source not in reached]
            reached.update(reads)
        network.add_edge(value, step, **({"capacity": prices[value]} if value in prices else {}))
    flow = networkx.algorithms.flow.boykov_kolmogorov
    side = networkx.minimum_cut(network, _SOURCE, _SINK, flow_func=flow)[1][0]
    return {value for value in reached if value in side and (0, maker.get(value)) not in side}
