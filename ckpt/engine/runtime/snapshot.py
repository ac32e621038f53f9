"""The Python state that a layer can reach, as it was at one moment: the attributes of its modules and weights, and its
arguments.

Code that runs under a snapshot gets copies of every list, dictionary and plain object in it. What it appends to a cache
or adds to a counter is thrown away afterwards. Tensors are not copied; each is replaced by what the caller supplies.
"""

from __future__ import annotations

import argparse
import collections
import contextlib
import enum
import functools
import itertools
import operator
import random
import sys
import types
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from ckpt.compat import nn_modules, torch_tensors
from ckpt.integrations import deepspeed
from ckpt.undo import Undo

ATOMS = frozenset({type(None), bool, int, float, complex, str, bytes, torch.dtype, torch.device, torch.Size})
STATEFUL = (torch.Generator, random.Random, np.random.Generator, np.random.RandomState, np.ndarray)
_CONTAINERS = (collections.OrderedDict, collections.defaultdict, dict, list, set, collections.deque)
_COPIED = (tuple, *_CONTAINERS)
_DDP, _HEAP_TYPE = nn.parallel.DistributedDataParallel, 1 << 9
# Objects further down, and larger containers, are shared with the program as they are.
_MAX_OBJECT_DEPTH = 4
_MAX_LENGTH = 10_000
_NEEDS_COPY = collections.defaultdict(lambda: True, dict.fromkeys(ATOMS, False))


class _Copier:
    def __init__(self, leaf: Callable[[Any], Any], leaf_type: type) -> None:
        self.leaf, self.leaf_type = leaf, leaf_type
        self.done: dict[int, Any] = {}
        self.originals: list[Any] = []
        self.leaves: list[Any] = []
        self.modules: list[nn.Module] = []
        self.weights: list[nn.Parameter] = []
        self.stateful: list[Any] = []  # shared, as others may point at them; `Generators` rewinds them in place
        self.shared: list[Any] = []  # objects that cannot be copied

    def copy(self, item: Any, depth: int = 0) -> Any:
        kind: Any = type(item)
        if kind in ATOMS:
            return item
        if (done := self.done.get(id(item))) is not None:
            return done
        if kind is dict or kind is collections.OrderedDict:
            return self._dictionary(item, depth) if len(item) <= _MAX_LENGTH else item
        if isinstance(item, nn.Module):
            self.modules.append(item)
            return self.done.setdefault(id(item), item)
        if isinstance(item, self.leaf_type):
            self.leaves.append(new := self.leaf(item))
            if self.leaf_type is Tensor and isinstance(item, nn.Parameter) and torch_tensors.holds_own_data(kind):
                self.weights.append(item)
            return self.done.setdefault(id(item), new)
        if issubclass(kind, STATEFUL):
            self.stateful.append(item)
            return self.done.setdefault(id(item), item)
        if isinstance(item, _COPIED):
            return self._container(item, depth) if len(item) <= _MAX_LENGTH else item
        if depth < _MAX_OBJECT_DEPTH and _is_plain_data(kind):
            return self._object(item, depth + 1)
        self.shared.append(item)
        return item

    def _dictionary(self, item: dict[Any, Any], depth: int) -> Any:
        new = self.done[id(item)] = item.copy()
        self.originals.append(item)  # or its `id` could be another's by the time that one is looked up
        for key, entry in itertools.compress(item.items(), map(_NEEDS_COPY.__getitem__, map(type, item.values()))):
            new[key] = self.copy(entry, depth)
        return new

    def _container(self, item: Any, depth: int) -> Any:
        """A subclass may be frozen or take other arguments, so its own methods are not called."""
        if isinstance(item, tuple):
            entries = [self.copy(entry, depth) for entry in item]
            if all(map(operator.is_, entries, item)):
                return item
            return type(item)(entries) if hasattr(item, "n_fields") else tuple.__new__(type(item), entries)
        base: Any = next(kind for kind in _CONTAINERS if isinstance(item, kind))
        new = self.done[id(item)] = base.__new__(type(item))
        if type(item) is not base and hasattr(item, "__dict__"):
            vars(new).update({name: self.copy(entry, depth) for name, entry in vars(item).items()})
        if isinstance(item, dict):
            if base is collections.defaultdict:
                new.default_factory = item.default_factory  # type: ignore[attr-defined]
            for key, entry in base.items(item):
                base.__setitem__(new, key, self.copy(entry, depth))
        else:
            entries = list(item) if base is set else [self.copy(entry, depth) for entry in base.__iter__(item)]
            base.__init__(new, entries, *([item.maxlen] if base is collections.deque else []))
        return new

    def _object(self, item: Any, depth: int) -> Any:
        state = object.__getstate__(item)
        if not state:  # a sentinel is known by its identity
            return item
        new = self.done[id(item)] = item.__class__.__new__(type(item))
        attributes, slots = state if isinstance(state, tuple) else (state, {})
        if attributes:
            vars(new).update(self._dictionary(attributes, depth))
        for name, entry in slots.items():
            object.__setattr__(new, name, self.copy(entry, depth))
        return new


@functools.lru_cache(1024)
def _is_plain_data(kind: type) -> bool:
    """Whether an instance is no more than its attributes, and owns nothing that a copy would release twice."""
    if kind in (types.SimpleNamespace, argparse.Namespace):
        return True
    package = kind.__module__.partition(".")[0]
    if package == "torch" or package in sys.stdlib_module_names or issubclass(kind, enum.Enum | type):
        return False
    python_only = all(base.__flags__ & _HEAP_TYPE for base in kind.__mro__[:-1]) and kind.__new__ is object.__new__
    return python_only and not hasattr(kind, "__del__") and not any("__call__" in vars(base) for base in kind.__mro__)


@functools.lru_cache(1024)
def _names_to_copy(names: tuple[str, ...], kinds: tuple[type, ...]) -> list[str]:
    """Of a module's attributes, apart from the containers that every module has."""
    pairs = zip(names, kinds, strict=True)
    return [name for name, kind in pairs if kind not in ATOMS and name not in nn_modules.MODULE_CONTAINERS]


def attributes_of(weights: list[nn.Parameter]) -> list[tuple[nn.Parameter, dict[str, Any]]]:
    """Some state lives on a weight: bitsandbytes moves an 8-bit weight's scales to its module at the first call."""
    return [(weight, vars(weight).copy()) for weight in weights if not deepspeed.is_sharded(weight)]


def swap_attributes(undo: Undo, swaps: list[tuple[Any, dict[str, Any]]]) -> None:
    """Each object has that `__dict__` until `undo` ends."""
    undo.callback(_set_attributes, [(owner, vars(owner)) for owner, _ in swaps])
    _set_attributes(swaps)


def _set_attributes(pairs: list[tuple[Any, dict[str, Any]]]) -> None:
    for owner, attributes in pairs:
        object.__setattr__(owner, "__dict__", attributes)


class Snapshot:
    """`freeze` turns each tensor into a token of type `token`, which `restored` turns back.

    Every module has some fifteen containers for hooks, buffers and so on, and most are empty. Copying those would take
    most of the time, so they are shared, and replaced or emptied again only if something is put in them.
    """

    def __init__(self, root: nn.Module | None, extra: Any, freeze: Callable[[Tensor], Any], token: type) -> None:
        self.token = token
        copier = _Copier(freeze, Tensor)
        self.extra = copier.copy((root, extra))[1]
        self.attributes: list[tuple[nn.Module, dict[str, Any], list[str]]] = []  # with the names of those copied
        self.empty: list[Any] = []
        while copier.modules:
            module = copier.modules.pop()
            then = vars(module).copy()
            containers = [*map(then.get, nn_modules.MODULE_CONTAINERS)]
            names = [*itertools.compress(nn_modules.MODULE_CONTAINERS, containers)]
            names += _names_to_copy((*then,), (*map(type, then.values()),))
            if deepspeed.SHARED_ACCOUNT in names:
                names.remove(deepspeed.SHARED_ACCOUNT)
            for name in names:
                then[name] = copier.copy(then[name])
            # DDP's attributes track a C++ reducer, which cannot be taken back with them.
            if not isinstance(module, _DDP):
                self.attributes.append((module, then, names))
                self.empty += itertools.filterfalse(None, containers)
        self.weights = attributes_of(copier.weights)
        self.tokens, self.stateful, self.shared = copier.leaves, copier.stateful, copier.shared

    @contextlib.contextmanager
    def restored(self, thaw: Callable[[Any], Tensor]) -> Iterator[Any]:
        """Give modules and weights their attributes of that moment for a while. Yields a fresh copy of `extra`."""
        copier = _Copier(thaw, self.token)
        extra = copier.copy(self.extra)
        swaps: list[tuple[Any, dict[str, Any]]] = [(weight, then.copy()) for weight, then in self.weights]
        filled = {id(container) for container in filter(None, self.empty)}
        for module, then, names in self.attributes:
            swaps.append((module, again := then.copy()))
            for name in names:
                again[name] = copier.copy(then[name])
            for name in nn_modules.MODULE_CONTAINERS if filled else ():
                if id(then.get(name)) in filled:
                    again[name] = type(then[name])()
        with Undo() as undo:
            undo.callback(self._empty_again, filled)
            swap_attributes(undo, swaps)
            yield extra

    def _empty_again(self, filled_before: set[int]) -> None:
        for container in filter(None, self.empty):
            if id(container) not in filled_before:
                container.clear()
