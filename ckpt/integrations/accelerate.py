"""What ckpt knows of Accelerate, which Transformers' Trainer runs on."""

from __future__ import annotations

import sys


def widens_outputs() -> bool:
    """Under its mixed precision, it calls `.float()` on all that the model returns, the logits too."""
    state = sys.modules.get("accelerate.state")
    if state is None or not state.is_initialized():
        return False
    return bool(state.AcceleratorState._shared_state.get("_mixed_precision") in ("fp16", "bf16", "fp8"))
