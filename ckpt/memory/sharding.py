"""What FSDP2 allocates on one rank, with each layer a unit and the rest in the root, played on a ledger.

It follows `fully_shard` with its defaults. A unit is gathered into a flat buffer and copied out. That buffer lives
until the next unit's is copied out, the backward gathers one unit ahead, and a unit's gradients lie in a flat buffer
until the next unit's are reduced. The root stays gathered from its forward to the end of the backward.
"""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from ckpt import _torch
from ckpt.memory.course import Mark
from ckpt.simulation.ghost import block_of
from ckpt.simulation.ledger import Block, Ledger

_ROOT = -1


class Sharding:
    def __init__(self, model: nn.Module, layers: Sequence[nn.Module], ranks: int, ledger: Ledger) -> None:
        self.ranks, self.ledger = ranks, ledger
        self.units = {index: list(layer.parameters()) for index, layer in enumerate(layers)}
        in_layers = {weight for unit in self.units.values() for weight in unit}
        self.units[_ROOT] = [weight for weight in model.parameters() if weight not in in_layers]
        self.shard_of: dict[Tensor, Tensor] = {weight: self._shard(weight) for weight in model.parameters()}
        self.shards = list(self.shard_of.values())
        self.held: dict[object, Block] = {}
        self.forward_order: list[int] = []
        self.open: int | None = None  # the unit whose backward is running

    def on(self, mark: Mark) -> None:
        event, unit = mark
        if event == "start":
            self.forward_order.clear()
        if event in ("start", "enter"):
            self._gather(unit)
            self._hold("last gathered", self.held.pop(("flat", unit)))
        elif event == "exit":
            self.forward_order.append(unit)
            self._hold(unit, None)
        elif event == "forward":
            self._hold("last gathered", None)
        else:
            self._finish_open_unit()
        if event == "forward" and self.forward_order:
            self._fetch(self.forward_order[-1])
        elif event == "backward":
            self._gather(unit)
            self._hold(("flat", unit), None)
            self.open = unit
            del self.forward_order[len(self.forward_order) - self.forward_order[::-1].index(unit) - 1]
            if self.forward_order:
                self._fetch(self.forward_order[-1])
        elif event == "optimizer":
            self._reduce(_ROOT)
            for name in list(self.held):
                self._hold(name, None)
            self.ledger.mark(mark)  # the optimizer begins only now
            del self.ledger.marks[-2]

    def settle(self, weight: Tensor) -> None:
        """Leave a weight's gradient where a backward would have."""
        if (shard := self.shard_of.get(weight)) is not None and weight.grad is not None:
            weight.grad = None
            if shard.grad is None and not hasattr(shard, "main_grad"):
                shard.grad = torch.empty_like(shard)

    def _shard(self, weight: Tensor) -> Tensor:
        rows = -(-len(weight) // self.ranks) if weight.dim() else 1
        shard = weight.new_empty(rows, *weight.shape[1:]).requires_grad_(weight.requires_grad)
        _torch.mark_as_parameter(shard)
        block_of(shard).role, block_of(weight).nbytes = "parameters", 0
        return shard

    def _bytes(self, weights: Sequence[Tensor]) -> int:
        return self.ranks * sum(self.shard_of[weight].nbytes for weight in weights)

    def _allocate(self, nbytes: int) -> Block:
        self.ledger.advance()
        block = self.ledger.allocate(nbytes, "FSDP")
        block.role = "gathered"
        return block

    def _hold(self, name: object, block: Block | None) -> None:
        if (old := self.held.pop(name, None)) is not None:
            self.ledger.free(old)
        if block is not None:
            self.held[name] = block

    def _fetch(self, unit: int) -> None:
        if ("flat", unit) not in self.held:
            self.held["flat", unit] = self._allocate(self._bytes(self.units[unit]))

    def _gather(self, unit: int) -> None:
        self._fetch(unit)
        self._hold(unit, self._allocate(self._bytes(self.units[unit])))

    def _finish_open_unit(self) -> None:
        if self.open is not None:
            self._reduce(self.open)
            self.open = None

    def _reduce(self, unit: int) -> None:
        self._hold(unit, None)
        if weights := [weight for weight in self.units[unit] if weight.grad is not None]:
            self._hold("reduced", None)
            self._hold("reduced", self._allocate(self._bytes(weights)))
            for weight in weights:
                self.settle(weight)
