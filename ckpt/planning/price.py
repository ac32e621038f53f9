"""What the planner minimises."""

from __future__ import annotations

from ckpt.simulation.targets import Target

# A CPU draws dropout masks so slowly that the quickest plan would redo matmuls to keep them, and so do more FLOPs than
# torch's own settings. There FLOPs come first, and time decides between equals.
_CPU_FLOP_WEIGHT = 16


def price(target: Target, seconds: float, flops: int) -> float:
    return seconds if target.is_cuda else seconds + _CPU_FLOP_WEIGHT * flops / (1e12 * target.tflops_fp32)
