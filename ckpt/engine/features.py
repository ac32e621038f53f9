"""Putting a layer's call together: the one place that knows both the core and the features that extend it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NamedTuple

from torch import nn

from ckpt.compat import torch_autograd
from ckpt.engine.call import LayerCall, inputs_of
from ckpt.engine.capture import fused_modules
from ckpt.engine.extension import Extension
from ckpt.engine.layer import Layer
from ckpt.engine.offload.offloader import Choose, Offloader
from ckpt.engine.overrun import OverrunCheck
from ckpt.engine.packing import Packer
from ckpt.engine.parallel.agreement import AGREEMENT
from ckpt.engine.parallel.weight_sources import weight_source_of
from ckpt.engine.partition.partitioners import Partitioner
from ckpt.engine.tiling.extension import tiles_for


class Choices(NamedTuple):
    """For one call, in place of what the layer's spec says. `auto` makes them."""

    partitioner: Partitioner | None = None
    offloads: Choose | None = None
    tiles: bool = False
    last: Extension | None = None


def run_layer(
    layer: Layer,
    module: nn.Module,
    forward: Callable[..., Any],
    args: Any,
    kwargs: dict[str, Any],
    sees_operators: bool = False,
    choices: Choices = Choices(),  # noqa: B008 (it is immutable)
) -> Any:
    stack, state = layer.stack, layer.state
    if not stack.has_checked_torch:
        stack.check_torch(layer.name)
    if layer.is_due_for_check or state.stale:
        state.paths = {id(submodule): path for path, submodule in module.named_modules()}
        state.fusing = fused_modules.within_reach(module, args, kwargs)
    if state.fusing and not sees_operators:
        forward = fused_modules.allowing(state.fusing, forward)
    weights = weight_source_of(layer, module, layer.is_due_for_check)
    extensions: list[Extension] = [AGREEMENT]
    if (choices.tiles or layer.spec.tiled) and not sees_operators:  # noqa: SIM102
        if tiles := tiles_for(layer, forward, inputs_of(args, kwargs), weights.moves_inside):
            forward = tiles.forward
            extensions.append(tiles)
    if stack.host is not None:
        extensions.append(Offloader(layer, choices.offloads))
    if (hooks := torch_autograd.outer_saved_hooks()) or stack.split:
        extensions.append(Packer(hooks, stack.split))
    if layer.spec.planned:
        extensions.append(OverrunCheck())
    if choices.last is not None:
        extensions.append(choices.last)
    call = LayerCall(layer, module, weights, extensions)
    return call.run(forward, args, kwargs, sees_operators, choices.partitioner)
