"""With no ckpt: the packages train, repeat exactly, and have the gradients of plain autograd."""

import functools

import pytest
import torch
import torch.nn.functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from tests.packages.environment import DEVICE, launches, require
from tests.packages.training import differences, gradients, train

te = require("transformer_engine.pytorch")
require("flash_attn")

from tests.packages import flash_models, te_models  # noqa: E402


def distance(actual, expected):
    actual, expected = (torch.cat([tensor.float().flatten() for tensor in side]) for side in (actual, expected))
    return float((actual - expected).norm() / expected.norm())


@pytest.mark.parametrize("recipe", te_models.RECIPES)
def test_two_plain_te_runs_are_bit_identical(recipe):
    first = te_models.trained(te_models.build(), recipe)
    assert not differences(te_models.trained(te_models.build(), recipe), first)
    assert first["step 2, micro-batch 1: loss"] < first["step 0, micro-batch 0: loss"]


@pytest.mark.parametrize("form", flash_models.FORMS)
def test_two_plain_flash_attn_runs_are_bit_identical(form):
    runs = (train(flash_models.build(flash_models.FORMS[form]), flash_models.forward) for _ in range(2))
    assert not differences(*runs)


@pytest.mark.parametrize("form", [form for form in flash_models.FORMS if form != "2-kv-packed"])
def test_flash_attn_has_the_gradients_of_sdpa(form, monkeypatch):
    monkeypatch.setitem(flash_models.OPTIONS, "dropout_p", 0.0)
    qkv = torch.randn(2, 64, 3, 4, 16, dtype=torch.bfloat16, device=DEVICE, requires_grad=True)
    sequences = qkv.flatten(0, 1).split([24, 40, 64] if "varlen" in form else 64)
    expected = torch.cat([F.scaled_dot_product_attention(*s.permute(1, 2, 0, 3), is_causal=True) for s in sequences], 1)
    outputs = flash_models.FORMS[form](qkv), expected
    assert distance(*(torch.autograd.grad(y.float().square().sum(), qkv) for y in outputs)) < 0.02


@pytest.mark.parametrize(
    ("normalization", "activation"), [("LayerNorm", "gelu"), ("RMSNorm", "swiglu")], ids=["gpt", "llama"]
)
def test_te_mlp_has_the_gradients_of_autograd(normalization, activation):
    mlp = te.LayerNormMLP(32, 64, normalization=normalization, activation=activation, device=DEVICE)
    x = torch.randn(16, 2, 32, device=DEVICE, requires_grad=True)
    if normalization == "LayerNorm":
        normed = F.layer_norm(x, (32,), mlp.layer_norm_weight, mlp.layer_norm_bias)
    else:
        normed = F.rms_norm(x, (32,), mlp.layer_norm_weight, 1e-5)
    hidden = F.linear(normed, mlp.fc1_weight, mlp.fc1_bias)
    hidden = F.gelu(hidden, approximate="tanh") if activation == "gelu" else F.silu(hidden[..., :64]) * hidden[..., 64:]
    outputs = mlp(x), F.linear(hidden, mlp.fc2_weight, mlp.fc2_bias)
    actual, expected = (torch.autograd.grad(y.square().sum(), [x, *mlp.parameters()]) for y in outputs)
    assert max(distance([a], [b]) for a, b in zip(actual, expected, strict=True)) < 1e-2


@pytest.mark.parametrize("layer", [te_models.transformer_layer, te_models.llama_layer])
@pytest.mark.parametrize("recipe", ["current", "delayed"])
def test_fp8_gradients_are_near_those_of_fp32(recipe, layer):
    def second_gradients(recipe):
        model = te_models.build(layer)
        for _ in range(2):  # delayed scaling has no scales in the first
            model.zero_grad()
            torch.manual_seed(1)
            te_models.forward(model, recipe).backward()
        return gradients(model).values()

    assert 1e-3 < distance(second_gradients(recipe), second_gradients("fp32")) < 0.2


@pytest.mark.software_gpu
@pytest.mark.parametrize(
    ("backend", "kernel"), [("unfused", "scaled_masked_softmax_forward"), ("flash", "fwd"), ("fused", "fused_attn_fwd")]
)
def test_each_te_attention_backend_has_the_gradients_of_sdpa(backend, kernel, monkeypatch):
    te_models.use_attention(backend, monkeypatch)
    (attention,) = te_models.build(functools.partial(te.DotProductAttention, 4, 16), depth=1).layers
    qkv = [torch.randn(64, 2, 4, 16, dtype=torch.bfloat16, device=DEVICE, requires_grad=True) for _ in range(3)]
    launches.clear()
    expected = F.scaled_dot_product_attention(*(t.permute(1, 2, 0, 3) for t in qkv), is_causal=True)
    outputs = attention(*qkv), expected
    assert distance(*(torch.autograd.grad(y.float().square().sum(), qkv) for y in outputs)) < 0.02
    assert launches[kernel] == 1


@pytest.mark.software_gpu
def test_fp8_scale_update_agrees_with_the_python_one_of_te(monkeypatch):
    expected = te_models.trained(te_models.build(), "delayed")
    monkeypatch.setenv("NVTE_UNFUSED_FP8_UPDATE", "1")
    assert not differences(te_models.trained(te_models.build(), "delayed"), expected)


@pytest.mark.parametrize("recipe", te_models.RECIPES)
def test_a_dispatch_mode_sees_only_the_allocations_of_te_kernels(recipe):
    class Log(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if not op.is_view:
                seen.add(op.name())
            return op(*args, **(kwargs or {}))

    seen = set()
    (linear,) = te_models.build(
        functools.partial(te.LayerNormLinear, 32, 32, bias=False, device=DEVICE), depth=1
    ).layers
    x = torch.randn(16, 32, device=DEVICE, requires_grad=True)
    with te.autocast(enabled=recipe != "fp32", recipe=te_models.RECIPES[recipe]):
        linear(x)
        with Log():
            linear(x)
    assert seen - {"aten::zeros"} == {"aten::empty.memory_format"}  # current scaling clears a place for the maximum
