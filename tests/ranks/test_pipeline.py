"""Two stages under `torch.distributed.pipelining`'s 1F1B schedule."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.pipelining import PipelineStage, Schedule1F1B

import ckpt
from ckpt.memory.meter import Meter
from tests import toys
from tests.ranks import layouts
from tests.ranks.layouts import INPUT, SHAPE, Model

MICRO_BATCHES = 4


class Stage(nn.Module):
    """Its layers keep their numbers in the whole model."""

    def __init__(self):
        super().__init__()
        model = Model()
        self.mask = model.mask
        first = dist.get_rank() * SHAPE.layers
        self.layers = nn.ModuleDict({str(first + index): layer for index, layer in enumerate(model.layers)})

    def forward(self, x):
        x = x.clone()  # so that the first layer's input is this stage's own
        for layer in self.layers.values():
            x = layer(x, self.mask, None)
        return x


@functools.cache
def run(policy):
    """The gradients of two steps, and what the forward of a micro-batch leaves beside its output."""
    module, first = ckpt.apply(Stage(), policy), dist.get_rank() == 0
    stage = PipelineStage(module, dist.get_rank(), 2, layouts.device())
    schedule = Schedule1F1B(stage, MICRO_BATCHES, loss_fn=lambda output, _: toys.loss_of(output))
    toys.seed(1 + dist.get_rank())
    x = torch.cat([layouts.batch() for _ in range(MICRO_BATCHES)])

    def step():
        module.zero_grad()
        schedule.step(x) if first else schedule.step(target=x)
        return layouts.gradients(module)

    found, meter = step(), Meter(x.device)
    with meter as mark:
        module.register_forward_pre_hook(lambda *_: mark("before"))
        module.register_forward_hook(lambda *_: mark("after"))
        found += step()
    return found, meter.readings["after"].allocated - meter.readings["before"].allocated - INPUT


def run_exactly(policy):
    assert toys.same(run("none")[0], run(policy)[0])
    return run(policy)[1], run("none")[1]


@pytest.mark.parametrize(
    ("policy", "inputs", "whole_layers"), [("selective", 36, 0), ("full", 4, 0), ("uniform:2", 2, 0), ("block:3", 3, 1)]
)
def test_each_stage_has_the_plain_gradients_and_counts_its_own_layers(two_ranks, policy, inputs, whole_layers):
    for kept, plain in two_ranks(run_exactly, policy):
        assert kept == pytest.approx(inputs * INPUT + whole_layers * plain / SHAPE.layers, rel=0.04)
