"""Stands in for the two functions that compile and launch flash-attn 4's kernels. It has no operators."""

from tests.packages import attention
from tests.packages.kernels import draw, stand_in


def install():
    from flash_attn.cute import interface

    interface._flash_attn_fwd, interface._flash_attn_bwd = fwd_4, bwd_4


@stand_in
def fwd_4(q, k, v, *, softmax_scale, causal, cu_seqlens_q=None, cu_seqlens_k=None, **unused):
    options = softmax_scale or q.shape[-1] ** -0.5, causal, 0, draw(0)
    out, lse = attention.ragged_forward(q, k, v, cu_seqlens_q, cu_seqlens_k, *options)
    return out.to(q.dtype), lse, None, None, None


@stand_in
def bwd_4(q, k, v, out, dout, lse, scale, causal, softcap, *, cu_seqlens_q=None, cu_seqlens_k=None, **unused):
    options = scale or q.shape[-1] ** -0.5, causal, 0, draw(0)
    grads = attention.ragged_backward(dout, q, k, v, out, lse, cu_seqlens_q, cu_seqlens_k, *options)
    return [grad.to(q.dtype) for grad in grads]
