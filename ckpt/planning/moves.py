"""The choices open to each layer, with what they cost. Costs come from the real engine, not from a model of it.

Layers with the same graph form a class. One trace tries another choice on each layer of a class, so a few traces price
all the choices of all the classes. Each case of the step (see `cases.py`) is priced, and a choice costs the most bytes
that it takes in any of them.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ckpt.attach.planned import bare_name, weights_digest
from ckpt.integrations import own_checkpointing
from ckpt.memory.tracer import Tracer
from ckpt.memory.watch import layer_names
from ckpt.planning import nesting
from ckpt.planning.allocation import Move, Problem
from ckpt.planning.frontier import frontier, spread
from ckpt.planning.layer_graph import LayerGraph, graphs_behind, sizes_behind
from ckpt.planning.profile import Cost, Profile
from ckpt.plans import LayerPlan, Plan

_CHOICES = 64  # at most, for a class
_LAYERS_TRACED = 160  # for pricing, unless the model has more
_MOST_REBUILDS = 4  # of an input, under nesting
# Recording a layer takes host time. A GPU mostly hides it, but between equal plans fewer recorded layers are better.
_RECORDING_SHARE = 0.002  # of the layer's forward
_EVERYTHING, _INPUT, _SELECTIVE = (LayerPlan("", keeps) for keeps in ("everything", "input", "selective"))


class Run(NamedTuple):
    """Layers that keep one input. With `slots` they are nested, and otherwise one group."""

    slots: int


class Moves:
    def __init__(self, tracer: Tracer, *others: Tracer) -> None:
        self.names = layer_names(tracer.job.model, tracer.layers)
        self._blank = Plan(model=type(tracer.job.model).__name__, weights=weights_digest(tracer.job.model))
        if any(map(own_checkpointing.is_enabled, tracer.layers)):  # any plan takes its place
            for case in (tracer, *others):
                case.plain = case.trace(self.plan_with({}))
        self.plain = Profile(tracer.plain, tracer.job.target)
        profiles = {case: Profile(case.plain, case.job.target) for case in others}
        # A case that runs other layers cannot be added up with these. The planner still traces each plan on it.
        self._cases = {tracer: self.plain} | {c: p for c, p in profiles.items() if p.order == self.plain.order}
        self._between = list(map(max, zip(*(plain.between for plain in self._cases.values()), strict=True)))
        self._follows = set.intersection(*(plain.follows for plain in self._cases.values()))

    @functools.cached_property
    def flat(self) -> Problem:
        """Every layer keeps at least its input."""
        moves = [
            [Move(1, cost.kept, cost.peak, cost.seconds, choice) for choice, cost in self._costs[layer].items()]
            for layer in self.plain.order
        ]
        return Problem(moves, self._between)

    @functools.cached_property
    def nested(self) -> Problem:
        moves = [[*single, *self._runs(first)] for first, single in enumerate(self.flat.moves)]
        return Problem(moves, self._between)

    def plan_of(self, moves: Sequence[Move]) -> Plan:
        choices = itertools.chain.from_iterable(map(_layer_plans, moves))
        return self.plan_with(dict(zip(self.plain.order, choices, strict=True)))

    def plan_with(self, choices: Mapping[int, LayerPlan]) -> Plan:
        named = enumerate(map(bare_name, self.names))
        layers = tuple(dataclasses.replace(choices.get(layer, _EVERYTHING), name=name) for layer, name in named)
        return dataclasses.replace(self._blank, layers=layers)

    def full(self) -> Plan:
        return self.plan_with(dict.fromkeys(self.plain.order, _INPUT))

    @functools.cached_property
    def _costs(self) -> dict[int, dict[LayerPlan, Cost]]:
        classes = self.classes()
        most_rounds = max(_LAYERS_TRACED // max(len(self.plain.order), 1), 1)
        trials: list[dict[int, LayerPlan]] = [{} for _ in range(most_rounds)]
        for graph, layers in classes.items():
            places = itertools.product(trials, reversed(layers))
            for choice, (trial, layer) in zip(_choices(graph, len(layers) * most_rounds), places, strict=False):
                trial[layer] = choice
        class_of = {layer: layers for layers in classes.values() for layer in layers}
        priced = [self._price(case, trials, class_of) for case in self._cases]
        return {
            layer: {choice: Cost.covering([costs[layer][choice] for costs in priced]) for choice in choices}
            for layer, choices in priced[0].items()
        }

    def _price(
        self, case: Tracer, trials: Sequence[Mapping[int, LayerPlan]], class_of: Mapping[int, list[int]]
    ) -> dict[int, dict[LayerPlan, Cost]]:
        plain = self._cases[case]
        costs = {layer: {_EVERYTHING: cost._replace(seconds=0.0)} for layer, cost in plain.costs.items()}
        for trial in filter(None, trials):
            tried = Profile(case.trace(self.plan_with(trial)), case.job.target)
            for layer, choice in trial.items():
                recording = Cost(seconds=_RECORDING_SHARE * plain.forward_seconds[layer])
                change = tried.costs[layer].plus(plain.costs[layer], -1).plus(recording)
                for other in class_of[layer]:
                    costs[other][choice] = costs[other][_EVERYTHING].plus(change)
        return costs

    def classes(self) -> dict[LayerGraph, list[int]]:
        naming = self.plan_with(dict.fromkeys(self.plain.order, LayerPlan("", "listed")))
        (given, *others), elsewhere = self._cases, []
        for case in others:
            with case.after_forward(naming, engine="replay") as (loss, _):
                elsewhere.append((case.variation, sizes_behind(loss)))
        with given.after_forward(naming, engine="replay") as (loss, kernels):
            graphs = graphs_behind(loss, kernels, elsewhere)
        classes = collections.defaultdict(list)
        for layer in self.plain.order:
            if (graph := graphs.get(self.names[layer])) is not None:  # else it is frozen, and saves nothing
                classes[graph].append(layer)
        return classes

    def _runs(self, first: int) -> Iterator[Move]:
        order, plain = self.plain.order, self.plain
        head = self._costs[order[first]].get(_INPUT)
        if head is None:
            return
        forward = backward = group_peak = held = size = 0
        rebuilding = advancing = tails = 0.0
        next_length = 2
        for length, layer in enumerate(itertools.islice(order, first, None), 1):
            cost = self._costs[layer].get(_INPUT)
            if cost is None or (length > 1 and layer not in self._follows):
                return
            rebuilding += cost.seconds
            forward = max(forward, cost.forward_peak + head.kept * (length > 1))
            backward, size = max(backward, cost.backward_peak), max(size, cost.kept)
            group_peak = max(group_peak, forward, held + cost.backward_peak)
            if length == next_length:
                next_length += 1 + length // 24  # every short length, and a ladder of the long ones
                yield Move(length, head.kept, group_peak, rebuilding + tails, Run(0))
                for slots in sorted({nesting.fewest_slots(length, n + 1) for n in range(_MOST_REBUILDS)}):
                    seconds = rebuilding + advancing / (length - 1) * nesting.advances(length, slots)
                    yield Move(length, head.kept, max(forward, backward + slots * size), seconds, Run(slots))
            held += self._costs[layer][_EVERYTHING].kept
            advancing += plain.forward_seconds[layer]
            tails += max((1 + _RECORDING_SHARE) * plain.forward_seconds[layer] - cost.seconds, 0)


def _choices(graph: LayerGraph, count: int) -> list[LayerPlan]:
    """The fixed policies, and then points between them."""
    points = spread(frontier(graph), min(count, _CHOICES))[1:-1]
    return [_INPUT, _SELECTIVE, *(LayerPlan("", "listed", graph.names_of(point.kept)) for point in points)]


def _layer_plans(move: Move) -> list[LayerPlan]:
    if not isinstance(move.choice, Run):
        return [move.choice]
    if not move.choice.slots:
        return [dataclasses.replace(_INPUT, grouped=index > 0) for index in range(move.length)]
    return [dataclasses.replace(_INPUT, rebuilds=n) for n in nesting.schedule(move.length, move.choice.slots)]
