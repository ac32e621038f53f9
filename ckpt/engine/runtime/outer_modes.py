"""Living under other dispatch modes (rule 8).

A mode may only watch, as a FLOP counter does, or change results, and its class does not say which. So in the forward a
probe below all of them checks that each call reached its kernel untouched. In the backward a replay runs with no mode
in the way and is then shown to them, already computed.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ckpt.compat import internals
from ckpt.engine.graph.op_info import OP_INFO, OpInfo, argument
from ckpt.engine.graph.storage import is_plain, tensors_in


class Unwatched:
    """Takes the user's modes off the stack for a while. Fake tensors keep working."""

    __slots__ = ("modes",)

    def __enter__(self) -> list[Any]:
        self.modes = internals.user_modes() if internals.count_modes() else []
        for _ in self.modes:
            internals.pop_mode()
        return self.modes

    def __exit__(self, *error: object) -> None:
        for mode in self.modes:
            internals.push_mode(mode)


class OwnMode(internals.Mode):
    """A mode of this library, to which a replay is not shown."""


class _Probe(OwnMode):
    def __init__(self, info: OpInfo, args: Any, kwargs: dict[str, Any], done: bool, result: Any) -> None:
        self.info, self.args, self.kwargs = info, args, kwargs
        self.done, self.result = done, result
        self.replaying = done
        self.tampered = False

    @internals.never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if op is self.info.op and _same(args, self.args) and _same(kwargs, self.kwargs):
            if not self.done:
                self.result, self.done = op(*args, **kwargs), True
                return self.result
            if self.replaying:
                return self.result
        targets = [argument(place, args, kwargs) for place in OP_INFO[op].writes]
        if targets and _storages(targets) & _storages([self.args, self.kwargs, self.result]):
            self.tampered = True
            if self.replaying:
                return targets[0] if len(targets) == 1 else tuple(targets)
        return op(*args, **kwargs)

    def call_through(self, modes: Sequence[Any]) -> Any:
        for mode in (self, *modes):
            internals.push_mode(mode)
        try:
            return self.info.op(*self.args, **self.kwargs)
        finally:
            for _ in range(len(modes) + 1):
                internals.pop_mode()


def call_through(modes: Sequence[Any], info: OpInfo, args: Any, kwargs: dict[str, Any]) -> tuple[Any, bool]:
    """Run an operator under `modes`, which are off the stack. Returns its result, and whether they changed it."""
    probe = _Probe(info, args, kwargs, done=False, result=None)
    result = probe.call_through(modes)
    return result, probe.tampered or not probe.done or not _same(result, probe.result)


def show(modes: Sequence[Any], info: OpInfo, args: Any, kwargs: dict[str, Any], result: Any) -> None:
    """Let `modes` see a call that has run already. Nothing that they do reaches its tensors."""
    _Probe(info, args, kwargs, done=True, result=result).call_through(modes)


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
        return hasattr(other, "clone_state") and internals.identity_of(one) == internals.identity_of(other)
    if any(tensors is not None for tensors in tensors_in([one, other])):
        return False
    return bool(one == other or (one != one and other != other))
