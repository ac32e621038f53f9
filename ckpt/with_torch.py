"""The public names that need torch. Use them as `ckpt.NAME`."""

from ckpt.attach.api import apply, remove, wrap
from ckpt.attach.chunked_loss import chunk_loss
from ckpt.attach.cross_entropy import chunked_cross_entropy
from ckpt.attach.forward import Checkpointed
from ckpt.attach.status import status
from ckpt.engine.runtime.function_node import is_recomputing
from ckpt.engine.tiling.functions import token_wise
from ckpt.memory.estimate import estimate
from ckpt.memory.measure import measure
from ckpt.memory.report import Report
from ckpt.memory.verify import verify
from ckpt.planning.planner import plan

__all__ = [
    "Checkpointed",
    "Report",
    "apply",
    "chunk_loss",
    "chunked_cross_entropy",
    "estimate",
    "is_recomputing",
    "measure",
    "plan",
    "remove",
    "status",
    "token_wise",
    "verify",
    "wrap",
]
