"""Long runs of like work, such as tiles and a loss's chunks. A few are simulated, and one stands for the others."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ckpt.engine.tiling.loops import Loops
from ckpt.simulation.allocation_log import AllocationLog
from ckpt.simulation.targets import Target

_MOST_SIMULATED = 32  # chunks, one by one


class Repeats(Loops):
    def __init__(self, log: AllocationLog, target: Target) -> None:
        self.log, self.target = log, target

    def device_type(self, tensor: Tensor) -> str:
        return "cuda" if self.target.is_cuda else "cpu"

    def cuda_threads(self, tensor: Tensor) -> int:
        return max(self.target.processors, 1) * self.target.threads_per_processor

    def tiles(self, count: int) -> Iterator[int]:
        """The first, and the last, which is as large as any and stands for the rest."""
        yield 0
        if count > 1:
            with self._repeating(count - 1):
                yield count - 1

    @contextlib.contextmanager
    def _repeating(self, times: int) -> Iterator[None]:
        """What runs in here takes the time and the FLOPs of this many like runs."""
        before, self.log.repeats = self.log.repeats, self.log.repeats * times
        try:
            yield
        finally:
            self.log.repeats = before

    def sum_over_chunks(self, loss_of: Callable[..., Tensor], tensors: Sequence[Tensor], size: int) -> Tensor:
        if len(tensors[0]) <= _MOST_SIMULATED * size:
            return super().sum_over_chunks(loss_of, tensors, size)
        others, last = divmod(len(tensors[0]) - 2 * size - 1, size)
        parts = (tensor.split([size, size, others * size, last + 1]) for tensor in tensors)
        first, second, skipped, final = zip(*parts, strict=True)
        losses = [loss_of(*first)]
        with self._repeating(1 + others):
            losses.append(loss_of(*second))
        for loss, times in zip(losses, (1, 1 + others), strict=True):  # the backward takes the chunks last first
            if loss.requires_grad:
                loss.register_hook(lambda _, times=times: setattr(self.log, "repeats", times))
        return torch.stack([*losses, _Skipped.apply(losses[0].detach(), *skipped), loss_of(*final)]).sum()


class _Skipped(torch.autograd.Function):
    """Chunks that do not run, but leave their gradients as the others do."""

    @staticmethod
    def forward(ctx: Any, like: Tensor, *rows: Tensor) -> Tensor:
        ctx.rows = [(tensor.shape, tensor.dtype) for tensor in rows]
        return torch.empty_like(like)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Any:
        pairs = zip(ctx.rows, ctx.needs_input_grad[1:], strict=True)
        return None, *(gradient.new_empty(shape, dtype=dtype) if wanted else None for (shape, dtype), wanted in pairs)
