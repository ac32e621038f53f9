"""Stands in for `flash_attn_3._C`, which defines the two operators behind flash-attn 3's Python.

The schemas have the real types and alias annotations, since the engine reads writes from them.
"""

import sys
import types

import torch

from tests.packages import attention
from tests.packages.kernels import draw, stand_in


def _optional(names):
    return ", ".join(f"Tensor? {name}" for name in names.split())


_FORWARD = f"""fwd(
    Tensor q, Tensor k, Tensor v, Tensor(k_new!)? k_new, Tensor(v_new!)? v_new, Tensor? q_v, Tensor(out!)? out,
    {_optional("starts_q starts_k starts_k_new used_q used_k")}, int? max_q, int? max_k,
    {_optional("pages batch_index pad cos sin rotary_lengths q_descale k_descale v_descale")},
    float? scale, bool causal, int left, int right, int chunk, float softcap, bool interleaved, Tensor? schedule,
    int splits, bool? pack_groups, int margin
) -> (Tensor(out!), Tensor, Tensor, Tensor)"""
_BACKWARD = f"""bwd(
    Tensor dout, Tensor q, Tensor k, Tensor v, Tensor out, Tensor lse, Tensor(dq!)? dq, Tensor(dk!)? dk,
    Tensor(dv!)? dv, {_optional("starts_q starts_k used_q used_k")}, int? max_q, int? max_k,
    float? scale, bool causal, int left, int right, float softcap, bool deterministic, int margin
) -> (Tensor(dq!), Tensor(dk!), Tensor(dv!), Tensor)"""


def install():
    for name in ("flash_attn_3", "flash_attn_3._C"):
        sys.modules[name] = types.ModuleType(name)
    library = sys.modules["flash_attn_3._C"].library = torch.library.Library("flash_attn_3", "DEF")
    for schema, function in ((_FORWARD, fwd_3), (_BACKWARD, bwd_3)):
        library.impl(library.define(schema), function, "CUDA")


@stand_in
def fwd_3(q, k, v, k_new, v_new, q_v, out, starts_q, starts_k, *rest):
    scale, causal = rest[14:16]
    out, lse = attention.ragged_forward(q, k, v, starts_q, starts_k, scale, causal, 0, draw(0))
    return out.to(q.dtype), lse, lse.new_empty(0), lse.new_empty(0)


@stand_in
def bwd_3(dout, q, k, v, out, lse, dq, dk, dv, starts_q, starts_k, *rest):
    scale, causal = rest[4:6]
    grads = attention.ragged_backward(dout, q, k, v, out, lse, starts_q, starts_k, scale, causal, 0, draw(0))
    return *map(torch.Tensor.copy_, (dq, dk, dv), grads), torch.empty_like(lse)
