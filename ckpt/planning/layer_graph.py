"""A layer's graph reduced to what a choice depends on: values with sizes, and nodes with times."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from torch import Tensor

from ckpt.compat import torch_autograd
from ckpt.compat.autograd_graph import nodes_behind
from ckpt.engine.graph.values import Node, Value
from ckpt.engine.runtime.executor import Executor, Replay
from ckpt.engine.runtime.saved import Group, Saved
from ckpt.engine.runtime.tape import Tape
from ckpt.engine.runtime.tape_graph import graph_of
from ckpt.engine.schedule.requests import Instruction, Requests
from ckpt.planning import ties
from ckpt.planning.price import price
from ckpt.plans import ValueName
from ckpt.simulation.kernels import Kernels
from ckpt.simulation.variations import Variation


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
    tied: tuple[tuple[ValueName, ValueName], ...] = ()  # further names, each with the one of `names` that it goes with
    floats: int = 0  # those that are no masks or indices, and so can be offloaded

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
        names = dict.fromkeys(self.names[index] for index in members(values))
        return (*names, *(name for name, leader in self.tied if leader in names))


def members(values: int) -> Iterator[int]:
    while values:
        lowest = values & -values
        yield lowest.bit_length() - 1
        values ^= lowest


def graphs_behind(
    loss: Tensor, kernels: Kernels, elsewhere: Sequence[tuple[Variation, Mapping[str, ties.Sizes]]] = ()
) -> dict[str, LayerGraph]:
    """By the layer's name, after a simulated forward in which each layer names its values and keeps none.

    `elsewhere` has `sizes_behind` for the other cases of the step.
    """
    times: dict[Any, list[float]] = {}
    graphs = {}
    for name, saved in _saved_behind(loss).items():
        others = [(variation, sizes.get(name, {})) for variation, sizes in elsewhere]
        graphs[name] = _reduced(saved, ties.find(_sizes(saved), others), kernels, times)
    return graphs


def sizes_behind(loss: Tensor) -> dict[str, ties.Sizes]:
    return {name: _sizes(saved) for name, saved in _saved_behind(loss).items()}


class _Dropped(NamedTuple):
    """What one call of a layer has dropped."""

    tape: Tape
    values: set[Value]
    needed: set[Value]  # with what recomputing those reads


def _saved_behind(loss: Tensor) -> dict[str, _Dropped]:
    calls: dict[str, tuple[Group, Tape]] = {}
    for node in nodes_behind([loss]):
        dropped = (item for item in torch_autograd.saved_by(node) if isinstance(item, Saved))
        calls.update((item.layer, (item.group, item.tape)) for item in dropped if item.group is not None)
    found = {}
    for name, (group, tape) in calls.items():
        assert tape.schedule is not None
        graph = graph_of(tape, tape.schedule.makers)
        values = graph.values_at(group.readers()[tape].values())
        found[name] = _Dropped(tape, values, graph.needed_for(values))
    return found


def _in_order(saved: _Dropped) -> list[Value]:
    """Those that can be recomputed, among these and their sources."""
    values = [value for value in saved.needed if value.node and value.name]
    return sorted(values, key=lambda value: (value.node and value.node.index, value.position))


def _sizes(saved: _Dropped) -> dict[ValueName, int]:
    sizes: dict[ValueName, int] = {}
    for value in _in_order(saved):
        assert value.name is not None
        sizes[value.name] = sizes.get(value.name, 0) + value.nbytes
    return sizes


def _time_nodes(saved: _Dropped, kernels: Kernels) -> dict[int, float]:
    """Recomputes a layer in the simulation, and reads each node's price off the allocation log."""
    log, target, seconds = kernels.log, kernels.outcomes.target, {}

    class Timer(Replay):
        def run(self, instructions: Sequence[Instruction]) -> None:
            for instruction in instructions:
                start = len(log.seconds)
                super().run([instruction])
                seconds[instruction.node] = price(target, sum(log.seconds[start:]), sum(log.flops[start:]))

    assert saved.tape.schedule is not None
    each_part_alone = Requests(saved.tape.schedule.requests.flow._replace(wholes={}))
    wanted = dict(enumerate(sorted(value.index for value in saved.values)))
    timer = Timer(Executor(), saved.tape, wanted.copy(), each_part_alone)
    for reader, value in wanted.items():
        timer.take(reader, value)
    return seconds


def _reduced(
    saved: _Dropped, tied: Mapping[ValueName, ValueName], kernels: Kernels, times: dict[Any, list[float]]
) -> LayerGraph:
    made: dict[Node, list[Value]] = {}
    sizes: dict[ValueName, int] = {}
    for value in _in_order(saved):
        assert value.node is not None and value.name is not None
        made.setdefault(value.node, []).append(value)
        leader = tied.get(value.name, value.name)
        sizes[leader] = sizes.get(leader, 0) + value.nbytes
    bits = {name: 1 << index for index, name in enumerate(sizes)}
    bits |= {name: bits[leader] for name, leader in tied.items()}

    def as_set(values: Iterable[Value]) -> int:
        return sum({bits[value.name] for value in values if value.name in bits and value.node in made})

    def parts_of(whole: Node) -> int:
        return as_set(value for node in parts if node.whole is whole for value in made[node])

    parts = [node for node in made if node.whole is not None]
    key = tuple(sizes.items()), tuple(source.nbytes for node in made for source in node.inputs)
    if key not in times:  # like layers take the same time
        seconds = _time_nodes(saved, kernels)
        times[key] = [seconds[node.index] for node in made]
    merged: dict[tuple[int, int, int], float] = {}  # the experts' like operators become one, as their values have
    for (node, products), time in zip(made.items(), times[key], strict=True):
        edges = as_set(node.inputs), as_set(products), parts_of(node)
        merged[edges] = merged.get(edges, 0.0) + time
    operators = tuple(Operator(reads, makes, time, also) for (reads, makes, also), time in reversed(merged.items()))
    floats = as_set(v for products in made.values() for v in products if v.layout and v.layout[0].is_floating_point)
    return LayerGraph(tuple(sizes), tuple(sizes.values()), operators, as_set(saved.values), tuple(tied.items()), floats)
