"""Which custom autograd Function a frame of the call stack belongs to, and what that Function was handed.

Up to torch 2.13, the frame of `Function.apply` tells both. From 2.14 that is C++, and the Function's methods tell.
"""

from __future__ import annotations

import inspect
import weakref
from collections.abc import Iterator
from types import CodeType, FrameType
from typing import Any, NamedTuple

import torch

from ckpt.compat import internals


class FunctionCall(NamedTuple):
    function: type
    handed: list[Any]


# For each code that has been met: the Functions that it is a method of, or None.
_OWNERS: weakref.WeakKeyDictionary[CodeType, weakref.WeakSet[type] | None] = weakref.WeakKeyDictionary()


def calls_in(frame: FrameType) -> list[FunctionCall]:
    """Several, if they share a decorator and no context says which one runs."""
    code = frame.f_code
    if code is internals.FUNCTION_APPLY:
        return [FunctionCall(frame.f_locals["cls"], [frame.f_locals["args"], frame.f_locals["kwargs"]])]
    if internals.FUNCTION_APPLY is not None:
        return []
    if code not in _OWNERS:
        _list_methods()
    if (owners := _OWNERS.setdefault(code, None)) is None:
        return []  # without reading the frame's locals, which would hold on to them
    handed = _arguments(frame)
    if (function := internals.function_of(handed[0])) is not None:
        return [FunctionCall(function, handed[1:])]
    if not owners:  # a factory's earlier Functions are gone
        _list_methods()
    return [FunctionCall(function, handed) for function in owners if _has_no_context(function)]


def _list_methods() -> None:
    for function in _descendants(torch.autograd.Function):
        for method in (function.forward, function.setup_context):
            for form in filter(inspect.isfunction, (method, inspect.unwrap(method))):
                if (owners := _OWNERS.get(form.__code__)) is None:
                    owners = _OWNERS[form.__code__] = weakref.WeakSet()
                owners.add(function)


def _descendants(parent: Any) -> Iterator[Any]:
    for child in parent.__subclasses__():
        yield child
        yield from _descendants(child)


def _has_no_context(function: Any) -> bool:
    return function.setup_context is not torch.autograd.Function.setup_context


def _arguments(frame: FrameType) -> list[Any]:
    names, rest, keywords, values = inspect.getargvalues(frame)
    return [*map(values.get, names), *(values.get(rest or "") or ()), values.get(keywords or "")]
