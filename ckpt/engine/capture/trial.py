"""Trying out a custom Function or operator, once for each kind of call, before anything is dropped that depends on it.

Such code may depend on state that nothing here can put back. The end of its first layer is the last moment at which
that can be found out at no cost to the gradients: what it made is still there, and can simply be saved.
"""

from __future__ import annotations

import collections
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from ckpt.engine.capture.recording import Recording
from ckpt.engine.graph import storage
from ckpt.engine.graph.values import Node, Placement, Value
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
            verdict.passed, recording.learnt = _gives_the_same(node, values), True
        if not verdict.passed:
            lost = recording.storages.has_lost = True
            why = f"the Function or operator {node.traits.label} gives other results when it is called again"
            why = (
                why
                if verdict.passed is False
                else f"the Function or operator {node.traits.label} has not been tried out"
            )
            recording.storages.opaque = recording.storages.opaque or why
            for value in values:
                value.node, value.opaque, value.placement = None, why, Placement.SAVE
    return lost


def _gives_the_same(node: Node, values: list[Value]) -> bool:
    """It fails if it moves a generator, since only the device's default one is rewound for it."""
    held = node.snapshot.stateful if isinstance(node, FunctionNode) else ()
    generators = Generators({value.residual.tensor.device for value in values}, held)
    with generators.restored():
        try:
            products = Executor().run_alone(node)
        except torch.OutOfMemoryError:
            raise
        except Exception:  # the program ran it with no error, so this one comes of calling it again
            return False
        return not generators.have_moved() and all(_matches(value, products) for value in values)


def _matches(value: Value, products: Mapping[int, Tensor]) -> bool:
    """Only its own tensor is compared, as a kernel may leave padding around it uninitialised."""
    tensor, held = products.get(value.position), value.residual
    if tensor is None or tensor.untyped_storage().nbytes() != value.nbytes:
        return False
    layout = storage.layout_of(held.tensor)
    if value.layout is not None and not storage.is_equivalent(storage.layout_of(tensor), layout):
        return False
    return storage.same_bits(storage.view_of(tensor, layout), held.tensor)
