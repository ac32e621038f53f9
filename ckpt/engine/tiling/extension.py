"""`+tile` as a part of a layer's call."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor

from ckpt.compat import torch_modes
from ckpt.engine.capture.recorder import DISTRIBUTED
from ckpt.engine.extension import Extension
from ckpt.engine.layer import Layer
from ckpt.engine.parallel.wrappers import local_of
from ckpt.engine.result import CallResult
from ckpt.engine.tiling.tiler import TiledForward, tokens_in

_USELESS = "nothing-to-tile"


class TilingState:
    """Of one stack."""

    auto_tiles = False  # whether `auto` has chosen tiles for the batch at hand

    def __init__(self) -> None:
        self.rules: dict[Any, Any] = {}  # see `samples.py`


class Tiles(Extension):
    """The layer is to run `forward`."""

    def __init__(self, forward: TiledForward) -> None:
        self.forward = forward

    def finish(self, result: CallResult) -> CallResult:
        return result._replace(tiling=self.forward.outcome)

    def after(self, result: CallResult) -> None:
        layer = result.layer
        if self.forward.outcome.tiles:
            layer.stack.notices.refuted.add(_USELESS)
        elif layer.index == max(layer.stack.states):
            _warn(layer, "its layers have no linear or run of other calls that treats each token alone")


def tiles_for(layer: Layer, forward: Callable[..., Any], inputs: Sequence[Tensor], gathers: bool) -> Tiles | None:
    with torch_modes.no_torch_function():
        main = next((tensor for tensor in inputs if tensor.is_floating_point()), None)
    if gathers or (main is not None and local_of(main) is not main):
        _warn(layer, DISTRIBUTED)
    elif (tokens := tokens_in(main)) is not None:
        return Tiles(TiledForward(layer.name, forward, tokens, layer.stack.state_of(TilingState).rules))
    return None


def _warn(layer: Layer, cause: str) -> None:
    if layer.stack.policy.kind != "auto":  # which only may tile
        message = f"{layer.name}: {layer.stack.policy} finds nothing to tile, as {cause}. Drop +tile."
        layer.stack.notices.warn_unless_refuted(_USELESS, message)
