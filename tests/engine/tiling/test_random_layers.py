"""Random layers under `+tile`, and random heads under the chunked loss, against plain autograd.

They slice, join, reduce and reshape along the tokens, at sizes that coincide with the width. All is in float64, so any
difference beyond the last few digits is a fault. The only error allowed is that of asking too late for a gradient.
"""

import copy
import random
import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ckpt
from tests.tiles import small_tiles  # noqa: F401 (a fixture)

pytestmark = pytest.mark.usefixtures("small_tiles")
SEEDS, WIDTH, STEPS_TRAINED = 10, 16, 3
SHAPES = [(1, 16), (2, 16), (16, 16), (16, 3), (3, 8), (1, 33), (2, 24), (4, 5), (8, 8), (3, 32)]  # batch, tokens


class Late(torch.autograd.Function):
    """It treats each token alone at first. Later it mixes them, and adds to its weight's gradient."""

    @staticmethod
    def forward(ctx, x, weight, calls, is_late):
        calls += 1
        ctx.save_for_backward(x, weight)
        ctx.is_late = is_late[0]
        return (x - x.mean(1, keepdim=True) if ctx.is_late else x) * weight

    @staticmethod
    def backward(ctx, gradient):
        x, weight = ctx.saved_tensors
        for_weight = (gradient * x).sum((0, 1)) + 0.01 * weight * ctx.is_late
        return (gradient / (1 + gradient.norm()) if ctx.is_late else gradient) * weight, for_weight, None, None


@ckpt.token_wise(inputs=2)
class Gate(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, gate, weight):
        ctx.save_for_backward(x, gate, weight)
        return x * gate.tanh() * weight

    @staticmethod
    def backward(ctx, gradient):
        x, gate, weight = ctx.saved_tensors
        scaled = gradient * weight
        return scaled * gate.tanh(), scaled * x / gate.cosh() ** 2, (gradient * x * gate.tanh()).flatten(0, -2).sum(0)


class Reverse(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x.view_as(x)

    @staticmethod
    def backward(ctx, gradient):
        return -gradient.flip(1)


def asking(request):
    def step(layer, a, b, n):
        if a.requires_grad:
            request(layer, a)
        return b

    return step


def assign(layer, a, b, n):
    a = a * 1
    a[:, :n] = b[:, -n:]
    return a


def inner_gradient(layer, a, b, n):
    if not a.requires_grad:
        return b
    return b + torch.autograd.grad((a.sin() * b).mean(-1).cumsum(1).sum(), a, retain_graph=True)[0]


def prehook(layer, a, b, n):
    """Not where the plain run has a view. Its node is another after each write, and may be that of several tensors."""
    if a.grad_fn is not None and not layer.were_views.setdefault(layer.place, a._is_view()):
        a.grad_fn.register_prehook(lambda all: tuple(g if g is None else 2 * g for g in all))
    return b


def heads(x):
    return x.unflatten(-1, (4, 4)).transpose(1, 2)


def attention(a, b, **options):
    return F.scaled_dot_product_attention(heads(a), heads(b), heads(b), **options).transpose(1, 2).flatten(2)


# Each takes two tensors of shape [batch, tokens, WIDTH] and a number, and gives a third.
STEPS = {
    "linear": lambda layer, a, b, n: layer.linear(a),
    "mlp": lambda layer, a, b, n: layer.down(F.gelu(layer.up(a))),
    "gated": lambda layer, a, b, n: F.glu(layer.up(a)),
    "matmul": lambda layer, a, b, n: a @ layer.linear.weight,
    "computed weight": lambda layer, a, b, n: F.linear(a, layer.linear.weight.tanh() * 2),
    "weight from tokens": lambda layer, a, b, n: a @ (b.mT @ b).tanh(),
    "scores": lambda layer, a, b, n: (a @ b.mT).softmax(-1) @ b,
    "addmm": lambda layer, a, b, n: torch.addmm(b.flatten(0, 1), a.flatten(0, 1), layer.linear.weight).view(a.shape),
    "einsum": lambda layer, a, b, n: torch.einsum("...i,ji->...j", a, layer.linear.weight),
    "einsum over tokens": lambda layer, a, b, n: a * torch.einsum("bsi,bsi->bi", a, b)[:, None].tanh(),
    "add": lambda layer, a, b, n: a + b,
    "mul": lambda layer, a, b, n: a * b.tanh(),
    "sin": lambda layer, a, b, n: a.sin(),
    "where": lambda layer, a, b, n: torch.where(b > 0.1234, a, 0.5 * a),
    "positions": lambda layer, a, b, n: a * layer.table[: a.shape[1]],
    "a column of positions": lambda layer, a, b, n: a + layer.table[: a.shape[1], :1],
    "a row of the table": lambda layer, a, b, n: a + layer.table[n],
    "layer norm": lambda layer, a, b, n: layer.norm(a),
    "norm over tokens": lambda layer, a, b, n: F.layer_norm(a, a.shape[1:]),
    "softmax": lambda layer, a, b, n: a.softmax(n % 3),
    "normalize": lambda layer, a, b, n: F.normalize(a + 2, dim=n % 3 - 3),
    "cumsum": lambda layer, a, b, n: a.cumsum(n % 3) / 4,
    "mean": lambda layer, a, b, n: a - b.mean(n % 3, keepdim=True),
    "sum": lambda layer, a, b, n: a * b.sum(n % 3).unsqueeze(n % 3).tanh(),
    "mean of two": lambda layer, a, b, n: a - b.mean((0, n % 2 + 1), True),
    "mean of all": lambda layer, a, b, n: a - b.mean(),
    "mean of the first": lambda layer, a, b, n: a + (part := b[:, :n]).sum(1, True) / part.shape[1],
    "mean of the last": lambda layer, a, b, n: a + (part := b[:, -n:]).sum(1, True) / part.shape[1],
    "first token": lambda layer, a, b, n: a + b[:, 0][:, None],
    "first sequence": lambda layer, a, b, n: a + b[0],
    "two ranges": lambda layer, a, b, n: torch.cat([layer.linear(a[:, :n]), b[:, n:].sin()], 1),
    "two ranges of the width": lambda layer, a, b, n: torch.cat([a[..., n:], -b[..., :n]], -1),
    "split": lambda layer, a, b, n: torch.cat(a.split(n, 1)[::-1], 1),
    "chunk": lambda layer, a, b, n: torch.cat(a.chunk(2, n % 3)[::-1], n % 3),
    "narrow": lambda layer, a, b, n: a.narrow(1, 0, a.shape[1]),
    "shift": lambda layer, a, b, n: F.pad(a, (0, 0, 1, 0))[:, :-1],
    "stack": lambda layer, a, b, n: torch.stack([a, b], n % 4).sin().sum(n % 4),
    "unbind": lambda layer, a, b, n: torch.stack(a.unbind(n % 3)[::-1], n % 3),
    "flat": lambda layer, a, b, n: a.reshape(-1, WIDTH).softmax(n % 2).view(a.shape),
    "flat, by tokens first": lambda layer, a, b, n: (
        a.transpose(0, 1).flatten(0, 1).sin().unflatten(0, (-1, len(a))).transpose(0, 1)
    ),
    "swapped sizes": lambda layer, a, b, n: a.reshape(len(a), WIDTH, -1).softmax(-1).reshape(a.shape),
    "swapped batch": lambda layer, a, b, n: a.reshape(-1, len(a), WIDTH).cumsum(n % 2).reshape(a.shape) / 4,
    "transposed": lambda layer, a, b, n: a.mT if a.shape[1] == WIDTH else a.mT.contiguous().mT,
    "permuted": lambda layer, a, b, n: a.transpose(0, 1) if len(a) == a.shape[1] else a.permute(2, 0, 1).movedim(0, 2),
    "expanded": lambda layer, a, b, n: a[..., :1].expand(a.shape),
    "attention": lambda layer, a, b, n: attention(a, b, is_causal=True),
    "attention with dropout": lambda layer, a, b, n: attention(a, b, dropout_p=0.25),
    "dropout": lambda layer, a, b, n: F.dropout(a, 0.3),
    "dropout in place": lambda layer, a, b, n: F.dropout(a * 1, 0.3, inplace=True),
    "noise": lambda layer, a, b, n: a + torch.rand_like(a),
    "in place": lambda layer, a, b, n: (a * 2).add_(b).sigmoid_(),
    "write": lambda layer, a, b, n: a.mul_(0.5),
    "assign": assign,
    "write to a buffer": lambda layer, a, b, n: (layer.table.data.mul_(1), layer.count.add_(1), a + layer.count)[2],
    "detach": lambda layer, a, b, n: a.detach() + b,
    "no gradient": lambda layer, a, b, n: b * torch.no_grad()(torch.cos)(a),
    "late Function": lambda layer, a, b, n: Late.apply(a, layer.norm.weight, layer.calls, layer.is_late),
    "declared Function": lambda layer, a, b, n: Gate.apply(a, b, layer.norm.weight),
    "Function that returns a view": lambda layer, a, b, n: Reverse.apply(a),
    "late branch": lambda layer, a, b, n: a.cumsum(1).sin() if layer.is_late[0] else a.sin(),
    "hook": asking(lambda layer, a: a.register_hook(lambda gradient: gradient.roll(1, 1) * 2)),
    "retain_grad": asking(lambda layer, a: (a.retain_grad(), layer.retained.append(a))),
    "prehook": prehook,
    "kept": asking(lambda layer, a: layer.kept.append(a)),
    "autograd.grad": inner_gradient,
}
OF_LOGITS = {
    "scale": lambda layer, a, b, n: a * (n / 8),
    "cap": lambda layer, a, b, n: (a / n).tanh() * n,
    "bias": lambda layer, a, b, n: a + layer.norm.weight,
    "scale in place": lambda layer, a, b, n: a.mul_(0.5),
    "write to the bias": lambda layer, a, b, n: (layer.linear.bias.data.add_(layer.table[0]), a)[1],
}
OF_LOGITS |= {name: STEPS[name] for name in ("add", "hook", "retain_grad", "prehook", "kept", "positions")}
FOR_HEADS = {name: step for name, step in STEPS.items() if "Function" not in name}


class RandomLayer(nn.Module):
    def __init__(self, recipe):
        super().__init__()
        self.recipe, self.were_views = recipe, {}
        self.linear, self.norm = nn.Linear(WIDTH, WIDTH), nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 2 * WIDTH), nn.Linear(2 * WIDTH, WIDTH)
        self.register_buffer("table", torch.randn(40, WIDTH))
        self.register_buffer("count", torch.zeros(()))
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        made = [self.linear(x)] if self.recipe[0] == "head" else [x * 1]
        for name, first, second, n in self.recipe[1:]:
            self.place = self.step, len(made)
            made.append((STEPS | OF_LOGITS)[name](self, made[-first], made[-second], n))
            if self.recipe[0] == "layer":  # a later dropout's mask, or a view, depends on it
                self.strides += [step for size, step in zip(made[-1].shape, made[-1].stride(), strict=True) if size > 1]
        return made[-1]


def recipe_for(chance, kind, names):
    reach = [1, 1, 1, 2, 3]
    steps = range(1, chance.randint(2, 5 if kind == "head" else 10))
    picks = [(chance.choice(names), *(min(chance.choice(reach), at) for _ in "ab")) for at in steps]
    return kind, *((*pick, chance.choice([1, 2, 3, 4, 5, 8, 16, 20])) for pick in picks)


def train(model, shapes, device, chunks):
    *layers, head = model
    seen = []
    for step, shape in enumerate(shapes):
        for layer in model:
            layer.step, layer.is_late, layer.retained, layer.kept, layer.strides = step, [step > 0], [], [], []
        torch.manual_seed(step)
        hidden = x = torch.randn(*shape, WIDTH, dtype=torch.float64, device=device, requires_grad=True)
        labels = torch.randint(WIDTH, shape, device=device)
        for layer in layers:
            hidden = layer(hidden)
        if chunks:
            loss = ckpt.chunked_cross_entropy(hidden, head, labels)
        else:
            loss = F.cross_entropy(head(hidden).float().flatten(0, 1), labels.flatten())
        seen += [torch.tensor(layer.strides, dtype=torch.float64) for layer in layers]
        kept = [tensor for layer in model for tensor in layer.kept[:step]]
        asked = torch.autograd.grad(loss, kept, retain_graph=True, materialize_grads=True) if kept else ()
        (loss + 0 * x.sum()).backward()
        retained = [tensor.grad for layer in model for tensor in layer.retained]
        seen += [loss, x.grad, *asked, *retained, torch.rand((), device=device)]
        seen += [*(weight.grad for weight in model.parameters()), *(buffer.clone() for buffer in model.buffers())]
        model.zero_grad()
    return seen


def differs(one, other):
    """A gradient that is None on one side may be zeros on the other. The loss itself is in float32."""
    if one is None or other is None:
        return any(item is not None and bool(item.abs().max() > 1e-6) for item in (one, other))
    return not (one - other).norm() <= 1e-4 * one.norm() + 1e-6


def outcome(number, device):
    chance = random.Random(number)
    recipes = [recipe_for(chance, "layer", [*STEPS]) for _ in range(chance.randint(1, 2))]
    recipes.append(recipe_for(chance, "head", [*OF_LOGITS] if chance.random() < 0.7 else [*FOR_HEADS]))
    policy = chance.choice(["full", "full", "selective", "uniform:2"]) + chance.choice(["+tile", "+tile+offload"])
    engine, shapes = chance.choice(["auto", "auto", "rerun"]), chance.choices(SHAPES, k=STEPS_TRAINED)
    torch.manual_seed(number)
    plain = nn.ModuleList(map(RandomLayer, recipes)).to(device, torch.float64)
    model = copy.deepcopy(plain)
    try:
        expected = train(plain, shapes, device, chunks=False)
    except (RuntimeError, IndexError):  # torch itself refuses this program
        return "refused"
    if not all(item is None or bool(item.abs().max() < 1e4) for item in expected):  # rounding would grow with it
        return "refused"
    for layer, first in zip(model, plain, strict=True):
        layer.were_views = first.were_views
    case = f"number {number}: {policy}, {engine}, {shapes}, {recipes}"
    try:
        with warnings.catch_warnings(action="ignore", category=ckpt.RecomputeWarning):
            ckpt.apply(model, policy, layers=list(model[:-1]), engine=engine)
            found = train(model, shapes, device, chunks=True)
    except Exception as error:
        assert isinstance(error, ckpt.RecomputeError) and "as soon as it is made" in str(error), case
        return "too late"
    assert not any(map(differs, expected, found)), case
    return "tiled" if any(layer.tiles for layer in ckpt.status(model).layers) else "whole"


@pytest.mark.parametrize("seed", range(SEEDS))
def test_random_layers_and_heads_give_the_gradients_of_plain_autograd(seed, device, request, record_property):
    wanted, outcomes = request.config.getoption("--examples") // SEEDS, []
    for number in range(seed, 100 * SEEDS * wanted, SEEDS):
        if (result := outcome(number, device)) != "refused":
            outcomes.append(result)
        if len(outcomes) == wanted:
            break
    record_property("outcomes", {name: outcomes.count(name) for name in set(outcomes)})
    assert outcomes.count("tiled") >= wanted // 5


@pytest.mark.parametrize("number", [1144, 1883, 2106])
def test_a_function_that_only_views_may_be_given_the_result_of_an_untried_one(number):
    assert outcome(number, torch.device("cpu")) == "tiled"


@pytest.mark.parametrize("number", [403, 676, 962])
def test_a_rerun_finds_the_same_tensors_held_after_a_function_that_ends_the_layer(number):
    assert outcome(number, torch.device("cpu")) == "tiled"
