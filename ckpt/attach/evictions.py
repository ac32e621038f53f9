"""Noticing that a layer's own hooks copy its weights in for each pass, and evict them afterwards.

Those hooks run outside the engine, which would take each copy for a weight and hold it until the backward. Once an
eviction is seen, the stack's layers are recorded with their hooks, and a copy is recomputed like any other value.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ckpt.compat import nn_modules, torch_modes
from ckpt.engine.graph import storage
from ckpt.engine.layer import Layer, Stack
from ckpt.engine.parallel import units
from ckpt.integrations import deepspeed


class _Call:
    """Where a layer's weights lay during its forward."""

    def __init__(self, module: nn.Module, index: int) -> None:
        self.module, self.index, self.places = weakref.ref(module), index, _places(module)

    def was_evicted(self) -> bool:
        return bool(self.places and (module := self.module()) is not None and self.places - _places(module))


_LAST_CALLS: weakref.WeakKeyDictionary[Stack, _Call] = weakref.WeakKeyDictionary()


@torch_modes.never_compiled
def watch(layer: Layer, module: nn.Module, on_eviction: Callable[[Stack], None]) -> None:
    """Call it as the forward of a layer with hooks starts. A later layer's hook may be the one that evicts."""
    if not torch.is_grad_enabled() or units.units_of(module) or deepspeed.is_sharded(module):
        return
    stack, last = layer.stack, _LAST_CALLS.get(layer.stack)
    if last is not None and last.index < layer.index and last.was_evicted():
        on_eviction(stack)
    call = _LAST_CALLS[stack] = _Call(module, layer.index)

    def look(*_: Any) -> None:
        handle.remove()
        if call.was_evicted():
            on_eviction(stack)

    if last is None and call.places and nn_modules.has_forward_hooks(module):  # in time for the second layer
        handle = module.register_forward_hook(look, always_call=True)


def _places(module: nn.Module) -> set[weakref.ref[torch.UntypedStorage]]:
    with torch_modes.no_torch_function():
        weights = (weight for weight in module.parameters() if not nn.parameter.is_lazy(weight))
        return {weakref.ref(weight.untyped_storage()) for weight in weights if storage.is_plain(weight)}
