"""Taking temporary changes back, even after an interrupt in the middle of the cleanup.

`try` with `finally` is not enough: Ctrl-C may land between the change and the `try`, or inside the `finally`. So each
thread has a list of what is to be taken back. An entry goes on it before its change is made, and leaves it only when it
has run, so it must be safe to run early or twice. `thread_state.guarded`, further out, runs whatever is left.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable
from typing import Any, Self


class _Thread(threading.local):
    def __init__(self) -> None:
        self.entries: list[Callable[[], Any]] = []


_THREAD = _Thread()


class Undo:
    """Like `contextlib.ExitStack`. Closing it also runs what was listed after it and left behind."""

    __slots__ = ("depth",)

    def __enter__(self) -> Self:
        self.depth = len(_THREAD.entries)
        _THREAD.entries.append(self)
        return self

    def __call__(self) -> None:
        """It is an entry itself, which marks where its own begin."""

    def callback(self, function: Callable[..., Any], /, *args: Any) -> None:
        _THREAD.entries.append(functools.partial(function, *args))

    def hold(self, lock: Any) -> None:
        """Take an `RLock` until the end."""
        if not lock._is_owned():
            self.callback(_release, lock)
            lock.acquire()

    def __exit__(self, *error: object) -> None:
        entries = _THREAD.entries
        if len(entries) > self.depth and entries[self.depth] is self:  # else `recover` has run them
            while len(entries) > self.depth:
                entries[-1]()
                entries.pop()


def _release(lock: Any) -> None:
    if lock._is_owned():
        lock.release()


def depth() -> int:
    return len(_THREAD.entries)


def recover(depth: int) -> None:
    """After an exception, run the entries beyond that depth: all of them, even if one fails."""
    with contextlib.ExitStack() as rest:
        for entry in _THREAD.entries[depth:]:
            rest.callback(entry)
        del _THREAD.entries[depth:]
