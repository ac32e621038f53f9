"""Stands in for `flash_attn_2_cuda`. The operators around it, and their Python, are flash-attn's own."""

import sys

import torch

from tests.packages import attention
from tests.packages.kernels import draw, stand_in


def install():
    sys.modules["flash_attn_2_cuda"] = sys.modules[__name__]


@stand_in
def fwd(q, k, v, out, alibi, dropout, scale, causal, *unused):
    out, lse = attention.forward(q, k, v, scale, causal, dropout, state := draw(dropout))
    return out.to(q.dtype), lse, q.new_empty(0), state


@stand_in
def bwd(dout, q, k, v, out, lse, dq, dk, dv, alibi, dropout, scale, causal, *rest):
    grads = attention.backward(dout, q, k, v, out, lse, scale, causal, dropout, rest[-1])
    return *map(torch.Tensor.copy_, (dq, dk, dv), grads), torch.empty_like(lse)


@stand_in
def varlen_fwd(q, k, v, out, starts_q, starts_k, *rest):
    dropout, scale, _, causal = rest[6:10]
    out, lse = attention.ragged_forward(q, k, v, starts_q, starts_k, scale, causal, dropout, state := draw(dropout))
    return out.to(q.dtype), lse, q.new_empty(0), state


@stand_in
def varlen_bwd(dout, q, k, v, out, lse, dq, dk, dv, starts_q, starts_k, *rest):
    dropout, scale, _, causal = rest[3:7]
    grads = attention.ragged_backward(dout, q, k, v, out, lse, starts_q, starts_k, scale, causal, dropout, rest[-1])
    return *map(torch.Tensor.copy_, (dq, dk, dv), grads), torch.empty_like(lse)
