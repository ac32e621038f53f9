"""Transformers' own gradient checkpointing, recognised by its attributes so that the package need not be imported."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import nn

_FUNCTION = "_gradient_checkpointing_func"


class _Bypass:
    """Stands in for torch's checkpoint. The flag stays on, so that Transformers still turns its cache off."""

    def __init__(self, original: Callable[..., Any]) -> None:
        self.original = original

    def __call__(self, function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        return function(*args, **kwargs)


def is_enabled(module: nn.Module) -> bool:
    attributes = vars(module)
    function = attributes.get(_FUNCTION)
    return function is not None and bool(attributes.get("gradient_checkpointing")) and type(function) is not _Bypass


def is_active(module: nn.Module) -> bool:
    return module.training and is_enabled(module)


def bypass(module: nn.Module) -> None:
    if is_enabled(module):
        vars(module)[_FUNCTION] = _Bypass(vars(module)[_FUNCTION])


def restore(module: nn.Module) -> None:
    if type(function := vars(module).get(_FUNCTION)) is _Bypass:
        vars(module)[_FUNCTION] = function.original
