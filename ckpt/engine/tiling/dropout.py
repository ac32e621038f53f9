"""Dropout in tiles, with the mask that the untiled call draws.

A kernel's random numbers depend on the shape that it is given, so no tile can draw its own part. The whole mask is
drawn at once by ordinary calls, which the engine records, and is held as bits. Only applying it is put off.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from ckpt.engine.graph.arguments import TENSOR
from ckpt.engine.tiling import cuda_masks, mask_bits
from ckpt.engine.tiling.calls import Calls, is_ordinary
from ckpt.engine.tiling.deferred import Deferred
from ckpt.engine.tiling.functions import WHOLE
from ckpt.engine.tiling.program import Context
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
    context = calls.pending.context
    device = context.loops.device_type(input)
    is_fused = device == "cuda" and not inplace
    if is_fused and _is_dense_slice(input):  # the kernel's numbers depend on its address
        calls.pending.compute([input])
    lead = calls.lead(None, [input])
    if lead is None or device not in ("cpu", "cuda") or (inplace and not calls.can_overwrite(input)):
        return WHOLE
    form, axis = Form.of(input), lead[1]
    pieces = _fused_pieces(run, input, p, context) if is_fused else [_plain_mask(run, form, p, device)]
    if axis.dim < input.dim() - 1 and mask_bits.can_pack(form):
        pieces = [*map(functools.partial(mask_bits.pack, run), pieces)]  # each is freed before the next is drawn
        mask = _joined(run, pieces, mask_bits.form_of_bits(form))
    else:
        pieces = [*pieces]
        mask = _joined(run, pieces, form) if len(pieces) > 1 else pieces[0]
    grad_mode = torch.is_grad_enabled()
    step = Step(_masked, [TENSOR, TENSOR, 1 / (1 - p)], (), (), (), grad_mode, Needs(frozenset({1})))
    operands = [Operand(input, form, axis), Operand(mask, Form.of(mask), axis)]
    made = form.dense(form.shape)._replace(requires_grad=form.requires_grad and grad_mode)
    return calls.add_in_place(step, operands, made, axis) if inplace else calls.add(step, operands, [(made, axis)])[0]


def _is_dense_slice(tensor: Tensor) -> bool:
    if type(tensor) is not Deferred:
        return False
    term = tensor.formula.term
    return term.form.is_dense and term.form.nbytes != term.base.form.nbytes


def _plain_mask(run: Callable[..., Any], form: Form, p: float, device: str) -> Any:
    is_double = device == "cuda" and form.dtype is torch.float64  # for which CUDA draws other numbers
    blank = form.dense(form.shape)._replace(dtype=torch.float64 if is_double else torch.bool)
    return run(Tensor.bool, run(Tensor.bernoulli_, _zeros(run, blank), 1 - p))


def _fused_pieces(run: Callable[..., Any], input: Tensor, p: float, context: Context) -> Iterable[Tensor]:
    """CUDA's kernel also needs an input and makes an output, which are smaller if it draws the mask in flat pieces."""
    form, is_deferred = Form.of(input), type(input) is Deferred
    is_aligned = is_deferred or not input.storage_offset()  # if not, its threads take fewer elements at a time
    if is_aligned and (sizes := cuda_masks.pieces_of(form, context.loops.cuda_threads(input), context.room)):
        forms = (form._replace(shape=(size,), stride=(1,)) for size in sizes)
        return (run(torch.native_dropout, _zeros(run, piece), p, True)[1] for piece in forms)
    return [run(torch.native_dropout, _zeros(run, form) if is_deferred else run(Tensor.detach, input), p, True)[1]]


def _joined(run: Callable[..., Any], pieces: list[Tensor], form: Form) -> Any:
    flat = run(torch.cat, pieces) if len(pieces) > 1 else pieces[0]
    return run(Tensor.as_strided, flat, form.shape, form.stride)


def _zeros(run: Callable[..., Any], form: Form) -> Tensor:
    span = 1 + sum((size - 1) * step for size, step in zip(form.shape, form.stride, strict=True))
    zeros = run(torch.zeros, max(span, 0), dtype=form.dtype, device=form.device)
    return run(Tensor.as_strided, zeros, form.shape, form.stride)  # type: ignore[no-any-return]


def _masked(tile: Tensor, mask: Tensor, scale: float) -> Tensor:
    return (tile * (mask if mask.dtype is torch.bool else mask_bits.unpack(mask))).mul_(scale)
