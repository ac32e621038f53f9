"""Trying out a custom Function or operator, once for each kind of call, before anything is dropped that depends on it.

Such code may depend on state that nothing here can put back. The end of its first layer is the last moment at which
that can be found out at no cost to the gradients: what it made is still there, and can simply be saved.

A kernel that adds with atomics differs from itself by rounding. On a GPU two plain runs then differ too, so it is
recomputed all the same. On a CPU, or with deterministic algorithms on, its results are saved.
"""

from __future__ import annotations

import collections
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from ckpt.compat import torch_modes
from ckpt.engine.capture.recording import Recording
from ckpt.engine.graph import storage
from ckpt.engine.graph.op_info import custom_kernels_may_differ
from ckpt.engine.graph.sketch import LEAST_TOLERANCE
from ckpt.engine.graph.values import Verdict
from ckpt.engine.runtime import randomness
from ckpt.engine.runtime.executor import run_alone
from ckpt.engine.runtime.function_node import FunctionNode
from ckpt.engine.runtime.generators import Generators
from ckpt.engine.runtime.tape import Tape
from ckpt.engine.schedule.schedule import Schedule


def settle_doubts(recording: Recording) -> None:
    """For values that a Function may have overwritten. What they hold now serves only to prove an untried node."""
    tape, storages = recording.tape, recording.storages
    while storages.in_doubt:
        value = storages.in_doubt.pop()
        verdict = (node := tape.maker_of(value)) and tape.nodes[node].traits.verdict
        can_try = value in tape.residuals and not randomness.is_capturing()
        if node and verdict and verdict.passed is None and can_try and _difference(tape, node, [value]) == 0:
            verdict.passed = recording.learnt = True
        storages.give_up(value)


def try_out(recording: Recording, schedule: Schedule) -> bool:
    """True if some value that was to be recomputed has lost its node."""
    tape, storages = recording.tape, recording.storages
    untried: dict[int, list[int]] = collections.defaultdict(list)
    for value in sorted(schedule.needed):
        node = schedule.makers[value]
        if node is not None and (verdict := tape.nodes[node].traits.verdict) and not verdict.passed:
            untried[node].append(value)
    lost = False
    for node, values in untried.items():
        traits = tape.nodes[node].traits
        verdict, comparable = traits.verdict, all(value in tape.residuals for value in values)
        if verdict.passed is None and comparable and not lost and not randomness.is_capturing():
            _judge(verdict, _difference(tape, node, values), tape.residuals[values[0]].tensor.device)
            recording.learnt = True
        if verdict.unordered:
            _waive_checksums(recording, values)
        if not verdict.passed:
            lost, why = True, verdict.reason_to_save(f"the Function or operator {traits.label}")
            for value in values:
                tape.forget_maker(value)
                storages.note_opaque(why, value)
                # It may differ in padding alone. A rerun still compares what is made from it.
                storages.digests[value].expected = None
    return lost


def _judge(verdict: Verdict, difference: float, device: torch.device) -> None:
    verdict.unordered = 0 < difference <= 1
    verdict.passed = difference == 0 or (verdict.unordered and custom_kernels_may_differ(device.type == "cpu"))


def _waive_checksums(recording: Recording, values: list[int]) -> None:
    """For these values, and for what is made from them. It is too late to take sketches in their place."""
    tape, reached = recording.tape, set(values)
    for value in range(min(values), len(tape.entries)):
        node = tape.maker_of(value)
        if value in reached or (node is not None and not reached.isdisjoint(tape.inputs_of(node))):
            reached.add(value)
            if not (digest := recording.storages.digests[value]).tolerance:
                digest.tolerance, digest.expected = LEAST_TOLERANCE, None


def _difference(tape: Tape, index: int, values: list[int]) -> float:
    """In units of what rounding explains. Infinite if it moves a generator, as only the default one is rewound."""
    node = tape.nodes[index]
    held = node.snapshot.stateful if isinstance(node, FunctionNode) else ()
    generators = Generators({tape.residuals[value].tensor.device for value in values}, held)
    with generators.restored():
        try:
            products = run_alone(tape, index)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # the program ran it with no error, so this one comes of calling it again
            return math.inf
        return math.inf if generators.have_moved() else max(_distance(tape, value, products) for value in values)


def _distance(tape: Tape, value: int, products: Mapping[int, Tensor]) -> float:
    """Only its own tensor is compared, as a kernel may leave padding around it uninitialised."""
    tensor, first = products.get(tape.positions.get(value, 0)), tape.residuals[value].tensor
    if tensor is None or tensor.untyped_storage().nbytes() != tape.sizes[value]:
        return math.inf
    layout = storage.layout_of(first)
    if value in tape.layouts and not storage.is_equivalent(storage.layout_of(tensor), layout):
        return math.inf
    if storage.same_bits(second := storage.view_of(tensor, layout), first):
        return 0
    if not first.is_floating_point() or first.element_size() < 2:
        return math.inf
    with torch_modes.kernels_only():
        rounding = torch.finfo(first.dtype).eps ** (2 / 3) * torch.linalg.vector_norm(first, math.inf)
        distance = float(torch.linalg.vector_norm(second - first, math.inf) / rounding)
    return distance if distance > 0 else math.inf  # not a number, or zeros of opposite signs
