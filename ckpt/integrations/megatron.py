"""Megatron's generator tracker and its own recompute. The package is looked up, never imported."""

from __future__ import annotations

import sys
from typing import Any

from torch import nn


def tracker_states() -> dict[str, Any]:
    """The live table of the tracker that its dropout draws from."""
    tracker = getattr(sys.modules.get("megatron.core.tensor_parallel.random"), "_CUDA_RNG_STATE_TRACKER", None)
    return getattr(tracker, "states_", {})


def own_recompute(layer: nn.Module) -> str | None:
    """The granularity at which Megatron recomputes this layer, if it does."""
    package = sys.modules.get("megatron.core.transformer.transformer_config")
    config = vars(layer).get("config")
    return config.recompute_granularity if package and isinstance(config, package.TransformerConfig) else None
