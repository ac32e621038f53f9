"""The allocator's peaks over the whole run, what was there at the highest, and the course of the last step."""

from __future__ import annotations

import functools
import gc
import weakref
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from ckpt.compat import dispatcher, nn_modules, torch_tensors
from ckpt.engine.graph.storage import is_plain, tensors_in

_MOST_SAMPLES = 1000  # of a step's course, in a message


class MemoryUse:
    def __init__(self) -> None:
        self.peaks: dict[int, tuple[int, int]] = {}  # allocated and reserved, by card
        self.optimizers: weakref.WeakSet[torch.optim.Optimizer] = weakref.WeakSet()
        self.course: list[tuple[float, int]] = []
        self._weights: list[weakref.ref[Tensor]] = []
        self._trained: list[weakref.ref[Tensor]] = []
        self._gradients: dict[int, int] = {}  # at each card's highest peak
        dispatcher.before_peak_reset(self._read_all)

    def find_weights(self) -> None:
        """Whoever holds them."""
        found = [item for item in gc.get_objects() if issubclass(type(item), nn.Module)]
        own = (tensor for module in found for tensor in nn_modules.own_state(module))
        self._weights = [*{id(tensor): weakref.ref(tensor) for tensor in own}.values()]
        self._trained = [ref for ref in self._weights if (tensor := ref()) is not None and tensor.requires_grad]

    def sample(self, card: int, moment: float) -> None:
        self.course.append((moment, self._read(card)))

    def _read_all(self) -> None:
        for card in range(torch.cuda.device_count()):
            self._read(card)

    def _read(self, card: int) -> int:
        """Returns what is allocated now."""
        counters, before = torch.cuda.memory_stats_as_nested_dict(card), self.peaks.get(card, (0, 0))
        allocated, reserved = counters["allocated_bytes"]["all"], counters["reserved_bytes"]["all"]
        if allocated["peak"] > before[0]:
            self._gradients[card] = _bytes_on(card, (weight.grad for weight in _alive(self._trained) if weight.is_leaf))
        self.peaks[card] = max(before[0], allocated["peak"]), max(before[1], reserved["peak"])
        return int(allocated["current"])

    def figures(self) -> dict[str, Any]:
        """Of the fullest card."""
        self._read_all()
        card = max(self.peaks, key=self.peaks.__getitem__)
        used = [each for each, (allocated, _) in self.peaks.items() if allocated]
        on_card: Callable[[Iterable[Any]], int] = functools.partial(_bytes_on, card)
        known = {id(weight): getattr(weight, "ds_tensor", weight) for weight in _alive(self._weights)}  # ZeRO-3's shard
        weights, of_optimizers = on_card(known.values()), [dict(optimizer.state) for optimizer in self.optimizers]
        masters = [key for state in of_optimizers for key in state if id(key) not in known]  # copies in float32
        states = on_card(tensors_in([masters, of_optimizers]))
        (peak, reserved), parts, left = self.peaks[card], {}, self.peaks[card][0]
        for name, nbytes in (("weights", weights), ("optimizer", states), ("gradients", self._gradients.get(card, 0))):
            parts[name] = min(nbytes, left)  # the peak may have come before they were all there
            left -= parts[name]
        return {"peak": peak, "reserved": reserved, "parts": parts | {"activations": left}, "cards": used}

    def take_course(self) -> list[tuple[float, int]]:
        """Thinned out, with the highest sample of each stretch."""
        course, self.course, size = self.course, [], len(self.course) // _MOST_SAMPLES + 1
        return [max(course[at : at + size], key=lambda sample: sample[1]) for at in range(0, len(course), size)]


def _alive(refs: Iterable[weakref.ref[Tensor]]) -> list[Tensor]:
    return [tensor for ref in refs if (tensor := ref()) is not None]


def _bytes_on(card: int, tensors: Iterable[Tensor | None]) -> int:
    inner = (each for tensor in tensors if tensor is not None for each in torch_tensors.inner_tensors(tensor))
    return sum({t.data_ptr(): t.nbytes for t in inner if t.is_cuda and t.get_device() == card and is_plain(t)}.values())
