"""`auto` for layers that are compiled, where the graph fixes what is kept before it runs.

NOTE [Variants]
The layers are compiled three times at most: as under `full`, as under `selective`, and with no policy. Before each
call of the model, outside the graph, the quickest variant that fits the batch is chosen.

Each step is measured from the allocator. A variant that has not run at this size is taken to need what `full` does,
and all that its layers were seen to save when they were traced. The first steps run each variant that fits, on more
than one shape if the shapes differ, so that later ones compile nothing.
"""

from __future__ import annotations

import collections
import enum
import functools
from collections.abc import Sequence
from typing import Any

from torch import Tensor

from ckpt.compat import torch_autograd
from ckpt.engine.auto.batch import Batch
from ckpt.engine.auto.measured_needs import MeasuredNeeds
from ckpt.engine.auto.memory import MARGIN, Memory
from ckpt.engine.auto.peak_meter import PeakMeter
from ckpt.engine.compile.region import TracedSizes
from ckpt.engine.graph.storage import tensors_in
from ckpt.engine.layer import Stack

_WARM_UP = 2  # steps of each variant; the compiler makes shapes dynamic when it meets a second one
_FIRST_SIZE = 2**20  # that of the first batch, by which the others are sized


class Variant(enum.IntEnum):
    FULL = enum.auto()
    SELECTIVE = enum.auto()
    NONE = enum.auto()


class Variants:
    def __init__(self, memory: Memory) -> None:
        self.memory = memory
        self.steps: collections.Counter[Variant] = collections.Counter()
        self._forecasts = {variant: MeasuredNeeds() for variant in Variant}
        self._first_sizes: dict[Any, int] = {}  # of the model's arguments, by their ranks and dtypes
        self._traced: tuple[Batch, dict[Variant, int]] | None = None  # what each keeps beyond `full`
        self._has_pairs = False
        self._running: tuple[Variant, Batch, PeakMeter] | None = None

    def choose(self, inputs: Sequence[Tensor], setting: Any) -> Variant:
        """The model is about to be called."""
        memory = self.memory
        memory.take_stock(anew=self.steps.total() == 1)
        counters = memory.gauge.counters()
        assert counters is not None
        batch = Batch((setting, memory.missing), (), (self._size_of(inputs),), ())
        room = memory.usable - counters.current - memory.stranded()
        fitting = [variant for variant in Variant if variant is Variant.FULL or self._fits(variant, batch, room)]
        variant = next((each for each in fitting if self.steps[each] < _WARM_UP), fitting[-1])
        self._running = variant, batch, PeakMeter(memory.gauge, counters)
        return variant

    def _size_of(self, inputs: Sequence[Tensor]) -> int:
        """By the argument that has grown most: token ids may be far fewer than an image's pixels, and matter more."""
        growth = 0.0
        for tensor in inputs:
            key = tensor.ndim, tensor.dtype
            growth = max(growth, tensor.numel() / self._first_sizes.setdefault(key, tensor.numel() or 1))
        return int(_FIRST_SIZE * growth) or _FIRST_SIZE

    def _fits(self, variant: Variant, batch: Batch, room: float) -> bool:
        leanest, own = (self._forecasts[each].need(batch) for each in (Variant.FULL, variant))
        if leanest is None or self._traced is None:
            return False
        traced, kept = self._traced
        need = leanest + kept[variant] * batch.growth_from(traced, squares=self._has_pairs)
        return MARGIN * min(need, own or need) <= room

    def after_forward(self, stacks: Sequence[Stack], outputs: Any) -> Variant | None:
        """The variant that ran. None if no layer is compiled."""
        running, self._running = self._running, None
        sizes = [stack.state_of(TracedSizes) for stack in stacks]
        if running is None or not any(each.saved for each in sizes):
            return None
        variant, batch, _ = running
        self.steps[variant] += 1
        if any(each.is_new for each in sizes) and not any(each.communicates for each in sizes):
            depths = [len(stack.states) for stack in stacks]
            saved = sum(each.saved * depth for each, depth in zip(sizes, depths, strict=True))
            costly = sum(min(each.costly, each.saved) * depth for each, depth in zip(sizes, depths, strict=True))
            self._traced = batch, {Variant.SELECTIVE: costly, Variant.NONE: saved}
        self._has_pairs = any(each.has_pairs for each in sizes)
        for each in sizes:
            each.is_new = False
        once = [running]
        for node in filter(None, map(torch_autograd.grad_fn_of, tensors_in(outputs))):
            node.register_prehook(functools.partial(self._in_backward, once))
        return variant

    def _in_backward(self, once: list[tuple[Variant, Batch, PeakMeter]], gradients: Any) -> None:
        if once:
            torch_autograd.after_backward(functools.partial(self._note, *once.pop()))

    def _note(self, variant: Variant, batch: Batch, meter: PeakMeter) -> None:
        meter.read()
        self._forecasts[variant].note(batch, meter.bound, meter.is_exact, linear=0 if self._has_pairs else meter.bound)
        self.memory.foreseen = max(self.memory.foreseen, meter.start + meter.bound)
        self.memory.peak()
