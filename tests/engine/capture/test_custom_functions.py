"""Custom Functions and operators are kept or recomputed one by one, and whatever state they touch moves only once."""

import collections
import dataclasses
import random

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ckpt
from tests import raw_kernels, toys, zoo
from tests.toys import BATCH, TOKENS, WIDTH, Layer, Net, batch, loss_of

INPUT = 4 * BATCH * TOKENS * WIDTH
every_policy = pytest.mark.parametrize("policy", ["selective", "full", "uniform:2"])
LAUNCHES = collections.Counter()


class Swish(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        LAUNCHES["swish"] += 1
        ctx.save_for_backward(x, gate := x.sigmoid())
        return x * gate

    @staticmethod
    def backward(ctx, grad):
        x, gate = ctx.saved_tensors
        return grad * gate * (1 + x * (1 - gate))


class Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, weight):
        LAUNCHES["linear"] += 1
        ctx.save_for_backward(x, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, grad):
        x, weight = ctx.saved_tensors
        return grad @ weight, grad.flatten(0, 1).T @ x.flatten(0, 1)


@torch.library.custom_op("ckpt_tests::linear", mutates_args=())
def linear_operator(x: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
    LAUNCHES["linear"] += 1
    return x @ weight.T


@torch.library.custom_op("ckpt_tests::swish", mutates_args=())
def swish_operator(x: torch.Tensor) -> torch.Tensor:
    LAUNCHES["swish"] += 1
    return F.silu(x)


def save_inputs(ctx, inputs, output):
    ctx.save_for_backward(*inputs)


linear_operator.register_autograd(Linear.backward, setup_context=save_inputs)
swish_operator.register_autograd(
    lambda ctx, grad: torch.ops.aten.silu_backward(grad, *ctx.saved_tensors), setup_context=save_inputs
)
KERNELS = {"functions": (Linear.apply, Swish.apply), "operators": (linear_operator, swish_operator)}


def mlp_of(kernels):
    linear, swish = KERNELS[kernels]

    class Mlp(Layer):
        def forward(self, x):
            return x + linear(swish(linear(self.norm2(x), self.up.weight)), self.down.weight)

    return Mlp


@pytest.mark.parametrize("kernels", KERNELS)
@pytest.mark.parametrize(("policy", "linears", "inputs"), [("selective", 0, 1 + 4), ("full", 1, 1)])
def test_one_that_is_given_a_weight_matrix_counts_as_a_matmul(kernels, policy, linears, inputs):
    toys.assert_same_training(lambda: Net(mlp_of(kernels)), toys.one_step, policy, steps=6)
    model, x = ckpt.apply(Net(mlp_of(kernels)), policy), batch()
    toys.one_step(model)
    loss = loss_of(model(x))
    LAUNCHES.clear()
    assert toys.dispatched(loss.backward) == 0
    assert (LAUNCHES["linear"], LAUNCHES["swish"]) == (3 * linears, 3)  # the last linear is never needed
    assert toys.paths(model) == {"steady"}
    assert toys.first_step(model, lambda model: loss_of(model(x)), x.device)[0] == pytest.approx(
        3 * inputs * INPUT, 0.02
    )


def test_a_plan_keeps_some_of_their_results_and_holds_its_budget(tmp_path):
    model, x = Net(mlp_of("functions"), depth=6), batch(96)

    def step(model):
        return loss_of(model(x))

    plain, full = (ckpt.measure(ckpt.apply(model, policy), step).peak for policy in ("none", "full"))
    budget = full + (plain - full) // 4
    ckpt.plan(ckpt.remove(model), step, budget).save(tmp_path / "plan.json")
    ckpt.apply(model, ckpt.Plan.load(tmp_path / "plan.json"))
    assert ckpt.measure(model, step).peak <= budget
    ckpt.verify(model, step)
    loss = step(model)
    LAUNCHES.clear()
    loss.backward()
    assert LAUNCHES["linear"] < 6
    assert toys.paths(model) == {"steady"}


def test_blooms_gelu_is_recomputed():
    model, step = zoo.build("bloom")
    plain = ckpt.measure(model, step).activations
    for policy, share in (("full", 0.25), ("selective", 0.65)):
        assert ckpt.measure(ckpt.apply(model, policy), step).activations <= share * plain
        toys.assert_steady(model, lambda: step(model).backward())


@dataclasses.dataclass
class Tally:
    calls: int = 0


class Counts(torch.autograd.Function):
    """Its result depends on an object that it also changes."""

    @staticmethod
    def forward(ctx, x, tally):
        out = x * (1 + 0.1 * tally.calls)
        tally.calls += 1
        return out

    @staticmethod
    def backward(ctx, grad):
        return grad, None


class CountsFirst(Counts):
    """It changes the object before it makes any torch call, and so before it can be seen."""

    @staticmethod
    def forward(ctx, x, tally):
        tally.calls += 1
        return x * (1 + 0.1 * tally.calls)


class DrawsInPython(Counts):
    @staticmethod
    def forward(ctx, x, tally):
        return x * (2 if random.random() < 0.05 else 1)


class Averages(Counts):
    @staticmethod
    def forward(ctx, x, mean):
        mean.lerp_(x.mean((0, 1)), 0.5)
        return x - mean


class WritesOverWhatItSaved(torch.autograd.Function):
    """As Liger's kernels do, its backward reuses a saved tensor's memory, through a pointer."""

    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square()

    @staticmethod
    def backward(ctx, grad):
        (x,) = ctx.saved_tensors
        raw_kernels.through_numpy(x)[...] *= 2 * grad.numpy()
        return x.detach()


def with_closure(layer, h):
    class Closes(Counts):
        @staticmethod
        def forward(ctx, x, tally):
            layer.mean.data.lerp_(x.mean((0, 1)), 0.5)
            return x - layer.mean

    return Closes.apply(h, None)


class Applies(Counts):
    @staticmethod
    def forward(ctx, x, function):
        return function(x)


class Inverts(Counts):
    @staticmethod
    def forward(ctx, x, temperature):
        temperature = 1 / temperature
        return x * temperature


def with_callables(layer, h):
    for factor in (1.0, layer.calls):
        h = Applies.apply(h, lambda x: x * factor).sin()  # noqa: B023
    return h


def test_a_function_that_rebinds_a_parameter_is_exact_where_only_its_own_frame_shows_it(monkeypatch):
    class Annealed(Layer):
        temperature = 0.5

        def act(self, h):
            self.temperature += 0.5
            return F.gelu(Inverts.apply(h, self.temperature))

    monkeypatch.setattr(ckpt.compat.frames, "FUNCTION_APPLY", None)
    toys.assert_same_training(lambda: Net(Annealed), toys.one_step, "full")


STATEFUL = {
    "the closure of a function among its arguments": with_callables,
    "an object among its arguments": lambda layer, h: Counts.apply(h, layer.tally),
    "the same before it is seen": lambda layer, h: CountsFirst.apply(h, layer.tally),
    "Python's generator": lambda layer, h: DrawsInPython.apply(h, None),
    "a buffer among its arguments": lambda layer, h: Averages.apply(h, layer.mean),
    "a buffer in its closure": with_closure,
    "its backward": lambda layer, h: (2 * h).sin() + WritesOverWhatItSaved.apply(h),
}


@every_policy
@pytest.mark.parametrize("starts_at", [1, 4])
@pytest.mark.parametrize("case", STATEFUL)
def test_state_moves_once_even_if_the_function_is_first_met_late(case, starts_at, policy):
    class Stateful(Layer):
        def __init__(self):
            super().__init__()
            self.tally, self.calls = Tally(), 0
            self.register_buffer("mean", torch.zeros(4 * WIDTH))

        def act(self, h):
            self.calls += 1
            return F.gelu(STATEFUL[case](self, h) if self.calls >= starts_at else h)

    def program(model):
        toys.one_step(model)
        return [layer.tally.calls for layer in model.layers]

    toys.assert_same_training(lambda: Net(Stateful), program, policy, steps=7)


def test_a_function_that_is_first_met_late_costs_one_layer_its_saving_once():
    class Late(Layer):
        calls = 0

        def act(self, h):
            self.calls += 1
            return Swish.apply(h) if self.calls >= 3 else F.silu(h)

    model, kept = ckpt.apply(Net(Late), "full"), []
    for _ in range(5):
        toys.one_step(model)
        kept.append([layer.kept // INPUT for layer in ckpt.status(model).layers])
    assert kept[2][0] > 1
    assert [kept[1], kept[2][1:], kept[3], kept[4]] == [[1, 1, 1], [1, 1], [1, 1, 1], [1, 1, 1]]
    assert toys.paths(model) == {"steady"}


def test_a_function_whose_result_needs_no_gradient_is_recomputed_too():
    class Frozen(Layer):
        def forward(self, x):
            return x + self.down(Swish.apply(self.up(x)))

    def make():
        model = Net(Frozen, depth=2).requires_grad_(False)
        model.layers[0].down.requires_grad_(True)
        return model

    toys.assert_same_training(make, toys.one_step, "full")
    model = ckpt.apply(make(), "full", engine="replay")
    for _ in range(2):
        toys.one_step(model)
    assert ckpt.status(model).layers[0].kept == INPUT


def test_a_custom_operator_sees_a_constant_that_changes_between_steps():
    library, factor = torch.library.Library("ckpt_tests", "FRAGMENT"), [1.0]
    library.define("scaled(Tensor x) -> Tensor")
    library.impl("scaled", lambda x: x * factor[0], "CompositeImplicitAutograd")

    class Scaled(Layer):
        def act(self, h):
            return F.gelu(torch.ops.ckpt_tests.scaled(h))

    def program(model):
        model.steps = getattr(model, "steps", 0) + 1
        factor[0] = 1.0 if model.steps < 6 else 0.5
        toys.one_step(model)

    toys.assert_same_training(lambda: Net(Scaled), program, "full", steps=7)


def test_is_recomputing_is_true_while_a_function_is_applied_again():
    seen = []

    class Asks(Swish):
        @staticmethod
        def forward(ctx, x):
            seen.append(ckpt.is_recomputing())
            return Swish.forward(ctx, x)

    class Asking(nn.Linear):
        def forward(self, x):
            return Asks.apply(super().forward(x))

    layer = ckpt.wrap(Asking(4, 4), "full")
    for _ in range(2):
        seen.clear()
        layer(torch.ones(2, 4)).sum().backward()
    assert seen == [False, True]
