"""The forward's context variables, for a recompute. Autograd's thread for an accelerator has none of them.

Triton keeps its allocator in one. Transformers collects hidden states in another, which must be left out: holding it
would keep them all, and a rerun would add to it.
"""

from __future__ import annotations

import contextvars
import enum
import operator
from collections.abc import Callable, Sequence
from itertools import compress, repeat
from typing import Any, TypeVar

from torch import Tensor, nn

from ckpt.engine.runtime.snapshot import ATOMS

Variables = Sequence[tuple[contextvars.ContextVar[Any], Any]]
_DEPTH = 3
_R = TypeVar("_R")


def current() -> Variables:
    if not (context := contextvars.copy_context()):
        return ()
    # torch's compiler leaves hundreds of unset variables behind. They are passed over with no Python for each.
    has_value = map(operator.is_not, context.values(), repeat(()))
    has_type = map(operator.is_not, map(type, context.values()), repeat(object))
    pairs = compress(context.items(), map(operator.and_, has_value, has_type))
    return [pair for pair in pairs if _is_setting(pair[1], _DEPTH)]


def _is_setting(value: Any, depth: int) -> bool:
    """A plain value or a function, or something made of those. An empty container is waiting to be filled."""
    if type(value) in ATOMS or isinstance(value, enum.Enum) or (callable(value) and not isinstance(value, nn.Module)):
        return True
    parts = value if isinstance(value, dict | list | set | tuple) else getattr(value, "__dict__", ())
    parts = parts.values() if isinstance(parts, dict) else parts
    is_plain = depth and parts and not isinstance(value, Tensor | nn.Module)
    return bool(is_plain) and all(_is_setting(part, depth - 1) for part in parts)


def run_with(variables: Variables, function: Callable[..., _R], /, *args: Any) -> _R:
    if not variables:
        return function(*args)
    context = contextvars.copy_context()
    for variable, value in variables:
        context.run(variable.set, value)
    return context.run(function, *args)
