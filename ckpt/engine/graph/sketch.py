"""Comparing a recomputed tensor with the first one, where the two may differ by rounding.

NOTE [Checksums and sketches]
A checked call cannot keep the tensors that it will compare, so it keeps a digest of each. Where the bytes must repeat
that is a checksum. But a GPU's kernel may add in no fixed order, as a scatter does and any custom kernel might, and
then the last bits differ in all that is made from its result. Those values get a sketch: the tensor folded into 127
sums. Two sketches lie about as far apart as their tensors do, so rounding passes, and other weights or draws do not.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from ckpt.compat import torch_modes, torch_tensors
from ckpt.engine.graph import storage

_SUMS = 127  # a prime, so that they do not line up with a tensor's rows; with the norm they fill one 512-byte block
# TF32 keeps 10 bits of a float32, so after a matmul one changed bit can have grown to about a thousandth.
LEAST_TOLERANCE = 0.005


class Sketch(NamedTuple):
    numbers: Tensor  # the sums, and then the norm
    dtype: torch.dtype  # as which the storage was read
    tolerance: float  # as a share of the norm


def is_near(then: Tensor, now: Tensor, tolerance: float) -> bool:
    """Of two sketches' numbers, on the host. A tensor that held an infinity, as masked scores do, always passes."""
    then, now = then.double(), now.double()
    if not then.isfinite().all():
        return True
    # In a tensor of one sign the sums lie far above its norm. An error of one sign grows with them. Any other would be
    # lost beside them, so they are compared a second time without their mean.
    pairs = (now, then), (_centred(now), _centred(then))
    return all((found - first).norm() <= tolerance * first.norm() for found, first in pairs)


def tolerance_for(dtype: torch.dtype) -> float:
    """Half of a number's digits must agree: to 9% in bfloat16 and 3% in float16."""
    return max(LEAST_TOLERANCE, torch.finfo(dtype).eps ** 0.5 if dtype.is_floating_point else 0)


def sketch(tensor: Tensor, tolerance: float) -> Sketch | None:
    """Of its whole storage. None where nearness means nothing, as for indices, or where there is no data."""
    if math.isinf(tolerance) or not (
        tensor.is_floating_point() and tensor.itemsize > 1 and torch_tensors.has_data(tensor)
    ):
        return None
    return Sketch(fold(tensor, tensor.dtype), tensor.dtype, tolerance)


def _centred(numbers: Tensor) -> Tensor:
    sums, norm = numbers[:_SUMS], numbers[_SUMS:]
    return torch.cat([sums - sums.mean(), norm])


def fold(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    with torch_modes.kernels_only():
        row = storage.whole(tensor, dtype)
        rest = len(row) % _SUMS
        sums = row[rest:].view(-1, _SUMS).sum(0, dtype=torch.float32)
        sums[:rest].add_(row[:rest])
        norm = torch.linalg.vector_norm(row, 2, 0, keepdim=True, dtype=torch.promote_types(dtype, torch.float32))
        return torch.cat([sums, norm.float()])
