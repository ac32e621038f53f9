"""What DeepSpeed's ZeRO allocates on one rank, written into an allocation log. It follows DeepSpeed 0.20.

Every stage gives the optimizer a flat float32 copy of this rank's share of the trainable weights. Gradients are copied
into a bucket, which is reduced whenever it is full: after the backward in stage 1, and during it in stages 2 and 3.
Stage 3 shards the weights too; `zero_gathers.py` simulates their gathering.
"""

from __future__ import annotations

import collections
import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from ckpt.compat import torch_modes
from ckpt.memory.fsdp import Buffers
from ckpt.memory.optimizers import MakeOptimizer
from ckpt.memory.timeline import Mark
from ckpt.memory.zero_gathers import Gathers
from ckpt.memory.zero_settings import Zero
from ckpt.simulation.allocation_log import AllocationLog, Block
from ckpt.simulation.simulated_tensor import block_of

_NORM_BYTES = 8  # a gradient's norm is taken of a float64 copy


class ZeroSharding:
    """Make it inside `simulating`, which removes its hooks from the model on exit."""

    def __init__(self, model: nn.Module, zero: Zero, accumulate: bool, log: AllocationLog, on_cuda: bool) -> None:
        self.zero, self.accumulate, self.log = zero, accumulate, log
        self.buffers = Buffers(log, over_gloo=not on_cuda)
        self.shards: list[Any] = list(model.parameters())
        self.trained = [weight for weight in self.shards if weight.requires_grad]
        if not self.trained:
            raise ValueError("ZeRO needs trainable weights, and this model has none. Unfreeze some.")
        self.like = max(self.trained, key=Tensor.numel)
        self.share = sum(map(self.share_of, self.trained))
        self.gathers = Gathers(model, zero, log) if zero.stage == 3 else None
        self.waiting: list[Tensor] = []  # the weights whose gradients are in the bucket
        self.filled = self.small = 0
        self.bucket: Block | None = None
        self.reduced: Block | None = None  # this rank's share of the gradients, while it does not outlast a step
        if zero.stage == 3:
            self._shard_weights()
            _save_inputs_of_frozen_linears(model)
        elif zero.stage == 2 and accumulate:
            self._hold_gradients(self.share)
        for weight in self.trained:
            weight.register_post_accumulate_grad_hook(self.on_gradient)

    def share_of(self, weight: Tensor) -> int:
        return -(-weight.numel() // self.zero.ranks)

    def optimizer(self, make: MakeOptimizer | None) -> Any:
        return _ZeroOptimizer(self, make)

    def on(self, mark: Mark) -> None:
        if mark.event == "optimizer":
            self._end_backward()
            self.log.mark(mark)  # the optimizer begins only now
            del self.log.marks[-2]
        if self.gathers is not None:
            self.gathers.on(mark)

    def on_gradient(self, weight: Tensor) -> None:
        """Called as a weight gets its gradient."""
        with torch_modes.no_torch_function():
            if self.zero.stage < 3 and self.bucket is None:
                self.bucket = self._gradients(self.zero.reduce_bucket_size * (1 + self.zero.overlap_comm))
            if self.zero.stage > 1:
                self._add_to_bucket(weight)

    def _shard_weights(self) -> None:
        """Replace each weight by its shard. ZeRO-3 also keeps small weights whole: the last of `shards`."""
        weights, self.shards = self.shards, []
        for weight in weights:
            self.shards.append(weight.new_empty(self.share_of(weight)))
            block_of(self.shards[-1]).role, block_of(weight).nbytes = "parameters", 0
        self.small = sum(weight.nbytes for weight in weights if weight.numel() <= self.zero.param_persistence_threshold)
        self._hold_gradients(self.share + self.zero.reduce_bucket_size)
        self.gather_small_weights()

    def gather_small_weights(self) -> None:
        self.shards.append(self.like.new_empty(self.small, dtype=torch.uint8))
        block_of(self.shards[-1]).role = "parameters"

    def _hold_gradients(self, count: int) -> None:
        self.shards.append(holder := self.like.new_empty(0))
        holder.main_grad = self.like.new_empty(count)

    def _gradients(self, count: int) -> Block:
        return self.buffers.allocate(count * self.like.itemsize, "gradients")

    def _add_to_bucket(self, weight: Tensor) -> None:
        if self.filled + weight.numel() > self.zero.reduce_bucket_size:
            self._reduce()
        self.waiting.append(weight)
        self.filled += weight.numel()
        if self.filled <= self.zero.reduce_bucket_size:  # a larger gradient waits where it is
            weight.grad = None

    def _reduce(self) -> None:
        if not self.waiting:
            return
        in_place = self.zero.stage == 3 and len(self.waiting) == 1
        flat = None if in_place else self._gradients(self.filled)
        if self.zero.stage == 3 and self.buffers.over_gloo:  # which reduces a copy of the whole
            self.buffers.free(self._gradients(self.filled))
        self.buffers.free(flat)
        if self.zero.stage < 3 and self.reduced is None:
            self.reduced = self._gradients(self.share)
        for weight in self.waiting:
            weight.grad = None
        self.waiting, self.filled = [], 0

    def _end_backward(self) -> None:
        for weight in self.trained if self.zero.stage == 1 else ():
            if weight.grad is not None:
                self._add_to_bucket(weight)
        self._reduce()
        self.buffers.free(self.bucket)
        self.bucket = None


class _ZeroOptimizer:
    """DeepSpeed's step around the user's optimizer, with only the attributes that the tracer uses."""

    def __init__(self, sharding: ZeroSharding, make: MakeOptimizer | None) -> None:
        self.sharding = sharding
        sizes = _groups([*map(sharding.share_of, sharding.trained)], sharding.zero)
        self.copies: list[Any] = [sharding.like.new_empty(size, dtype=torch.float32).requires_grad_() for size in sizes]
        for copy in self.copies if sharding.zero.stage == 3 and sharding.like.dtype is torch.float32 else ():
            block_of(copy).nbytes = 0  # it is the shard itself
        self.inner = make(self.copies) if make else None
        self.param_groups = self.inner.param_groups if self.inner else []

    @property
    def state(self) -> dict[Any, Any]:
        return {"copies": self.copies, **(self.inner.state if self.inner else {})}

    def step(self) -> None:
        sharding, buffers, zero = self.sharding, self.sharding.buffers, self.sharding.zero
        largest = sharding.share_of(sharding.like) if zero.stage == 3 else min(sharding.like.numel(), sharding.share)
        if zero.stage == 3:
            sharding.shards.pop()  # the small weights
        buffers.free(buffers.allocate(_NORM_BYTES * largest, "optimizer temporaries"))
        for copy in self.copies:
            copy.grad = sharding.like.new_empty(len(copy)).float()
            buffers.free(sharding.reduced)
            sharding.reduced = None
            if self.inner is not None:
                self.inner.step()
            copy.grad = None
        if zero.stage == 3:
            sharding.gather_small_weights()
        elif buffers.over_gloo:
            buffers.free(buffers.allocate(zero.ranks * sharding.share * sharding.like.itemsize))
        for weight in sharding.trained if zero.stage == 1 and sharding.accumulate else ():
            weight.grad = torch.empty_like(weight)  # as the next micro-batch but one will find them


def _save_inputs_of_frozen_linears(model: nn.Module) -> None:
    """Stage 3 replaces `F.linear` with a Function that saves its input, whether or not the weight is trained."""
    for module in model.modules():
        if type(module) is nn.Linear and not any(weight.requires_grad for weight in module.parameters()):
            vars(module).setdefault("forward", functools.partial(_FrozenLinear.call, module))


class _FrozenLinear(torch.autograd.Function):
    @classmethod
    def call(cls, module: nn.Linear, x: Tensor) -> Any:
        return cls.apply(x, module.weight, module.bias)

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        return x @ weight.t() if bias is None else (x @ weight.t()).add_(bias)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        return gradient @ ctx.saved_tensors[1].to(gradient.dtype), None, None


def _groups(shares: Sequence[int], zero: Zero) -> list[int]:
    """The sizes of the optimizer's flat groups. Stage 3 cuts its share at `sub_group_size`, and steps each alone."""
    sizes: dict[int, int] = collections.defaultdict(int)
    index = 0
    for share in shares:
        sizes[index] += share
        index += zero.stage == 3 and 0 < zero.sub_group_size <= sizes[index]
    return list(sizes.values())
