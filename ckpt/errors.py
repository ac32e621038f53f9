"""The errors and the warning that ckpt raises. Each message gives the place, the cause and the remedy."""

import difflib
from collections.abc import Iterable


class PolicyError(ValueError):
    """A policy, a flag or a choice of layers cannot be used. The model is left as it was."""


class BudgetError(ValueError):
    """No plan fits the budget. `lowest` is the smallest budget, in bytes, that can be met."""

    def __init__(self, message: str, lowest: int = 0) -> None:
        super().__init__(message)
        self.lowest = lowest


class RecomputeError(RuntimeError):
    """Recomputing would not give what the forward gave, so no gradient is produced from it."""


class RecomputeWarning(UserWarning):
    """Training is exact, but the policy saves less than its name suggests."""


def suggest(word: str, known: Iterable[str], cutoff: float = 0.5) -> str:
    """A sentence that names the nearest known word, with a leading space, or nothing."""
    nearest = difflib.get_close_matches(word, list(known), n=1, cutoff=cutoff)
    return f" Did you mean {nearest[0]!r}?" if nearest else ""
