"""Random layers under random policies and random choices of what to keep, against plain autograd.

They train for six steps, on which their size, a number that they use and their hooks may change. So may a switch that
alters their structure in ways which a careless key for cached schedules would miss.
"""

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
from ckpt.engine.call import LayerCall
from ckpt.engine.graph.values import Placement
from ckpt.engine.partition.partitioners import Partitioner
from tests import raw_kernels, toys

SEEDS = 10  # so that a long run can use several processes
N = 6  # the number of columns. All tensors of a step have as many rows too, so that any operator takes any two.
STEPS_TRAINED = 6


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
    layer.memory[: len(a)].add_(a.detach().float().tanh())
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


class Scale(torch.autograd.Function):
    """A matmul through a raw pointer, with a second result and a saved tensor of its own."""

    @staticmethod
    def forward(ctx, x, weight, factor):
        out = torch.empty_like(x, memory_format=torch.contiguous_format)
        out.numpy()[...] = x.detach().numpy() @ weight.detach().numpy() * factor
        ctx.save_for_backward(x, weight * factor)
        ctx.factor = factor
        return out, out.sum(0, keepdim=True)

    @staticmethod
    def backward(ctx, grad, grad_of_sum):
        x, scaled = ctx.saved_tensors
        grad = grad + grad_of_sum
        return grad @ scaled.T, x.T @ grad * ctx.factor, None


class Noise(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, python):
        noise = torch.rand_like(x) + (random.random() if python else 0)
        ctx.save_for_backward(noise)
        return x * noise

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], None


class DoubleInPlace(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.mark_dirty(x.mul_(2))
        return x

    @staticmethod
    def backward(ctx, grad):
        return 2 * grad


def raw_matmul(layer, a, b):
    out, sums = Scale.apply(a.float(), layer.shared, layer.factor)
    return out * sums.tanh()


def under_autocast(layer, a, b):
    with torch.autocast(a.device.type, torch.bfloat16):
        return layer.linear(a.float())


HALVE = {dirty: raw_kernels.halving(raw_kernels.through_numpy, dirty) for dirty in (False, True)}
STEPS = {
    "transpose": lambda layer, a, b: a.T if len(a) == N else a.T.contiguous().T,
    "expand": lambda layer, a, b: a[2].expand(a.shape),
    "reshape": lambda layer, a, b: a.reshape(-1).view(-1, N),
    "chunk": lambda layer, a, b: torch.cat(a.chunk(2)[::-1]),
    "detach": lambda layer, a, b: a.detach(),
    "clone": lambda layer, a, b: a.clone(),
    "add": lambda layer, a, b: a + b,
    "mul": lambda layer, a, b: a * b.tanh(),
    "sin": lambda layer, a, b: a.sin(),
    "softmax": lambda layer, a, b: a.softmax(-1),
    "matmul": lambda layer, a, b: a @ (b.T @ b).to(a.dtype).tanh(),
    "linear": lambda layer, a, b: layer.linear(a.float()),
    "shared weight": lambda layer, a, b: a.float() @ layer.shared,
    "attention": lambda layer, a, b: F.scaled_dot_product_attention(*[a.float()[None, None]] * 3)[0, 0],
    "add_": lambda layer, a, b: a.add_(b.clone()),
    "relu_": lambda layer, a, b: a.relu_(),
    "t_": lambda layer, a, b: a.t_() if len(a) == N else a.unsqueeze_(0).squeeze_(0),
    "write through data": lambda layer, a, b: (a.data.mul_(0.5), a)[1],
    "write through view": write_through_view,
    "assign slice": assign_slice,
    "fill in pieces": fill_in_pieces,
    "write with out": write_with_out,
    "write buffer": write_buffer,
    "read buffer": lambda layer, a, b: a + layer.memory[: len(a)],
    "batch norm": lambda layer, a, b: layer.norm(a.float()),
    "dropout": lambda layer, a, b: F.dropout(a, 0.3),
    "native dropout": lambda layer, a, b: torch.native_dropout(a, 0.3, True)[0],
    "own generator": lambda layer, a, b: a * torch.rand(a.shape, generator=layer.generator, device=a.device),
    "rrelu": lambda layer, a, b: F.rrelu(a.float(), training=True),
    "layer norm": lambda layer, a, b: F.layer_norm(a, (N,)),
    "sort": lambda layer, a, b: a.sort(-1)[0],
    "var_mean": lambda layer, a, b: b * torch.var_mean(a, 0)[1].tanh(),
    "index": lambda layer, a, b: a[b.argmax(1) % len(a)],
    "mask": lambda layer, a, b: a + a[b > 0].sin().sum(),
    "bfloat16": lambda layer, a, b: a.bfloat16(),
    "double": lambda layer, a, b: a.double(),
    "bits": lambda layer, a, b: a * (b.detach().float().contiguous().view(torch.int32) & 1),
    "function": lambda layer, a, b: Cube.apply(a),
    "raw matmul": raw_matmul,
    "function that draws": lambda layer, a, b: Noise.apply(a, False),
    "function that draws in Python": lambda layer, a, b: Noise.apply(a, True),
    "function in place": lambda layer, a, b: DoubleInPlace.apply(a),
    "raw write": lambda layer, a, b: HALVE[False](a.float()),
    "raw write, marked": lambda layer, a, b: HALVE[True](a.float()),
    "custom operator": lambda layer, a, b: raw_kernels.noisy_double(a),
    "autocast": under_autocast,
    "number": lambda layer, a, b: a * layer.factor,
    "dropout by the number": lambda layer, a, b: F.dropout(a, layer.factor / 2),
    "branch on the number": lambda layer, a, b: a.sin() if layer.factor else b.cos(),
    "unused": unused,
    "late flag": lambda layer, a, b: F.relu(a * 2, inplace=layer.switch),
    "late training": lambda layer, a, b: F.dropout(a, 0.3, training=layer.switch),
    "late alias": lambda layer, a, b: a.tanh() * (a if layer.switch else b),
    "late view": lambda layer, a, b: (a.T if layer.switch else a).contiguous().view(a.shape).sin(),
    "late dtype": lambda layer, a, b: a.to(torch.float64 if layer.switch else a.dtype).exp2().log1p(),
    "late requires_grad": lambda layer, a, b: a * (b.detach() if layer.switch else b),
    "late frozen weight": lambda layer, a, b: F.linear(
        a.float(), layer.shared.detach() if layer.switch else layer.shared
    ),
    "late write": lambda layer, a, b: (a.mul_(0.5) if layer.switch else a * 0.5).sin(),
    "late size of 1": lambda layer, a, b: a * (b[:1] if layer.switch else b).T.reshape(-1, N).cos(),
    "late order": lambda layer, a, b: torch.cat([a, b] if layer.switch else [b, a]).sin()[: len(a)],
    "late operand": lambda layer, a, b: a.tanh() * (0.5 if layer.switch else b),
}
THROUGH_NUMPY = "raw matmul", "raw write", "raw write, marked", "custom operator"
recent = st.integers(1, 4)


def recipes(device):
    names = [name for name in STEPS if device.type == "cpu" or name not in THROUGH_NUMPY]
    return st.lists(st.tuples(st.sampled_from(names), recent, recent), min_size=1, max_size=12)


HOOKS = {
    "none": lambda module, args, output: None,
    "logs": lambda module, args, output: output.norm().item() and None,
    "scales": lambda module, args, output: output * 0.5,
    "writes": lambda module, args, output: output.mul_(0.5),
    "takes a pointer": lambda module, args, output: output.data_ptr() and None,
    "applies a function": lambda module, args, output: Cube.apply(output),
}
# For each step: the number of rows, the layers' number, the hook on their linears, and their switch.
changes = st.tuples(*map(st.sampled_from, ([N, 4, 9], [0.5, 0.0, 1.0, 0.3], list(HOOKS), [False, True])))
schedules = st.lists(changes, min_size=STEPS_TRAINED, max_size=STEPS_TRAINED)


class RandomLayer(nn.Module):
    def __init__(self, recipe, shared):
        super().__init__()
        self.recipe, self.shared = tuple(recipe), shared
        self.linear, self.norm = nn.Linear(N, N), nn.BatchNorm1d(N)
        self.register_buffer("memory", torch.zeros(2 * N, N))
        self.generator = torch.Generator(shared.device).manual_seed(1)

    def forward(self, x):
        made = [x]
        for name, first, second in self.recipe:
            made.append(STEPS[name](self, made[-min(first, len(made))], made[-min(second, len(made))]))
        return made[-1], made[len(made) // 2]


class RandomPartitioner(Partitioner):
    needs_names = places_saved = True

    def __init__(self, seed):
        self.random = random.Random(seed)

    def place(self, site, name):
        return Placement.SAVE if self.random.random() < 0.3 else Placement.RECOMPUTE

    def keeps_saved(self, site, name):
        return self.random.random() < 0.3


def training(schedule, device):
    remaining = iter(schedule)

    def train(model):
        rows, factor, hook, switch = next(remaining)
        x, loss = torch.randn(rows, N, requires_grad=True, device=device), 0
        hidden = x * 1
        for index, layer in enumerate(model):
            layer.factor, layer.switch = factor, switch
            with layer.linear.register_forward_hook(HOOKS[hook]):
                hidden, side = layer(hidden)
            loss = loss + (side.sum() if index % 2 else 0)
        loss = loss + (hidden * torch.randn(rows, N, device=device)).sum() + x.sum()
        loss.backward(retain_graph=True)
        loss.backward()
        return loss, x.grad

    return train


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_layers_give_the_gradients_of_plain_autograd(seed, device, request):
    @hypothesis.seed(seed)
    @hypothesis.settings(
        max_examples=request.config.getoption("--examples") // SEEDS,
        deadline=None,
        database=None,
        suppress_health_check=list(hypothesis.HealthCheck),
    )
    @hypothesis.example(  # it returns a Function's view of a tensor that is then written to
        layers=[[("raw write" if device.type == "cpu" else "function in place", 1, 1), ("add_", 2, 1)]],
        policy="selective",
        engine="auto",
        kept=None,
        schedule=[(6, 0.5, "none", False)] * STEPS_TRAINED,
    )
    @hypothesis.given(
        layers=st.lists(recipes(device), min_size=1, max_size=3),
        policy=st.sampled_from(["selective", "selective:linear", "full", "uniform:2", "uniform:3", "block:1"]),
        engine=st.sampled_from(["auto", "replay", "rerun"]),
        kept=st.none() | st.integers(0, 2**16),
        schedule=schedules,
    )
    def check(layers, policy, engine, kept, schedule):
        def make():
            shared = nn.Parameter(torch.randn(N, N, device=device) / N)
            return nn.ModuleList(RandomLayer(recipe, shared) for recipe in layers).to(device)

        try:
            plain = toys.trace(make, training(schedule, device), None, STEPS_TRAINED)
        except RuntimeError:  # autograd itself refuses this program
            hypothesis.reject()
        chooser = LayerCall._partitioner if kept is None else lambda self: RandomPartitioner(kept)
        with warnings.catch_warnings(), mock.patch.object(LayerCall, "_partitioner", chooser):
            warnings.simplefilter("ignore", ckpt.RecomputeWarning)
            toys.assert_identical(
                plain, toys.trace(make, training(schedule, device), policy, STEPS_TRAINED, engine=engine)
            )

    check()
