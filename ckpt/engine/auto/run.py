"""One forward through the layers that a stack has on one device, from the first of them until its backward."""

from __future__ import annotations

import math

import torch

from ckpt.engine.auto.batch import Batch
from ckpt.engine.auto.cpu_meter import CpuMeter
from ckpt.engine.auto.forecast import Forecast
from ckpt.engine.auto.gauge import Gauge
from ckpt.engine.auto.head_memory import Outside
from ckpt.engine.auto.loss import Loss
from ckpt.engine.auto.over_budget import Shortfall
from ckpt.engine.auto.peak_meter import PeakMeter
from ckpt.engine.auto.pool import Pool
from ckpt.engine.layer import Stack


class ForwardPass:
    """Its autograd graph keeps it alive. Sizes are in bytes."""

    unit: float | None = None  # see `Forecast`
    is_plain = False  # the remaining layers are not recorded
    plain_from = 0.0  # no earlier layer can be the first of those, so none need ask
    is_agreed = False  # with other ranks, that this layer is the first of them
    is_anchored = is_done = False  # its graph holds it; its backward has come
    could_keep_less = is_tiled = False
    has_room = True  # for what comes next, after the last layer's values were dropped as far as needed
    is_left = False  # a later run has begun, so what follows this one has been allocated
    has_recorded = False  # any layer
    more_forwards = 0  # that have come before a backward in some earlier step, as in DPO or a pipeline
    left_over = 0  # on a CPU: the last step's logits, which the program may hold until this forward returns
    logits = 0  # how many the head has made
    meter: PeakMeter | None = None  # from its last layer's end
    cpu_meter: CpuMeter | None = None  # in its place, where there are no counters
    block: torch.UntypedStorage | None = None  # see NOTE [A block for the logits]
    shortfall: Shortfall | None = None  # if nothing was left to drop at its last layer
    began_with = 0  # what was certainly in use
    unrecorded = 0.0  # what the layers that are not recorded keep
    backward = 0.0  # what a layer's backward needs beyond what the forward leaves
    peak = need = 0.0  # as foreseen, and the part of it that was yet to be allocated
    loss = Loss.USUAL  # until the head is called
    expected = Loss.USUAL  # the loss that `outside` and `head` are for
    outside, head = Outside(), 0.0
    is_foreseen = knows_loss = False  # some like batch has been seen; and so has its loss

    def __init__(
        self, stack: Stack, layers: range, forecast: Forecast, batch: Batch, main: torch.Tensor, gauge: Gauge
    ) -> None:
        self.stack, self.layers, self.forecast, self.batch = stack, layers, forecast, batch
        self.itemsize, self.device = main.element_size(), main.device
        self.input_bytes = math.prod(batch.shape) * self.itemsize
        self.gauge, self.counters = gauge, gauge.counters()
        self.pool: Pool[ForwardPass] = gauge.pool
        self.index = -1  # of the last layer that ran
        self.spans: list[range] = []  # the numbers of each layer's autograd nodes

    def expect(self, loss: Loss) -> bool:
        """Leave room for that loss from now on, if a step has shown what it needs."""
        forecast = self.forecast.heads[loss]
        outside = forecast.outside(self.batch)
        self.knows_loss = outside is not None
        if outside is not None:
            self.expected, self.outside, self.head = loss, outside, forecast.need(self.batch) or 0
            self.is_foreseen = True
        return self.knows_loss

    def foresee(self, in_use: float, need: float) -> None:
        if in_use + need > self.peak:
            self.peak, self.need = in_use + need, need

    def learn(self, outside: Outside) -> None:
        """Its backward has shown what lies outside its layers. Without counters, that corrects the foreseen peak."""
        self.outside, in_use = outside, self.peak - self.need
        if self.meter is None:
            too_much = max(self.head - outside.need, 0) if self.need >= self.head else 0
            self.need = max(self.need - too_much, outside.need, min(self.need, self.backward))
            self.peak = in_use + self.need

    @property
    def set_aside(self) -> int:
        return 0 if self.block is None else self.block.nbytes()

    @property
    def after_layers(self) -> int:
        """What is there when the model returns."""
        return self.outside.after + self.left_over

    @property
    def unshown(self) -> float:
        """What it holds that no gauge is shown."""
        return self.outside.before + self.unrecorded + self.is_left * self.outside.after

    @property
    def all_inputs(self) -> int:
        """What the leanest choice keeps."""
        return self.input_bytes * len(self.layers)
