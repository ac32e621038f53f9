"""Dropout in tiles, with the mask that the untiled call draws.

A kernel's random numbers depend on the shape that it is given, so no tile can draw its own part. The whole mask, a byte
for each element, is drawn at once by ordinary calls, which the engine records. Only applying it is put off.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ckpt.engine.graph.arguments import TENSOR
from ckpt.engine.tiling import cuda_masks
from ckpt.engine.tiling.calls import Calls, is_ordinary
from ckpt.engine.tiling.deferred import Deferred
from ckpt.engine.tiling.functions import WHOLE
from ckpt.engine.tiling.samples import Operand
from ckpt.engine.tiling.terms import Form, Needs, Step

FUNCTIONS = F.dropout, torch.dropout


def drop(
    calls: Calls,
    run: Callable[..., Any],
    /,
    input: Tensor,
    p: Any = 0.5,
    training: bool = True,
    inplace: bool = False,
    train: bool = True,
) -> Any:
    """`run(function, *args)` makes a call whole, as the layer would."""
    if type(p) not in (int, float) or not 0 <= p < 1 or not is_ordinary(input) or not input.is_floating_point():
        return WHOLE
    if not (training and train and p):
        return input
    loops = calls.pending.context.loops
    device, lead = loops.device_type(input), calls.lead(None, [input])
    if lead is None or device not in ("cpu", "cuda") or (inplace and not calls.can_overwrite(input)):
        return WHOLE
    form, axis = Form.of(input), lead[1]
    if device == "cuda" and not inplace:
        mask = _fused_mask(run, input, form, p, loops.cuda_threads(input))
    else:
        is_double = device == "cuda" and form.dtype is torch.float64  # for which CUDA draws other numbers
        dtype = torch.float64 if is_double else torch.bool
        blank = form.dense(form.shape)._replace(dtype=dtype)
        mask = run(Tensor.bool, run(Tensor.bernoulli_, _zeros(run, blank), 1 - p))
    grad_mode = torch.is_grad_enabled()
    step = Step(_masked, [TENSOR, TENSOR, 1 / (1 - p)], (), (), (), grad_mode, Needs(frozenset({1})))
    operands = [Operand(input, form, axis), Operand(mask, Form.of(mask), axis)]
    made = form.dense(form.shape)._replace(requires_grad=form.requires_grad and grad_mode)
    return calls.add_in_place(step, operands, made, axis) if inplace else calls.add(step, operands, [(made, axis)])[0]


def _fused_mask(run: Callable[..., Any], input: Tensor, form: Form, p: float, threads: int) -> Any:
    """CUDA's kernel also needs an input and makes an output, which are smaller if it draws the mask in pieces."""
    is_deferred = type(input) is Deferred
    is_aligned = is_deferred or not input.storage_offset()  # if not, its threads take fewer elements at a time
    if is_aligned and (sizes := cuda_masks.pieces_of(form, threads)):
        forms = (form._replace(shape=(size,), stride=(1,)) for size in sizes)
        pieces = [run(torch.native_dropout, _zeros(run, piece), p, True)[1] for piece in forms]
        return run(Tensor.as_strided, run(torch.cat, pieces), form.shape, form.stride)
    return run(torch.native_dropout, _zeros(run, form) if is_deferred else run(Tensor.detach, input), p, True)[1]


def _zeros(run: Callable[..., Any], form: Form) -> Tensor:
    span = 1 + sum((size - 1) * step for size, step in zip(form.shape, form.stride, strict=True))
    zeros = run(torch.zeros, max(span, 0), dtype=form.dtype, device=form.device)
    return run(Tensor.as_strided, zeros, form.shape, form.stride)  # type: ignore[no-any-return]


def _masked(tile: Tensor, mask: Tensor, scale: float) -> Tensor:
    return (tile * mask).mul_(scale)
