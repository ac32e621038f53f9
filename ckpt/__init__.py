"""Activation checkpointing for PyTorch: one line, the same gradients, memory as promised."""

# ruff: noqa: F403, F405

import importlib
from typing import TYPE_CHECKING

from ckpt import formulas
from ckpt.errors import BudgetError, PolicyError, RecomputeError, RecomputeWarning
from ckpt.flags import add_arguments
from ckpt.plans import Plan
from ckpt.policy import Policy

if TYPE_CHECKING:
    from ckpt.with_torch import *
else:

    def __getattr__(name: str) -> object:
        """The names that need torch are loaded on first use, so that the commands start without it."""
        if name not in __all__:
            raise AttributeError(f"module 'ckpt' has no attribute {name!r}")
        loaded = importlib.import_module("ckpt.with_torch")
        globals().update({each: getattr(loaded, each) for each in loaded.__all__})
        return globals()[name]

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})


__all__ = [
    "BudgetError",
    "Checkpointed",
    "Plan",
    "Policy",
    "PolicyError",
    "RecomputeError",
    "RecomputeWarning",
    "Report",
    "add_arguments",
    "apply",
    "chunk_loss",
    "chunked_cross_entropy",
    "estimate",
    "formulas",
    "is_recomputing",
    "measure",
    "plan",
    "remove",
    "status",
    "token_wise",
    "verify",
    "wrap",
]
