"""Which values of a layer to keep.

`full` keeps none of its own. `selective` could simply keep every weight matmul's result, but that holds both halves of
an adapter where their sum would do, and a last projection that nothing needs. So it takes a minimum cut, once, and
remembers the outcome by name (rule 11).
"""

from __future__ import annotations

from collections.abc import Collection, Sequence

# Not imported lazily: an import leaves garbage that holds the calling frames, and so a layer's tensors.
import networkx

from ckpt.engine.graph.op_info import Kind
from ckpt.engine.graph.values import Name, Node, OpNode, Value
from ckpt.engine.parts import Parts
from ckpt.plans import ValueName

# Keeping a byte is worth moving this many in a replay. Bytes decide, except for values as small as a norm's statistics.
_BYTES_MOVED_PER_BYTE_KEPT = 512


class Choice:
    """Keeps nothing that can be rebuilt."""

    solving = False

    def keeps_result(self, node: OpNode, name: Name) -> bool:
        return False

    def keeps_saved(self, value: Value) -> bool:
        return False


class ListedChoice(Choice):
    """Keeps what a plan lists. What the plan has not seen is rebuilt, which costs time and never memory."""

    def __init__(self, listed: Collection[ValueName]) -> None:
        self.listed = listed

    def keeps_result(self, node: OpNode, name: Name) -> bool:
        return stored_name(name) in self.listed


def stored_name(name: Name) -> ValueName:
    """Fused attention has one name for all its kernels and results, as the kernel may change with the batch."""
    path, info, occurrence, position = name
    return (path, "attention", occurrence, 0) if info.attention else (path, info.label, occurrence, position)


class SelectiveChoice(Choice):
    """With no parts named, keeps what is dear. With parts, keeps everything else."""

    def __init__(self, parts: Parts | None, decisions: dict[Name, bool], solving: bool) -> None:
        self.parts = parts
        self.decisions = decisions
        self.solving = solving

    def keeps_result(self, node: OpNode, name: Name) -> bool:
        if self.solving:  # the candidates, beside what autograd saves
            return node.compute_intensive or node.info.sums
        decision = self.decisions.get(name)
        if not node.compute_intensive:
            return bool(decision)
        if self.parts is None or node.info.kind is Kind.ATTENTION:
            return True
        return not self.parts.cover(node.path) if decision is None else decision

    def keeps_saved(self, value: Value) -> bool:
        if self.parts is None or value.name is None or self.solving or value.name in self.decisions:
            return False
        return not self.parts.cover(value.name[0])

    def solve(self, nodes: Sequence[OpNode], values: Sequence[Value], saved: Collection[Value]) -> None:
        if self.parts is None:
            barred: set[Node] = {node for node in nodes if node.compute_intensive}
            fixed: set[Value] = set()
        else:
            named = self.parts.select(nodes)
            barred = {node for node in nodes if node.compute_intensive and node not in named}
            fixed = set(saved).difference(value for node in named for value in node.made())
        kept = minimum_cut(saved, barred, fixed)
        for value in values:
            if value.name is not None and value.node is not None:
                value.wanted = self.decisions[value.name] = value in kept or value.node in barred


def minimum_cut(saved: Collection[Value], barred: Collection[Node], fixed: Collection[Value]) -> set[Value]:
    """The cheapest values to keep so that all of `saved` can be had without running a barred node.

    The source side holds what the backward needs: values, and the nodes that it runs. A value cut off from its node is
    kept, at the price of its bytes, and a node that runs pays for the bytes that it moves.
    """
    source, sink = -1, -2
    numbers: dict[Value | Node, int] = {}  # the graph has reference cycles, so it must not hold tensors
    graph = networkx.DiGraph()
    graph.add_nodes_from((source, sink))
    pending: list[Value | Node] = []

    def link(start: int, end: Value | Node, capacity: int | None = None) -> None:
        if end not in numbers:
            numbers[end] = len(numbers)
            pending.append(end)
        graph.add_edge(start, numbers[end], **({} if capacity is None else {"capacity": capacity}))

    for value in saved:
        link(source, value)
    while pending:
        item = pending.pop()
        if isinstance(item, Node):
            made = sum(value.nbytes for value in item.made())
            graph.add_edge(numbers[item], sink, capacity=1 + made + sum(value.nbytes for value in item.inputs))
            for value in item.inputs:
                link(numbers[item], value)
        elif item not in fixed:
            price = None if item.keep is None else item.nbytes * _BYTES_MOVED_PER_BYTE_KEPT
            if item.node is not None and item.node not in barred:
                link(numbers[item], item.node, price)
            elif price is None:
                graph.add_edge(numbers[item], sink)
            elif item.node is not None or item.doubt is not None:  # else it came from outside, and is there anyway
                graph.add_edge(numbers[item], sink, capacity=price)

    flow = networkx.algorithms.flow.shortest_augmenting_path
    needed = networkx.minimum_cut(graph, source, sink, flow_func=flow)[1][0]
    return {
        item
        for item, number in numbers.items()
        if isinstance(item, Value) and number in needed and numbers.get(item.node) not in needed  # type: ignore[arg-type]
    } | set(fixed)
