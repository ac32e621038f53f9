"""Megatron's own recompute. The package is looked up, never imported."""

from __future__ import annotations

import sys

from torch import nn


def own_recompute(layer: nn.Module) -> str | None:
    """The granularity at which Megatron recomputes this layer, if it does."""
    package = sys.modules.get("megatron.core.transformer.transformer_config")
    config = vars(layer).get("config")
    return config.recompute_granularity if package and isinstance(config, package.TransformerConfig) else None
