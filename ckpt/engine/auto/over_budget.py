"""The warning for a step that passes the budget of `auto` even at its leanest."""

from __future__ import annotations

from typing import NamedTuple

from ckpt.engine.layer import Layer
from ckpt.sizes import format_bytes

SMALLER_BATCH = "Take fewer tokens in a micro-batch"


class Consumer(NamedTuple):
    """Something that takes a part of a step's memory, and how the user can make it take less."""

    nbytes: int
    what: str
    remedy: str


class Shortfall(NamedTuple):
    """Only what is certain counts, so a budget that is merely tight is no cause for the warning."""

    layer: Layer
    budget: int
    least: int  # the step cannot peak lower, whatever its head takes
    before_head: int  # the bytes in use when the head begins
    head_copies: float  # how many times the head and the loss hold their largest result at once
    largest: Consumer  # apart from the head

    def warn_if_over(self, largest_in_head: int, measured: int | None = None) -> None:
        head = Consumer(
            int(self.head_copies * largest_in_head), "the head and the loss", f"{SMALLER_BATCH}, or use ckpt.chunk_loss"
        )
        needed = max(self.least, self.before_head + head.nbytes) if measured is None else measured
        if needed > self.budget:
            largest = max(self.largest, head)
            self.layer.stack.notices.warn(
                "over-budget",
                f"{self.layer.name}: this step needs at least {format_bytes(needed)}, over the budget of "
                f"{format_bytes(self.budget)}, though each layer that can keeps only its input. The largest part, "
                f"{format_bytes(largest.nbytes)}, is {largest.what}. {largest.remedy}, or raise the budget.",
            )
