"""Simulated tensors: fake CPU tensors whose storages report to an allocation log.

torch's FakeTensor would serve but for two things. Libraries recognise it and take another path: Transformers builds
masks and expands grouped keys. And at some 100 µs an operator, a deep model would take minutes.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ckpt.compat import dataless, torch_modes, torch_tensors
from ckpt.simulation.allocation_log import AllocationLog, Block

_ESCAPED = (
    "This tensor has no data: it was made while ckpt.estimate or ckpt.plan simulated a step, and the step stored it "
    "outside the model. Clear that list or cache."
)


class Lease:
    """An attribute of a simulated tensor's storage, so it ends when the storage does."""

    __slots__ = ("block", "content", "log", "read")

    def __init__(self, log: AllocationLog, block: Block, read: Callable[[Tensor], Tensor]) -> None:
        self.log, self.block, self.read = log, block, read
        self.content: Any = None  # a `contents.Content`; None if it depends on weights or chance

    def __del__(self) -> None:
        self.log.free(self.block)


class SimulatedTensor(torch_tensors.Dataless):
    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise RuntimeError(_ESCAPED)

    def tolist(self) -> Any:
        return self._read("tolist")

    def numpy(self, *, force: bool = False) -> Any:
        return self._read("numpy")

    def _read(self, method: str) -> Any:
        with torch_modes.no_torch_function(), torch_modes.no_dispatch(), torch_modes.kernels_only():
            return getattr(lease_of(self).read(self), method)()

    def __repr__(self, *, tensor_contents: Any = None) -> str:  # type: ignore[override]
        return f"SimulatedTensor(shape={list(self.shape)}, dtype={self.dtype})"


def lease_of(simulated: Tensor) -> Lease:
    return simulated.untyped_storage().lease  # type: ignore[attr-defined,no-any-return]


def block_of(simulated: Tensor) -> Block:
    return lease_of(simulated).block


def window(held: torch.UntypedStorage, dtype: torch.dtype, size: Any, stride: Any, offset: int) -> SimulatedTensor:
    with torch_modes.no_dispatch():
        return dataless.as_subclass(
            SimulatedTensor, torch.empty(0, dtype=dtype, device="cpu").set_(held, offset, size, stride)
        )
