"""A call's arguments with the tensors taken out, and the key that tells which kind of call it is.

Calls of one kind write, draw and save alike. So the key has dtypes, ranks, flags and whether a number is 0 or 1 (as in
`dropout_p`), and has no sizes: a new sequence length is no new kind.
"""

from __future__ import annotations

import enum
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ckpt.compat import internals


class Unsupported(Exception):
    """An argument may change or run code of its own, so the call cannot be repeated from its arguments."""


class _Nested(NamedTuple):
    kind: type
    items: list[Any]


class Template(NamedTuple):
    """Arguments with `TENSOR` in place of each tensor."""

    args: list[Any]
    names: tuple[str, ...] = ()
    values: Sequence[Any] = ()

    def filled(self, tensors: Iterable[Tensor]) -> tuple[list[Any], dict[str, Any]]:
        remaining = iter(tensors)
        args = _fill(self.args, remaining)
        return args, dict(zip(self.names, _fill(self.values, remaining), strict=True)) if self.names else {}


class Arguments:
    """With `strict`, any object but a plain tensor or a constant raises `Unsupported`."""

    __slots__ = ("key", "strict", "template", "tensors")

    def __init__(self, args: Iterable[Any], kwargs: dict[str, Any] | None, strict: bool = True) -> None:
        self.strict = strict
        self.tensors: list[Tensor] = []
        self.key: list[Any] = []
        if kwargs:
            self.template = Template(self._scan(args), tuple(kwargs), self._scan(kwargs.values()))
            # `inplace=1` and `beta=0` are flags.
            self.key += self.template.names, *[item == 0 for item in kwargs.values() if type(item) is int]
        else:
            self.template = Template(self._scan(args))

    def _scan(self, items: Iterable[Any]) -> list[Any]:
        key, template = self.key, []
        for item in items:
            role = _ROLES[type(item)]
            if role is TENSOR or (role is _SUBCLASS and not self.strict):
                self.tensors.append(item)
                key += item.dtype, item.requires_grad, item.ndim
                item = TENSOR
            elif role is _FLAG:
                key.append(item)
            elif role is _FLOAT:
                key.append("0.0" if item == 0 else "1.0" if item == 1 else float)
            elif role is _SEQUENCE:
                item = self._scan_sequence(item)
            elif role is _CONSTANT or not self.strict or (type(item) is slice and _is_constant(item)):
                key.append(type(item))
            else:
                raise Unsupported(f"a call is given a {type(item).__name__}")
            template.append(item)
        return template

    def _scan_sequence(self, sequence: Any) -> Any:
        count, length = len(self.tensors), len(self.key)
        items = self._scan(sequence)
        if len(self.tensors) == count:  # such as a shape
            del self.key[length:]
        self.key.append(list)
        return _Nested(list if isinstance(sequence, list) else tuple, items)


def _fill(template: Sequence[Any], tensors: Iterator[Tensor]) -> list[Any]:
    return [
        next(tensors) if item is TENSOR else item.kind(_fill(item.items, tensors)) if type(item) is _Nested else item
        for item in template
    ]


def _is_constant(part: slice) -> bool:
    return all(bound is None or isinstance(bound, int | np.integer) for bound in (part.start, part.stop, part.step))


TENSOR, _SUBCLASS, _FLAG, _FLOAT, _CONSTANT, _SEQUENCE, _OTHER = (object() for _ in range(7))
_FLAGS = bool, np.bool_, str, type(None), enum.Enum, torch.dtype, torch.device, torch.layout, torch.memory_format


class _Roles(dict[type, object]):
    def __missing__(self, kind: type) -> object:
        if issubclass(kind, Tensor):
            role = TENSOR if internals.holds_own_data(kind) and not internals.overrides_functions(kind) else _SUBCLASS
        elif issubclass(kind, _FLAGS):
            role = _FLAG
        elif issubclass(kind, float | np.floating):
            role = _FLOAT
        elif issubclass(kind, (int, complex, np.number, type(...), torch.Size, torch.Generator)):
            role = _CONSTANT
        else:
            role = _SEQUENCE if issubclass(kind, list | tuple) else _OTHER
        return self.setdefault(kind, role)


_ROLES = _Roles()
