"""Transformer Engine's FP8 state and generator tracker. The package is looked up, never imported.

Its own way to recompute under delayed scaling queues each forward's scales per module, so it serves only one backward
for each forward, oldest first. Here each call holds its own scales, which serves any order.
"""

from __future__ import annotations

import collections
import contextlib
import copy
import sys
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

from torch import Tensor, nn

from ckpt.errors import RecomputeError
from ckpt.undo import Undo

_PACKAGE = "transformer_engine.pytorch"
_QUANTIZATION = "transformer_engine.pytorch.quantization"
_DISTRIBUTED = "transformer_engine.pytorch.distributed"
_ATTENTION_UTILS = "transformer_engine.pytorch.attention.dot_product_attention.utils"
# The tensors listed in these are updated when an outermost `te.autocast` ends, which a rerun must not repeat.
_REGISTRIES = ("global_amax_buffer", "global_amax_history_buffer", "global_scale_buffer")
# How often each layer has refilled its cache of FP8 weights, of which no older content is kept.
_CACHE_FILLS: weakref.WeakKeyDictionary[nn.Module, list[int]] = weakref.WeakKeyDictionary()


def tracker_states() -> dict[str, Any]:
    """The live table of its generator tracker."""
    read = getattr(sys.modules.get(_DISTRIBUTED), "get_all_rng_states", None)  # old versions have none
    return read() if read else {}


def only_compares_pointers(module: str) -> bool:
    """Its attention reads the addresses of q, k and v to tell whether they are packed, and writes through none."""
    return module == _ATTENTION_UTILS


def state_of_layer(name: str, layer: nn.Module, keywords: dict[str, Any]) -> Fp8State | None:
    """For a layer that is about to run. None unless `te.autocast` can matter to it."""
    if _PACKAGE not in sys.modules or not any("fp8_meta" in vars(module) for module in layer.modules()):
        return None
    state = Fp8State(name)
    for module in layer.modules():
        scaling = vars(module).get("fp8_meta", {}).get("scaling_fwd")
        if getattr(scaling, "amax_history", None) is not None:  # only delayed scaling has one
            state.note_scale(scaling.scale, scaling.amax_history[0])
    if (refills := keywords.get("is_first_microbatch")) is not None:
        count = _CACHE_FILLS.setdefault(layer, [0])
        count[0] += bool(refills)
        state.cache = count, count[0]
    return state


def state_of_function(function: type, shared: Iterable[Any]) -> Fp8State | None:
    """For one of its Functions that has just started. Its quantizers are among the objects that cannot be copied."""
    if not function.__module__.startswith("transformer_engine."):
        return None
    state = Fp8State(function.__name__)
    for item in {id(item): item for item in shared if hasattr(item, "set_usage")}.values():
        state.quantizers.append((item, dict(vars(item))))
        if isinstance(getattr(item, "scale", None), Tensor):
            state.note_scale(item.scale, item.amax)
    return state


class Fp8State:
    """What `te.autocast` had set, and the scales of delayed scaling, at one moment."""

    def __init__(self, name: str) -> None:
        if _QUANTIZATION not in sys.modules or not hasattr(_manager(), "quantization_state"):
            raise RecomputeError(
                f"{name}: this version of Transformer Engine keeps its FP8 state where ckpt cannot restore it. "
                "Upgrade to transformer-engine 2.20 or later, or leave its layers out with layers=."
            )
        self.name = name
        self.settings = copy.copy(_manager().quantization_state)
        self.recipe = type(self.settings.fp8_recipe) if self.settings.fp8_enabled else None
        self.cache: tuple[list[int], int] | None = None
        self.scales: list[tuple[Tensor, Tensor]] = []
        self.maxima: list[Tensor] = []
        self.quantizers: list[tuple[Any, dict[str, Any]]] = []

    def note_scale(self, scale: Tensor, maximum: Tensor) -> None:
        self.scales.append((scale, scale.clone()))
        self.maxima.append(maximum)

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        """Scales are rewound in place, since quantizers hold views of them. The maxima of a rerun are undone."""
        if self.scales and self.cache is not None and self.cache[0][0] != self.cache[1]:
            raise RecomputeError(
                f"{self.name}: a later forward with is_first_microbatch=True has refilled the FP8 weight cache under "
                "other scales. Finish a step's backwards before the next step's first forward, or leave that flag out."
            )
        with Undo() as undo:
            _swap(undo, _manager(), "quantization_state", self._detached_settings())
            # `checkpoint_core_attention` queues a flag here, for a backward that the rerun never gets.
            _swap(undo, sys.modules[_DISTRIBUTED].activation_recompute_forward, "_is_first_fp8_module", [])
            for quantizer, attributes in self.quantizers:  # a backward tells them to make other layouts
                _swap(undo, quantizer, "__dict__", dict(attributes))
            for tensor in (*self.maxima, *(scale for scale, _ in self.scales)):
                undo.callback(tensor.data.copy_, tensor.clone())
            for scale, then in self.scales:
                scale.data.copy_(then)
            yield

    def _detached_settings(self) -> Any:
        settings = copy.copy(self.settings)
        for name in _REGISTRIES:
            setattr(settings, name, {})
        settings.fp8_tensors_recompute_buffer = [collections.deque() for _ in settings.fp8_tensors_recompute_buffer]
        return settings


def _manager() -> Any:
    return sys.modules[_QUANTIZATION].FP8GlobalStateManager


def _swap(undo: Undo, owner: Any, name: str, value: Any) -> None:
    undo.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
