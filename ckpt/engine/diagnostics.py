"""Telling the user what the engine does: warnings once for each cause, and each layer's last call for `ckpt.status`."""

from __future__ import annotations

import enum
import logging
import warnings
from typing import NamedTuple

from ckpt.errors import RecomputeWarning

LOGGER = logging.getLogger("ckpt")


class Path(enum.StrEnum):
    """How a call of a layer was recorded and will be recomputed."""

    STEADY = "steady"  # by its torch calls, with no dispatch mode
    LEARNING = "learning"  # the same, but it was checked, met something new or chose what to save
    OPERATORS = "operators"  # all or some of it under the dispatch mode
    RERUN = "rerun"  # the whole layer will run again
    COMPILED = "compiled"
    NONE = "none"  # the policy did nothing


class LastCall(NamedTuple):
    path: Path = Path.NONE
    why: str = "it has not run with gradients yet"  # empty on the steady path, unless that kept more than it should
    kept: int | None = None  # bytes, with the layer's input and without weights
    dropped: int | None = None  # bytes that autograd saved and that will be recomputed
    offloaded: int = 0  # bytes on the host, beside those that it kept
    tiles: int = 0


def log_change(layer: str, before: LastCall, now: LastCall) -> None:
    """A layer's usual start, from learning to steady, is told only at the debug level."""
    if now[:2] != before[:2]:
        usual = now.path is Path.LEARNING or (now.path is Path.STEADY and not now.why)
        why = f", as {now.why}" if now.why else ""
        LOGGER.log(logging.DEBUG if usual else logging.INFO, "%s takes the path %s%s", layer, now.path, why)


class Notices:
    """Warns once per cause for a whole model, and remembers the causes for reports."""

    def __init__(self, given: dict[str, str] | None = None, has_several_stacks: bool = False) -> None:
        self.given, self.has_several_stacks = dict(given or {}), has_several_stacks
        self.doubted: set[tuple[str, str]] = set()
        self.refuted: set[str] = set()

    def warn_unless_refuted(self, code: str, message: str) -> None:
        """For an option that one stack finds useless. Another may yet gain from it, so each gets a turn first."""
        if code not in self.refuted:
            if not self.has_several_stacks or (code, message) in self.doubted:
                self.warn(code, message)
            self.doubted.add((code, message))

    def warn(self, code: str, message: str) -> None:
        if code not in self.given:
            self.given[code] = message
            LOGGER.info(message)  # at the warning level, logging would print it a second time
            warnings.warn(message, RecomputeWarning, stacklevel=3)
