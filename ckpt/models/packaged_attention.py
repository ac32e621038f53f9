"""Attention from flash-attn or Transformer Engine for the built-in model. Each is imported only when asked for."""

from __future__ import annotations

import importlib
from types import ModuleType

from torch import Tensor, nn

from ckpt.models.shape import Shape

_PACKAGES = {
    "flash-attn": ("flash_attn", "pip install --no-build-isolation flash-attn"),
    "te": ("transformer_engine.pytorch", "pip install --no-build-isolation 'transformer-engine[pytorch]'"),
}
KINDS = tuple(_PACKAGES)


def load(kind: str) -> ModuleType:
    name, install = _PACKAGES[kind]
    try:
        return importlib.import_module(name)
    except Exception as error:  # a build that does not suit this torch raises OSError, RuntimeError and more
        raise ValueError(
            f"--attention {kind} needs {name}, which cannot be imported ({type(error).__name__}: {error}). "
            f"Beside a CUDA build of torch, install it with: {install}"
        ) from None


class FlashAttention(nn.Module):
    def __init__(self, shape: Shape) -> None:
        super().__init__()
        self.dropout = shape.dropout
        self.function = load("flash-attn").flash_attn_func

    def forward(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        context: Tensor = self.function(q, k, v, self.dropout if self.training else 0.0, causal=True)
        return context.flatten(2)


def build(shape: Shape) -> nn.Module:
    """From q, k and v by batch, token and head, to the context by batch and token."""
    if shape.attention == "flash-attn":
        return FlashAttention(shape)
    core: nn.Module = load("te").DotProductAttention(
        shape.heads, shape.head_size, shape.groups, shape.dropout, qkv_format="bshd", attn_mask_type="causal"
    )
    return core
