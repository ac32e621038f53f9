"""Trying out a custom Function or operator, once for each kind of call, before anything is dropped that depends on it.

Such code may depend on state that nothing here can put back. The end of its first layer is the last moment at which
that can be found out at no cost to the gradients: what it made is still there, and can simply be saved.

A kernel that adds with atomics differs from itself by rounding. On a GPU two plain runs then differ too, so it is
recomputed all the same. On a CPU, or with deterministic algorithms on, its results are saved.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from ckpt.compat import internals
from ckpt.engine.capture.recording import Recording
from ckpt.engine.graph import storage
from ckpt.engine.graph.op_info import custom_kernels_may_differ
from ckpt.engine.graph.sketch import LEAST_TOLERANCE
from ckpt.engine.graph.values import Node, Placement, Value, Verdict
from ckpt.engine.runtime import randomness
from ckpt.engine.runtime.executor import Executor
from ckpt.engine.runtime.function_node import FunctionNode
from ckpt.engine.runtime.generators import Generators


def try_out(recording: Recording, needed: Collection[Value]) -> bool:
    """True if some value that was to be recomputed has lost its node."""
    untried: dict[Node, list[Value]] = collections.defaultdict(list)
    for value in recording.graph.values:
        if value in needed and (node := value.node) and node.traits.verdict and not node.traits.verdict.passed:
            untried[node].append(value)
    lost = False
    for node, values in untried.items():
        verdict = node.traits.verdict
        assert verdict is not None
        comparable = all(value.residual is not None for value in values) and all(v.available for v in node.inputs)
        if verdict.passed is None and comparable and not lost and not randomness.is_capturing():
            _judge(verdict, _difference(node, values), values[0].residual.tensor.device)
            recording.learnt = True
        if verdict.unordered:
            _waive_checksums(recording, values)
        if not verdict.passed:
            lost = recording.storages.has_lost = True
            why = verdict.reason_to_save(f"the Function or operator {node.traits.label}")
            recording.storages.opaque = recording.storages.opaque or why or None
            for value in values:
                value.node, value.opaque, value.placement = None, why, Placement.SAVE
                value.expected = None  # it may differ in padding alone; a rerun still compares what is made from it
    return lost


def _judge(verdict: Verdict, difference: float, device: torch.device) -> None:
    verdict.unordered = 0 < difference <= 1
    verdict.passed = difference == 0 or (verdict.unordered and custom_kernels_may_differ(device.type == "cpu"))


def _waive_checksums(recording: Recording, values: list[Value]) -> None:
    """For these values, and for what is made from them. It is too late to take sketches in their place."""
    reached = set(values)
    for value in recording.graph.values:
        if value in reached or (value.node is not None and not reached.isdisjoint(value.node.inputs)):
            reached.add(value)
            if not value.tolerance:
                value.tolerance, value.expected = LEAST_TOLERANCE, None


def _difference(node: Node, values: list[Value]) -> float:
    """In units of what rounding explains. Infinite if it moves a generator, as only the default one is rewound."""
    held = node.snapshot.stateful if isinstance(node, FunctionNode) else ()
    generators = Generators({value.residual.tensor.device for value in values}, held)
    with generators.restored():
        try:
            products = Executor().run_alone(node)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # the program ran it with no error, so this one comes of calling it again
            return math.inf
        return math.inf if generators.have_moved() else max(_distance(value, products) for value in values)


def _distance(value: Value, products: Mapping[int, Tensor]) -> float:
    """Only its own tensor is compared, as a kernel may leave padding around it uninitialised."""
    tensor, first = products.get(value.position), value.residual.tensor
    if tensor is None or tensor.untyped_storage().nbytes() != value.nbytes:
        return math.inf
    layout = storage.layout_of(first)
    if value.layout is not None and not storage.is_equivalent(storage.layout_of(tensor), layout):
        return math.inf
    if storage.same_bits(second := storage.view_of(tensor, layout), first):
        return 0
    if not first.is_floating_point() or first.element_size() < 2:
        return math.inf
    with internals.kernels_only():
        rounding = torch.finfo(first.dtype).eps ** (2 / 3) * torch.linalg.vector_norm(first, math.inf)
        distance = float(torch.linalg.vector_norm(second - first, math.inf) / rounding)
    return distance if distance > 0 else math.inf  # not a number, or zeros of opposite signs
