"""The bytes of a model's weights, gradients and optimizer state."""

from __future__ import annotations

import gc
import weakref
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook

from ckpt.compat import torch_tensors
from ckpt.engine.graph.storage import tensors_in


class States:
    def __init__(self, roots: Iterable[nn.Module], device: torch.device) -> None:
        """Those on another accelerator are left out. Those on the host may be brought here."""
        modules = list(roots)
        every = (weight for module in modules for weight in module.parameters())
        weights = {each: _bytes_of([each]) for each in every if each.device == device or each.is_cpu or each.is_meta}
        self.weights = [(weakref.ref(weight), nbytes) for weight, nbytes in weights.items()]
        self.fixed = sum(weights.values()) + _bytes_of(buffer for module in modules for buffer in module.buffers())

    def is_outdated(self) -> bool:
        """Some weight has been replaced, as by sharding or quantizing."""
        return any(ref() is None for ref, _ in self.weights)

    def gradients(self) -> tuple[int, int]:
        """Those that are there, and those that the next backward will allocate."""
        there = missing = 0
        for ref, nbytes in self.weights:
            if (weight := ref()) is not None and weight.requires_grad:
                if weight.grad is None:
                    missing += nbytes
                else:
                    there += nbytes
        return there, missing


def trainable_bytes(module: nn.Module) -> int:
    return _bytes_of(weight for weight in module.parameters() if weight.requires_grad)


class Optimizers:
    """For a device with no counters. They are found among the live objects once, and later by their steps."""

    def __init__(self) -> None:
        self.known: weakref.WeakKeyDictionary[Optimizer, tuple[int, int]] = weakref.WeakKeyDictionary()
        known = self.known

        def note(optimizer: Optimizer, *_: Any) -> None:
            if not torch.compiler.is_compiling():
                known.setdefault(optimizer, (0, 0))

        for item in gc.get_objects():
            if issubclass(type(item), Optimizer):
                note(item)
        weakref.finalize(self, register_optimizer_step_post_hook(note).remove)

    def state_bytes(self, states: States) -> int:
        by_state = {}  # a trainer's wrapper shares its optimizer's state
        for optimizer, (count, nbytes) in list(self.known.items()):
            if len(state := getattr(optimizer, "state", {})) != count:
                weights = {id(ref()) for ref, _ in states.weights}
                nbytes = _bytes_of(tensors_in([entry for weight, entry in state.items() if id(weight) in weights]))
                self.known[optimizer] = len(state), nbytes
            by_state[id(state)] = nbytes
        return sum(by_state.values())


def _bytes_of(tensors: Iterable[Tensor]) -> int:
    whole = (tensor for tensor in tensors if not nn.parameter.is_lazy(tensor))
    return sum(
        inner.numel() * inner.element_size() for tensor in whole for inner in torch_tensors.inner_tensors(tensor)
    )
