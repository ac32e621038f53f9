"""Global switches that change what a kernel computes. A forward notes them, since the backward may run under others."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from ckpt.compat import internals


class Settings:
    __slots__ = ("switches", "values")

    def __init__(self, switches: tuple[internals.Setting, ...] = internals.KERNEL_SETTINGS) -> None:
        self.switches = switches
        self.values = [get() for get, _ in switches]

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Only a switch that the program itself has moved since is touched, and it is put back."""
        moved: list[tuple[Any, Any]] = []
        try:
            for (get, put), then in zip(self.switches, self.values, strict=True):
                if (now := get()) != then:
                    moved.append((put, now))
                    put(then)
            yield
        finally:
            for put, now in reversed(moved):
                put(now)
