"""`torch_remat` on a Transformers model, annotated from outside: chosen linears and the attention kernel are saved."""

import functools
import types
from typing import Any

import torch
import torch_remat
import transformers
from torch import nn

from benchmarks import stock

_ATTENTION = "remat_sdpa"
_STATE = types.SimpleNamespace(inside=False)  # of a checkpoint; the attention function serves the last layer too


class _Generator:
    snapshot = staticmethod(torch.get_rng_state)
    restore = staticmethod(torch.set_rng_state)


def _saved(function: Any, name: str) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        if not _STATE.inside:
            return function(*args, **kwargs)
        result = torch_remat.region(function, name, recompute=False)(*args, **kwargs)
        torch_remat.recompute_needs_tensor(result[0] if isinstance(result, tuple) else result)
        return result

    return call


def _inside(forward: Any, *args: Any, **kwargs: Any) -> Any:
    _STATE.inside = True
    try:
        return forward(*args, **kwargs)
    finally:
        _STATE.inside = False


def annotate(model: nn.Module, linears: int, attention: bool) -> None:
    """Saves the first `linears` of each layer and its last, which is the dearest for the bytes that it keeps.

    The last layer is left alone, as its tensors are needed at once.
    """
    if attention:
        transformers.AttentionInterface.register(_ATTENTION, _saved(transformers.AttentionInterface()["sdpa"], "sdpa"))
        transformers.AttentionMaskInterface.register(_ATTENTION, transformers.AttentionMaskInterface()["sdpa"])
        model.set_attn_implementation(_ATTENTION)
    for layer in stock.layers_of(model)[:-1]:
        parts = [
            (name, part) for name, part in layer.named_modules() if getattr(part, "weight", torch.ones(1)).ndim == 2
        ]
        for name, part in [*parts[:-1][:linears], parts[-1]]:
            part.forward = _saved(part.forward, name)
        _checkpoint(layer, functools.partial(_inside, layer.forward))


def checkpoint_layers(model: nn.Module) -> None:
    """Every layer is recomputed whole, as under torch's checkpoint."""
    for layer in stock.layers_of(model):
        _checkpoint(layer, layer.forward)


def _checkpoint(layer: nn.Module, forward: Any) -> None:
    hooks = (_Generator(),) if any(isinstance(part, nn.Dropout) for part in layer.modules()) else ()
    layer.forward = torch_remat.checkpoint(recompute_state_hooks=hooks)(forward)


def settings(linears: int, fused: bool) -> dict[str, stock.Setting]:
    """Unfused attention is left to be recomputed, since it saves the score matrix."""
    counts = sorted({0, *range(max(linears - 3, 1), linears)})
    return {f"{count + 1} linears": functools.partial(annotate, linears=count, attention=fused) for count in counts}
