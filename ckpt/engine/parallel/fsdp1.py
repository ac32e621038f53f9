"""A layer with FSDP1 units inside it, as PEFT and verl make one of each adapter, runs under torch's own checkpoint.

Such a unit frees its weights' storage as it returns, and tracks the backward with a state machine that expects that
checkpoint's order of calls. A unit around a whole layer needs none of this.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ckpt.compat import nn_modules, torch_tensors
from ckpt.engine.diagnostics import LastCall, Path
from ckpt.engine.graph import storage
from ckpt.engine.layer import Layer
from ckpt.engine.runtime.function_node import recomputing
from ckpt.engine.runtime.generators import Generators
from ckpt.engine.runtime.snapshot import Snapshot
from ckpt.errors import RecomputeError
from ckpt.undo import Undo

_CAUSE = "it has FSDP1 units inside, so torch's checkpoint recomputes all of it"


class _HasUnitsInside(dict[int, bool]):
    """By the layer's place in the stack, as found at its first call with gradients."""


def has_units_inside(layer: Layer, module: nn.Module) -> bool:
    if layer.index not in (known := layer.stack.state_of(_HasUnitsInside)):
        known[layer.index] = any(map(nn_modules.is_fsdp1, module.modules()))
    return known[layer.index]


def run_checkpointed(layer: Layer, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    stack, spec = layer.stack, layer.spec
    layer.note(LastCall(Path.RERUN, _CAUSE), "rerun", _CAUSE)
    if spec.keeps_values or spec.offloads or spec.tiled or stack.group_size > 1 or stack.controller is not None:
        message = f"{layer.name}: {stack.policy} acts as full, as {_CAUSE}. Use FSDP2, or make units of whole layers."
        stack.notices.warn("fsdp1-inside", message)
    tensors, pending = storage.tensors_in((args, kwargs)), [(args, kwargs)]
    snapshot = Snapshot(module, (args, kwargs), _same, Tensor)
    generators = Generators({tensor.device for tensor in tensors}, snapshot.stateful)
    buffers = [(buffer, torch_tensors.version_of(buffer)) for buffer in module.buffers()]
    # A batch norm's kernel moves no version counter, so all small buffers are taken to change.
    contents = [
        (each, each.clone()) for each, _ in buffers if each.nbytes <= storage.SMALL_BUFFER and all(each.stride())
    ]

    def run(*_: Tensor) -> Any:
        """The recompute meets the layer and its arguments as they were, and leaves them as they are."""
        if pending:
            first = pending.pop()
            return forward(*first[0], **first[1])
        _leave_weights_to_fsdp(snapshot)
        with Undo() as undo, recomputing(), snapshot.restored(_same) as again, generators.restored():
            undo.callback(_fill, [(buffer, buffer.clone()) for buffer, _ in contents])
            _fill(contents)
            return forward(*again[0], **again[1])

    outputs = checkpoint(run, *tensors, use_reentrant=False)
    if any(each.nbytes > storage.SMALL_BUFFER and torch_tensors.version_of(each) != then for each, then in buffers):
        raise RecomputeError(f"{layer.name}: it writes to a large buffer, and {_CAUSE}. Use FSDP2.")
    return outputs


def _leave_weights_to_fsdp(snapshot: Snapshot) -> None:
    """Each time that it gathers them, it puts new views of them on their modules."""
    snapshot.attributes = [entry for entry in snapshot.attributes if not nn_modules.is_fsdp1(entry[0])]
    snapshot.weights = []  # a flat parameter's attributes are FSDP's buffers
    for module, then, _ in snapshot.attributes:
        then.update(nn_modules.weights_by_attribute(module))


def _fill(contents: list[tuple[Tensor, Tensor]]) -> None:
    for buffer, content in contents:
        buffer.data.copy_(content)


def _same(tensor: Tensor) -> Tensor:
    return tensor
