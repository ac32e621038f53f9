"""Switches that change what a call computes. A forward notes them, since the backward may run under others."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from ckpt.compat import internals


class Settings:
    __slots__ = ("switches", "values")

    def __init__(self, switches: Sequence[internals.Setting]) -> None:
        self.switches = switches
        self.values = [get() for get, _ in switches]

    def apply(self) -> list[tuple[Any, Any]]:
        """Returns what `revert` needs. Only a switch that the program itself has moved since is touched."""
        moved = []
        for (get, put), then in zip(self.switches, self.values, strict=True):
            if (now := get()) != then:
                moved.append((put, now))
                put(then)
        return moved

    @staticmethod
    def revert(moved: list[tuple[Any, Any]]) -> None:
        for put, now in reversed(moved):
            put(now)
