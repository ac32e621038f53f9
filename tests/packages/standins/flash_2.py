"""Stands in for `flash_attn_2_cuda`. The operators around it, and their Python, are flash-attn's own."""

import sys

import torch

from tests.packages.standins import attention
from tests.packages.standins.raw import emit, hidden, kernel, write


def install():
    sys.modules["flash_attn_2_cuda"] = sys.modules[__name__]
    from flash_attn import flash_attn_interface as interface

    for name in ("forward", "backward", "varlen_forward", "varlen_backward"):
        operator = getattr(interface, f"_flash_attn_{name}")
        operator.register_kernel("cpu")(operator._init_fn)


@kernel
def fwd(q, k, v, out, alibi, dropout, scale, causal, *unused):
    with hidden():
        state = attention.draw(dropout)
        out, lse = attention.forward(q, k, v, scale, causal, dropout, state)
    return emit(out, q.dtype), emit(lse), q.new_empty(0), emit(state)


@kernel
def bwd(dout, q, k, v, out, lse, dq, dk, dv, alibi, dropout, scale, causal, *rest):
    with hidden():
        grads = attention.backward(dout, q, k, v, out, lse, scale, causal, dropout, rest[-1])
    return *map(write, (dq, dk, dv), grads), torch.empty_like(lse)


@kernel
def varlen_fwd(q, k, v, out, starts_q, starts_k, *rest):
    dropout, scale, _, causal = rest[6:10]
    with hidden():
        state = attention.draw(dropout)
        out, lse = attention.ragged_forward(q, k, v, starts_q, starts_k, scale, causal, dropout, state)
    return emit(out, q.dtype), emit(lse), q.new_empty(0), emit(state)


@kernel
def varlen_bwd(dout, q, k, v, out, lse, dq, dk, dv, starts_q, starts_k, *rest):
    dropout, scale, _, causal = rest[3:7]
    with hidden():
        grads = attention.ragged_backward(dout, q, k, v, out, lse, starts_q, starts_k, scale, causal, dropout, rest[-1])
    return *map(write, (dq, dk, dv), grads), torch.empty_like(lse)
