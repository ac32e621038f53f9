"""A small transformer to vary, and the means to compare a program with and without a policy."""

import functools
import random
import sys

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import ckpt
from ckpt.memory.meter import Meter

WIDTH, TOKENS, BATCH = 32, 24, 4
long = functools.partial(pytest.param, marks=pytest.mark.long)


class Layer(nn.Module):
    """Subclasses change `act`, the middle of the MLP, or `forward`."""

    def __init__(self):
        super().__init__()
        self.norm1, self.norm2 = nn.LayerNorm(WIDTH), nn.LayerNorm(WIDTH)
        self.qkv, self.proj = nn.Linear(WIDTH, 3 * WIDTH), nn.Linear(WIDTH, WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def attend(self, x, mask=None):
        q, k, v = self.qkv(self.norm1(x)).unflatten(-1, (3, 4, -1)).movedim(-3, 0).transpose(-2, -3)
        context = F.scaled_dot_product_attention(q, k, v, mask).transpose(-2, -3).flatten(-2)
        return F.dropout(self.proj(context), 0.1, self.training)

    def act(self, h):
        return F.gelu(h)

    def mlp(self, x):
        return F.dropout(self.down(self.act(self.up(self.norm2(x)))), 0.1, self.training)

    def forward(self, x, mask=None):
        x = x + self.attend(x, mask)
        return x + self.mlp(x)


class Net(nn.Module):
    def __init__(self, layer=Layer, depth=3):
        super().__init__()
        self.embed = nn.Linear(WIDTH, WIDTH)
        self.layers = nn.ModuleList(layer() for _ in range(depth))

    def forward(self, x, **kwargs):
        x = self.embed(x)
        for layer in self.layers:
            x = layer(x, **kwargs)
        return x


def batch(tokens=TOKENS, device="cpu"):
    return torch.randn(BATCH, tokens, WIDTH, device=device)


def loss_of(output):
    """It saves next to nothing, and gives each channel another gradient."""
    weights = torch.linspace(-1, 2, output.shape[-1], device=output.device)
    return (output.float() * weights).mean()


def one_step(model):
    loss = loss_of(model(batch(device=next(model.parameters()).device)))
    loss.backward()
    return loss


def seed(number=0):
    torch.manual_seed(number)
    random.seed(number)
    np.random.seed(number)


def trace(make, program, policy, steps=3, **options):
    """All that can be seen of `steps` runs of `program(model)`, each followed by an SGD step."""
    seed()
    model = make()
    if policy is not None:
        ckpt.apply(model, policy, **options)
    seen = {}
    for step in range(steps):
        state = {"result": program(model), "generator": torch.get_rng_state(), "python": random.random()}
        if next(model.parameters()).is_cuda:
            state["cuda generator"] = torch.cuda.get_rng_state()
        state |= {f"{name}.grad": p.grad for name, p in model.named_parameters()} | dict(model.named_buffers())
        for path, module in model.named_modules():
            for name, value in vars(module).items():
                if isinstance(value, torch.Generator):
                    state[f"{path}.{name}"] = value.get_state()
                elif not name.startswith("_") and isinstance(value, int | float | list | torch.Tensor):
                    state[f"{path}.{name}"] = value
        seen |= {f"step {step}: {name}": _frozen(value) for name, value in state.items()}
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter -= 0.05 * parameter.grad
        model.zero_grad()
    return seen


def _frozen(value):
    if isinstance(value, list | tuple):
        return [_frozen(item) for item in value]
    return value.detach().clone() if isinstance(value, torch.Tensor) else value


def same(one, other):
    if isinstance(one, list):
        return len(one) == len(other) and all(map(same, one, other))
    if isinstance(one, torch.Tensor):
        alike = isinstance(other, torch.Tensor) and (one.dtype, one.shape) == (other.dtype, other.shape)
        return alike and bool(((one == other) | (one.isnan() & other.isnan())).all())
    return one == other


def assert_identical(plain, checkpointed):
    assert plain.keys() == checkpointed.keys()
    assert [name for name in plain if not same(plain[name], checkpointed[name])] == []


def assert_same_training(make, program, policy, steps=3, **options):
    assert_identical(trace(make, program, None, steps), trace(make, program, policy, steps, **options))


def kept_ratio(make, step, policy, **options):
    """Activations under the policy, as a share of those with none."""
    seed()
    model = make()
    plain = ckpt.measure(model, step).activations
    return ckpt.measure(ckpt.apply(model, policy, **options), step).activations / plain


def first_step(model, step, device):
    """What the very next step keeps, and its peak, above what was allocated before it."""
    meter = Meter(device)
    with meter as mark:
        loss = step(model)
        mark("forward")
        loss.backward()
        mark("backward")
    model.zero_grad()
    return meter.readings["forward"].allocated, max(reading.peak for reading in meter.readings.values())


def largest_scratch(model, step):
    """The most that one matmul or attention of a step allocates for itself on this CPU."""
    meter, calls = Meter(torch.device("cpu")), []

    class Marking(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if not (op.name().endswith("mm") or "attention" in op.name()):
                return op(*args, **kwargs or {})
            calls.append(str(len(calls)))
            mark("before")
            result = op(*args, **kwargs or {})
            mark(calls[-1])
            return result

    with meter as mark, Marking():
        step(model).backward()
    model.zero_grad()
    return max(meter.readings[call].peak - meter.readings[call].allocated for call in calls)


class Operators(TorchDispatchMode):
    """Lists the operators that run, as a user's own watcher would."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.calls.append(op.overloadpacket.__name__)
        return op(*args, **(kwargs or {}))

    def count(self, *names):
        return sum(name in names for name in self.calls)


def operators_of(model, step):
    with Operators() as seen:
        step(model).backward()
    model.zero_grad()
    return seen


def dispatched(action):
    """How many operators go through a dispatch mode during `action`, as Python's own profiler sees it."""
    count = [0]

    def note(frame, event, argument):
        count[0] += event == "call" and frame.f_code.co_name == "__torch_dispatch__"

    sys.setprofile(note)
    try:
        action()
    finally:
        sys.setprofile(None)
    return count[0]


def paths(model):
    return {layer.path for layer in ckpt.status(model).layers}


def assert_steady(model, action):
    """Both the status and the profiler say so."""
    assert dispatched(action) == 0
    assert paths(model) == {"steady"}, ckpt.status(model)


def sampled(cases, every):
    """For `parametrize`: each so many of the cases always run, and the others under --long."""
    rows = [case if isinstance(case, tuple) else (case,) for case in cases]
    return [(pytest.param if number % every == 0 else long)(*row) for number, row in enumerate(rows)]
