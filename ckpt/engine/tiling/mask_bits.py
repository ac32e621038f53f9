"""A boolean mask at a bit for each element. At a byte, LoRA's seven masks would outweigh several layer inputs.

Eight booleans in a row are read as one int64. Multiplying it by `_SHIFTS` adds up copies of it that lie nine bits
apart, which brings its eight bits together in the top byte. The same product spreads such a byte out again. So the
kernels are elementwise, and see an eighth of the elements.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from ckpt.engine.tiling.terms import Form

_PER_BYTE = 8
_SHIFTS = sum(1 << 9 * place for place in range(_PER_BYTE)) - 2**64  # as a signed number
_LOWEST_BITS = 0x0101010101010101


def can_pack(form: Form) -> bool:
    """Whether such a tensor has no gaps, and rows that are contiguous and give a whole number of bytes."""
    return form.is_dense and form.stride[-1] == 1 and form.shape[-1] % _PER_BYTE == 0


def form_of_bits(form: Form) -> Form:
    return form.dense((*form.shape[:-1], form.shape[-1] // _PER_BYTE))


def pack(run: Callable[..., Any], mask: Tensor) -> Any:
    """The bits are flat, in the order of memory. It overwrites `mask`. `run(function, *args)` makes each call."""
    flat = run(Tensor.as_strided, mask, (mask.numel(),), (1,))
    words = run(Tensor.mul_, run(Tensor.view, flat, torch.int64), _SHIFTS)
    return run(Tensor.byte, run(Tensor.bitwise_right_shift_, words, 56))


def unpack(bits: Tensor) -> Tensor:
    words = bits.to(torch.int64, memory_format=torch.contiguous_format)
    return words.mul_(_SHIFTS).bitwise_right_shift_(7).bitwise_and_(_LOWEST_BITS).view(torch.bool)
