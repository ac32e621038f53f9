"""A layer's graph reduced to what a choice depends on: values with sizes, and nodes with times."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ckpt.compat import internals
from ckpt.engine.graph.values import Node, Value, reachable
from ckpt.engine.runtime.executor import Executor
from ckpt.engine.runtime.saved import Group, Saved
from ckpt.memory.survey import nodes_behind
from ckpt.planning.price import price
from ckpt.plans import ValueName
from ckpt.simulation.kernels import Kernels


class Operator(NamedTuple):
    reads: int
    makes: int
    seconds: float
    also_makes: int = 0  # the products of its parts, which then need not run


@dataclass(frozen=True)
class LayerGraph:
    """A set of values is an integer, with a bit for each. What is there anyway, such as the input, is left out."""

    names: tuple[ValueName, ...]
    sizes: tuple[int, ...]
    operators: tuple[Operator, ...]  # the last first
    saved: int

    def price(self, kept: int) -> tuple[int, float]:
        """Those of `kept` that the backward really needs, and the time to recompute the rest of what it does."""
        needed, seconds, missing = self.saved, 0.0, ~kept
        for reads, makes, time, also_makes in self.operators:
            if needed & makes & missing:
                needed |= reads
                seconds += time
                missing &= ~also_makes
        return needed & kept, seconds

    def bytes_of(self, values: int) -> int:
        return sum(self.sizes[index] for index in members(values))

    def names_of(self, values: int) -> tuple[ValueName, ...]:
        return tuple(self.names[index] for index in members(values))


def members(values: int) -> Iterator[int]:
    while values:
        lowest = values & -values
        yield lowest.bit_length() - 1
        values ^= lowest


def graphs_behind(loss: Tensor, kernels: Kernels) -> dict[str, LayerGraph]:
    """By the layer's name, after a simulated forward in which each layer names its values and keeps none."""
    groups: dict[str, Group] = {}
    for node in nodes_behind([loss]):
        dropped = (item for item in internals.saved_by(node) if isinstance(item, Saved) and item.value is not None)
        groups.update((item.layer, item.group) for item in dropped)
    times: dict[Any, list[float]] = {}
    return {name: _reduced([*group.dropped().values()], kernels, times) for name, group in groups.items()}


class _Timer(Executor):
    """Recomputes a layer in the simulation, and reads each node's price off the allocation log."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__()
        self.log, self.target = kernels.log, kernels.outcomes.target
        self.seconds: dict[Node, float] = {}

    def time(self, values: list[Value]) -> dict[Node, float]:
        self._expect(list(values))
        self._recompute(list(values))
        return self.seconds

    def _run_all(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            start = len(self.log.seconds)
            super()._run_all([node])
            self.seconds[node] = price(self.target, sum(self.log.seconds[start:]), sum(self.log.flops[start:]))


def _reduced(saved: list[Value], kernels: Kernels, times: dict[Any, list[float]]) -> LayerGraph:
    values = [value for value in reachable(saved) if value.node and value.name]
    made: dict[Node, list[Value]] = {}
    sizes: dict[ValueName, int] = {}
    for value in sorted(values, key=lambda value: (value.node and value.node.order, value.position)):
        assert value.node is not None and value.name is not None
        made.setdefault(value.node, []).append(value)
        sizes[value.name] = sizes.get(value.name, 0) + value.nbytes
    bits = {name: 1 << index for index, name in enumerate(sizes)}

    def as_set(values: Iterable[Value]) -> int:
        return sum({bits[value.name] for value in values if value.name in bits and value.node in made})

    def parts_of(whole: Node) -> int:
        return sum(as_set(made[node]) for node in parts if node.whole and node.whole() is whole)

    parts = [node for node in made if node.whole is not None]
    key = tuple(sizes.items()), tuple(source.nbytes for node in made for source in node.inputs)
    if key not in times:  # like layers take the same time
        seconds = _Timer(kernels).time(saved)
        times[key] = [seconds[node] for node in made]
    operators = [
        Operator(as_set(node.inputs), as_set(products), time, parts_of(node))
        for (node, products), time in zip(made.items(), times[key], strict=True)
    ]
    return LayerGraph(tuple(sizes), tuple(sizes.values()), tuple(reversed(operators)), as_set(saved))
