"""FlexAttention is a higher-order operator inside a custom Function."""

import warnings

import pytest
import torch
import torch._inductor.config
from torch.nn.attention.flex_attention import flex_attention

import ckpt
from tests import toys


def tilt(score, batch, head, query, key):
    return score - 0.1 * (query - key).abs()


@pytest.mark.gpu
@pytest.mark.parametrize("compiled", [False, toys.long(True)])
@pytest.mark.parametrize(("policy", "share"), [("selective", 0.75), ("full", 0.1)])
def test_flex_attention_is_named_exact_and_leaves_the_saving(policy, share, compiled):
    kernel = torch.compile(flex_attention) if compiled else flex_attention

    class Flex(toys.Layer):
        def attend(self, x, mask=None):
            q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 2, -1)).movedim(-3, 0).transpose(-2, -3)
            return self.proj(kernel(q, k, v, tilt).transpose(-2, -3).flatten(-2))

    model, x = toys.Net(Flex).cuda(), toys.batch(128, "cuda")[:1]

    def step(model):
        return toys.loss_of(model(x))

    # The kernel is compiled once for each side of the comparison, and autotuning may pick another order of sums.
    with warnings.catch_warnings(), torch._inductor.config.patch(deterministic=True):
        warnings.filterwarnings("ignore", "flex_attention called without torch.compile")
        plain = ckpt.measure(model, step)
        report = ckpt.measure(ckpt.apply(model, policy), step)
        ckpt.verify(model, step)
    assert report.activations <= share * plain.activations
    assert {layer.attention for layer in report.layers} == {"FlexAttention"}
