"""What `auto` and the small loss need in order to run in a simulation."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

import torch

from ckpt.compat import torch_modes
from ckpt.engine.auto.gauge import USABLE, Counters, Gauge
from ckpt.engine.small_loss import tensors
from ckpt.simulation.allocation_log import NEVER, AllocationLog, Block
from ckpt.simulation.targets import Target


def simulated_gauge(log: AllocationLog, target: Target) -> Gauge:
    """On a CPU, `auto` has no counters in the real run either."""
    gauge = _LogGauge(log, target) if target.is_cuda else Gauge(torch.device("cpu"))
    gauge.card = target
    return gauge


class _LogGauge(Gauge):
    """CUDA's counters, read off the allocation log."""

    def __init__(self, log: AllocationLog, target: Target) -> None:
        super().__init__(torch.device("cpu"))
        self.log, self.target = log, target
        self.alive: list[Block] = []
        self.counted = self.tick = self.peak = self.all_allocated = 0  # up to the last reading

    def show(self, storages: Iterable[torch.UntypedStorage]) -> None:
        """The log has them."""

    def in_use(self, told: int) -> int:
        return self.counters().current

    def counters(self) -> Counters:
        new, self.counted = self.log.blocks[self.counted :], len(self.log.blocks)
        blocks = [*self.alive, *new]
        if new:
            self.peak = max(self.peak, int(self.log.allocated(blocks)[self.tick :].max()))
        self.alive, self.tick = [block for block in blocks if block.died == NEVER], self.log.tick
        self.all_allocated += sum([block.nbytes for block in new])
        return Counters(sum([block.nbytes for block in self.alive]), self.peak, self.all_allocated, 0, 0)

    def allocate(self, nbytes: int) -> torch.UntypedStorage:
        return torch.empty(nbytes, dtype=torch.uint8).untyped_storage()

    def total(self) -> int:
        return self.target.memory or 0

    def capacity(self) -> int:
        return int(USABLE * (self.target.usable or 0))


class WatchingLogits(torch.overrides.TorchFunctionMode):
    """A simulated tensor must keep its class, so this mode shows the small loss its calls."""

    replaces_kernels = True

    @torch_modes.never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if tensors.takes_part(args, kwargs):
            return tensors.on_call(func, types, args, kwargs or {})
        return func(*args, **kwargs or {})
