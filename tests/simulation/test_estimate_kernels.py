"""Estimates of models whose kernels are not torch's: Triton's, flash-attn's, and those that cannot be traced."""

import sys
import types

import pytest
import torch
from torch import nn

import ckpt
from tests import raw_kernels, toys

ROWS, WIDTH = 512, 256


def test_a_triton_kernel_is_traced_by_what_its_function_allocates():
    pytest.importorskip("triton")
    from benchmarks.gpu_parts.triton_layers import TritonRMSNorm

    model, x = nn.Sequential(nn.Linear(WIDTH, WIDTH), TritonRMSNorm(WIDTH, 1e-6)), torch.ones(ROWS, WIDTH)
    report = ckpt.estimate(model, lambda model: model(x).sum(), target="h100", layers=[model[1]])
    assert report.activations == 4 * ROWS * (WIDTH + 1) + 512  # its input and its scales, and the loss
    with pytest.raises((RuntimeError, ValueError), match=r"drivers|cpu tensor"):  # a launch is a launch again
        model(x)


def test_a_kernel_that_follows_a_pointer_gets_one_line_that_points_to_auto():
    layer, x = raw_kernels.filling(torch.empty_like, raw_kernels.through_pointer)(), torch.randn(4, 8, toys.WIDTH)
    with pytest.raises(ValueError, match=r'^The kernel of RawTanh cannot be traced.*"auto"[^\n]*$'):
        ckpt.estimate(layer, lambda layer: layer(x).sum(), policy="full", layers=[layer])
    ckpt.apply(layer, "auto:1GiB", layers=[layer])(x).sum().backward()
    assert all(weight.grad is not None for weight in layer.parameters())


def test_flash_attn_keeps_and_costs_what_sdpas_flash_kernel_does(monkeypatch):
    monkeypatch.setitem(
        sys.modules, "flash_attn_2_cuda", sys.modules.get("flash_attn_2_cuda", types.ModuleType("none"))
    )
    flash_attn = pytest.importorskip("flash_attn")

    def sdpa(*qkv, causal):
        heads_first = (tensor.transpose(1, 2) for tensor in qkv)
        return nn.functional.scaled_dot_product_attention(*heads_first, is_causal=causal).transpose(1, 2)

    def report(attend):
        class Layer(nn.Linear):
            def forward(self, x):
                return attend(*super().forward(x).view(2, ROWS, 3, 4, 64).unbind(2), causal=True).flatten(2) * 2

        layers = [Layer(WIDTH, 3 * WIDTH, dtype=torch.bfloat16) for _ in range(2)]
        x = torch.ones(2, ROWS, WIDTH, dtype=torch.bfloat16)
        return ckpt.estimate(nn.Sequential(*layers), lambda m: m(x).sum(), policy="full", target="a100", layers=layers)

    theirs, torchs = report(flash_attn.flash_attn_func), report(sdpa)
    assert (theirs.layers[0].attention, torchs.layers[0].attention) == ("flash-attn 2", "SDPA flash")
    assert (theirs.extra_flops, theirs.assumptions) == (torchs.extra_flops, ())
    assert theirs.peak == pytest.approx(torchs.peak, rel=0.001)
