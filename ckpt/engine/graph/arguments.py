"""Taking the tensors out of a call's arguments, and the key that tells which kind of call it is.

Calls of one kind write, draw and save alike. So the key has dtypes, ranks, flags and whether a number is 0 or 1 (as in
`dropout_p`), and has no sizes: a new sequence length is no new kind.
"""

from __future__ import annotations

import enum
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ckpt.compat import torch_tensors

TENSOR, _SUBCLASS, _FLAG, _INTEGER, _FLOAT, _CONSTANT, _SEQUENCE, _OTHER = (object() for _ in range(8))
_FLAGS = bool, np.bool_, str, type(None), enum.Enum, torch.dtype, torch.device, torch.layout, torch.memory_format


class Unsupported(Exception):
    """The call cannot be repeated from its arguments. It is raised before the call has run."""


class Nested(NamedTuple):
    """A list or a tuple that had tensors in it."""

    kind: type
    items: list[Any]


def scan(items: list[Any], key: list[Any], tensors: list[Tensor], strict: bool) -> None:
    """Move each tensor from `items` to `tensors`, leaving `TENSOR` in its place, and describe every item in `key`.

    With `strict`, an object that may change or run code of its own raises `Unsupported`.
    """
    index = 0
    for item in items:
        role = _ROLES[type(item)]
        if role is TENSOR or (role is _SUBCLASS and not strict):
            tensors.append(item)
            items[index] = TENSOR
            key += item.dtype, item.requires_grad, item.ndim
        elif role is _FLAG:
            key.append(item)
        elif role is _INTEGER:
            key.append(int if item else "0")
        elif role is _FLOAT:
            key.append("0.0" if item == 0 else "1.0" if item == 1 else float)
        elif role is _SEQUENCE:
            inner, count, length = [*item], len(tensors), len(key)
            scan(inner, key, tensors, strict)
            kind = list if isinstance(item, list) else tuple
            if len(tensors) == count:  # such as a shape
                del key[length:]
            items[index] = kind(inner) if len(tensors) == count else Nested(kind, inner)
            key.append(list)
        elif role is _CONSTANT or not strict or (type(item) is slice and _is_constant(item)):
            key.append(type(item))
        else:
            raise Unsupported(f"a call is given a {type(item).__name__}")
        index += 1  # noqa: SIM113 (`enumerate` costs more, and this runs for every call)


def fill(items: Sequence[Any], tensors: Iterator[Tensor]) -> list[Any]:
    """The opposite of `scan`."""
    return [
        next(tensors) if item is TENSOR else item.kind(fill(item.items, tensors)) if type(item) is Nested else item
        for item in items
    ]


def _is_constant(part: slice) -> bool:
    return all(bound is None or isinstance(bound, int | np.integer) for bound in (part.start, part.stop, part.step))


class _Roles(dict[type, object]):
    def __missing__(self, kind: type) -> object:
        if issubclass(kind, Tensor):
            role = (
                TENSOR
                if torch_tensors.holds_own_data(kind) and not torch_tensors.overrides_functions(kind)
                else _SUBCLASS
            )
        elif issubclass(kind, _FLAGS):
            role = _FLAG
        elif issubclass(kind, int | np.integer):
            role = _INTEGER
        elif issubclass(kind, float | np.floating):
            role = _FLOAT
        elif issubclass(kind, (complex, np.number, type(...), torch.Size, torch.Generator)):
            role = _CONSTANT
        else:
            role = _SEQUENCE if issubclass(kind, list | tuple) else _OTHER
        return self.setdefault(kind, role)


_ROLES = _Roles()
