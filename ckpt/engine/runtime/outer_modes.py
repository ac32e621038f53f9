"""Living under other dispatch modes.

A mode may only watch, as a FLOP counter does, or change results, and its class does not say which. So in the forward a
probe below all of them checks that each call reached its kernel untouched. In the backward a replay runs with no mode
in the way and is then shown to them, already computed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, Self

import torch

from ckpt.compat import distributed, torch_modes, torch_tensors
from ckpt.engine.graph.op_info import OP_INFO, OpInfo, written_by
from ckpt.engine.graph.storage import is_plain, tensors_in
from ckpt.engine.parallel.wrappers import any_wrapper


class Unwatched:
    """Takes the user's modes off the stack for a while. Fake tensors keep working."""

    __slots__ = ("modes",)

    def __enter__(self) -> list[Any]:
        self.modes = torch_modes.user_modes() if torch_modes.count_modes() else []
        for _ in self.modes:
            torch_modes.pop_mode()
        return self.modes

    def __exit__(self, *error: object) -> None:
        for mode in self.modes:
            torch_modes.push_mode(mode)


class OwnMode(torch_modes.Mode):
    """A mode of this library, to which a replay is not shown."""


class QuietMode(OwnMode):
    """One that is entered with none of the bookkeeping that torch's modes do."""

    def __enter__(self) -> Self:
        torch_modes.push_mode(self)
        return self

    def __exit__(self, *error: object) -> None:
        torch_modes.pop_mode()


class _Probe(OwnMode):
    def __init__(self, info: OpInfo, args: Any, kwargs: dict[str, Any], done: bool, result: Any) -> None:
        self.info, self.args, self.kwargs = info, args, kwargs
        self.done, self.result = done, result
        self.replaying = done
        self.tampered = False

    @torch_modes.never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is self.info.op and _same(args, self.args) and _same(kwargs, self.kwargs):
            if not self.done:
                self.result, self.done = op(*args, **kwargs), True
                return self.result
            if self.replaying:
                return self.result
        targets = written_by(op, args, kwargs)
        if targets and _storages(targets) & _storages([self.args, self.kwargs, self.result]):
            self.tampered = True
            if self.replaying:
                return targets[0] if len(targets) == 1 else tuple(targets)
        return op(*args, **kwargs)

    def call_through(self, modes: Sequence[Any]) -> Any:
        return _call_under((self, *modes), self.info.op, self.args, self.kwargs)


def _call_under(modes: Sequence[Any], op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    for mode in modes:
        torch_modes.push_mode(mode)
    try:
        return op(*args, **kwargs)
    finally:
        for _ in modes:
            torch_modes.pop_mode()


def call_through(modes: Sequence[Any], info: OpInfo, args: Any, kwargs: dict[str, Any]) -> tuple[Any, bool]:
    """Run an operator under `modes`, which are off the stack. Returns its result, and whether they changed it."""
    probe = _Probe(info, args, kwargs, done=False, result=None)
    result = probe.call_through(modes)
    return result, probe.tampered or not probe.done or not _same(result, probe.result)


class _Show(OwnMode):
    """Runs each operator, and then lets `modes` see it. Nothing that they do reaches its tensors."""

    def __init__(self, modes: Sequence[Any]) -> None:
        self.modes = modes

    @torch_modes.never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if types and any_wrapper(types):  # its local operators come here next
            return NotImplemented
        info, kwargs = OP_INFO[op], kwargs or {}
        with torch_modes.no_torch_function():
            result = info.call(*args, **kwargs)
            if not distributed.is_faking():
                _Probe(info, args, kwargs, done=True, result=result).call_through(self.modes)
        return result


@contextlib.contextmanager
def only_watching() -> Iterator[None]:
    """For a recompute: the dispatch modes around the backward see it, and no mode can change it."""
    with torch_modes.only_function_modes(), Unwatched() as modes:
        watchers = [mode for mode in modes if not isinstance(mode, OwnMode)]
        with torch_modes.mode_inserted(_Show(watchers), above=0) if watchers else contextlib.nullcontext():
            yield


def _storages(item: Any) -> set[int]:
    return {id(tensor.untyped_storage()) for tensor in tensors_in(item) if is_plain(tensor)}


def _same(one: Any, other: Any) -> bool:
    if one is other:
        return True
    if isinstance(one, tuple | list):
        return isinstance(other, tuple | list) and len(one) == len(other) and all(map(_same, one, other))
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if hasattr(one, "clone_state"):  # each crossing of the dispatcher wraps a generator anew
        return hasattr(other, "clone_state") and torch_tensors.identity_of(one) == torch_tensors.identity_of(other)
    if isinstance(one, torch.ScriptObject):  # such as a process group, which cannot be compared
        return isinstance(other, torch.ScriptObject)
    if any(tensors is not None for tensors in tensors_in([one, other])):
        return False
    return bool(one == other or (one != one and other != other))
