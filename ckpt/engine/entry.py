"""The way into the engine: decides whether a call of a layer is recorded, lowered for the compiler, or left alone."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ckpt import _torch
from ckpt.engine.call import needs_gradient
from ckpt.engine.layer import Layer
from ckpt.engine.lowering import call_lowered
from ckpt.engine.recorder import Recorder
from ckpt.engine.repeat import run_call
from ckpt.engine.rerun import is_recomputing
from ckpt.kernels import own_checkpointing

_CHECKPOINTS = ("torch.utils.checkpoint", run_call.__module__)  # by where their saved-tensor hooks are defined


def run(layer: Layer, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    if torch.compiler.is_dynamo_compiling():
        return call_lowered(layer.stack, forward, args, kwargs)
    return _run_eagerly(layer, module, forward, args, kwargs)


@_torch.never_compiled
def _run_eagerly(
    layer: Layer, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]
) -> Any:
    if is_recomputing() or _torch.being_traced():
        return forward(*args, **kwargs)
    if obstacle := _obstacle(module):
        layer.stand_aside(*obstacle)
        return forward(*args, **kwargs)
    if not needs_gradient(module, args, kwargs):
        return forward(*args, **kwargs)
    return run_call(layer, module, forward, args, kwargs)


def _obstacle(module: nn.Module) -> tuple[str, str, str] | None:
    """A code, a cause and a remedy, if recording this call would be wrong or would checkpoint it twice."""
    if _torch.under_transform():
        return (
            "transform",
            "torch.func and forward-mode AD do not allow saved tensors to be dropped",
            "The gradients are exact. To save memory, take smaller batches inside the transform.",
        )
    if own_checkpointing.is_active(module):
        return (
            "checkpointed-twice",
            "Transformers' own gradient checkpointing was switched on after ckpt.apply, and runs in its place",
            "Leave gradient_checkpointing off, or call ckpt.apply after enabling it.",
        )
    hooks = _torch.outer_saved_hooks()
    recorded = _torch.count_modes() and any(isinstance(mode, Recorder) for mode in _torch.user_modes())
    if recorded or (hooks and getattr(hooks[0], "__module__", "") in _CHECKPOINTS):
        return ("checkpointed-twice", "it runs inside another checkpoint", "Remove one of the two.")
    return None
