"""Values for Transformer Engine's kernels on the software GPU.

Its own binaries run, and choose what to allocate, save and launch. A formula here then fills the tensors that they
returned. Each takes the binding's arguments on the host, and gives a value for each result, or None to leave one alone.
"""

import functools
import sys

import torch
import torch.nn.functional as F
import transformer_engine.pytorch as te
import transformer_engine_torch as tex
from transformer_engine.pytorch.constants import TE_DType_To_Torch
from transformer_engine.pytorch.quantized_tensor import Quantizer

from tests.packages import attention, te_fp8
from tests.packages.kernels import launched

aten = torch.ops.aten
_BINDINGS = {}


def install():
    replacements = {id(getattr(tex, name)): binding for name, binding in _BINDINGS.items()}
    for name, module in list(sys.modules.items()):
        if name.startswith("transformer_engine"):  # several import kernels by name
            vars(module).update({k: replacements[id(v)] for k, v in vars(module).items() if id(v) in replacements})


def values(formula):
    name = formula.__name__
    real, draws = getattr(tex, name), name == "fused_attn_fwd"

    @functools.wraps(formula)
    def binding(*args, **kwargs):
        def compute(result, philox):
            options = {key: te_fp8.read(item) for key, item in kwargs.items()} | ({"philox": philox} if draws else {})
            computed = formula(*map(te_fp8.read, args), **options)
            quantizer = next((item for item in args if isinstance(item, Quantizer)), None)
            for target, value in zip(_listed(result), _listed(computed), strict=False):
                if target is not None and value is not None:
                    te_fp8.write(target, value, quantizer)

        reads = te_fp8.parts_of([*args, *kwargs.values()])
        call = functools.partial(real, *args, **kwargs)
        return launched(name, call, compute, reads, lambda result: te_fp8.parts_of([result]), draws)

    _BINDINGS[name] = binding
    return formula


def _listed(result):
    return result if isinstance(result, list | tuple) else [result]


# --- Matmul and FP8


@values
def generic_gemm(a, transpose_a, b, transpose_b, out, quantizer, dtype, bias, _, gelu, gelu_in, grad, *rest, **options):
    assert not gelu and options["alpha"] == 1 and options["comm_overlap"] is None
    right, left, accumulate = a.float().flatten(0, -2), b.float(), rest[2]
    value = (left.flatten(0, -2).T if transpose_b else left) @ (right.T if transpose_a else right)
    if bias is not None and not grad:
        value += bias
    if accumulate:
        value += out
    return value, left.flatten(0, -2).sum(0) if bias is not None and grad else None


@values
def quantize(tensor, quantizer, output=None, noop=None):
    assert noop is None
    return tensor


@values
def bgrad_quantize(grad, quantizer):
    return grad.float().flatten(0, -2).sum(0), grad


@values
def fp8_transpose(codes, dtype, *, out):
    return codes.movedim(-1, 0)


@values
def fused_amax_and_scale_update_after_reduction(amaxes, histories, scales, algorithm, dtype, margin):
    limit = torch.finfo(TE_DType_To_Torch[te.DType.cast(dtype)]).max / 2**margin
    for newest, history, scale in zip(amaxes.split([len(s) for s in scales]), histories, scales, strict=True):
        amax = torch.maximum(newest, history.amax(0)) if algorithm == "max" else newest
        scale.copy_(torch.where((amax > 0) & amax.isfinite(), limit / amax, scale))
        history.copy_(torch.cat([torch.zeros_like(newest)[None], history[2:], newest[None]])[: len(history)])


# --- Norms


@values
def layernorm_fwd(x, weight, bias, eps, out, quantizer, dtype, margin, zero_centered):
    return aten.native_layer_norm(x.float(), weight.shape, weight.float() + zero_centered, bias.float(), eps)


@values
def layernorm_bwd(grad, x, mean, rstd, weight, margin, zero_centered):
    grad, gamma = grad.float().reshape(x.shape), weight.float() + zero_centered
    return aten.native_layer_norm_backward(grad, x.float(), weight.shape, mean, rstd, gamma, gamma, [True] * 3)


@values
def rmsnorm_fwd(x, weight, eps, out, quantizer, dtype, margin, zero_centered):
    rstd = (x.float().square().mean(-1, keepdim=True) + eps).rsqrt()
    return x * rstd * (weight.float() + zero_centered), None, rstd


@values
def rmsnorm_bwd(grad, x, rstd, weight, margin, zero_centered):
    grad, rstd = grad.float().reshape(x.shape), rstd.view(*x.shape[:-1], 1)
    normed, scaled = x * rstd, grad * (weight.float() + zero_centered)
    return rstd * (scaled - normed * (scaled * normed).mean(-1, keepdim=True)), (grad * normed).flatten(0, -2).sum(0)


# --- Activations


@values
def gelu(x, quantizer):
    return F.gelu(x.float(), approximate="tanh")


@values
def dgelu(grad, x, quantizer):
    return aten.gelu_backward(grad.float(), x.float(), approximate="tanh")


@values
def dbias_dgelu(grad, x, quantizer):
    return bgrad_quantize(dgelu(grad, x, None), quantizer)


@values
def swiglu(x, quantizer):
    gate, up = x.float().chunk(2, -1)
    return F.silu(gate) * up


@values
def dswiglu(grad, x, quantizer):
    gate, up = x.float().chunk(2, -1)
    return torch.cat([aten.silu_backward(grad * up, gate), grad * F.silu(gate)], -1)


# --- The softmax of unfused attention, in 16 bits


@values
def scaled_masked_softmax_forward(scores, mask, scale):
    return (scores.float() * scale).masked_fill(mask, -10000.0).softmax(-1)


@values
def scaled_masked_softmax_backward(grad, weights, scale):
    return scale * aten._softmax_backward_data(grad.float(), weights.float(), -1, torch.float32)


# --- cuDNN attention, on sequences of equal length


@values
def fused_attn_fwd(max_q, max_k, training, scale, dropout, zero, layout, _, __, bias_type, mask_type, *rest, philox):
    dropout, state = dropout if training else 0.0, torch.tensor(philox)
    out, lse = attention.forward(*_batch_first(layout, *rest[5:8]), scale, _is_causal(mask_type), dropout, state)
    return *_batch_first(layout, out), lse, state


@values
def fused_attn_bwd(max_q, max_k, scale, dropout, zero, layout, *rest):
    mask_type, (q, k, v, out, dout), (lse, state) = rest[6], rest[13:18], rest[19][:2]
    tensors = _batch_first(layout, dout.reshape(q.shape), q, k, v, out.reshape(q.shape))
    grads = attention.backward(*tensors, lse[..., 0], scale, _is_causal(mask_type), dropout, state)
    return _batch_first(layout, *grads)


def _batch_first(layout, *tensors):
    """From the layout to [batch, sequence, ...], or back."""
    return [tensor.transpose(0, 1) if layout.name.startswith("NVTE_SB") else tensor for tensor in tensors]


def _is_causal(mask_type):
    assert "PADDING" not in mask_type.name
    return "CAUSAL" in mask_type.name
