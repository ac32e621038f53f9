"""Under `+tile`, the norms beside a stack of layers run in tiles too.

A norm that is written out in float32 keeps, and needs in its backward, several times as much as a tiled layer.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ckpt.attach import forward
from ckpt.compat import compiler, frames, torch_modes
from ckpt.compat.thread_state import guarded
from ckpt.engine.graph.storage import tensors_in
from ckpt.engine.layer import Stack
from ckpt.engine.tiling.extension import TilingState
from ckpt.engine.tiling.tiler import TiledForward, tokens_in

_TILED = "_ckpt_tiled"


def tile_norms_beside(model: nn.Module, layers: Sequence[nn.Module], stack: Stack) -> None:
    """A norm is a module with no submodules whose weights are all vectors. Tiling any other would be exact as well."""
    holders = [module for module in model.modules() if any(child is layers[-1] for child in module.children())]
    owners = [module for module in model.modules() if any(child in holders for child in module.children())]
    for owner in (*owners, *holders):
        for name, module in owner.named_children():
            weights = list(module.parameters())
            is_norm = weights and not any(module.children()) and all(_is_vector(weight) for weight in weights)
            if is_norm and module not in layers:
                forward.attach_beside(module, TiledNorm, stack, name)


def untile(module: nn.Module) -> None:
    forward.take_away(module, _TILED)


def _is_vector(weight: Tensor) -> bool:
    return not nn.parameter.is_lazy(weight) and weight.dim() == 1


class TiledNorm(forward.Attachment):
    attribute = _TILED

    @compiler.only_inlined
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        call = self.next_forward(self.owner())
        if self.layer is None or compiler.is_at_work():
            return call(*args, **kwargs)
        policy, state = self.layer.stack.policy, self.layer.stack.state_of(TilingState)
        tiles = state.auto_tiles if policy.kind == "auto" else policy.tile
        if not (tiles and torch.is_grad_enabled()) or torch_modes.under_transform() or torch_modes.being_traced():
            return call(*args, **kwargs)
        if (tokens := tokens_in(next(iter(tensors_in([args, kwargs])), None))) is not None:
            call = TiledForward(self.layer.name, call, tokens, state.rules)
        return guarded(frames.call_layer, call, args, kwargs)
