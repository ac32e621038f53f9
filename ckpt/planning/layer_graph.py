"""A layer's tape reduced to what a choice depends on: values with sizes, and operators with times."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ckpt.compat import internals
from ckpt.engine.graph.values import Blank, OpNode, Read, Value, reachable
from ckpt.engine.partition.partitioners import stored_name
from ckpt.engine.runtime.saved import Group, Saved
from ckpt.memory.survey import nodes_behind
from ckpt.planning.price import price
from ckpt.plans import ValueName
from ckpt.simulation.outcomes import Outcomes
from ckpt.simulation.roofline import Extent


class Operator(NamedTuple):
    reads: int
    makes: int
    seconds: float


@dataclass(frozen=True)
class LayerGraph:
    """A set of values is an integer, with a bit for each. What is there anyway, such as the input, is left out."""

    names: tuple[ValueName, ...]
    sizes: tuple[int, ...]
    operators: tuple[Operator, ...]  # the last first
    saved: int

    def price(self, kept: int) -> tuple[int, float]:
        """Those of `kept` that the backward really needs, and the time to rebuild the rest of what it does."""
        needed, seconds, dropped = self.saved, 0.0, ~kept
        for reads, makes, time in self.operators:
            if needed & makes & dropped:
                needed |= reads
                seconds += time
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


def graphs_behind(loss: Tensor, outcomes: Outcomes) -> dict[str, LayerGraph]:
    """By the layer's name, after a forward under `full` on the replay engine."""
    groups: dict[str, Group] = {}
    for node in nodes_behind([loss]):
        groups.update((item.layer, item.group) for item in internals.saved_by(node) if isinstance(item, Saved))
    times: dict[Any, float] = {}
    return {name: _reduced([value for _, value in group.dropped()], outcomes, times) for name, group in groups.items()}


def _reduced(saved: list[Value], outcomes: Outcomes, times: dict[Any, float]) -> LayerGraph:
    made = {value: stored_name(value.name) for value in reachable(saved) if value.node and value.name}
    nodes = sorted({value.node for value in made if isinstance(value.node, OpNode)}, key=lambda node: node.order)
    sizes: dict[ValueName, int] = {}
    for value in (value for node in nodes for value in node.made() if value in made):
        sizes[made[value]] = sizes.get(made[value], 0) + value.nbytes
    bits = {name: 1 << index for index, name in enumerate(sizes)}

    def as_set(values: Iterable[Value]) -> int:
        return sum({bits[made[value]] for value in values if value in made})

    def seconds(node: OpNode) -> float:
        args, kwargs = _described(node.args), {key: _described(item) for key, item in node.kwargs.items()}
        if (key := (node.info, repr((args, kwargs)))) not in times:
            try:
                outcome = outcomes.work_out(node.info, args, kwargs)
            except RuntimeError:  # the shape of its result depends on values
                outcome = outcomes.price(node.info, args, kwargs, None)
            times[key] = price(outcomes.target, outcome.seconds, outcome.flops)
        return times[key]

    operators = (Operator(as_set(node.inputs), as_set(node.made()), seconds(node)) for node in reversed(nodes))
    return LayerGraph(tuple(sizes), tuple(sizes.values()), tuple(operators), as_set(saved))


def _described(item: Any) -> Any:
    if isinstance(item, Read | Blank):
        dtype, size, stride = item.geometry[:3]
        return Extent(dtype, tuple(size), stride)
    if isinstance(item, list | tuple):
        return [_described(entry) for entry in item]
    return None if hasattr(item, "clone_state") else item
