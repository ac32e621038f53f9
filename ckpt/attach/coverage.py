"""Warning when most of a step's activations lie outside the layers that were found.

The first backward reads the autograd graph, where each node knows the size of its results. The nodes between the uses
of two weights are counted for the smallest module that holds both. So a head's logits count for no block.
"""

from __future__ import annotations

import collections
import functools
import re
import weakref
from collections.abc import Iterable, Sequence
from typing import Any

from torch import nn

from ckpt.attach import find
from ckpt.compat import frames, torch_autograd, torch_modes
from ckpt.engine.auto.head_memory import activations_and_weights
from ckpt.engine.graph.storage import tensors_in
from ckpt.engine.layer import Stack
from ckpt.integrations import own_checkpointing

Path = tuple[str, ...]


@torch_modes.never_compiled
def watch(stack: Stack, outputs: Any) -> None:
    if (node := next(filter(None, map(torch_autograd.grad_fn_of, tensors_in(outputs))), None)) is not None:
        node.register_prehook(functools.partial(_look, weakref.ref(stack)))


def _look(ref: weakref.ref[Stack], _: Any) -> None:
    stack = ref()
    if stack is None or not stack.checks_coverage or (model := stack.model()) is None:
        return
    stack.checks_coverage = False
    with torch_modes.no_torch_function():
        total, inside = _bytes_by_module(model, frames.backward_roots())
    layers = {_path(name) for name, module in model.named_modules() if own_checkpointing.is_claimed(module)}
    missed = list(_missed_blocks(model, (), layers, inside, collections.Counter(map(type, model.modules()))))
    outside = sum(inside[path] for path in missed) - sum(inside[path] for path in layers if _is_in(path, missed))
    if outside > total / 2:
        chosen = [*missed, *sorted(path for path in layers if not _is_in(path, missed))]
        patterns = list(dict.fromkeys(re.sub(r"\b\d+\b", "*", ".".join(path)) for path in chosen))
        stack.notices.warn(
            "outside-layers",
            f"About {outside / total:.0%} of this step's activations lie outside the layers that were found, where "
            f"{stack.policy} cannot reach them. Call ckpt.apply(model, policy, layers={patterns}).",
        )


def _bytes_by_module(model: nn.Module, roots: Sequence[Any]) -> tuple[int, collections.Counter[Path]]:
    owners = {id(weight): _path(name)[:-1] for name, weight in model.named_parameters()}
    inside: collections.Counter[Path] = collections.Counter()
    total = since = 0
    last: Path = ()
    for nbytes, leaves in activations_and_weights(roots):
        for owner in (owners[id(leaf)] for leaf in leaves if id(leaf) in owners):
            for length in range(1, len(owner) + 1):
                inside[owner[:length]] += since * (owner[:length] == last[:length])
            since, last = 0, owner
        total, since = total + nbytes, since + nbytes
    return total, inside


def _missed_blocks(
    module: nn.Module, path: Path, layers: set[Path], inside: collections.Counter[Path], counts: dict[type, int]
) -> Iterable[Path]:
    """The outermost blocks of a class that repeats. Where those hold little of a block, that block itself."""
    if path in layers or (path and not inside[path]):
        return []
    is_block = bool(path) and find.is_callable_block(module)
    if is_block and counts[type(module)] > 1 and not find.is_stage(module):
        return [path]
    children = module.named_children()
    below = [p for name, child in children for p in _missed_blocks(child, (*path, name), layers, inside, counts)]
    is_little = 2 * sum(inside[found] for found in below) < inside[path]
    return [path] if is_block and is_little and not own_checkpointing.has_claimed(module) else below


def _path(name: str) -> Path:
    return tuple(name.split("."))


def _is_in(path: Path, others: Sequence[Path]) -> bool:
    return any(path[: len(other)] == other for other in others)
