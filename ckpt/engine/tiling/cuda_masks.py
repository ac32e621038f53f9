"""Where CUDA's fused dropout can be cut into several calls that draw the mask of one.

Each of the kernel's threads has a stream of random numbers. They go through the tensor's memory in rounds, of up to
eight elements each. So a call that ends with a whole round leaves the generator where the next round would begin.
"""

from __future__ import annotations

import functools
import math

import torch

from ckpt.compat import torch_modes, torch_ops
from ckpt.engine.runtime.randomness import is_capturing
from ckpt.engine.tiling.terms import Form

_PER_THREAD, _MOST_PIECES = 8, 16


def pieces_of(form: Form, threads: int, room: int) -> list[int]:
    """Their sizes in the order of memory, on a card that runs so many threads. Empty if one call is to draw it all.

    A call holds an input, an output and a mask, which fit in `room` bytes unless that takes too many calls.
    """
    numel, one_round = math.prod(form.shape), threads * _PER_THREAD
    rounds = max(room // ((2 * form.dtype.itemsize + 1) * one_round), math.ceil(numel / (_MOST_PIECES * one_round)))
    if (size := rounds * one_round) >= numel:
        return []
    # In float64, with gaps, or at a size that eight does not divide, the threads take their elements in another order.
    if form.dtype is torch.float64 or not form.is_dense or numel % _PER_THREAD:
        return []
    is_real = form.device.type == "cuda"  # and not an estimate's
    if is_real and (is_capturing() or not _cuts_alike(form.device, form.dtype, one_round)):
        return []
    return [min(size, numel - start) for start in range(0, numel, size)]


@functools.cache
def _cuts_alike(device: torch.device, dtype: torch.dtype, one_round: int) -> bool:
    """Whether this card's kernel works that way, by a trial on generators of its own."""
    whole, cut = (torch.Generator(device).manual_seed(0) for _ in range(2))

    def mask(size: int, generator: torch.Generator) -> torch.Tensor:
        return torch_ops.fused_dropout(torch.zeros(size, dtype=dtype, device=device), 0.5, generator)[1]

    sizes = one_round, one_round + 1000 * _PER_THREAD
    with torch_modes.no_dispatch():
        differs = (mask(sum(sizes), whole) != torch.cat([mask(size, cut) for size in sizes])).any()
        return not differs and whole.get_offset() == cut.get_offset()
