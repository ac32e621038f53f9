"""Random layers under random policies and random choices of what to keep, against plain autograd."""

import random
import warnings
from unittest import mock

import hypothesis
import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st
from torch import nn

import ckpt
from ckpt.engine import call
from ckpt.engine.partition import partitioners
from tests import toys

SEEDS = 10  # so that a long run can use several processes
N = 6  # every tensor is N by N, so that any operator takes any two


def write_through_view(layer, a, b):
    a[1:3].mul_(0.5)
    return a


def assign_slice(layer, a, b):
    a[:, :2] = b[:, 2:4].clone()
    return a


def fill_in_pieces(layer, a, b):
    out = torch.empty_like(a)
    out[:2] = a[:2]
    out[2:] = b[2:]
    return out


def write_buffer(layer, a, b):
    layer.memory.add_(a.detach().float().tanh())
    return b


def write_with_out(layer, a, b):
    return b * torch.tanh(a.detach(), out=a.new_empty(0))


def unused(layer, a, b):
    (a * b).sin()
    return a


class Cube(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.tanh() ** 3

    @staticmethod
    def backward(ctx, grad):
        return grad * 3 * ctx.saved_tensors[0].tanh() ** 2 * (1 - ctx.saved_tensors[0].tanh() ** 2)


STEPS = {
    "transpose": lambda layer, a, b: a.T,
    "expand": lambda layer, a, b: a[2].expand(N, N),
    "reshape": lambda layer, a, b: a.reshape(-1).view(N, N),
    "chunk": lambda layer, a, b: torch.cat(a.chunk(2)[::-1]),
    "detach": lambda layer, a, b: a.detach(),
    "clone": lambda layer, a, b: a.clone(),
    "add": lambda layer, a, b: a + b,
    "mul": lambda layer, a, b: a * b.tanh(),
    "sin": lambda layer, a, b: a.sin(),
    "softmax": lambda layer, a, b: a.softmax(-1),
    "matmul": lambda layer, a, b: a @ b.to(a.dtype).tanh(),
    "linear": lambda layer, a, b: layer.linear(a.float()),
    "shared weight": lambda layer, a, b: a.float() @ layer.shared,
    "attention": lambda layer, a, b: F.scaled_dot_product_attention(*[a.float()[None, None]] * 3)[0, 0],
    "add_": lambda layer, a, b: a.add_(b.clone()),
    "relu_": lambda layer, a, b: a.relu_(),
    "t_": lambda layer, a, b: a.t_(),
    "write through data": lambda layer, a, b: (a.data.mul_(0.5), a)[1],
    "write through view": write_through_view,
    "assign slice": assign_slice,
    "fill in pieces": fill_in_pieces,
    "write with out": write_with_out,
    "write buffer": write_buffer,
    "read buffer": lambda layer, a, b: a + layer.memory,
    "batch norm": lambda layer, a, b: layer.norm(a.float()),
    "dropout": lambda layer, a, b: F.dropout(a, 0.3),
    "native dropout": lambda layer, a, b: torch.native_dropout(a, 0.3, True)[0],
    "own generator": lambda layer, a, b: a * torch.rand(N, N, generator=layer.generator),
    "rrelu": lambda layer, a, b: F.rrelu(a.float(), training=True),
    "layer norm": lambda layer, a, b: F.layer_norm(a, (N,)),
    "sort": lambda layer, a, b: a.sort(-1)[0],
    "var_mean": lambda layer, a, b: b * torch.var_mean(a, 0)[1].tanh(),
    "index": lambda layer, a, b: a[b.argmax(0)],
    "mask": lambda layer, a, b: a + a[b > 0].sin().sum(),
    "bfloat16": lambda layer, a, b: a.bfloat16(),
    "double": lambda layer, a, b: a.double(),
    "bits": lambda layer, a, b: a * (b.detach().float().contiguous().view(torch.int32) & 1),
    "function": lambda layer, a, b: Cube.apply(a),
    "unused": unused,
}
recent = st.integers(1, 4)
recipes = st.lists(st.tuples(st.sampled_from(list(STEPS)), recent, recent), min_size=1, max_size=12)


class RandomLayer(nn.Module):
    def __init__(self, recipe, shared):
        super().__init__()
        self.recipe, self.shared = tuple(recipe), shared
        self.linear, self.norm = nn.Linear(N, N), nn.BatchNorm1d(N)
        self.register_buffer("memory", torch.zeros(N, N))
        self.generator = torch.Generator().manual_seed(1)

    def forward(self, x):
        made = [x]
        for name, first, second in self.recipe:
            made.append(STEPS[name](self, made[-min(first, len(made))], made[-min(second, len(made))]))
        return made[-1], made[len(made) // 2]


class RandomChoice(partitioners.Choice):
    def __init__(self, seed):
        self.random = random.Random(seed)

    def keeps_result(self, node, name):
        return self.random.random() < 0.3

    def keeps_saved(self, value):
        return self.random.random() < 0.3


def train(model):
    x, loss = torch.randn(N, N, requires_grad=True), 0
    hidden = x * 1
    for index, layer in enumerate(model):
        hidden, side = layer(hidden)
        loss = loss + (side.sum() if index % 2 else 0)
    loss = loss + (hidden * torch.randn(N, N)).sum() + x.sum()
    loss.backward(retain_graph=True)
    loss.backward()
    return loss, x.grad


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_layers_give_the_gradients_of_plain_autograd(seed, request):
    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=request.config.getoption("--examples") // SEEDS,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.given(
        layers=st.lists(recipes, min_size=1, max_size=3),
        policy=st.sampled_from(["selective", "selective:linear", "full", "uniform:2", "uniform:3", "block:1"]),
        engine=st.sampled_from(["auto", "replay", "rerun"]),
        kept=st.none() | st.integers(0, 2**16),
    )
    def check(layers, policy, engine, kept):
        def make():
            shared = nn.Parameter(torch.randn(N, N) / N)
            return nn.ModuleList(RandomLayer(recipe, shared) for recipe in layers)

        try:
            plain = toys.trace(make, train, None, steps=3)
        except RuntimeError:  # autograd itself refuses this program
            hypothesis.reject()
        chooser = call.Call._choice if kept is None else lambda self: RandomChoice(kept)
        with warnings.catch_warnings(), mock.patch.object(call.Call, "_choice", chooser):
            warnings.simplefilter("ignore", ckpt.RecomputeWarning)
            toys.assert_identical(plain, toys.trace(make, train, policy, steps=3, engine=engine))

    check()
