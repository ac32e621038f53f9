"""Stands in for the kernels of `transformer_engine_torch`. Its enums and classes, and all the Python, are real."""

import sys

import torch
import torch.nn.functional as F
import transformer_engine.pytorch as te
import transformer_engine_torch as tex
from transformer_engine.pytorch.constants import TE_DType_To_Torch

from tests.packages.standins import attention, te_fp8
from tests.packages.standins.raw import emit, hidden, kernel, write

aten = torch.ops.aten
_STAND_INS = {}


def install():
    replacements = {id(getattr(tex, name)): stand_in for name, stand_in in _STAND_INS.items()}
    for name, module in list(sys.modules.items()):
        if name.startswith("transformer_engine"):  # several import kernels by name
            vars(module).update({k: replacements[id(v)] for k, v in vars(module).items() if id(v) in replacements})


def stand_in(function):
    _STAND_INS[function.__name__] = kernel(function)
    return function


def _torch_dtype(dtype):
    return TE_DType_To_Torch[te.DType.cast(dtype)]


# --- Matmul and FP8


@stand_in
def generic_gemm(a, transpose_a, b, transpose_b, out, quantizer, dtype, bias, _, gelu, gelu_in, grad, *rest, **options):
    assert not gelu and options["alpha"] == 1 and options["comm_overlap"] is None
    accumulate = rest[2]
    with hidden():
        right, left = te_fp8.read(a).flatten(0, -2), te_fp8.read(b)
        value = (left.flatten(0, -2).T if transpose_b else left) @ (right.T if transpose_a else right)
        if bias is not None and not grad:
            value += bias
        if accumulate:
            value += out
        bias_grad = left.flatten(0, -2).sum(0) if bias is not None and grad else None
    dtype = a.dtype if dtype is None else _torch_dtype(dtype)
    return (
        te_fp8.result(value, dtype, quantizer, out),
        None if bias_grad is None else emit(bias_grad, dtype),
        None,
        None,
    )


@stand_in
def quantize(tensor, quantizer, output=None, noop=None):
    assert noop is None
    return te_fp8.result(tensor.contiguous(), tensor.dtype, quantizer, output)


@stand_in
def bgrad_quantize(grad, quantizer):
    with hidden():
        bias_grad = grad.flatten(0, -2).sum(0)
    return emit(bias_grad), grad if quantizer is None else te_fp8.result(grad, grad.dtype, quantizer)


@stand_in
def fp8_transpose(codes, dtype, *, out):
    with hidden():
        value = codes.movedim(-1, 0)
    return emit(value) if out is None else write(out, value)


@stand_in
def fused_amax_and_scale_update_after_reduction(amaxes, histories, scales, algorithm, dtype, margin):
    limit = torch.finfo(_torch_dtype(dtype)).max / 2**margin
    with hidden():
        for newest, history, scale in zip(amaxes.split([len(s) for s in scales]), histories, scales, strict=True):
            amax = torch.maximum(newest, history.amax(0)) if algorithm == "max" else newest
            write(scale, torch.where((amax > 0) & amax.isfinite(), limit / amax, scale))
            write(history, torch.cat([torch.zeros_like(newest)[None], history[2:], newest[None]])[: len(history)])


# --- Norms


@stand_in
def layernorm_fwd(x, weight, bias, eps, out, quantizer, dtype, margin, zero_centered):
    with hidden():
        gamma = weight.float() + zero_centered
        value, mean, rstd = aten.native_layer_norm(x.float(), weight.shape, gamma, bias.float(), eps)
        mean, rstd = mean.flatten(), rstd.flatten()
    return te_fp8.result(value, _torch_dtype(dtype), quantizer, out), emit(mean), emit(rstd)


@stand_in
def layernorm_bwd(grad, x, mean, rstd, weight, margin, zero_centered):
    with hidden():
        gamma = weight.float() + zero_centered
        grads = aten.native_layer_norm_backward(
            grad.float().view(x.shape), x.float(), weight.shape, mean, rstd, gamma, gamma, [True] * 3
        )
    return [emit(grad, x.dtype) for grad in grads]


@stand_in
def rmsnorm_fwd(x, weight, eps, out, quantizer, dtype, margin, zero_centered):
    with hidden():
        rstd = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
        value, rstd = x * rstd * (weight.float() + zero_centered), rstd.flatten()
    return te_fp8.result(value, _torch_dtype(dtype), quantizer, out), None, emit(rstd)


@stand_in
def rmsnorm_bwd(grad, x, rstd, weight, margin, zero_centered):
    with hidden():
        grad, rstd = grad.float().view(x.shape), rstd.view(*x.shape[:-1], 1)
        normed, scaled = x * rstd, grad * (weight.float() + zero_centered)
        grads = (
            rstd * (scaled - normed * (scaled * normed).mean(-1, keepdim=True)),
            (grad * normed).flatten(0, -2).sum(0),
        )
    return [emit(grad, x.dtype) for grad in grads]


# --- Activations


@stand_in
def gelu(x, quantizer):
    with hidden():
        value = F.gelu(x.float(), approximate="tanh")
    return te_fp8.result(value, x.dtype, quantizer)


@stand_in
def dgelu(grad, x, quantizer):
    with hidden():
        value = aten.gelu_backward(grad.float(), x.float(), approximate="tanh")
    return te_fp8.result(value, x.dtype, quantizer)


@stand_in
def dbias_dgelu(grad, x, quantizer):
    return bgrad_quantize(dgelu(grad, x, None), quantizer)


@stand_in
def swiglu(x, quantizer):
    with hidden():
        gate, up = x.float().chunk(2, -1)
        value = F.silu(gate) * up
    return te_fp8.result(value, x.dtype, quantizer)


@stand_in
def dswiglu(grad, x, quantizer):
    with hidden():
        gate, up = x.float().chunk(2, -1)
        value = torch.cat([aten.silu_backward(grad * up, gate), grad * F.silu(gate)], -1)
    return te_fp8.result(value, x.dtype, quantizer)


# --- The softmax of unfused attention, in 16 bits


@stand_in
def scaled_masked_softmax_forward(scores, mask, scale):
    with hidden():
        value = (scores.float() * scale).masked_fill(mask, -10000.0).softmax(-1)
    return emit(value, scores.dtype)


@stand_in
def scaled_masked_softmax_backward(grad, weights, scale):
    with hidden():
        value = scale * aten._softmax_backward_data(grad.float(), weights.float(), -1, torch.float32)
    return emit(value, grad.dtype)


# --- cuDNN attention, on sequences of equal length


@stand_in
def get_fused_attn_backend(params):
    if _torch_dtype(params.qkv_dtype) in (torch.float16, torch.bfloat16):
        return tex.NVTE_Fused_Attn_Backend.NVTE_F16_arbitrary_seqlen, ""
    return tex.NVTE_Fused_Attn_Backend.NVTE_No_Backend, "only 16-bit inputs are stood in for"


@stand_in
def fused_attn_fwd(max_q, max_k, training, scale, dropout, zero, layout, out_format, _, bias_type, mask_type, *rest):
    q, k, v = rest[5:8]
    dropout = dropout if training else 0.0
    with hidden():
        state = attention.draw(dropout)
        out, lse = attention.forward(*_batch_first(layout, q, k, v), scale, _is_causal(mask_type), dropout, state)
        (out,), lse = _batch_first(layout, out), lse[..., None]
    return [emit(out, q.dtype), emit(lse), emit(state)]


@stand_in
def fused_attn_bwd(max_q, max_k, scale, dropout, zero, layout, *rest):
    mask_type, (q, k, v, out, dout), (lse, state) = rest[6], rest[13:18], rest[19][:2]
    with hidden():
        tensors = _batch_first(layout, dout.view(q.shape), q, k, v, out.view(q.shape))
        grads = attention.backward(*tensors, lse[..., 0], scale, _is_causal(mask_type), dropout, state)
        grads = _batch_first(layout, *grads)
    return [*(emit(grad, q.dtype) for grad in grads), None, None]


def _batch_first(layout, *tensors):
    """From the layout to [batch, sequence, ...], or back."""
    return [tensor.transpose(0, 1) if layout.name.startswith("NVTE_SB") else tensor for tensor in tensors]


def _is_causal(mask_type):
    assert "PADDING" not in mask_type.name
    return "CAUSAL" in mask_type.name
