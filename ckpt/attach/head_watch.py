"""The model's head under `auto`, and under a plan with the small loss: the place where that loss begins."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from torch import nn

from ckpt.attach import forward
from ckpt.compat import compiler, torch_autograd, torch_modes
from ckpt.compat.thread_state import guarded
from ckpt.engine.layer import Layer, Stack
from ckpt.engine.small_loss.program import CHUNKS
from ckpt.engine.small_loss.tensors import can_watch
from ckpt.engine.small_loss.watcher import Watcher

_WATCHED = "_ckpt_head_watch"


def watch_heads(model: nn.Module, layers: Sequence[nn.Module], stack: Stack) -> None:
    """The heads are the widest projections outside the layers, if they widen their input."""
    found = list(_projections(model, set(layers)))
    widest = max((module.out_features for module in found), default=0)
    for module in found:
        if (old := vars(module).get(_WATCHED)) and old.layer and old.layer.stack.controller is not stack.controller:
            unwatch(module)  # it came with a copy of another head
        if module.out_features == widest > module.in_features:
            forward.attach_beside(module, HeadWatch, stack)


def is_watched(module: nn.Module) -> bool:
    return _WATCHED in vars(module)


def unwatch(module: nn.Module) -> None:
    forward.take_away(module, _WATCHED)


def _projections(module: nn.Module, layers: set[nn.Module]) -> Iterator[Any]:
    """Linears, and whatever says the same of itself, such as an adapter around one."""
    if module in layers or isinstance(module, torch.jit.ScriptModule):
        return
    if all(type(vars(module).get(name)) is int for name in ("in_features", "out_features")):
        yield module
    else:
        for child in module.children():
            yield from _projections(child, layers)


class HeadWatch(forward.Attachment):
    attribute = _WATCHED

    @compiler.only_inlined
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        module = self.owner()
        call = self.next_forward(module)
        if self.layer is None or compiler.is_at_work():
            return call(*args, **kwargs)
        if (controller := self.layer.stack.controller) and torch.is_grad_enabled() and not controller.awaits_head:
            return call(*args, **kwargs)
        # A custom Function's results must be ordinary tensors.
        if (
            not (args and isinstance(args[0], torch.Tensor))
            or torch_autograd.inside_function()
            or torch_modes.being_traced()
        ):
            return call(*args, **kwargs)
        if not all(map(torch_modes.is_repeatable, torch_modes.function_modes())):  # as while `chunk_loss` defers them
            return call(*args, **kwargs)
        if controller is None:
            guarded(_watch_for_plan, self.layer, logits := call(*args, **kwargs))
            return logits
        guarded(controller.choose_loss, module, args[0])
        guarded(controller.after_logits, module, logits := call(*args, **kwargs))
        return logits


def _watch_for_plan(layer: Layer, logits: object) -> None:
    if why_not := (watcher := layer.stack.state_of(Watcher)).why_not:
        layer.stack.notices.warn(
            "over-budget",
            f"{layer.name}: this step may pass the plan's budget, which counts on the small loss, as {why_not}. "
            "Use auto.",
        )
    with torch_modes.no_torch_function():
        if can_watch(logits) and logits.numel() > logits.shape[-1] * CHUNKS:  # not while it generates
            watcher.watch(logits)
