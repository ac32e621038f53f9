"""When a layer is steady enough for its calls to follow a routine (rule 14)."""

from __future__ import annotations

from typing import Any

import torch
from torch import Tensor, nn

from ckpt.compat import internals
from ckpt.engine.capture.tape import Tape
from ckpt.engine.graph import storage
from ckpt.engine.journal import Journal
from ckpt.engine.routine import Routine
from ckpt.engine.runtime import randomness
from ckpt.engine.runtime.settings import Settings

_ATTEMPTS = 3  # in a row


class Habit:
    """It remembers one situation, so it does not grow with the shapes that a layer sees."""

    def __init__(self) -> None:
        self.situation: list[Any] | None = None
        self.written: Any = None  # the last journal in that situation
        self.routine: Routine | None = None
        self.failures = 0

    def is_familiar(self, situation: list[Any]) -> bool:
        """A new one takes the place of the old. The very first counts as familiar, which saves a call."""
        if situation == self.situation or self.situation is None:
            self.situation = situation
            return self.failures < _ATTEMPTS
        self.situation, self.written, self.routine, self.failures = situation, None, None, 0
        return False

    def learn(self, tape: Tape, journal: Journal, usable: bool) -> None:
        """It takes two calls that ran the same functions."""
        earlier, self.written = self.written, (journal.entries, journal.outputs) if journal.regular else None
        if usable and self.written is not None and self.written == earlier:
            self.routine = Routine.of(tape, journal)
        self.failures = 0 if self.routine else self.failures + 1


def situation_of(module: nn.Module, args: Any, kwargs: dict[str, Any], settings: Settings) -> list[Any] | None:
    """What is known to change a call before it runs. None where only a tape will do."""
    if (
        internals.count_modes()
        or internals.count_function_modes()
        or internals.outer_saved_hooks()
        or randomness.is_capturing()
    ):
        return None
    situation = [module.training, settings.values, Settings(internals.ATTENTION_SETTINGS).values]
    for tensor in storage.tensors_in([args, kwargs]):
        if type(tensor) is not Tensor or not storage.is_plain(tensor):
            return None
        kind = tensor.device.type
        autocast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        situation += storage.layout_of(tensor), tensor.requires_grad, autocast and torch.get_autocast_dtype(kind)
    return situation
