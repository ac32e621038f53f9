"""A steady layer is exact whatever it starts to do on a late step, and is steady again afterwards."""

import contextlib

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ckpt
from tests import toys
from tests.toys import Layer, Net, batch, loss_of

CHANGES_AT = 4  # the call; by the third, the layer is steady
every_policy = pytest.mark.parametrize("policy", ["selective", "full", "uniform:2"])


class RawClamp(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        x.detach().numpy().clip(-0.1, 0.1, out=x.detach().numpy())
        return x.view_as(x)

    @staticmethod
    def backward(ctx, grad):
        return grad


class SavesOnly(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.save_for_backward(x)
        return y

    @staticmethod
    def backward(ctx, grad):
        return grad * ctx.saved_tensors[0], grad


def write_through_data(layer, h, g):
    h.data.mul_(2)
    return g


def write_through_numpy(layer, h, g):
    h.detach().numpy()[0] = 0
    return g


def under(context):
    def change(layer, h, g):
        with context():
            return layer.usual(h, g)

    return change


def swap_a_weight(layer, h, g):
    layer.down.weight = nn.Parameter(layer.up.weight.detach().T.contiguous())
    return g * 0.5


def assign_data(layer, h, g):
    h.data = h.data.clamp(-0.1, 0.1)
    return g


def log_and_write(layer, h, g):
    with torch.inference_mode():
        h.norm()
    return layer.usual(h, g).mul_(2)


def failing_at_first(layer, h, g):
    with contextlib.suppress(RuntimeError):
        return g * h[..., :3]
    return g * 0.5


# Each takes the place of `Changing.usual`, with the input of the GELU and its output.
CHANGES = {
    "another number": lambda layer, h, g: g * 0.25,
    "another operand": lambda layer, h, g: h * 0.5,
    "another function": lambda layer, h, g: g.tanh(),
    "more functions": lambda layer, h, g: layer.usual(h, g).sin(),
    "fewer functions": lambda layer, h, g: g,
    "a write": lambda layer, h, g: g.mul_(0.5),
    "a write through data": write_through_data,
    "a write through numpy": write_through_numpy,
    "other data": assign_data,
    "inference mode": log_and_write,
    "a transform": lambda layer, h, g: g + torch.func.jvp(torch.sin, (g.detach(),), (g.detach(),))[1],
    "a raw kernel": lambda layer, h, g: g + RawClamp.apply(h),
    "a function that only saves": lambda layer, h, g: SavesOnly.apply(h, g),
    "a backward": lambda layer, h, g: g + torch.autograd.grad(g.sum(), h, retain_graph=True)[0],
    "no gradient": lambda layer, h, g: g + under(torch.no_grad)(layer, h, g),
    "autocast": under(lambda: torch.autocast("cpu", torch.bfloat16)),
    "a mode": lambda layer, h, g: under(toys.Operators)(layer, h, g),
    "an error that it catches": failing_at_first,
    "a frozen weight": lambda layer, h, g: (layer.down.requires_grad_(False), layer.usual(h, g))[1],
    "another weight": swap_a_weight,
}


def changing(change, calls=(CHANGES_AT,)):
    class Changing(Layer):
        calls = 0

        def usual(self, h, g):
            return g * 0.5

        def act(self, h):
            self.calls += 1
            g = F.gelu(h)
            return change(self, h, g) if self.calls in calls else self.usual(h, g)

    return lambda: Net(Changing)


@every_policy
@pytest.mark.parametrize("change", CHANGES)
def test_a_layer_that_does_something_else_once_trains_the_same_and_is_steady_again(change, policy):
    make = changing(CHANGES[change])
    toys.assert_same_training(make, toys.one_step, policy, steps=CHANGES_AT + 2)
    model = ckpt.apply(make(), policy)
    for _ in range(CHANGES_AT + 1):
        toys.one_step(model)
    assert toys.dispatched(lambda: toys.one_step(model)) == 0
    toys.assert_steady(model, lambda: toys.one_step(model))


BOUNDS = [torch.tensor([bound]) for bound in range(9)]
STEADY = {
    "a split at other places": lambda layer, h: h * h.tensor_split(layer.bounds, 1)[1].mean(1, True),
    "a function with and without inplace": lambda layer, h: F.silu(F.silu(h) * 2, inplace=True),
    "a probability in a tensor, at first 0": lambda layer, h: F.dropout(h, torch.tensor(0.1 * (layer.calls - 1))).sin(),
    "an empty cache": lambda layer, h: F.gelu(torch.cat([h[:, :0].clone(), h], 1)),
    "a reshape in place": lambda layer, h: F.gelu(h.unsqueeze_(0)).squeeze(0),
}


@pytest.mark.parametrize("policy", ["selective", "full"])
@pytest.mark.parametrize("case", STEADY)
def test_calls_that_differ_by_flags_or_values_are_exact_and_steady(case, policy):
    class Steady(Layer):
        calls = 0

        def act(self, h):
            self.calls += 1
            self.bounds = BOUNDS[self.calls]
            return STEADY[case](self, h)

    toys.assert_same_training(lambda: Net(Steady), toys.one_step, policy, steps=6)
    model = ckpt.apply(Net(Steady), policy)
    for _ in range(3):
        toys.one_step(model)
    toys.assert_steady(model, lambda: toys.one_step(model))


@pytest.mark.parametrize("change", ["another number", "another function", "more functions", "a write", "autocast"])
def test_other_calls_on_a_late_step_cost_no_memory(change):
    model, x = ckpt.apply(changing(CHANGES[change])(), "full"), batch()
    kept = [toys.first_step(model, lambda model: loss_of(model(x)), x.device)[0] for _ in range(6)]
    assert kept == pytest.approx([3 * x.nbytes] * 6, abs=1024)


@every_policy
def test_a_weight_updated_inside_an_autocast_block_keeps_its_stale_cast_as_in_plain_training(policy):
    def program(model):
        with torch.autocast("cpu"):
            for _ in range(2):
                loss_of(model(batch())).backward()
                with torch.no_grad():
                    for weight in model.layers.parameters():
                        weight.mul_(0.9)

    toys.assert_same_training(Net, program, policy)


@every_policy
def test_a_gradient_inside_the_layer_with_dropout_that_starts_late_is_exact(policy):
    def change(layer, h, g):
        return g + torch.autograd.grad(F.dropout(g, 0.3).sin().sum(), h, create_graph=True)[0]

    toys.assert_same_training(changing(change, calls=range(CHANGES_AT, 9)), toys.one_step, policy, steps=6)


@pytest.mark.parametrize("policy", ["selective", "full"])
def test_a_gradient_through_a_matmul_inside_the_layer_is_exact_when_a_rerun_is_asked_for(policy):
    class Forces(toys.Layer):
        def mlp(self, x):
            energy = super().mlp(x)
            return energy + torch.autograd.grad(energy.sum(), x, create_graph=True)[0]

    toys.assert_same_training(lambda: toys.Net(Forces), toys.one_step, policy, engine="rerun")


@pytest.mark.parametrize("policy", ["selective", "full"])
@pytest.mark.parametrize("source", ["the input", "an attribute"])
@pytest.mark.parametrize("is_written_next", [False, True])
def test_a_rerun_is_exact_when_a_new_function_might_have_written_to_its_source(source, is_written_next, policy):
    class Sine(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            ctx.save_for_backward(x.cos())
            return x.sin()

        @staticmethod
        def backward(ctx, grad):
            return grad * ctx.saved_tensors[0]

    class Late(toys.Layer):
        def forward(self, x):
            given = x if source == "the input" else self._scale
            sine = Sine.apply(given) if self.steps == 3 else given.clone().sin()
            if self.steps == 3 and is_written_next:
                given.mul_(2)
            return super().forward(x + sine)

    def program(model):
        for layer in model.layers:
            layer.steps, layer._scale = getattr(layer, "steps", 0) + 1, layer.norm1.weight * 2
        loss = toys.loss_of(model(toys.batch()))
        loss.backward(retain_graph=True)
        loss.backward()

    toys.assert_same_training(lambda: toys.Net(Late), program, policy, steps=4, engine="rerun")


@every_policy
def test_a_subclass_view_of_either_of_two_tensors_is_exact(policy):
    def change(layer, h, g):
        return (h if layer.calls % 2 else g).as_subclass(torch.Tensor).sin()

    toys.assert_same_training(changing(change, calls=range(9)), toys.one_step, policy, steps=6)


def scripted():
    gate = torch.jit.CompilationUnit("def gate(h):\n    return h * torch.sigmoid(h)\n").gate
    return lambda layer, h, g: gate(g)


@every_policy
def test_torchscript_is_recorded_by_its_operators_and_still_saves(policy):
    make, x = changing(scripted(), calls=range(3, 7)), batch()
    with torch.jit.optimized_execution(False):
        toys.assert_same_training(make, toys.one_step, policy, steps=8)
        model = ckpt.apply(make(), policy)
        kept = [toys.first_step(model, lambda model: loss_of(model(x)), x.device)[0] for _ in range(6)]
    assert toys.paths(model) == {"operators"}
    assert "TorchScript" in ckpt.status(model).layers[0].why
    assert kept[3:] == pytest.approx([kept[0]] * 3, abs=1024)
