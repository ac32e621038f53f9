"""bitsandbytes in a simulation: its weights' scales, and what its operators allocate.

Each stand-in below takes an operator's arguments and makes the tensors that the real kernel does, in the same order.
Values do not matter. They follow bitsandbytes 0.51.
"""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckpt.integrations import bitsandbytes

ATTRIBUTES = frozenset({"quant_state", "CB", "SCB"})  # of a weight, that its module reads
OUTLIERS = "Which features an 8-bit matmul treats as outliers depends on the weights. They are taken to be none."
PAGED = (
    "The paged optimizer keeps {} of state outside torch's allocator, so the peak leaves it out. It lies in the card's "
    "free memory, and what does not fit there crosses to the host and back in every step."
)
_LEAST_PAGED = 100_000  # elements


def prepare(model: nn.Module, simulate: Callable[[Tensor], Tensor], on_cuda: bool) -> None:
    """For the linears of a model whose tensors have been replaced. `simulate` gives a tensor's stand-in."""
    for linear in bitsandbytes.linears_in(model):
        attributes = vars(linear.weight)
        attributes |= {name: _with_stand_ins(attributes[name], simulate) for name in ATTRIBUTES & attributes.keys()}
        if on_cuda and hasattr(linear, "state"):
            linear.training = False  # in training mode it would see a CPU tensor, and take the CPU's routine


def page_states(optimizer: Any, leave_out: Callable[[Tensor], None]) -> None:
    """On CUDA a paged optimizer keeps its larger states in managed memory, which is not the allocator's."""

    def get_state_buffer(weight: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
        state = torch.zeros_like(weight, dtype=dtype)
        if weight.numel() >= _LEAST_PAGED:
            leave_out(state)
        return state

    if getattr(optimizer, "is_paged", False):
        optimizer.get_state_buffer = get_state_buffer


def _with_stand_ins(item: Any, simulate: Callable[[Tensor], Tensor]) -> Any:
    if item is None or isinstance(item, Tensor):
        return item if item is None else simulate(item)
    state = copy.copy(item)
    for name in ("absmax", "code", "offset", "state2"):
        setattr(state, name, _with_stand_ins(getattr(item, name), simulate))
    return state


def _gemm_4bit(
    x: Tensor, packed: Tensor, shape: Sequence[int], scales: Tensor, block: int, kind: str,
    bias: Tensor | None = None, nested: Tensor | None = None, code: Any = None, offset: Any = None,
) -> Tensor:  # fmt: skip
    """For a few hundred tokens or fewer, a GPU may have a kernel that needs no copy of the weight."""
    if nested is not None:
        scales = nested.float() + offset
    return F.linear(x, _dequantize_4bit(packed, scales, block, kind, shape, x.dtype), bias)


def _dequantize_4bit(packed: Tensor, scales: Tensor, block: int, kind: str, shape: Any, dtype: torch.dtype) -> Tensor:
    return scales.new_empty(shape, dtype=dtype).copy_(scales[0])


def _dequantize_blockwise(packed: Tensor, scales: Tensor, code: Tensor, block: int, dtype: torch.dtype) -> Tensor:
    return packed.to(dtype)


def _quantize_rows(x: Tensor, threshold: float = 0.0) -> tuple[Tensor, Tensor, Tensor | None]:
    scales, rows = x.new_empty(x.shape[:-1].numel(), dtype=torch.float32), x.to(torch.int8)
    if threshold > 0:
        x.abs().ge(threshold)
    return rows, scales, x.new_empty(0, dtype=torch.int64) if threshold > 0 else None


def _scaled_mm(x: Tensor, weight: Tensor, rows: Tensor, columns: Tensor, bias: Any = None, dtype: Any = None) -> Tensor:
    sums = F.linear(x, weight).to(torch.int32)
    return sums.to(torch.float16).to(dtype or torch.float16)


def _mixed_scaled_mm(x: Tensor, rows: Tensor, weight: Tensor, *scales: Any, **options: Any) -> tuple[Tensor, Tensor]:
    return _scaled_mm(rows, weight, scales[0], scales[1], None, x.dtype), x.new_empty(0)


def _update_in_place(*args: Any, **kwargs: Any) -> None:
    """An optimizer's kernel on a GPU."""


def _update_on_cpu(name: str, gradient: Tensor, weight: Tensor, *states: Any, **options: Any) -> None:
    """It works on float32 copies of the gradient, the weight and 8-bit moments, and on two temporaries."""
    moments = [state.float() for state in states[:2] if state is not None]
    copies = gradient.float() * 1.0, weight.float()
    (moments[-1].sqrt() / 1.0).add_(copies[0])


_ON_ANY: dict[str, Callable[..., Any]] = {
    "bitsandbytes::gemm_4bit": _gemm_4bit,
    "bitsandbytes::dequantize_4bit": _dequantize_4bit,
    "bitsandbytes::dequantize_blockwise": _dequantize_blockwise,
    "bitsandbytes::int8_vectorwise_quant": _quantize_rows,
    "bitsandbytes::int8_scaled_mm": _scaled_mm,
    "bitsandbytes::int8_mixed_scaled_mm": _mixed_scaled_mm,
}
_UPDATES = ("bitsandbytes::optimizer_update_32bit", "bitsandbytes::optimizer_update_8bit_blockwise")
ASSUMPTIONS = {"bitsandbytes::int8_mixed_scaled_mm": OUTLIERS}


def stand_in(label: str, on_cuda: bool) -> Callable[..., Any] | None:
    """For an operator with its overload, as in `bitsandbytes.gemm_4bit.default`."""
    name = label.removesuffix(".default").replace(".", "::", 1)
    if name in _UPDATES:
        return _update_in_place if on_cuda else _update_on_cpu
    return _ON_ANY.get(name)
