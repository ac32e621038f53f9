"""A layer with a graph break is compiled in the same pieces as with no policy, and still saves."""

import pytest
import torch
import torch.nn.functional as F

import ckpt
from tests import compiled, toys
from tests.compiled import assert_keeps, compile_model, plain, train
from tests.toys import Layer, Net, batch, loss_of


class Broken(Layer):
    def forward(self, x):
        x = x + self.attend(x)
        torch._dynamo.graph_break()
        return x + self.mlp(x)


@pytest.mark.parametrize(
    ("policy", "how", "layer_inputs"), [("full", compiled.compile_in_place, 8), ("uniform:2", compile_model, 4)]
)
def test_whole_layers_are_recomputed_exactly(policy, how, layer_inputs):
    outcome, expected = train(policy, how, Broken, fullgraph=False), plain(Broken, fullgraph=False)
    torch.testing.assert_close(outcome.gradients, expected.gradients, rtol=0, atol=0)
    assert outcome.graphs == expected.graphs == 2
    assert_keeps(outcome, layer_inputs)


def test_selective_runs_on_each_piece_and_says_so():
    with pytest.warns(ckpt.RecomputeWarning, match="runs on each compiled piece"):
        outcome = train("selective", layer=Broken, fullgraph=False)
    torch.testing.assert_close(outcome.gradients, plain(Broken, fullgraph=False).gradients)
    assert outcome.graphs == 2
    assert_keeps(outcome, 8 * 10)


def test_with_fullgraph_the_break_is_still_an_error():
    with pytest.raises(torch._dynamo.exc.Unsupported, match="graph_break"):
        train("full", layer=Broken)


class Scaled(Layer):
    """Compiled for a number that changes, its last piece saves one more tensor."""

    scale = 1.0

    def forward(self, x):
        scale = self.scale
        torch._dynamo.graph_break()
        return self.down(F.gelu(self.up(x) * scale))


def test_a_rerun_takes_the_code_that_its_forward_took():
    def gradients(policy):
        torch.compiler.reset()
        toys.seed()
        model = compiled.compile_in_place(ckpt.apply(Net(Scaled, 2), policy), backend="aot_eager")
        model.layers[1].scale = 2.0
        loss_of(model(batch())).backward()
        return [layer.up.weight.grad for layer in model.layers]

    torch.testing.assert_close(gradients("full"), gradients("none"), rtol=0, atol=0)
