"""The work and the time of a layer's matmuls, from the sizes in its graph.

A layer is looked at once, and batches then change length. So a cost is given for a batch with as many tokens as the one
that was seen, in sequences of any length. Attention over a whole sequence then grows with that length. All else stays
the same, as does attention in windows.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import NamedTuple

from ckpt.engine.auto import seconds
from ckpt.engine.graph.op_info import Kind
from ckpt.engine.graph.values import Graph, Node, Value
from ckpt.engine.partition.parts import attention_cores
from ckpt.engine.tiling.recording import TiledTraits
from ckpt.simulation.targets import Target


class ByLength(NamedTuple):
    fixed: float
    per_token: float = 0.0
    side: int = 0  # of the stack's input, along which attention runs

    def at(self, shape: Sequence[int]) -> float:
        return self.fixed + self.per_token * (shape[self.side] if self.side < len(shape) else 0)

    def over(self, unit: float) -> ByLength:
        return ByLength(self.fixed / unit, self.per_token / unit, self.side)


class MatmulCosts:
    """`shape` is that of the stack's input."""

    def __init__(self, graph: Graph, card: Target, shape: Sequence[int]) -> None:
        self.cores = attention_cores(graph)
        self.products = {node: made for node, made in graph.products().items() if made and _is_worth_sparing(node)}
        self.work = {node: _work(node, made) for node, made in self.products.items()}
        self.seconds = {node: _seconds(card, node, made, self.work[node]) for node, made in self.products.items()}
        attention = (node for node in self.products if _is_attention(node, self.cores))
        sides = {node: _side_of(node, self.products[node], shape) for node in attention}
        self._side = max((side for side in sides.values() if side is not None), default=0)
        self._growing = {node for node, side in sides.items() if side == self._side}
        self._length = shape[self._side]

    def work_of(self, nodes: Iterable[Node]) -> ByLength:
        return self._total(self.work, nodes)

    def seconds_of(self, nodes: Iterable[Node]) -> ByLength:
        return self._total(self.seconds, nodes)

    def _total(self, costs: Mapping[Node, float], nodes: Iterable[Node]) -> ByLength:
        fixed = growing = 0.0
        for node in nodes:
            if node in self._growing:
                growing += costs[node]
            else:
                fixed += costs[node]
        return ByLength(fixed, growing / self._length, self._side)


def is_unfused_sdpa(node: Node) -> bool:
    """One torch call that has both matmuls and a softmax."""
    return node.traits.kind is Kind.MATMUL and node.traits.softmax


def _is_attention(node: Node, cores: Collection[Node]) -> bool:
    """Of a matmul: fused attention, or either product of unfused attention."""
    is_unfused = not node.compute_intensive and any(value.node in cores for value in node.inputs)
    return node.traits.kind is Kind.ATTENTION or node in cores or is_unfused or is_unfused_sdpa(node)


def _side_of(node: Node, made: list[Value], shape: Sequence[int]) -> int | None:
    """The side of the stack's input that is as long as this attention. None if it works on windows or chunks.

    The first side usually counts the rows, so it is taken for the length only if it is the longest.
    """
    layout = max(made, key=lambda value: value.nbytes).layout
    lengths = () if layout is None else layout[1][-3:-1] if node.traits.kind is Kind.ATTENTION else layout[1][-2:-1]
    matching = [side for side, size in enumerate(shape[:-1]) if size in lengths and (side or size == max(shape[:-1]))]
    return max(matching, key=lambda side: (shape[side], side), default=None)


def _is_worth_sparing(node: Node) -> bool:
    """Any matmul but query times key inside an unfused SDPA call. Sparing that takes up to three score matrices."""
    return node.compute_intensive or (node.traits.kind is Kind.MATMUL and not node.traits.attention_core)


def _work(node: Node, made: list[Value]) -> float:
    """Multiplications, up to a factor for the dtype. Sizes tell them, whatever the kernel.

    A matmul that makes mkn of them has operands of mk and kn elements and a result of mn, whose product is (mkn)².
    """
    if isinstance(node.traits, TiledTraits):
        return sum(math.sqrt(math.prod(three)) for three in node.traits.matmul_sizes)
    result = max(made, key=lambda value: value.nbytes)
    shape, itemsize = (result.layout[1], result.layout[0].itemsize) if result.layout else ((), 1)
    is_fused = node.traits.kind is Kind.ATTENTION
    if (is_fused or is_unfused_sdpa(node)) and len(shape) > 2:
        matmuls = 2 if is_fused else 1  # unfused, holding the result spares only the second
        return matmuls * result.nbytes * max(shape[-3:-1]) * math.sqrt(itemsize)
    operands = sorted(_bytes_read(node))[-2:]
    batch = 1 if node.compute_intensive else math.prod(shape[:-2]) or 1  # with no weight, all three have this factor
    return math.sqrt(result.nbytes * math.prod(operands) / batch)


def _bytes_read(node: Node) -> list[int]:
    """Of each input. A view may show a part of its value, as the queries are a third of a fused projection."""
    viewed = {place: dtype.itemsize * math.prod(shape) for place, (dtype, shape, *_) in (node.views or {}).items()}
    return [viewed.get(place, value.nbytes) for place, value in enumerate(node.inputs)]


def _seconds(card: Target, node: Node, made: list[Value], work: float) -> float:
    """A thin matmul, such as an adapter's or that of an expert with few tokens, takes the time of its bytes.

    Not so on a CPU, whose caches hold them.
    """
    itemsize = next((value.layout[0].itemsize for value in made if value.layout), 2)
    nbytes = sum([*(value.nbytes for value in made), *_bytes_read(node)]) if card.is_cuda else 0
    return seconds.of_kernel(card, 2 * work / itemsize**1.5, nbytes, itemsize)
