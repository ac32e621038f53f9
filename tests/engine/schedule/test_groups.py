"""The layers of a group each have their own tape, and ask the one before for their input."""

import pytest
import torch
from torch import nn

import ckpt
from ckpt.attach.planned import weights_digest
from ckpt.plans import LayerPlan
from tests import toys
from tests.toys import Layer, Net, batch, loss_of


class SavesItsOutput(Layer):
    def forward(self, x):
        return super().forward(x).tanh()


@pytest.mark.parametrize("engine", ["replay", "rerun"])
def test_a_saved_output_is_recomputed_after_the_next_layers_graph_is_gone(engine):
    def early_exit(model):
        hidden = model.layers[0](model.embed(batch()))
        model.layers[1](hidden)
        loss_of(hidden).backward()

    toys.assert_same_training(lambda: Net(SavesItsOutput, depth=4), early_exit, "uniform:2", engine=engine)


@pytest.mark.parametrize("engine", ["replay", "rerun"])
def test_a_saved_output_is_recomputed_under_nested_groups(engine):
    layers = tuple(LayerPlan(f"layers.{index}", "input", rebuilds=min(index, 1)) for index in range(3))
    plan = ckpt.Plan(layers=layers, weights=weights_digest(Net(SavesItsOutput)))
    toys.assert_same_training(lambda: Net(SavesItsOutput), toys.one_step, plan, engine=engine)


def test_auto_drops_nothing_that_a_running_backward_counts_on():
    """A forward inside a gradient hook makes `auto` look for room while a layer is half way through its backward."""

    class Peeks(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = nn.Linear(64, 64), nn.Linear(64, 64)

        def forward(self, x):
            h = self.second(self.first(x).sin()).cos()
            if h.requires_grad:
                h.register_hook(peek)
            return x + self.second(self.first(h).tanh()).sin()

    @torch.no_grad()
    def peek(gradient):
        models[-1](torch.zeros(8 * 512, 64))

    def program(model):
        models.append(model)
        loss_of(model(torch.randn(512, 64, requires_grad=True))).backward()

    models = []
    toys.assert_same_training(lambda: nn.Sequential(*(Peeks() for _ in range(4))), program, "auto:3MiB")
    assert ckpt.status(models[-1]).recomputed > 0
