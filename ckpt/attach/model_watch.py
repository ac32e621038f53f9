"""Under `auto`, the model's own call: the one place outside a compiled graph at which its batch is known.

It is also where the logits of a head that is no module are first seen.
"""

from __future__ import annotations

import dataclasses
import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import nn

from ckpt.attach import forward, head_watch
from ckpt.compat import compiler, nn_modules, torch_autograd, torch_modes
from ckpt.compat.thread_state import guarded
from ckpt.engine.auto.compiled import Variant
from ckpt.engine.diagnostics import LastCall, Path
from ckpt.engine.layer import Layer, Stack

_WATCHED = "_ckpt_model_watch"
_FITS = "it is compiled, and fits the budget with nothing recomputed"


def watch_model(model: nn.Module, stack: Stack) -> None:
    if not (isinstance(model, nn.ModuleList) or forward.layer_of(model)):
        forward.attach_beside(model, ModelWatch, stack)


def unwatch(module: nn.Module) -> None:
    forward.take_away(module, _WATCHED)


class ModelWatch(forward.Attachment):
    """See NOTE [Variants]."""

    attribute = _WATCHED
    attachments: list[forward.Attachment] | None = None  # of the layers
    stacks: Sequence[Stack] = ()

    @compiler.only_inlined
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        model = self.owner()
        call = self.next_forward(model)
        if self.layer is None or torch.compiler.is_dynamo_compiling() or not torch.is_grad_enabled():
            return call(*args, **kwargs)
        if (variant := _choose(self, model, args, kwargs, compiler.frame_compiler() is not None)) is None:
            _after_uncompiled(self.layer, outputs := call(*args, **kwargs))
            return outputs
        try:
            _use(self, variant)
            outputs = (_FRAMES[variant] if compiler.frame_compiler() else _call)(call, args, kwargs)
        finally:
            _use(self, None)
        _finish(self, variant, outputs)
        return outputs


def _call(call: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    return call(*args, **kwargs)


# Dynamo holds eight versions of a function at most, so each variant has a copy. With one name they share which shapes
# are dynamic.
_FRAMES = {variant: types.FunctionType(_call.__code__.replace(), globals()) for variant in Variant}


@torch_modes.never_compiled
def _choose(
    watch: ModelWatch, model: nn.Module, args: Any, kwargs: dict[str, Any], is_compiled: bool
) -> Variant | None:
    assert watch.layer is not None
    controller = watch.layer.stack.controller
    if torch_autograd.current_backward() >= 0 or torch_modes.being_traced():
        return None
    if watch.attachments is None:
        attached = filter(None, map(forward.attachment_of, model.modules()))
        watch.attachments = [each for each in attached if each.layer and each.layer.stack.controller is controller]
        watch.stacks = [*dict.fromkeys(each.layer.stack for each in watch.attachments if each.layer)]
        # The head may have been replaced since `apply`, as by `resize_token_embeddings`.
        head_watch.watch_heads(model, [each.owner() for each in watch.attachments], watch.layer.stack)
    if len(watch.stacks) > 1:
        controller.note_arguments(args, kwargs)
    first = watch.attachments[0].module() if watch.attachments else None
    if controller.has_run_uncompiled and not (
        is_compiled or (first is not None and nn_modules.is_compiled_module(first))
    ):
        return None
    return controller.choose_variant(model, watch.stacks, args, kwargs)  # type: ignore[no-any-return]


@torch_modes.never_compiled
def _after_uncompiled(layer: Layer, outputs: Any) -> None:
    if (
        layer.stack.controller.awaits_head
        and not torch_modes.being_traced()
        and all(map(torch_modes.is_repeatable, torch_modes.function_modes()))
    ):
        guarded(layer.stack.controller.after_model, outputs)


@torch_modes.never_compiled
def _use(watch: ModelWatch, variant: Variant | None) -> None:
    """With None, the layers are as they were: a call that does not come through here is compiled as `full`."""
    values, everything = variant is Variant.SELECTIVE, variant is Variant.NONE
    for attachment in watch.attachments or ():
        if (layer := attachment.layer) is not None:
            layer.stack.has_variant = variant is not None
            if (layer.spec.keeps_values, layer.spec.keeps_all) != (values, everything):
                layer.spec = dataclasses.replace(layer.spec, keeps_values=values, keeps_all=everything)
                attachment.use(layer)


@torch_modes.never_compiled
def _finish(watch: ModelWatch, variant: Variant, outputs: Any) -> None:
    assert watch.layer is not None
    if not watch.layer.stack.controller.after_variant(watch.stacks, outputs):
        _after_uncompiled(watch.layer, outputs)
    else:
        why = f"it runs under torch.compile, as {variant.name.lower()}"
        last = LastCall(Path.NONE, _FITS) if variant is Variant.NONE else LastCall(Path.COMPILED, why)
        for layer in filter(None, (attachment.layer for attachment in watch.attachments or ())):
            layer.note(last, "none" if variant is Variant.NONE else "compiler", last.why)
