"""The bytes that CUDA's allocator holds for the backward, at real size, against formulas that are written out here."""

import dataclasses
from typing import NamedTuple

import pytest
import torch

import ckpt
from ckpt.models.shape import Shape
from ckpt.models.transformer import build

pytestmark = [pytest.mark.gpu, pytest.mark.real_size, pytest.mark.whole_card]


class PerToken(NamedTuple):
    """The bytes that one layer keeps for each token."""

    input: int
    selective: int
    everything: int


def gpt_3(fused):
    """Korthikanti et al., arXiv 2205.05198: 34h + 5as, and no 5as behind a fused kernel."""
    s, h, a = 2048, 12288, 96
    # The input, q, k, v, the sum after attention, the MLP's first matmul; and the result of fused attention.
    selective = 2 * h + 6 * h + 2 * h + 8 * h + (2 * h if fused else 0)
    per_token = PerToken(2 * h, selective, 34 * h + (0 if fused else 5 * a * s))
    # Six of its 96 layers, since their weights and gradients fill half an 80 GB card.
    return Shape("gpt", 6, h, a, s, 1, dropout=0.1), per_token


def llama_3_8b(fused):
    s, h, a, kv, ffn = 4096 if fused else 2048, 4096, 32, 1024, 14336
    norms = 2 * (4 * h + 2 * h + 2 * h)  # each keeps its input in float32, and its output before and after the weight
    # Unfused, the keys and values are repeated for each head, and the softmax's result is kept.
    attention = 2 * h + 2 * h + (2 * 2 * kv if fused else 2 * 2 * h + 2 * a * s)
    mlp = 4 * 2 * ffn  # the gate, its activation, the other projection, and their product
    selective = 2 * h + (2 * h + 2 * 2 * kv) + 2 * h + 2 * 2 * ffn + (2 * h if fused else 0)
    return Shape("llama", 32, h, a, s, 1, 8, ffn), PerToken(2 * h, selective, norms + attention + mlp)


FORMULAS = {
    "none": lambda layers, each: layers * each.everything,
    "selective": lambda layers, each: layers * each.selective,
    "full": lambda layers, each: layers * each.input,
    "uniform:4": lambda layers, each: -(-layers // 4) * each.input,
    "block:4": lambda layers, each: 4 * each.input + (layers - 4) * each.everything,
}


@pytest.fixture(params=[(arch, fused) for arch in (gpt_3, llama_3_8b) for fused in (True, False)],
                ids=lambda case: f"{case[0].__name__}-{'fused' if case[1] else 'unfused'}")  # fmt: skip
def stack(request):
    arch, fused = request.param
    shape, per_token = arch(fused)
    shape = dataclasses.replace(shape, dtype=torch.bfloat16, attention="fused" if fused else "unfused")
    return shape, per_token


def kept_for_the_backward(model, step):
    """Straight from the allocator, on a second step."""
    for _ in range(2):
        before = torch.cuda.memory_allocated()
        loss = step(model)
        kept = torch.cuda.memory_allocated() - before
        loss.backward()
        model.zero_grad()
    return kept


@pytest.mark.parametrize("policy", FORMULAS)
def test_the_allocator_holds_what_the_formula_says(stack, policy):
    shape, per_token = stack
    if torch.cuda.get_device_properties(0).total_memory < 75 * 2**30:
        pytest.skip("needs a card of 80 GB")
    model, step = build(shape, "cuda")
    expected = shape.seq * shape.batch * FORMULAS[policy](shape.layers, per_token)
    assert kept_for_the_backward(ckpt.apply(model, policy), step) == pytest.approx(expected, rel=0.01)
