"""When ZeRO-3 gathers and releases each weight.

DeepSpeed notes the order in which one step visits the modules: their forwards, their reruns and their backwards. In
later steps each visit gathers the module's own weights, and starts to gather some of those that come next. After the
visit a weight is released, unless it is needed again soon. That looks ahead, so it is simulated after the step.
"""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn

from ckpt.attach.forward import layer_of
from ckpt.compat import torch_autograd, torch_modes
from ckpt.engine.graph.storage import tensors_in
from ckpt.memory.timeline import Mark
from ckpt.memory.zero_settings import Zero
from ckpt.simulation.allocation_log import AllocationLog, Block


@dataclass(eq=False)
class _Weight:
    numel: int
    nbytes: int
    stays: bool  # it is below `param_persistence_threshold`, and is never released
    users: int = 0  # the visits that are under way
    wanted_at: int = -1  # the last visit that has asked for it
    whole: Block | None = None
    arriving: _Transfer | None = None


@dataclass(eq=False)
class _Transfer:
    """Several weights arrive in one flat buffer, which lasts until each of them has been visited."""

    weights: Sequence[_Weight]
    flat: Block
    unvisited: int


@dataclass(eq=False)
class _Visit:
    weights: Sequence[_Weight]
    holds: bool = False  # a layer's snapshot, for a rerun, keeps alive every weight that was whole as it began


class Gathers:
    def __init__(self, model: nn.Module, zero: Zero, log: AllocationLog) -> None:
        self.zero, self.log = zero, log
        self.weights = {
            weight: _Weight(weight.numel(), weight.nbytes, weight.numel() <= zero.param_persistence_threshold)
            for weight in model.parameters()
        }
        self.events: list[tuple[int, _Visit, bool]] = []  # the tick, and whether the visit begins or ends
        self.forwards: list[_Visit] = []
        self.backwards: list[_Visit] = []
        for weight, known in self.weights.items():  # so that the engine does as it would under DeepSpeed
            vars(weight).update(ds_id=0, ds_status=None, ds_persist=known.stays)
        for module in model.modules():
            own = [self.weights[weight] for weight in module.parameters(recurse=False)]
            vars(module)["ds_id"] = 0
            module.register_forward_pre_hook(functools.partial(self._before_forward, own))
            module.register_forward_hook(functools.partial(self._after_forward, own), always_call=True)

    def on(self, mark: Mark) -> None:
        if mark.event == "start":
            self.events.clear()
        elif mark.event == "optimizer":
            self._end_backwards()
            _GatherSimulator(self.zero, self.log, list(self.weights.values()), self.events).play()

    def _before_forward(self, own: list[_Weight], module: nn.Module, args: Any) -> None:
        layer = layer_of(module)
        self.forwards.append(visit := _Visit(own, holds=layer is not None and not layer.spec.keeps_values))
        self.events.append((self.log.tick + 1, visit, True))

    def _after_forward(self, own: list[_Weight], module: nn.Module, args: Any, outputs: Any) -> None:
        self.events.append((self.log.tick, self.forwards.pop(), False))
        with torch_modes.no_torch_function():
            output: Tensor | None = next(filter(torch_autograd.grad_fn_of, tensors_in(outputs)), None)
            if output is not None and torch_autograd.current_backward() < 0:
                torch_autograd.grad_fn_of(output).register_prehook(functools.partial(self._before_backward, own))

    def _before_backward(self, own: list[_Weight], gradients: Any) -> None:
        """A module's backward is taken to last until operators have run and another module's begins."""
        if self.events[-1][0] <= self.log.tick:
            self._end_backwards()
        self.backwards.append(visit := _Visit(own))
        self.events.append((self.log.tick + 1, visit, True))

    def _end_backwards(self) -> None:
        while self.backwards:
            self.events.append((self.log.tick, self.backwards.pop(), False))


class _GatherSimulator:
    def __init__(
        self, zero: Zero, log: AllocationLog, weights: Sequence[_Weight], events: Sequence[tuple[int, _Visit, bool]]
    ) -> None:
        self.zero, self.log, self.weights, self.events = zero, log, weights, events
        visits = [visit for _, visit, begins in events if begins]
        self.queue = collections.deque((at, weight) for at, visit in enumerate(visits) for weight in visit.weights)
        self.uses: dict[_Weight, collections.deque[int]] = collections.defaultdict(collections.deque)
        for at, weight in self.queue:
            self.uses[weight].append(at)
        self.passed = [0, *itertools.accumulate(sum(weight.numel for weight in visit.weights) for visit in visits)]
        self.tick = self.begun = self.live = 0
        self.blocks: list[Block] = []
        self.held: dict[_Visit, list[Block]] = {}

    def play(self) -> None:
        for weight in self.weights:
            weight.users, weight.wanted_at, weight.whole, weight.arriving = 0, -1, None, None
        for tick, visit, begins in self.events:
            self.tick = tick
            (self._begin if begins else self._end)(visit)
        for block in self.blocks:
            self.log.free(block)

    def _begin(self, visit: _Visit) -> None:
        self._gather([weight for weight in visit.weights if _is_sharded(weight)])
        for weight in visit.weights:
            weight.users += 1
            self.uses[weight].popleft()
            self._receive(weight)
        while self.queue and self.queue[0][0] <= self.begun:
            self.queue.popleft()
        self.begun += 1
        room = min(self.zero.max_live_parameters - self.live, self.zero.prefetch_bucket_size)
        ahead: dict[_Weight, None] = {}
        while self.queue and room > 0:
            at, weight = self.queue.popleft()
            weight.wanted_at = at
            if _is_sharded(weight) and weight not in ahead:
                ahead[weight], room = None, room - weight.numel
        self._gather(list(ahead))
        if visit.holds:
            self.held[visit] = [weight.whole for weight in self.weights if weight.whole is not None]

    def _end(self, visit: _Visit) -> None:
        for block in self.held.pop(visit, ()):
            block.died = max(block.died, self.tick)
        for weight in visit.weights:
            weight.users -= 1
            uses = self.uses[weight]
            soon = bool(uses) and self.passed[uses[0]] - self.passed[self.begun] < self.zero.max_reuse_distance
            if weight.whole is not None and not (weight.users or soon or weight.wanted_at > self.begun):
                self._free(weight.whole)
                weight.whole, self.live = None, self.live - weight.numel

    def _gather(self, weights: Sequence[_Weight]) -> None:
        self.live += sum(weight.numel for weight in weights)
        if len(weights) == 1:
            weights[0].whole = self._allocate(weights[0].nbytes)
        elif weights:
            transfer = _Transfer(weights, self._allocate(sum(weight.nbytes for weight in weights)), len(weights))
            for weight in weights:
                weight.arriving = transfer

    def _receive(self, weight: _Weight) -> None:
        transfer, weight.arriving = weight.arriving, None
        if transfer is None:
            return
        for each in transfer.weights if transfer.unvisited == len(transfer.weights) else ():
            each.whole = self._allocate(each.nbytes)
        transfer.unvisited -= 1
        if not transfer.unvisited:
            self._free(transfer.flat)

    def _allocate(self, nbytes: int) -> Block:
        self.blocks.append(block := self.log.allocate(nbytes, "ZeRO"))
        block.born, block.role = min(self.tick, self.log.tick), "gathered"
        return block

    def _free(self, block: Block) -> None:
        block.died = max(min(self.tick, self.log.tick), block.born)


def _is_sharded(weight: _Weight) -> bool:
    return not weight.stays and weight.whole is None and weight.arriving is None
