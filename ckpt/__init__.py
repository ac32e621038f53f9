"""Activation checkpointing for PyTorch: one line, the same gradients, memory as promised."""

from ckpt import formulas
from ckpt.attach.api import apply, remove, wrap
from ckpt.attach.chunked_loss import chunk_loss
from ckpt.attach.cross_entropy import chunked_cross_entropy
from ckpt.attach.forward import Checkpointed
from ckpt.attach.status import status
from ckpt.engine.runtime.function_node import is_recomputing
from ckpt.errors import BudgetError, PolicyError, RecomputeError, RecomputeWarning
from ckpt.flags import add_arguments
from ckpt.memory.estimate import estimate
from ckpt.memory.measure import measure
from ckpt.memory.report import Report
from ckpt.memory.verify import verify
from ckpt.planning.planner import plan
from ckpt.plans import Plan
from ckpt.policy import Policy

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
    "verify",
    "wrap",
]
