"""What FSDP2 allocates on one rank, written into an allocation log. Each layer is a unit, and the rest is the root.

It follows `fully_shard` with its defaults. A unit is gathered into a flat buffer and copied out. In the forward that
buffer lives until the next unit's has arrived. The backward gathers one unit ahead, and a unit's gradients lie in a
flat buffer until the next unit's are reduced. The root stays gathered from its forward to the end of the backward.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ckpt.compat import dataless, torch_autograd, torch_modes
from ckpt.engine.graph.storage import tensors_in
from ckpt.engine.parallel.units import SIMULATED
from ckpt.memory.optimizers import MakeOptimizer
from ckpt.memory.timeline import Mark
from ckpt.simulation.allocation_log import AllocationLog, Block
from ckpt.simulation.simulated_tensor import block_of


class Buffers:
    """A sharding library's own allocations."""

    def __init__(self, log: AllocationLog, over_gloo: bool) -> None:
        self.log, self.over_gloo = log, over_gloo

    def allocate(self, nbytes: int, role: str = "gathered") -> Block:
        self.log.advance()
        block = self.log.allocate(nbytes, "sharding")
        block.role = role
        return block

    def free(self, *blocks: Block | None) -> None:
        for block in filter(None, blocks):
            self.log.free(block)

    def exchange(self, flat: Block) -> None:
        """gloo works on a copy of the whole buffer. NCCL's own buffers lie outside the allocator."""
        if self.over_gloo:
            self.free(self.allocate(flat.nbytes))


class SimulatedUnit:
    """The weights that FSDP2 gathers together. The engine gathers and releases it as it would a real unit."""

    peers = None

    def __init__(self, weights: Sequence[Tensor], nbytes: int, buffers: Buffers) -> None:
        self.weights, self.nbytes = weights, nbytes
        # Methods, since a snapshot of the layer would copy `buffers`, and with it the whole log.
        self.allocate, self.free, self.exchange = buffers.allocate, buffers.free, buffers.exchange
        self.flat: Block | None = None
        self.whole: Block | None = None

    @property
    def is_gathered(self) -> bool:
        return self.whole is not None

    @property
    def is_prefetched(self) -> bool:
        return self.flat is not None

    def storages(self) -> list[torch.UntypedStorage]:
        return [weight.untyped_storage() for weight in self.weights]

    def fetch(self) -> None:
        if self.whole is None and self.flat is None:
            self.flat = self.allocate(self.nbytes)
            self.exchange(self.flat)

    def copy_out(self) -> Block | None:
        """Returns the flat buffer, for the caller to free."""
        flat, self.flat = self.flat, None
        self.whole = self.whole or self.allocate(self.nbytes)
        return flat

    def gather(self) -> None:
        self.fetch()
        self.free(self.copy_out())

    def release(self) -> None:
        self.free(self.whole, self.flat)
        self.whole = self.flat = None


class FsdpSharding:
    """Make it inside `simulating`, which removes its hook and units from the model on exit."""

    def __init__(
        self, model: nn.Module, layers: Sequence[nn.Module], ranks: int, log: AllocationLog, on_cuda: bool
    ) -> None:
        self.ranks, self.log = ranks, log
        self.buffers = Buffers(log, over_gloo=not on_cuda)
        with torch_modes.no_torch_function():
            self.shard_of: dict[Tensor, Tensor] = {weight: self._shard(weight) for weight in model.parameters()}
        self.shards: list[Any] = list(self.shard_of.values())
        self.units = [self._unit(list(layer.parameters())) for layer in layers]
        in_layers = {weight for unit in self.units for weight in unit.weights}
        self.root = self._unit([weight for weight in model.parameters() if weight not in in_layers])
        for layer, unit in zip(layers, self.units, strict=True):
            vars(layer)[SIMULATED] = unit
        model.register_forward_hook(self._after_model)
        self.last_gathered: Block | None = None
        self.last_reduced: Block | None = None
        self.forward_order: list[SimulatedUnit] = []
        self.open: SimulatedUnit | None = None  # the unit whose backward is running

    def optimizer(self, make: MakeOptimizer | None) -> Any:
        return make and make([shard for shard in self.shards if shard.requires_grad])

    def on(self, mark: Mark) -> None:
        event, index = mark
        if event == "start":
            self.forward_order.clear()
            self._enter(self.root)
        elif event == "enter":
            self._enter(self.units[index])
        elif event == "exit":
            self.forward_order.append(self.units[index])
            self.units[index].release()
        elif event == "forward":
            self._end_forward()
        elif event == "backward":
            self._finish_open_unit()
            self._open(self.units[index])
        elif event == "done":
            self._finish_open_unit()
        elif event == "optimizer":
            self._end_backward()
            self.log.mark(mark)  # the optimizer begins only now
            del self.log.marks[-2]

    def on_gradient(self, weight: Tensor) -> None:
        """Move a gradient that was allocated without a backward from the weight to its shard."""
        if (shard := self.shard_of.get(weight)) is not None and weight.grad is not None:
            weight.grad = None
            self._give_gradient(shard)

    def _give_gradient(self, shard: Tensor) -> None:
        if shard.grad is None and not hasattr(shard, "main_grad"):
            shard.grad = torch.empty_like(shard)

    def _shard(self, weight: Tensor) -> Tensor:
        rows = -(-len(weight) // self.ranks) if weight.dim() else 1
        shard = weight.new_empty(rows, *weight.shape[1:]).requires_grad_(weight.requires_grad)
        dataless.mark_as_parameter(shard)
        block_of(shard).role, block_of(weight).nbytes = "parameters", 0
        return shard

    def _unit(self, weights: Sequence[Tensor]) -> SimulatedUnit:
        return SimulatedUnit(weights, self.ranks * sum(self.shard_of[w].nbytes for w in weights), self.buffers)

    def _enter(self, unit: SimulatedUnit) -> None:
        unit.fetch()
        self.buffers.free(self.last_gathered)
        self.last_gathered = unit.copy_out()

    def _after_model(self, model: nn.Module, args: Any, outputs: Any) -> None:
        """FSDP2 hooks the model's outputs, so neither flat buffer is alive during a loss outside the model."""
        self._end_forward()
        with torch_modes.no_torch_function():
            for tensor in tensors_in(outputs):
                if torch_autograd.grad_fn_of(tensor) and self.root.weights:
                    tensor.register_hook(self._before_model_backward)

    def _end_forward(self) -> None:
        self.buffers.free(self.last_gathered)
        self.last_gathered = None

    def _before_model_backward(self, gradient: Tensor) -> None:
        if self.open is None:
            self._prefetch()

    def _prefetch(self) -> None:
        if self.forward_order:
            self.forward_order[-1].fetch()

    def _open(self, unit: SimulatedUnit) -> None:
        unit.gather()
        self.open = unit
        del self.forward_order[len(self.forward_order) - self.forward_order[::-1].index(unit) - 1]
        self._prefetch()

    def _finish_open_unit(self) -> None:
        if self.open is not None:
            self._reduce(self.open)
            self.open = None

    def _end_backward(self) -> None:
        """The root is reduced first, and then a layer whose input needed no gradient."""
        self._reduce(self.root)
        self._finish_open_unit()
        for unit in self.units:
            unit.release()
        self.buffers.free(self.last_reduced)
        self.last_reduced = None

    def _reduce(self, unit: SimulatedUnit) -> None:
        unit.release()
        self.buffers.free(self.last_reduced)
        self.last_reduced = None
        weights = [weight for weight in unit.weights if weight.grad is not None]
        if not weights:
            return
        shards = [self.shard_of[weight] for weight in weights]
        nbytes = sum(shard.nbytes for shard in shards)
        self.last_reduced = self.buffers.allocate(self.ranks * nbytes)
        for weight in weights:
            weight.grad = None
        # The result becomes the shards' gradients, or is added to those that they have.
        added = shards[0].grad is not None or hasattr(shards[0], "main_grad")
        result = self.buffers.allocate(nbytes) if added else None
        for shard in shards:
            self._give_gradient(shard)
        self.buffers.exchange(self.last_reduced)
        self.buffers.free(result)
