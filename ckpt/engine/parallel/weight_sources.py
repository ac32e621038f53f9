"""Weights that come and go: sharded by FSDP2 or ZeRO-3, or swapped through shared buffers by a program's own hooks."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from torch import nn

from ckpt.compat import frames
from ckpt.engine.capture.recording import Recording
from ckpt.engine.layer import Layer
from ckpt.engine.parallel import units
from ckpt.engine.parallel.agreement import Agreements
from ckpt.engine.parallel.shared_weight_buffers import Places
from ckpt.engine.weights import WeightSource
from ckpt.integrations import deepspeed


class _LayersWithInnerUnits(set[int]):
    """By their places in the stack. Only a checked call looks for new ones."""


def weight_source_of(layer: Layer, module: nn.Module, looks_anew: bool) -> WeightSource:
    known, inner = layer.stack.state_of(_LayersWithInnerUnits), []
    if looks_anew or layer.index in known:
        inner = units.units_inside(module)
        (known.add if inner else known.discard)(layer.index)
    if (own := units.units_of(module)) or inner:
        return _Fsdp(layer, own, inner)
    return _Zero3(layer, module) if deepspeed.is_sharded(module) else _MaybeSwapped(layer, module)


class _Fsdp(WeightSource):
    def __init__(self, layer: Layer, own: Sequence[units.Unit], inner: Sequence[Any]) -> None:
        self.stack, self.units, self.inner_units, self.moves_inside = layer.stack, [*own, *inner], inner, bool(inner)

    def is_moving(self) -> bool:
        return frames.is_moving_weights(deepspeed.HOOKS)

    def join_group(self, layer: str) -> None:
        self.stack.state_of(Agreements).require(self.stack, (unit.peers for unit in self.units), layer)


class _MaybeSwapped(WeightSource):
    """Resident, unless frozen ones turn out to lie in buffers that the layers share: see `shared_weight_buffers.py`."""

    def __init__(self, layer: Layer, module: nn.Module) -> None:
        self.layer, self.module = layer, module

    def serve_later_layers(self, is_checked: bool) -> bool:
        are_swapped = self._are_swapped(is_checked)
        if are_swapped and not is_checked:  # on a first call, the model may only have moved to its device
            stack = self.layer.stack
            stack.notices.warn(
                "moving-weights",
                f"{self.layer.name}: {stack.policy} keeps the next layer's input, as a hook seems to bring this "
                "layer's weights in for each pass, so they cannot be used ahead of its backward. Use full.",
            )
        return not are_swapped

    def _are_swapped(self, is_checked: bool) -> bool:
        return self.layer.stack.state_of(Places).may_take_turns(self.module, is_checked)


class _Zero3(_MaybeSwapped):
    moves_inside = True
    # It prefetches by the last step's order of modules, so a rerun must not come and go with what it releases.
    prefers_rerun = True

    def is_moving(self) -> bool:
        return frames.is_moving_weights(deepspeed.HOOKS)

    def release(self, recording: Recording, can_rerun: bool) -> None:
        """It may release any of them later."""
        for weight in filter(deepspeed.is_sharded, self.module.parameters()):
            if can_rerun or not deepspeed.stays_whole(weight):
                recording.evict(weight)

    def _are_swapped(self, is_checked: bool) -> bool:
        return deepspeed.gathers_for_itself(self.module)
