"""Where CUDA's fused dropout can be cut into several calls that draw the mask of one.

Each of the kernel's threads has a stream of random numbers, and they go through the tensor's memory in passes, taking
up to eight elements each. So a call that ends with a whole pass leaves the generator where the next pass would begin.
"""

from __future__ import annotations

import functools
import math

import torch

from ckpt.compat import torch_modes, torch_ops
from ckpt.engine.tiling.terms import Form

_PIECES, _LEAST = 4, 2**25  # elements: a smaller mask is not worth the calls
_PER_THREAD = 8


def pieces_of(form: Form) -> list[int]:
    """The pieces' sizes, in the order of memory. There are none if the mask must be drawn by one call."""
    numel = math.prod(form.shape)
    # With gaps, or a size that eight does not divide, the threads take their elements in another order.
    if numel < _LEAST or numel % _PER_THREAD or form != form.dense(form.shape):
        return []
    if form.device.type != "cuda":  # an estimate, for which any cut does
        one_pass = _PER_THREAD
    elif torch.cuda.is_current_stream_capturing() or not (one_pass := _checked_pass(form.device, form.dtype)):
        return []
    size = math.ceil(numel / (_PIECES * one_pass)) * one_pass
    return [min(size, numel - start) for start in range(0, numel, size)]


@functools.cache
def _checked_pass(device: torch.device, dtype: torch.dtype) -> int:
    """The elements in a pass. 0 if a trial, on generators of its own, shows that this kernel works another way."""
    card = torch.cuda.get_device_properties(device)
    one_pass = card.multi_processor_count * card.max_threads_per_multi_processor * _PER_THREAD
    whole, cut = (torch.Generator(device).manual_seed(0) for _ in range(2))

    def mask(size: int, generator: torch.Generator) -> torch.Tensor:
        return torch_ops.fused_dropout(torch.zeros(size, dtype=dtype, device=device), 0.5, generator)[1]

    sizes = one_pass, one_pass + 1000 * _PER_THREAD
    with torch_modes.no_dispatch():
        differs = (mask(sum(sizes), whole) != torch.cat([mask(size, cut) for size in sizes])).any()
        return 0 if differs or whole.get_offset() != cut.get_offset() else one_pass
