"""Weights that a hook empties after their use, and that no recorded call can bring back.

NOTE [Evicted weights]
A recompute that read such a weight would keep it whole until the backward. So the engine lets go of it, and with it of
every call that read it. `selective` saves those calls' results. `full` reruns the layer, and the hooks then bring the
weights in again, as under torch's checkpoint. A weight that a hook only copies in is not lost: that copy is a recorded
call, and is made again.
"""

from __future__ import annotations

from typing import NamedTuple

from torch import Size, Tensor

from ckpt.compat import torch_modes
from ckpt.errors import RecomputeError


class WeightView(NamedTuple):
    """How to take what autograd saved from a weight, once a hook has filled that again for the backward."""

    layer: str
    whole: tuple[Size, tuple[int, ...]]  # the weight's shape and strides
    shape: Size
    stride: tuple[int, ...]
    offset: int

    @staticmethod
    def of(layer: str, weight: Tensor, saved: Tensor) -> WeightView | None:
        """None if `saved` shows something else in the same storage, such as another weight of a flat buffer."""
        offset = int(saved.storage_offset() - weight.storage_offset())
        is_part = saved.untyped_storage() is weight.untyped_storage() and 0 <= offset < weight.numel()
        if not is_part or saved.dtype is not weight.dtype:
            return None
        return WeightView(layer, (weight.shape, weight.stride()), saved.shape, saved.stride(), offset)

    def is_intact(self) -> bool:
        return True

    def around(self, weight: Tensor) -> Tensor:
        with torch_modes.no_torch_function():
            if (weight.shape, weight.stride()) != self.whole:
                raise RecomputeError(
                    f"{self.layer}: a weight of shape {list(self.whole[0])} was emptied after its forward, and is not "
                    "whole again for its backward. Fill it in a backward pre-hook of its module."
                )
            return weight.detach().as_strided(self.shape, self.stride, weight.storage_offset() + self.offset)
