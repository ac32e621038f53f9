"""One forward through one stack of layers, from its first layer until its backward."""

from __future__ import annotations

import math

import torch

from ckpt.engine.auto.batch import Batch
from ckpt.engine.auto.forecast import Forecast
from ckpt.engine.auto.gauge import gauge_for
from ckpt.engine.auto.head_memory import Outside
from ckpt.engine.auto.head_meter import HeadMeter
from ckpt.engine.auto.over_budget import Shortfall
from ckpt.engine.auto.pool import Pool, pool_for
from ckpt.engine.layer import Stack
from ckpt.engine.small_loss.tensors import Watch


class ForwardPass:
    """Its autograd graph keeps it alive. Sizes are in bytes."""

    unit: float | None = None  # see `Forecast`
    is_plain = False  # the remaining layers are not recorded
    plain_from = 0.0  # no earlier layer can be the first of those, so none need ask
    is_anchored = is_done = False  # its graph holds it; its backward has come
    could_keep_less = is_tiled = False
    has_room = True  # for what comes next, after the last layer's values were dropped as far as needed
    is_left = False  # a later run has begun, so what follows this one has been allocated
    has_recorded = False  # any layer
    logits = 0  # how many the head has made
    is_small = False  # its loss
    meter: HeadMeter | None = None  # from its last layer's end
    shortfall: Shortfall | None = None  # if nothing was left to drop at its last layer
    began_with = 0  # what was certainly in use
    unrecorded = 0.0  # what the layers that are not recorded keep
    backward = 0.0  # what a layer's backward needs beyond what the forward leaves
    peak = need = 0.0  # as foreseen, and the part of it that was yet to be allocated

    def __init__(self, stack: Stack, forecast: Forecast, batch: Batch, main: torch.Tensor, may_be_small: bool) -> None:
        self.stack, self.forecast, self.batch = stack, forecast, batch
        self.itemsize = main.element_size()
        self.input_bytes = math.prod(batch.shape) * self.itemsize
        self.device, self.gauge = main.device, gauge_for(main.device)
        self.pool: Pool[ForwardPass] = pool_for(main.device)
        self.counters = self.gauge.counters()
        self.index = -1  # of the last layer that ran
        self.spans: list[range] = []  # the numbers of each layer's autograd nodes
        self.watches: list[Watch] = []
        # Room is left for the small loss, if a step has shown what that needs.
        small, usual = forecast.heads[True], forecast.heads[False]
        outside = small.outside(batch) if may_be_small else None
        self.counts_on_small = outside is not None
        outside = outside or usual.outside(batch)
        self.is_foreseen, self.outside = outside is not None, outside or Outside()
        self.head: float = (small if self.counts_on_small else usual).need(batch) or 0

    def expect_head(self, need: float) -> None:
        """The loss has been chosen."""
        self.head = need
        if self.is_small != self.counts_on_small:
            self.outside = self.forecast.heads[self.is_small].outside(self.batch) or self.outside

    def learn(self, outside: Outside) -> None:
        """Its backward has shown what lies outside its layers, where no earlier one had."""
        self.outside, in_use = outside, self.peak - self.need
        if self.meter is None:
            self.need = max(self.need, outside.need)
            self.peak = in_use + self.need

    @property
    def unshown(self) -> float:
        """What it holds that no gauge is shown."""
        return self.outside.before + self.unrecorded + self.is_left * self.outside.after

    @property
    def all_inputs(self) -> int:
        """What the leanest choice keeps."""
        return self.input_bytes * len(self.stack.states)
