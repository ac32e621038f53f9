"""The way into the engine: decides whether a call of a layer is recorded, lowered for the compiler, or left alone."""

from __future__ import annotations

import itertools
import types
import weakref
from typing import Any

import torch
from torch import nn

from ckpt.compat import compiler, torch_autograd, torch_modes, torch_tensors
from ckpt.compat.thread_state import guarded
from ckpt.engine.call import needs_gradient
from ckpt.engine.capture.modes import CallMode
from ckpt.engine.capture.recorder import Recorder
from ckpt.engine.compile import lowering, pieces, region
from ckpt.engine.compile.lowering import Forward
from ckpt.engine.features import run_layer
from ckpt.engine.layer import Layer
from ckpt.engine.parallel import fsdp1
from ckpt.engine.runtime.function_node import is_recomputing
from ckpt.integrations import own_checkpointing

_CHECKPOINTS = ("torch.utils.checkpoint", Recorder.__module__)  # by where their saved-tensor hooks are defined
_TWICE = "checkpointed-twice", "it runs inside another checkpoint", "Remove one of the two."
_FRAMES: weakref.WeakKeyDictionary[type, dict[str, Forward]] = weakref.WeakKeyDictionary()
_FRAME_NUMBERS = itertools.count()
_BROKEN: weakref.WeakSet[Layer] = weakref.WeakSet()  # those whose running call Dynamo could not trace whole


@compiler.only_inlined
def run(layer: Layer, recipe: str, module: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
    """`recipe` is `lowering.recipe_of(layer)`, worked out where Dynamo need not trace it."""
    if torch.compiler.is_dynamo_compiling():
        return _lower(layer, recipe, module, forward, args, kwargs)
    if compiler.frame_compiler() is not None:
        outputs = _frame_for(type(module), recipe)(layer, recipe, module, forward, args, kwargs)
        _report_lone(layer)
        return outputs
    if torch.is_grad_enabled() not in layer.stack.has_looked_around and _displaces_another(layer, module):
        return forward(*args, **kwargs)
    if not torch.is_grad_enabled():
        if torch_autograd.inside_function():
            layer.state.function_around = torch_autograd.nodes_created()
        if layer.stack.controller is not None:
            guarded(layer.stack.controller.before_inference, layer, args, kwargs)
        if layer.state.set_to_themselves:
            return _run_keeping_versions(layer, module, forward, args, kwargs)
        return forward(*args, **kwargs)
    return _run_eagerly(layer, module, forward, args, kwargs)


def _run_keeping_versions(layer: Layer, module: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
    """A call with no gradient may come before an earlier call's backward. See NOTE [Set to itself]."""
    weights = (weight for weight in module.parameters() if id(weight) in layer.state.set_to_themselves)
    before = [(weight, torch_tensors.version_of(weight)) for weight in weights]
    outputs = forward(*args, **kwargs)
    for weight, version in before:
        if torch_tensors.version_of(weight) == version + 1:
            torch_tensors.set_versions([weight], [version])
    return outputs


def _frame(layer: Layer, recipe: str, module: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
    return _lower(layer, recipe, module, forward, args, kwargs)


@torch_modes.never_compiled
def _frame_for(kind: type, recipe: str) -> Forward:
    """What Dynamo compiles when it meets the layer alone.

    It holds eight versions of a function at most, so each class and recipe gets a copy, as each class has a forward.
    """
    frames = _FRAMES.setdefault(kind, {})
    if recipe not in frames:
        code = _frame.__code__.replace(co_name=f"{kind.__name__}_under_policy_{next(_FRAME_NUMBERS)}")
        frames[recipe] = types.FunctionType(code, globals())
    return frames[recipe]


@torch_modes.never_compiled
def _report_lone(layer: Layer) -> None:
    """Dynamo traces only the first of the layers that share compiled code."""
    if layer in _BROKEN:
        _BROKEN.discard(layer)
    elif torch.is_grad_enabled():
        lowering.report_lowered(layer)
        region.warn_of_lone_layer(layer)


@compiler.only_inlined
def _lower(layer: Layer, recipe: str, module: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any]) -> Any:
    if not torch.is_grad_enabled() or recipe == lowering.AS_IT_IS:
        return forward(*args, **kwargs)
    if not torch.compiler.is_dynamo_compiling():  # Dynamo has given up on tracing the layer whole
        return _run_broken(compiler.frame_compiler(), layer, recipe, module, forward, args, kwargs)
    if compiler.is_exporting():
        return forward(*args, **kwargs)
    return lowering.call_lowered(layer, recipe, module, forward, args, kwargs)


@torch_modes.never_compiled
def _run_broken(
    dynamo: Any, layer: Layer, recipe: str, module: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any]
) -> Any:
    _BROKEN.add(layer)
    if not dynamo or compiler.declines(type(module).forward):
        return _run_eagerly(layer, module, forward, args, kwargs)
    if layer.spec.keeps_values:
        return pieces.call_lowered(dynamo, layer, recipe, module, forward, args, kwargs)
    return _run_eagerly(layer, module, pieces.under_engine(dynamo, layer, forward), args, kwargs, broken=True)


@torch_modes.never_compiled
def _run_eagerly(
    layer: Layer, module: nn.Module, forward: Forward, args: Any, kwargs: dict[str, Any], broken: bool = False
) -> Any:
    if is_recomputing() or torch_modes.being_traced():
        return forward(*args, **kwargs)
    if own_checkpointing.is_enabled(module):  # by the switch of a model around the one that has the policy
        own_checkpointing.claim(module)
        own_checkpointing.bypass(module)
    if obstacle := _obstacle():
        # Another checkpoint that is recomputing was warned of, or displaced, in its forward.
        if obstacle is not _TWICE or not (torch_autograd.current_backward() >= 0 or _displaces_another(layer, module)):
            layer.stand_aside(*obstacle)
        return forward(*args, **kwargs)
    if layer.state.function_around is not None and _is_recomputed_alone(layer):
        layer.stand_aside(*_TWICE)
        return forward(*args, **kwargs)
    if not needs_gradient(module, args, kwargs):
        return forward(*args, **kwargs)
    if fsdp1.has_units_inside(layer, module):
        return fsdp1.run_checkpointed(layer, module, forward, args, kwargs)
    controller = layer.stack.controller
    return guarded(run_layer if controller is None else controller.run, layer, module, forward, args, kwargs, broken)


def _is_recomputed_alone(layer: Layer) -> bool:
    """By a reentrant checkpoint, which is a Function. Around several layers one still leaves work for the policy."""
    numbers = [state.function_around for state in layer.stack.states.values()]
    return torch_autograd.current_backward() >= 0 and numbers.count(layer.state.function_around) == 1


def is_recording(layer: Layer) -> bool:
    recorders = (mode.handler for mode in torch_modes.function_modes() if type(mode) is CallMode)
    return any(type(recorder) is Recorder and recorder.layer == layer.name for recorder in recorders)


@torch_modes.never_compiled
def _displaces_another(layer: Layer, module: nn.Module) -> bool:
    """Nothing tells when torch's checkpoint wrappers are put around the layers, as Accelerate does for FSDP.

    True if this call is already inside one, which then does the work this once.
    """
    layer.stack.has_looked_around.add(torch.is_grad_enabled())
    model = layer.stack.model()
    return own_checkpointing.bypass(module if model is None else model) and _obstacle() is _TWICE


def _obstacle() -> tuple[str, str, str] | None:
    """A code, a cause and a remedy, if recording this call would be wrong or would checkpoint it twice."""
    if torch_modes.under_transform():
        return (
            "transform",
            "torch.func and forward-mode AD do not allow saved tensors to be dropped",
            "The gradients are exact. To save memory, take smaller batches inside the transform.",
        )
    hooks = torch_autograd.outer_saved_hooks()
    recorded = torch_modes.count_function_modes() and any(
        type(mode) is CallMode for mode in torch_modes.function_modes()
    )
    if recorded or (hooks and getattr(hooks[0], "__module__", "") in _CHECKPOINTS):
        return _TWICE
    return None
