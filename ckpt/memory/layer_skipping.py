"""Tracing a deep stack of identical layers by running only a few of them.

Two of them stand for the rest: a *sample* near the start and a *twin* near the end. Of 32 layers under `selective`, 0,
1 (the sample), 30 (the twin) and 31 run, and 2 to 29 return their input. If the twin allocates exactly as the sample
did, `splice.py` copies the sample's part of the log for the others. If not, `LayersDiffer` asks for a whole trace.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from torch import Tensor, nn

from ckpt.compat import nn_modules, torch_modes
from ckpt.engine.graph.storage import tensors_in
from ckpt.engine.layer import EARLY_INPUTS
from ckpt.memory.splice import Gap, LayersDiffer
from ckpt.policy import Policy

_PLAIN_VALUES = frozenset({type(None), bool, int, float, str})
_INDEX_SUFFIXES = ("idx", "index", "layer_id", "layer_number")  # of attributes that only say where a layer is


def structure_ids(layers: Sequence[nn.Module]) -> list[int]:
    """A number for each layer, equal for layers with the same modules, shapes and settings.

    If any layers share a weight or have forward hooks, all the numbers differ.
    """
    kinds: dict[Any, int] = {}
    weights = [id(weight) for layer in layers for weight in layer.parameters()]
    if len(set(weights)) < len(weights) or _count_hooks(layers):
        return list(range(len(layers)))
    return [kinds.setdefault(tuple(map(_structure_of, layer.modules())), len(kinds)) for layer in layers]


def _count_hooks(layers: Sequence[nn.Module]) -> int:
    return sum(nn_modules.count_forward_hooks(module) for layer in layers for module in layer.modules())


def _structure_of(module: nn.Module) -> Any:
    tensors = (*module.parameters(recurse=False), *module.buffers(recurse=False))
    settings = [item for item in vars(module).items() if type(item[1]) in _PLAIN_VALUES]
    settings = [item for item in settings if not item[0].endswith(_INDEX_SUFFIXES)]
    return type(module), *((t.shape, t.dtype, t.requires_grad) for t in tensors), *settings


def gaps_in(stacks: Sequence[Sequence[nn.Module]], kinds: Sequence[int], policy: Policy, sharded: bool) -> list[Gap]:
    """The ranges of layers that can be skipped. `kinds` has the `structure_ids` of the layers of all stacks."""
    if policy.kind not in ("none", "selective", "full", "uniform", "block"):
        return []
    period = policy.count or 1 if policy.kind == "uniform" else 1
    places = [(number, index) for number, stack in enumerate(stacks) for index in range(len(stack))]

    def treatment(at: int) -> tuple[int, int, bool]:
        number, index = places[at]
        keeps_input = policy.kind in ("full", "uniform") or (policy.kind == "block" and index < (policy.count or 0))
        return number, kinds[at], keeps_input

    gaps = []
    for (_, _, keeps_input), members in itertools.groupby(range(len(places)), treatment):
        run = list(members)
        # The sample and the twin must be typical layers. The last few are not, as the engine frees their values early.
        # Nor is the first, or the second where the backward prefetches weights or offloaded tensors.
        tail = period * (EARLY_INPUTS if keeps_input else 1 + policy.offload)  # the last layer offloads nothing
        sample = run[0] + period * (1 + (sharded or policy.offload)) + -places[run[0]][1] % period
        if (count := (run[-1] + 1 - tail - sample) // period - 2) > 0:
            gaps.append(Gap(sample, period, count))
    return gaps


class LayerSkipper:
    """Replaces the calls of the layers in `gaps`. Make it inside `simulating`, which restores them on exit."""

    def __init__(self, layers: Sequence[nn.Module], gaps: Sequence[Gap]) -> None:
        self.calls: dict[int, Any] = {}  # the `_signature` of the arguments of each layer in a sample
        self.weights: dict[Tensor, Tensor] = {}  # of the skipped layers, each with its match in the sample
        self.samples = [layers[gap.sample] for gap in gaps]
        self.has_skipped = False
        for gap in gaps:
            for index in range(gap.sample, gap.sample + gap.period):
                layers[index].register_forward_hook(functools.partial(self._note, index), with_kwargs=True)
            for index, like in gap.skipped():
                nn_modules.replace_call(layers[index], functools.partial(self._skip, like))
                self.weights.update(zip(layers[index].parameters(), layers[like].parameters(), strict=True))

    @contextlib.contextmanager
    def running_model(self) -> Iterator[None]:
        """Around the user's forward or backward. Raises `LayersDiffer` where that relies on a skipped layer."""
        before = _count_hooks(self.samples)
        try:
            yield
        except Exception as error:  # of any type; if skipping is not its cause, the whole trace raises it again
            if self.has_skipped:
                raise LayersDiffer from error
            raise
        if _count_hooks(self.samples) != before:  # Transformers adds hooks in its forward, to collect hidden states
            raise LayersDiffer

    def _note(self, index: int, module: nn.Module, args: Any, kwargs: dict[str, Any], output: Any) -> None:
        with torch_modes.no_torch_function():
            main = tensors_in([args, kwargs])[:1]
            if not isinstance(output, Tensor) or _signature(main) != _signature([output]):
                raise LayersDiffer
            self.calls[index] = _signature([args, kwargs])

    def _skip(self, like: int, *args: Any, **kwargs: Any) -> Tensor:
        with torch_modes.no_torch_function():
            if self.calls.get(like) != _signature([args, kwargs]):
                raise LayersDiffer
        self.has_skipped = True
        return tensors_in([args, kwargs])[0]


def _signature(item: Any) -> Any:
    if isinstance(item, Tensor):
        return item.shape, item.dtype, item.requires_grad
    if isinstance(item, dict):
        return {key: _signature(entry) for key, entry in item.items()}
    if isinstance(item, list | tuple):
        return [_signature(entry) for entry in item]
    return item if type(item) in _PLAIN_VALUES else id(item)
