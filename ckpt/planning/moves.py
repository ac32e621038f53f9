"""The choices open to each layer, with what they cost. Costs come from the real engine, not from a model of it.

Layers with the same graph form a class. One trace tries another choice on each layer of a class, so a few traces price
all the choices of all the classes. Each case of the step (see `cases.py`) is priced, and a choice costs the most bytes
that it takes in any of them.
"""

from __future__ import annotations

import collections
import dataclasses
import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from ckpt.attach import stages
from ckpt.attach.planned import bare_name, weights_digest
from ckpt.integrations import own_checkpointing
from ckpt.memory.layer_hooks import layer_names
from ckpt.memory.tracer import Tracer
from ckpt.planning import nesting
from ckpt.planning.allocation import Move, Problem
from ckpt.planning.frontier import frontier, spread
from ckpt.planning.layer_graph import LayerGraph, graphs_behind, sizes_behind
from ckpt.planning.offloads import Site, offloading
from ckpt.planning.profile import Cost, Profile
from ckpt.plans import LayerPlan, Plan

_CHOICES, _TILED_CHOICES = 64, 12  # at most, for a class
_LAYERS_TRACED = 160  # for pricing, unless the model has more
_MOST_REBUILDS = 4  # of an input, under nesting
# Recording a layer takes host time. A GPU mostly hides it, but between equal plans fewer recorded layers are better.
_RECORDING_SHARE = 0.002  # of the layer's forward
_EVERYTHING, _INPUT, _SELECTIVE = (LayerPlan("", keeps) for keeps in ("everything", "input", "selective"))


class LayerSpan(NamedTuple):
    """Layers that keep one input. With `slots` they are nested, and otherwise one group."""

    slots: int
    tiled: bool = False


class Moves:
    def __init__(self, tracer: Tracer, *others: Tracer, offload: bool = False) -> None:
        self.offload, self._target = offload, tracer.job.target
        self.names = layer_names(tracer.job.model, tracer.layers)
        by_stage = enumerate(stages.by_stage(tracer.job.model, tracer.layers))
        self.stage_of = {tracer.layers.index(layer): number for number, stage in by_stage for layer in stage}
        self._blank = Plan(model=type(tracer.job.model).__name__, weights=weights_digest(tracer.job.model))
        if any(map(own_checkpointing.is_enabled, tracer.layers)):  # any plan takes its place
            for case in (tracer, *others):
                case.plain = case.trace(self.plan_with({}))
        self.plain = Profile(tracer.plain, tracer.job.target)
        profiles = {case: Profile(case.plain, case.job.target) for case in others}
        # A case that runs other layers cannot be added up with these. The planner still traces each plan on it.
        self._cases = {tracer: self.plain} | {c: p for c, p in profiles.items() if p.order == self.plain.order}
        # Each by whether the layers are tiled.
        self._known_between: dict[bool, list[int]] = {}
        self._known_moves: dict[bool, dict[int, list[Move]]] = {}
        self._costs: dict[bool, dict[int, dict[LayerPlan, Cost]]] = {}
        self._follows = set.intersection(*(plain.follows for plain in self._cases.values()))

    def quickest(self, goal: int, tile: bool, host_budget: float) -> tuple[Problem, list[Move]] | None:
        """Nested groups are tried only where nothing else fits. None if they do not either."""
        for nested in (False, True):
            found = [self._within(goal, tile, nested, host_budget, only_inputs=False)]
            if self.offload and host_budget < math.inf:
                found.append(self._within(goal, tile, nested, host_budget, only_inputs=True))
            if solved := [pair for pair in found if pair is not None]:
                return min(solved, key=lambda pair: sum(move.seconds for move in pair[1]))
        return None

    def leanest(self, tile: bool, host_budget: float) -> Problem:
        if host_budget == math.inf:
            return self.problem(tile, nested=True)
        inputs = (self.plain.input_bytes[layer] * self.plain.calls[layer] for layer in self.plain.order)
        return self.problem(tile, True, sum(total <= host_budget for total in itertools.accumulate(inputs)), True)

    def _within(
        self, goal: int, tile: bool, nested: bool, host_budget: float, only_inputs: bool
    ) -> tuple[Problem, list[Move]] | None:
        """A host that is too small for all goes to the first layers, whose tensors wait longest."""
        best, fewest, most = None, 0, len(self.plain.order) if self.offload else 0
        count = most
        while fewest <= most:
            problem = self.problem(tile, nested, count, only_inputs)
            moves = problem.solve(goal) if goal >= problem.needs()[0] else None
            if moves is not None and sum(move.host for move in moves) > host_budget:
                most = count - 1
            else:
                best, fewest = best if moves is None else (problem, moves), count + 1
            count = (fewest + most) // 2
        return best

    def problem(self, tile: bool, nested: bool, offloading: float = math.inf, only_inputs: bool = False) -> Problem:
        """With offloads in only so many of the first layers."""
        moves = []
        for first, layer in enumerate(self.plain.order):
            single = [move for tiled in {False, tile} for move in self._single(tiled)[layer]]
            if first >= offloading or only_inputs:
                most = self.plain.input_bytes[layer] * self.plain.calls[layer] * (first < offloading)
                single = [move for move in single if move.host <= most]
            moves.append([*single, *(move for tiled in {False, tile} if nested for move in self._runs(first, tiled))])
        return Problem(moves, self._between(tile))

    def plan_of(self, moves: Sequence[Move], tile: bool) -> Plan:
        choices = itertools.chain.from_iterable(map(_layer_plans, moves))
        return self.plan_with(dict(zip(self.plain.order, choices, strict=True)), tile)

    def plan_with(self, choices: Mapping[int, LayerPlan], tile: bool = False) -> Plan:
        named = enumerate(map(bare_name, self.names))
        layers = tuple(dataclasses.replace(choices.get(layer, _EVERYTHING), name=name) for layer, name in named)
        return dataclasses.replace(self._blank, layers=layers, tile=tile)

    def full(self, tile: bool = False, offload: bool = False) -> Plan:
        choice = dataclasses.replace(_INPUT, tiled=tile, offloads=offload)
        choices = dict.fromkeys(self.plain.order, choice)
        for before, layer in () if offload else itertools.pairwise(self.plain.order):
            if layer in self.stage_of and self.stage_of[layer] == self.stage_of.get(before):
                choices[layer] = dataclasses.replace(choice, rebuilds=1)
        return self.plan_with(choices, tile)

    def _between(self, tile: bool) -> list[int]:
        """Tiles reach the final norm too."""
        if tile not in self._known_between:
            tiled = (Profile(case.trace(self.plan_with({}, tile)), case.job.target) for case in self._cases)
            profiles = tiled if tile else self._cases.values()
            self._known_between[tile] = list(map(max, zip(*(profile.between for profile in profiles), strict=True)))
        return self._known_between[tile]

    def _single(self, tiled: bool) -> dict[int, list[Move]]:
        """By layer, the choices that concern it alone."""
        if tiled not in self._known_moves:
            classes, plain = self.classes(tiled), self.plain
            graphs = {layer: graph for graph, layers in classes.items() for layer in layers}
            self._costs[tiled], self._known_moves[tiled] = self._priced(classes, tiled), collections.defaultdict(list)
            for layer, costs in self._costs[tiled].items():
                moves = self._known_moves[tiled][layer]
                moves += [Move(1, cost.kept, cost.peak, cost.seconds, choice) for choice, cost in costs.items()]
                if self.offload and layer in graphs:
                    hides = self._target.is_cuda and layer != plain.order[-1]
                    sizes = plain.input_bytes[layer], plain.calls[layer]
                    site = Site(self._target, graphs[layer], *sizes, hides * plain.forward_seconds[layer] / sizes[1])
                    moves += [move for choice, cost in costs.items() for move in offloading(site, choice, cost)]
        return self._known_moves[tiled]

    def _priced(self, classes: Mapping[LayerGraph, list[int]], tiled: bool) -> dict[int, dict[LayerPlan, Cost]]:
        most_rounds = max(_LAYERS_TRACED // max(len(self.plain.order), 1), 1)
        rounds: list[dict[int, LayerPlan]] = [{} for _ in range(most_rounds)]
        for graph, layers in classes.items():
            places = itertools.product(rounds, reversed(layers))
            count = min(len(layers) * most_rounds, _TILED_CHOICES if tiled else _CHOICES)
            for choice, (choices, layer) in zip(_choices(graph, count, self.offload), places, strict=False):
                choices[layer] = dataclasses.replace(choice, tiled=tiled)
        class_of = {layer: layers for layers in classes.values() for layer in layers}
        priced = [self._price(case, rounds, class_of) for case in self._cases]
        return {
            layer: {choice: Cost.covering([costs[layer][choice] for costs in priced]) for choice in choices}
            for layer, choices in priced[0].items()
        }

    def _price(
        self, case: Tracer, rounds: Sequence[Mapping[int, LayerPlan]], class_of: Mapping[int, list[int]]
    ) -> dict[int, dict[LayerPlan, Cost]]:
        plain = self._cases[case]
        costs = {layer: {_EVERYTHING: cost._replace(seconds=0.0)} for layer, cost in plain.costs.items()}
        for choices in filter(None, rounds):
            tried = Profile(case.trace(self.plan_with(choices)), case.job.target)
            for layer, choice in choices.items():
                recording = Cost(seconds=_RECORDING_SHARE * plain.forward_seconds[layer])
                change = tried.costs[layer].plus(plain.costs[layer], -1).plus(recording)
                for other in class_of[layer]:
                    costs[other][choice] = costs[other][_EVERYTHING].plus(change)
        return costs

    def classes(self, tiled: bool = False) -> dict[LayerGraph, list[int]]:
        naming = self.plan_with(dict.fromkeys(self.plain.order, LayerPlan("", "listed", tiled=tiled)))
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

    def _runs(self, first: int, tiled: bool) -> Iterator[Move]:
        order, plain, costs = self.plain.order, self.plain, self._costs[tiled]
        only_input = dataclasses.replace(_INPUT, tiled=tiled)
        head = costs[order[first]].get(only_input)
        if head is None:
            return
        forward = backward = group_peak = held = size = 0
        rebuilding = advancing = tails = 0.0
        next_length = 2
        for length, layer in enumerate(itertools.islice(order, first, None), 1):
            cost = costs[layer].get(only_input)
            if cost is None or (length > 1 and layer not in self._follows):
                return
            rebuilding += cost.seconds
            forward = max(forward, cost.forward_peak + head.kept * (length > 1))
            backward, size = max(backward, cost.backward_peak), max(size, cost.kept)
            group_peak = max(group_peak, forward, held + cost.backward_peak)
            if length == next_length:
                next_length += 1 + length // 24  # every short length, and a ladder of the long ones
                yield Move(length, head.kept, group_peak, rebuilding + tails, LayerSpan(0, tiled))
                for slots in sorted({nesting.fewest_slots(length, n + 1) for n in range(_MOST_REBUILDS)}):
                    seconds = rebuilding + advancing / (length - 1) * nesting.advances(length, slots)
                    yield Move(
                        length, head.kept, max(forward, backward + slots * size), seconds, LayerSpan(slots, tiled)
                    )
            held += costs[layer][_EVERYTHING].kept
            advancing += plain.forward_seconds[layer]
            tails += max((1 + _RECORDING_SHARE) * plain.forward_seconds[layer] - cost.seconds, 0)


def _choices(graph: LayerGraph, count: int, offload: bool) -> list[LayerPlan]:
    """The fixed policies, and then points between them. Listing all that is saved is of use only to offload it."""
    *points, everything = spread(frontier(graph), count - offload)
    points = [everything, *points[1:]] if offload else points[1:]
    return [_INPUT, _SELECTIVE, *(LayerPlan("", "listed", graph.names_of(point.kept)) for point in points)]


def _layer_plans(move: Move) -> list[LayerPlan]:
    if not isinstance(move.choice, LayerSpan):
        return [move.choice]
    only_input = dataclasses.replace(_INPUT, tiled=move.choice.tiled)
    if not move.choice.slots:
        return [dataclasses.replace(only_input, grouped=index > 0) for index in range(move.length)]
    return [dataclasses.replace(only_input, rebuilds=n) for n in nesting.schedule(move.length, move.choice.slots)]
