"""The checkpointing that other libraries do themselves, recognised by its attributes so that none need be imported.

| Library                 | Switch                           | What it sets                                        |
|-------------------------|----------------------------------|-----------------------------------------------------|
| Transformers, diffusers | `_set_gradient_checkpointing`    | A flag, and the function that a layer is called by  |
| timm, older remote code | `set_grad_checkpointing`, above  | A flag alone; the model calls torch's checkpoint    |
| torch, for FSDP         | `apply_activation_checkpointing` | A wrapper module around the layer, with a function  |

Where a policy has the layers, a function is replaced by a plain call. Its flag stays on, so that Transformers still
turns its cache off and a trainer finds what it has set. A flag with no function has to be switched off.
"""

from __future__ import annotations

import functools
import importlib
import inspect
import re
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any

import torch.utils.checkpoint
from torch import nn

from ckpt.compat import nn_modules

SWITCHES = "_set_gradient_checkpointing", "set_grad_checkpointing"
FUNCTION = "_gradient_checkpointing_func"
FLAG = "gradient_checkpointing"
_FLAGS = FLAG, "grad_checkpointing"
_OFFLOADING = re.compile("offload|unsloth", re.IGNORECASE)
_CLAIMED, _SWITCHED_OFF = "_ckpt_claimed", "_ckpt_switched_off"


class Bypass:
    """Stands in for torch's checkpoint."""

    is_shared = False  # its module may also hand it blocks that no policy has

    def __init__(self, original: Callable[..., Any], is_shared: bool) -> None:
        self.original, self.is_shared = original, is_shared

    def __call__(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        if self.is_shared:
            block = function if isinstance(function, nn.Module) else getattr(function, "__self__", None)
            if isinstance(block, nn.Module) and not has_claimed(block):
                return self.original(function, *args, **kwargs)
        return function(*args, **kwargs)


def claim(layer: nn.Module) -> None:
    """The policy decides for this layer, even where it recomputes nothing of it."""
    vars(layer)[_CLAIMED] = True


def is_claimed(module: nn.Module) -> bool:
    return _CLAIMED in module.__dict__


def has_claimed(module: nn.Module) -> bool:
    return any(is_claimed(part) for part in module.modules())


def is_enabled(module: nn.Module) -> bool:
    attributes = vars(module)
    function = attributes.get(FUNCTION)
    return function is not None and bool(attributes.get(FLAG)) and type(function) is not Bypass


def is_switched_on(model: nn.Module) -> bool:
    parts = model.modules()
    return any(nn_modules.is_checkpoint_wrapper(part) or any(map(vars(part).get, _FLAGS)) for part in parts)


def offloads(module: nn.Module) -> bool:
    """Whether its switch is on with offloading, which shows only in the function that the switch has set.

    Transformers' uses `save_on_cpu`. axolotl's and LLaMA-Factory's wrap a function of their own, known by its name, or
    replace the Function behind torch's reentrant checkpoint.
    """
    function = vars(module).get(FUNCTION) if vars(module).get(FLAG) else None
    parts = [*_parts_of(function.original if type(function) is Bypass else function, depth=3)]
    if any(isinstance(part, functools.partial) and part.keywords.get("use_reentrant") for part in parts):
        parts.append(torch.utils.checkpoint.CheckpointFunction)
    codes = [part.__code__ for part in parts if inspect.isfunction(part)]
    names = [getattr(part, "__name__", "") for part in parts] + [code.co_qualname for code in codes]
    return any("save_on_cpu" in code.co_names for code in codes) or any(map(_OFFLOADING.search, names))


def _parts_of(function: Any, depth: int) -> Iterator[Any]:
    """The function, and those that it wraps."""
    if depth and callable(function) and not isinstance(function, nn.Module):
        yield function
        if isinstance(function, functools.partial):
            inner = [function.func, *function.keywords.values()]
        else:
            inner = [getattr(function, name, None) for name in ("__wrapped__", "__self__")]
        for item in inner:
            yield from _parts_of(item, depth - 1)


def bypass(model: nn.Module) -> bool:
    """Put it out of action in and around the claimed layers. True if any was in action."""
    found = False
    for module, is_around in list(_near_claims(model, False)):
        attributes, name = vars(module), _function_name(module)
        if (function := attributes.get(name)) is None:
            for flag in (flag for flag in _FLAGS if attributes.get(flag)):
                attributes[_SWITCHED_OFF], attributes[flag], found = (flag, attributes[flag]), False, True
        elif type(function) is not Bypass:
            attributes[name], found = Bypass(function, is_around), True
    return found


def restore(module: nn.Module) -> None:
    attributes, name = vars(module), _function_name(module)
    if type(function := attributes.get(name)) is Bypass:
        attributes[name] = function.original
    if _SWITCHED_OFF in attributes:
        attributes.update([attributes.pop(_SWITCHED_OFF)])


def release(module: nn.Module) -> None:
    restore(module)
    vars(module).pop(_CLAIMED, None)


def _function_name(module: nn.Module) -> str:
    return nn_modules.CHECKPOINT_FUNCTION if nn_modules.is_checkpoint_wrapper(module) else FUNCTION


def _near_claims(module: nn.Module, is_inside: bool) -> Iterator[tuple[nn.Module, bool]]:
    """The modules in claimed layers, and with True those around them."""
    is_inside = is_inside or is_claimed(module)
    below = [found for child in module.children() for found in _near_claims(child, is_inside)]
    if is_inside or below:
        yield module, not is_inside
    yield from below


if not TYPE_CHECKING:

    def __getattr__(name: str) -> Any:
        """An old pickle may ask for this name before anything has imported the migration."""
        if name != "_Bypass":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return importlib.import_module("ckpt.attach.old_pickles").OLD_NAMES[__name__][name]
