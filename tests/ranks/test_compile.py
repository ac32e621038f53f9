"""Layers that are compiled one by one and then spread over ranks, as torchtitan does."""

import dataclasses

import pytest
import torch

from tests.ranks import layouts
from tests.toys import long

# With DTensors on a CPU, the compiler cannot repeat dropout.
SHAPE = dataclasses.replace(layouts.SHAPE, dropout=0.0)


def train_compiled(layout, policy):
    def compiled(model):
        model = layout(model)
        for layer in getattr(model, "module", model).layers:
            layer.compile(backend="aot_eager")
        return model

    compiled.__name__ = layout.__name__  # which says whether the ranks share a batch
    torch.compiler.reset()
    expected, run = layouts.plain(layout, SHAPE), layouts.train(compiled, policy, SHAPE)
    torch.testing.assert_close(run.gradients, expected.gradients)
    return run.activations


@pytest.mark.parametrize(
    ("layout", "policy", "layer_inputs"),
    [(layouts.fsdp, "selective", 2 + 7), long(layouts.ddp, "full", 1), long(layouts.tensor, "full", 1)],
)
def test_a_rank_keeps_what_it_would_uncompiled(two_ranks, layout, policy, layer_inputs):
    kept = min(two_ranks(train_compiled, layout, policy))
    assert kept == pytest.approx(SHAPE.layers * layer_inputs * layouts.INPUT, rel=0.1)
