"""The planner's search against an exact integer program, and its nesting against the recurrence."""

import dataclasses
import functools
import random

import numpy as np
import pytest
from scipy import optimize

from ckpt.memory.tracer import Job, Tracer
from ckpt.planning import nesting
from ckpt.planning.allocation import Move, Problem
from ckpt.planning.frontier import frontier, spread
from ckpt.planning.layer_graph import LayerGraph, Operator, members
from ckpt.planning.moves import Moves
from ckpt.simulation.targets import CPU
from tests import zoo


def optimum(graph, layers, budget, working):
    """For each layer and value: is it kept, and is it needed. For each layer and operator: does it run."""
    values, width = len(graph.sizes), 2 * len(graph.sizes) + len(graph.operators)
    rows, limits = [], []
    seconds, lowest = np.zeros((layers, width)), np.zeros((layers, width))

    def at_most(limit, *terms):
        rows.append(row := np.zeros((layers, width)))
        limits.append(limit)
        for place, weight in terms:
            row[place] += weight

    for layer in range(layers):
        lowest[layer, [values + value for value in members(graph.saved)]] = 1
        for runs, (reads, makes, time, _) in enumerate(graph.operators, 2 * values):
            seconds[layer, runs] = time
            for value in members(makes):
                at_most(0, ((layer, values + value), 1), ((layer, value), -1), ((layer, runs), -1))
            for value in members(reads):
                at_most(0, ((layer, runs), 1), ((layer, values + value), -1))
        at_most(budget - working, (np.s_[:layer, :values], graph.sizes))
    at_most(budget, (np.s_[:, :values], graph.sizes))
    constraints = optimize.LinearConstraint(np.array(rows).reshape(len(rows), -1), ub=limits)
    scale = 1 / seconds.max()
    bounds = optimize.Bounds(lowest.ravel(), 1)
    return optimize.milp(scale * seconds.ravel(), constraints=constraints, integrality=1, bounds=bounds).fun / scale


def assert_near_the_optimum(graph, layers):
    points, saved = spread(frontier(graph), 64), graph.bytes_of(graph.saved)
    working = saved // 2
    moves = [Move(1, point.nbytes, working, point.seconds, point.kept) for point in points]
    problem = Problem([moves] * layers, [0] * (layers + 1))
    for share in (0.1, 0.3, 0.5, 0.7):
        budget = working + int(share * (layers * saved - working))
        chosen = problem.solve(budget)
        assert problem.peak_of(chosen) <= budget
        best = optimum(graph, layers, budget, working)
        assert best * 0.999 <= sum(move.seconds for move in chosen) <= 1.05 * best + 1e-12


def random_graph(seed):
    """Many operators cost the same per byte, as matmuls do, so a minimum cut alone leaves wide gaps."""
    draw = random.Random(seed)
    sizes = [draw.choice((1, 4, 16, 16, 56)) * 256 for _ in range(draw.randint(8, 16))]
    operators = []
    for index, size in enumerate(sizes):
        reads = sum({1 << draw.randrange(max(index - 4, 0), index) for _ in range(2 if index else 0)})
        operators.append(Operator(reads, 1 << index, size * draw.choice((1.0, 20.0, 20.0, draw.uniform(1, 40)))))
    saved = sum(1 << index for index in range(len(sizes)) if draw.random() < 0.6 or index == len(sizes) - 1)
    return LayerGraph((), tuple(sizes), tuple(reversed(operators)), saved)


@pytest.mark.parametrize("seed", range(12))
def test_on_random_graphs_the_plan_costs_within_5_percent_of_the_optimum(seed):
    assert_near_the_optimum(random_graph(seed), layers=1 + seed % 3)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_on_real_layers_too(name):
    tracer = Tracer(Job(*zoo.build(name), CPU))
    (graph,) = Moves(tracer).classes()
    graph = dataclasses.replace(graph, operators=tuple(op._replace(also_makes=0) for op in graph.operators))
    assert_near_the_optimum(graph, layers=2)


@functools.cache
def fewest_forwards(length, slots):
    if length == 1 or slots == 1:
        return length * (length - 1) // 2
    splits = range(1, length)
    return min(n + fewest_forwards(n, slots) + fewest_forwards(length - n, slots - 1) for n in splits)


@pytest.mark.parametrize("slots", [1, 2, 3, 5])
def test_a_nested_schedule_holds_no_more_than_its_slots_and_does_the_fewest_forwards(slots):
    for length in range(1, 24):
        left, held, forwards = nesting.schedule(length, slots), {0}, 0
        for layer in reversed(range(length)):
            for passed in range(max(held) + 1, layer + 1):
                forwards += 1
                left[passed] -= 1
                held |= {passed} if not left[passed] else set()
            held.discard(layer)
            assert len(held) <= slots
        assert forwards == nesting.advances(length, slots) == fewest_forwards(length, slots)
