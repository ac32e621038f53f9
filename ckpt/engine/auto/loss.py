"""The ways in which `auto` may have a loss computed."""

from __future__ import annotations

import enum

# In bytes for each logit: the most that a usual loss takes, and the most of that which the small loss spares.
USUAL_BYTES, SPARED_BYTES = 16, 12


class Loss(enum.Enum):
    USUAL = enum.auto()  # as the program has it
    SMALL = enum.auto()  # bit-identical: see NOTE [The small loss]
    CHUNKED = enum.auto()  # as by `chunk_loss`, which rounds differently, and so only under `+tile`
