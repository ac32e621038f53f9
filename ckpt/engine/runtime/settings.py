"""Switches that change what a call computes. A forward notes them, since the backward may run under others."""

from __future__ import annotations

from collections.abc import Sequence
from operator import call
from typing import Any

import torch

from ckpt.compat import backends, torch_autograd
from ckpt.undo import Undo


class Switches:
    def __init__(self, settings: Sequence[backends.Setting]) -> None:
        self.getters, self.setters = [get for get, _ in settings], [put for _, put in settings]


EVERY_SWITCH = Switches(backends.EVERY_SETTING)
_ATTENTION_ORDER = backends.EVERY_SETTING.index(backends.ATTENTION_ORDER)


class Settings:
    __slots__ = ("switches", "values", "without_autocast")
    without_autocast: Settings  # of `call_settings` alone: the same, for a call that autocast leaves alone

    def __init__(self, switches: Switches) -> None:
        self.switches, self.values = switches, [*map(call, switches.getters)]

    def follow_torch(self) -> None:
        """For `EVERY_SWITCH`, noted before some code ran: take over what torch has moved on its own since."""
        self.values[_ATTENTION_ORDER] = self.switches.getters[_ATTENTION_ORDER]()

    def apply(self) -> Undo | None:
        """Returns what `revert` needs. Only a switch that the program itself has moved since is touched."""
        now = [*map(call, self.switches.getters)]
        if now == self.values:
            return None
        moved = Undo().__enter__()
        for put, value, then in zip(self.switches.setters, now, self.values, strict=True):
            if value != then:
                moved.callback(put, value)
                put(then)
        return moved

    @staticmethod
    def revert(*moved: Undo | None) -> None:
        for each in reversed(moved):
            if each:
                each.__exit__()


_BY_CONTEXT: dict[Any, Settings] = {}


def call_settings() -> Settings:
    """Autocast and the default dtype as they are now, with grad mode off. Equal ones are one object."""
    autocast, dtype = backends.autocast_state(), torch.get_default_dtype()
    if (settings := _BY_CONTEXT.get((autocast, dtype))) is None:
        always: list[Any] = [
            (torch.is_grad_enabled, torch_autograd.set_grad_mode),
            (torch.get_default_dtype, torch.set_default_dtype),
        ]
        # With autocast's cache on, casts made in a recompute would live until the next autocast block ends.
        cache: list[Any] = [(torch.is_autocast_cache_enabled, torch.set_autocast_cache_enabled)] if autocast else []
        settings = Settings(Switches([*cache, *always, *backends.autocast_switches(autocast)]))
        settings.values[: len(cache) + 1] = [False] * (len(cache) + 1)
        bare = _BY_CONTEXT.setdefault(dtype, Settings(Switches(always)))
        bare.values[0], bare.without_autocast, settings.without_autocast = False, bare, bare
        _BY_CONTEXT[autocast, dtype] = settings
    return settings
