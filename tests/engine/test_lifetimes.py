"""Memory holds still with the garbage collector off."""

import gc
import subprocess
import sys
import tracemalloc
import weakref
from pathlib import Path

import pytest
import torch

import ckpt
from ckpt.engine.graph import checksums
from ckpt.engine.partition import cut
from ckpt.memory.meter import Meter
from tests import raw_kernels, situations, toys
from tests.toys import Net, batch, loss_of

pytestmark = pytest.mark.usefixtures("no_collector")
SETTINGS = [(policy, engine) for policy in ("selective", "full", "uniform:2") for engine in ("auto", "rerun")]
every_setting = pytest.mark.parametrize(("policy", "engine"), SETTINGS)
RUNS = 3


def left_by(action, device):
    """Bytes still allocated after each of three runs: a first call of a layer, and two steady ones."""
    meter = Meter(device)
    with meter as mark:
        for run in range(RUNS):
            action()
            mark(str(run))
    return [reading.allocated for reading in meter.readings.values()]


def warmed_up(layer, policy, engine, device):
    model = Net(layer).to(device)
    toys.one_step(model)  # lets CUDA's libraries take their workspaces
    model.zero_grad()
    return ckpt.apply(model, policy, engine=engine)


@every_setting
def test_nothing_outlives_a_step(policy, engine, device):
    model = warmed_up(toys.Layer, policy, engine, device)
    assert left_by(lambda: (toys.one_step(model), model.zero_grad()), device) == [0] * RUNS
    assert toys.paths(model) == {"rerun" if engine == "rerun" else "steady"}


@pytest.mark.parametrize("policy", ["selective", "uniform:2"])
def test_nothing_outlives_the_very_first_forward_of_a_process(policy):
    code = f"""
import gc, weakref, ckpt
from tests.toys import Net, batch
gc.disable()
model, made = ckpt.apply(Net(), {policy!r}), []
for module in model.modules():
    module.register_forward_hook(lambda module, args, output: made.append(weakref.ref(output)))
model(batch())
print(len(made) > 20, sum(ref() is not None for ref in made))
"""
    printed = subprocess.check_output([sys.executable, "-c", code], text=True, cwd=Path(__file__).parents[2])
    assert printed.split() == ["True", "0"]


@every_setting
def test_nothing_outlives_a_forward_that_gets_no_backward(policy, engine, device):
    model = warmed_up(toys.Layer, policy, engine, device)
    assert left_by(lambda: model(batch(device=device)), device) == [0] * RUNS
    assert toys.paths(model) == {"rerun" if engine == "rerun" else "steady"}


@every_setting
def test_a_loss_that_is_held_after_its_backward_holds_nothing_else(policy, engine, device):
    model, losses = warmed_up(toys.Layer, policy, engine, device), []
    model.embed.requires_grad_(False)
    assert max(left_by(lambda: (losses.append(toys.one_step(model)), model.zero_grad()), device)) <= RUNS * 512


@every_setting
@pytest.mark.parametrize("error", [ValueError, torch.OutOfMemoryError, KeyboardInterrupt])
@pytest.mark.parametrize("where", ["forward", "backward", "recompute"])
def test_nothing_outlives_an_error_and_the_next_step_is_right(policy, engine, error, where):
    failing = [False]

    def fail(*args):
        if failing[0]:
            raise error

    class Failing(toys.Layer):
        def act(self, h):
            if where == "forward":
                fail()
            elif where == "backward":
                h.register_hook(fail)
            return h.erf()

    class FailsOnErf(toys.Operators):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.erf.default and where == "recompute":
                fail()
            return op(*args, **(kwargs or {}))

    def failed_step(model):
        failing[0] = True
        try:
            loss = loss_of(model(batch()))
            with FailsOnErf():
                loss.backward()
        except error:
            return
        finally:
            failing[0] = False
            model.zero_grad()
        pytest.fail("the step did not fail")

    toys.operators_of(Net(), lambda model: model(batch()).sum())  # a first mode imports Dynamo, which leaves garbage
    model = ckpt.apply(Net(Failing), policy, engine=engine)
    assert left_by(lambda: failed_step(model), torch.device("cpu")) == [0] * RUNS
    toys.one_step(model)  # a forward that fails teaches a layer nothing
    model.zero_grad()
    assert left_by(lambda: failed_step(model), torch.device("cpu")) == [0] * RUNS
    ckpt.verify(model, lambda model, x=batch(): loss_of(model(x)))  # noqa: B008


class Short(torch.nn.Linear):
    def __init__(self):
        super().__init__(toys.WIDTH, toys.WIDTH, bias=False)

    def forward(self, x):
        return torch.nn.functional.dropout(super().forward(x).sin())


@every_setting
def test_step_200_ends_with_the_bytes_of_step_2(policy, engine, device):
    # The CPU's meter lists every allocation of all 200 steps, so the layers are short.
    model = ckpt.apply(Net(Short).to(device), policy, engine=engine)
    optimizer = torch.optim.SGD(model.parameters(), 1e-4, momentum=0.9)
    meter, objects = Meter(device), {}
    with meter as mark:
        for step in range(1, 201):
            model(batch(2 + step % 7, device)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            if step in (20, 200):
                objects[step] = len(gc.get_objects())
            if step in (2, 200):
                mark(str(step))
    assert meter.readings["200"].allocated == meter.readings["2"].allocated
    assert objects[200] - objects[20] < 180  # less than one a step


@pytest.mark.parametrize("name", ["fills empty_like by numpy", "overwrites the input by numpy", "raw statistics"])
@pytest.mark.parametrize("policy", ["selective", "full", "uniform:2"])
def test_layers_with_raw_kernels_leave_nothing_either(name, policy):
    model = warmed_up(raw_kernels.LAYERS[name], policy, "auto", "cpu")
    assert left_by(lambda: model(batch()), torch.device("cpu")) == [0] * RUNS
    assert left_by(lambda: (toys.one_step(model), model.zero_grad()), torch.device("cpu")) == [0] * RUNS


@every_setting
def test_an_auxiliary_loss_on_the_module_holds_no_more_than_without_checkpointing(policy, engine):
    x, cpu = batch(), torch.device("cpu")

    def run(model):
        left = left_by(lambda: (loss_of(model(x)).backward(), model.zero_grad()), cpu)
        return max(left), toys.first_step(model, lambda model: loss_of(model(x)), cpu)[1]

    plain_left, plain_peak = run(Net(situations.AuxiliaryLoss, depth=6))
    left, peak = run(ckpt.apply(Net(situations.AuxiliaryLoss, depth=6), policy, engine=engine))
    # A rerun is one node, so a saved tensor of the layer's that survives holds all that the layer keeps.
    assert left <= (3 if (policy, engine) == ("selective", "rerun") else 1.01) * plain_left
    assert peak <= 0.8 * plain_peak


@pytest.mark.parametrize("policy", ["selective", "full", "uniform:2"])
def test_training_only_the_top_layer_does_not_raise_the_peak(policy):
    model, x = Net(depth=4).requires_grad_(False), batch()
    model.layers[-1].requires_grad_(True)
    plain, report = (ckpt.measure(ckpt.apply(model, p), lambda m: loss_of(m(x))) for p in ("none", policy))
    assert report.peak <= plain.peak


def test_in_eval_mode_with_gradients_flowing_the_policy_holds():
    x = batch()
    assert toys.kept_ratio(lambda: Net().eval(), lambda model: loss_of(model(x)), "full") < 0.08


def test_deleting_a_model_frees_it():
    model = ckpt.apply(Net(), "uniform:2")
    toys.one_step(model)
    weight = weakref.ref(model.layers[0].up.weight)
    del model
    assert weight() is None


@pytest.mark.parametrize("policy", ["selective", "full"])
def test_changing_shapes_cause_no_fresh_solve_or_check_and_no_growth(policy, monkeypatch):
    model = ckpt.apply(Net(situations.TiedRouterScores), policy)
    for _ in range(3):
        toys.one_step(model)
    monkeypatch.setattr(cut, "minimum_cut", lambda *args: pytest.fail("solved again"))
    monkeypatch.setattr(checksums, "checksum", lambda *args: pytest.fail("checked again"))
    sizes = []
    for tokens in range(3, 43):
        loss_of(model(batch(tokens))).backward()
        sizes.append(len(gc.get_objects()))
    assert sizes[-1] - sizes[5] < 35


class Chain(torch.nn.Module):
    def __init__(self, length):
        super().__init__()
        self.length, self.scale = length, torch.nn.Parameter(torch.ones(8))

    def forward(self, x):
        for _ in range(self.length // 2):
            x = (x * self.scale).sin()
        return x


@pytest.mark.parametrize("policy", ["selective", "full"])
@pytest.mark.long
def test_a_layer_of_10000_operators_meets_no_recursion_limit(policy):
    assert sys.getrecursionlimit() < 5000
    x = torch.randn(8)
    layer = Chain(10_000)
    (expected,) = torch.autograd.grad(layer(x).sum(), layer.scale)
    ckpt.wrap(layer, policy)
    for _ in ("first step", "steady step"):
        assert torch.equal(torch.autograd.grad(layer(x).sum(), layer.scale)[0], expected)
    layer(x)  # a graph that is dropped whole must not recurse either


@pytest.mark.parametrize("policy", ["selective", "full", "uniform:2"])
@pytest.mark.parametrize(("length", "depth"), [(1000, 4), (100, 40)])
def test_host_memory_grows_in_line_with_operators_and_layers(policy, length, depth):
    def held(length, depth):
        stack = ckpt.wrap(torch.nn.Sequential(*(Chain(length) for _ in range(depth))), policy)
        stack(torch.randn(8)).sum().backward()
        tracemalloc.start()
        stack(torch.randn(8)).sum().backward()
        peak = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        return peak

    assert held(length, depth) <= 15 * held(100, 4)  # ten times the work; a square would give 100
