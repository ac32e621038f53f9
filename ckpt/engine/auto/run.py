"""One forward through one stack of layers, from its first layer until its backward."""

from __future__ import annotations

import math

import torch

from ckpt.engine.auto.forecast import Batch, Forecast
from ckpt.engine.auto.gauge import gauge_for
from ckpt.engine.auto.head_memory import Outside
from ckpt.engine.auto.over_budget import Shortfall
from ckpt.engine.auto.pool import Pool, pool_for
from ckpt.engine.layer import Stack


class ForwardPass:
    """Its autograd graph keeps it alive. Sizes are in bytes."""

    unit: float | None = None  # see `Forecast`
    is_plain = False  # the remaining layers are not recorded
    plain_from = 0.0  # no earlier layer can be the first of those, so none need ask
    is_anchored = is_done = False  # its graph holds it; its backward has come
    could_keep_less = is_tiled = False
    has_room = True  # for what comes next, after the last layer's values were dropped as far as needed
    is_left = False  # a later run has begun, so what follows this one has been allocated
    shortfall: Shortfall | None = None  # if nothing was left to drop at its last layer
    began_with = 0  # what was certainly in use
    unrecorded = 0.0  # what the layers that are not recorded keep
    backward = 0.0  # what a layer's backward needs beyond what the forward leaves
    peak = need = 0.0  # as foreseen, and the part of it that was yet to be allocated

    def __init__(self, stack: Stack, forecast: Forecast, batch: Batch, main: torch.Tensor) -> None:
        self.stack, self.forecast, self.batch = stack, forecast, batch
        self.itemsize = main.element_size()
        self.input_bytes = math.prod(batch.shape) * self.itemsize
        self.gauge = gauge_for(main.device)
        self.pool: Pool[ForwardPass] = pool_for(main.device)
        self.watermark = self.gauge.watermark()
        self.index = -1  # of the last layer that ran
        self.spans: list[range] = []  # the numbers of each layer's autograd nodes
        outside = forecast.outside(batch)
        self.is_foreseen, self.outside = outside is not None, outside or Outside()

    def learn(self, outside: Outside) -> None:
        """For a run that was not foreseen, once its backward has shown what lies outside its layers."""
        self.outside, in_use = outside, self.peak - self.need
        self.need = max(self.need, self.head)
        self.peak = in_use + self.need

    @property
    def head(self) -> int:
        """All the results after the stack, and two gradients of the largest."""
        return self.outside.after + 2 * (self.outside.largest + self.outside.weight)

    @property
    def unshown(self) -> float:
        """What it holds that no gauge is shown."""
        return self.outside.before + self.unrecorded + self.is_left * self.outside.after

    @property
    def all_inputs(self) -> int:
        """What the leanest choice keeps."""
        return self.input_bytes * len(self.stack.states)
