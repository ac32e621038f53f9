"""The built-in model with `--attention flash-attn` and `--attention te`."""

import pytest
import torch

import ckpt
from ckpt.models.shape import Shape
from ckpt.models.transformer import build
from tests.packages.environment import DEVICE, UNDER_RUN, require


@pytest.mark.parametrize(("attention", "package"), [("flash-attn", "flash_attn"), ("te", "transformer_engine.pytorch")])
@pytest.mark.parametrize(("policy", "sbh"), [("none", 34), ("selective", 20), ("full", 2)])
def test_the_papers_layer_meets_the_formula_for_fused_attention(attention, package, policy, sbh):
    require(package)
    s, b, h = (128, 2, 256) if UNDER_RUN else (1024, 8, 1024)
    model, step = build(Shape("gpt", 3, h, h // 64, s, b, 0, 0, torch.bfloat16, 0.1, attention), DEVICE)
    assert ckpt.measure(ckpt.apply(model, policy), step).activations == pytest.approx(3 * sbh * s * b * h, rel=0.02)
    ckpt.verify(model, step)
