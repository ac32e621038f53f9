"""Small stacks of Transformer Engine's layers, and the state that FP8 keeps beside them."""

import torch
import transformer_engine.pytorch as te
from torch import nn
from transformer_engine.common.recipe import DelayedScaling, Float8CurrentScaling
from transformer_engine.pytorch.attention.dot_product_attention.dot_product_attention import _attention_backends
from transformer_engine.pytorch.quantization import FP8GlobalStateManager

from tests.packages.environment import DEVICE
from tests.packages.training import train, weighted_mean

WIDTH, HEADS, TOKENS, BATCH = 64, 4, 64, 2
RECIPES = {"fp32": None, "current": Float8CurrentScaling(), "delayed": DelayedScaling(amax_history_len=4)}


def transformer_layer(dtype=torch.float32, **options):
    options = {"hidden_dropout": 0.1, "attention_dropout": 0.1, **options}
    return te.TransformerLayer(WIDTH, 4 * WIDTH, HEADS, params_dtype=dtype, device=DEVICE, **options)


def llama_layer():
    return transformer_layer(normalization="RMSNorm", activation="swiglu", bias=False, num_gqa_groups=2)


class MixedLayer(nn.Module):
    """Torch's modules and Transformer Engine's, in turns."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH, device=DEVICE)
        self.up = te.Linear(WIDTH, 4 * WIDTH, device=DEVICE)
        self.down = nn.Linear(4 * WIDTH, WIDTH, device=DEVICE)
        self.last_norm = te.LayerNorm(WIDTH, device=DEVICE)

    def forward(self, x):
        hidden = nn.functional.gelu(self.up(self.norm(x)))
        return self.last_norm(x + nn.functional.dropout(self.down(hidden), 0.1))


class Stack(nn.Module):
    def __init__(self, layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)

    def forward(self, x, **kwargs):
        for layer in self.layers:
            x = layer(x, **kwargs)
        return x


def build(layer=transformer_layer, depth=3):
    """The same model each time, with nothing left in Transformer Engine's globals from the one before."""
    FP8GlobalStateManager.reset()
    _attention_backends["backend_selection_requires_update"] = True
    torch.manual_seed(0)
    return Stack(layer() for _ in range(depth))


def use_attention(backend, monkeypatch):
    monkeypatch.setenv("NVTE_FLASH_ATTN_V4", "0")  # it has no dropout
    for name in ("unfused", "flash", "fused"):
        monkeypatch.setenv(f"NVTE_{name.upper()}_ATTN", str(int(name == backend)))


def forward(model, recipe="fp32", **kwargs):
    """The loss on a new batch. Batches differ in size of values, so that a stale scale shows."""
    x = torch.randn(TOKENS, BATCH, WIDTH, device=DEVICE) * (1 + 3 * torch.rand((), device=DEVICE))
    with te.autocast(enabled=RECIPES[recipe] is not None, recipe=RECIPES[recipe]):
        return weighted_mean(model(x.to(next(model.parameters()).dtype).requires_grad_(), **kwargs))


def trained(model, recipe="fp32", **kwargs):
    return train(model, lambda model, _: forward(model, recipe, **kwargs), lambda: scales(model))


def scales(model):
    """Every scale and history of maxima that delayed scaling keeps."""
    return {
        f"{path} {direction} {name}": getattr(state, name)
        for path, module in model.named_modules()
        for direction in ("scaling_fwd", "scaling_bwd")
        for name in ("scale", "amax_history")
        if hasattr(state := getattr(module, "fp8_meta", {}).get(direction), name)
    }
