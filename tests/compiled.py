"""A small model under `torch.compile` and a policy: its gradients, what it keeps, and what was compiled."""

import functools
from typing import NamedTuple

import pytest
import torch
from torch._dynamo.backends.debugging import aot_eager

import ckpt
from tests import toys
from tests.toys import BATCH, WIDTH, Layer, Net, batch, loss_of

TOKENS = 192
SBH = BATCH * TOKENS * WIDTH * 4  # the bytes of a layer's input
UP_FLOPS = 2 * BATCH * TOKENS * WIDTH * 4 * WIDTH


class Backend:
    """aot_eager, counting the graphs that it is given."""

    def __init__(self):
        self.graphs = 0

    def __call__(self, graph, inputs):
        self.graphs += 1
        return aot_eager(graph, inputs)


def compile_model(model, **options):
    return torch.compile(model, **options)


def compile_in_place(model, **options):
    for layer in model.layers:
        layer.compile(**options)
    return model


def compile_wrapped(model, **options):
    for index, layer in enumerate(model.layers):
        model.layers[index] = torch.compile(layer, **options)
    return model


class Outcome(NamedTuple):
    gradients: list
    kept: int
    graphs: int
    step: object

    def backward_flops(self):
        loss = self.step()
        with torch.profiler.profile(with_flops=True) as profile:  # FlopCounterMode fails on a repeated draw
            loss.backward()
        return sum(event.flops for event in profile.events() if event.name.endswith("mm"))


def train(policy, how=compile_in_place, layer=Layer, depth=8, backend=None, fullgraph=True, apply_first=False):
    """Two steps with dropout on. `policy` may be a function of the model."""
    torch.compiler.reset()
    toys.seed()
    model, x, counting = Net(layer, depth), batch(TOKENS), Backend()
    policy = policy(model) if callable(policy) else policy
    compile = functools.partial(how, backend=backend or counting, fullgraph=fullgraph)
    run = compile(ckpt.apply(model, policy)) if apply_first else ckpt.apply(compile(model), policy)
    loss_of(run(x)).backward()
    gradients = [parameter.grad for parameter in model.parameters()]
    model.zero_grad()
    kept, _ = toys.first_step(run, lambda run: loss_of(run(x)), x.device)
    return Outcome([*gradients, *model.buffers()], kept, counting.graphs, lambda: loss_of(run(x)))


@functools.cache
def plain(layer=Layer, depth=8, **options):
    return train("none", layer=layer, depth=depth, **options)


def assert_keeps(outcome, layer_inputs):
    """Beside them lie a few generator states of 5 KB each, and attention's statistics."""
    assert layer_inputs <= outcome.kept / SBH
    assert outcome.kept / SBH == pytest.approx(layer_inputs, rel=0.2)
