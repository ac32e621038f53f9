"""After its first calls a layer needs no dispatch mode, whatever its shapes, numbers, routing and hooks."""

import threading
import time

import peft
import pytest
import torch
import torch.nn.functional as F

import ckpt
from ckpt.plans import LayerPlan
from tests import toys, zoo
from tests.toys import Layer, Net, batch, loss_of

every_policy = pytest.mark.parametrize("policy", ["selective", "full", "uniform:2"])


@every_policy
@pytest.mark.parametrize(
    "name", [name if name in ("llama", "mixtral", "torch") else toys.long(name) for name in zoo.MAIN + zoo.OTHERS]
)
def test_from_its_second_call_a_layer_needs_no_dispatch_mode_and_keeps_the_same(name, policy, device):
    model, step = zoo.build(name, device)
    ckpt.apply(model, policy)
    assert toys.dispatched(lambda: step(model).backward()) > 0
    assert toys.paths(model) == {"learning"}
    first = ckpt.status(model).layers
    toys.assert_steady(model, lambda: step(model).backward())
    assert [layer.kept for layer in ckpt.status(model).layers] == [layer.kept for layer in first]


@every_policy
@pytest.mark.parametrize("precision", ["bf16", "autocast"])
def test_lora_on_padded_batches_of_changing_length_is_steady_and_exact(policy, precision):
    def make():
        model = zoo.build("llama", dtype=torch.bfloat16 if precision == "bf16" else torch.float32, num_hidden_layers=3)[
            0
        ]
        model.layers = model.layers[:3]
        config = peft.LoraConfig(target_modules="all-linear", lora_dropout=0.1, init_lora_weights=False)
        return peft.get_peft_model(model, config)

    def step(model):
        length = int(torch.randint(5, 40, ()))
        mask = torch.arange(length) < torch.tensor([[length], [length - 2]])
        with torch.autocast("cpu", enabled=precision == "autocast"):
            hidden = model(torch.randint(3, zoo.VOCABULARY, (2, length)), mask.long()).last_hidden_state
        loss_of(hidden).backward()

    toys.assert_same_training(make, step, policy, steps=6)
    step(model := ckpt.apply(make(), policy))
    for _ in range(3):
        toys.assert_steady(model, lambda: step(model))


def test_a_plan_with_listed_tensors_and_nested_groups_is_steady():
    model, x = Net(depth=5), batch()
    plan = ckpt.plan(model, lambda model: loss_of(model(x)), budget="1GiB")
    choices = [
        {"keeps": "input"},
        {"keeps": "input", "rebuilds": 2},
        {"keeps": "input", "rebuilds": 1},
        {"keeps": "input", "grouped": True},
        {"keeps": "listed", "listed": (("up", "aten.addmm.default", 0, 0),)},
    ]
    layers = tuple(LayerPlan(f"layers.{index}", **choice) for index, choice in enumerate(choices))
    toys.one_step(ckpt.apply(model, ckpt.Plan(layers=layers, weights=plan.weights)))
    toys.assert_steady(model, lambda: loss_of(model(batch(9))).backward())
    one = batch(9).nbytes
    assert [layer.kept for layer in ckpt.status(model).layers] == [one, 0, 0, 0, one + 4 * one]


@every_policy
def test_experts_in_a_loop_are_steady_whatever_the_routing(policy):
    model, _ = zoo.build("mixtral")
    model.set_experts_implementation("eager")
    ckpt.apply(model, policy)

    def step(length):
        loss_of(model(torch.randint(3, zoo.VOCABULARY, (1, length))).last_hidden_state).backward()

    for length in (30, 2, 3):
        step(length)
    for length in (2, 17, 40):
        toys.assert_steady(model, lambda: step(length))  # noqa: B023


@every_policy
def test_a_hook_that_comes_and_goes_slows_no_later_call(policy):
    model = ckpt.apply(Net(), policy)
    toys.one_step(model)
    with model.layers[1].up.register_forward_hook(lambda module, args, output: output.norm().item() and None):
        toys.one_step(model)
    assert [layer.path for layer in ckpt.status(model).layers] == ["steady", "learning", "steady"]
    assert toys.dispatched(lambda: toys.one_step(model)) == 0
    toys.assert_steady(model, lambda: toys.one_step(model))


def test_an_estimate_takes_the_path_that_training_takes(monkeypatch):
    seen = []
    monkeypatch.setattr(ckpt.engine.layer, "log_change", lambda layer, before, now: seen.append((layer, now)))
    model, step = zoo.build("llama")
    ckpt.estimate(model, step, policy="selective")
    estimated, seen[:] = seen[:], []
    for _ in range(2):
        step(ckpt.apply(model, "selective") if not seen else model).backward()
    assert estimated == seen
    assert seen[-1][1].path == "steady"


def test_a_dropout_whose_result_and_mask_are_both_needed_is_drawn_again_only_once():
    class Dropping(Layer):
        def act(self, h):
            return torch.native_dropout(h, 0.1, True)[0]  # what CUDA runs

    model = ckpt.apply(Net(Dropping), "full")
    toys.one_step(model)
    loss = loss_of(model(batch()))
    with toys.Operators() as backward:
        loss.backward()
    assert toys.paths(model) == {"steady"}
    assert backward.count("native_dropout") == len(model.layers)


def test_while_another_thread_may_draw_dropout_on_a_cpu_is_recorded_by_its_operators():
    model, done = ckpt.apply(Net(), "full"), threading.Event()
    toys.one_step(model)

    def work():
        while not done.is_set():
            time.sleep(0.01)

    for target, daemon, path in ((work, True, "steady"), (done.wait, False, "steady"), (work, False, "operators")):
        done.clear()
        (thread := threading.Thread(target=target, daemon=daemon)).start()
        time.sleep(0.05)
        toys.one_step(model)
        done.set()
        thread.join()
        assert toys.paths(model) == {path}
    toys.assert_steady(model, lambda: toys.one_step(model))


def test_a_function_mode_around_the_layer_is_not_asked_twice():
    class Scales(torch.overrides.TorchFunctionMode):
        calls = 0

        def __torch_function__(self, func, types, args=(), kwargs=None):
            self.calls += func is F.gelu
            return func(*args, **(kwargs or {})) * self.calls if func is F.gelu else func(*args, **(kwargs or {}))

    def program(model):
        with Scales():
            loss = loss_of(model(batch()))
        loss.backward()

    toys.assert_same_training(Net, program, "full")


@every_policy
def test_a_default_device_around_the_forward_alone_is_steady_and_exact(policy):
    def program(model):
        with torch.device("cpu"):
            loss = loss_of(model(batch()))
        loss.backward()

    toys.assert_same_training(Net, program, policy)
    program(model := ckpt.apply(Net(), policy))
    toys.assert_steady(model, lambda: program(model))


@every_policy
def test_a_call_that_takes_another_kernel_under_a_mode_is_exact_on_the_call_that_learns_it(policy):
    class Normalised(Layer):
        def act(self, h):
            return F.gelu(h / torch.linalg.matrix_norm(self.up.weight.detach(), 2))

    toys.assert_same_training(lambda: Net(Normalised), toys.one_step, policy)


@pytest.mark.parametrize("policy", ["selective", "full"])
def test_second_partial_and_double_backwards_are_exact(policy):
    def program(model):
        x = batch().requires_grad_()
        loss = loss_of(model(x))
        (partial,) = torch.autograd.grad(loss, model.layers[1].up.weight, retain_graph=True)
        (first,) = torch.autograd.grad(loss, x, create_graph=True)
        (loss + first.square().sum()).backward()
        return partial

    class Smooth(Layer):
        def forward(self, x):
            return x + self.mlp(x)

    toys.assert_same_training(lambda: Net(Smooth), program, policy, steps=5)


def test_a_weight_changed_before_the_backward_is_refused():
    model = ckpt.apply(Net(), "full")
    for _ in range(3):
        toys.one_step(model)
    loss = loss_of(model(batch()))
    with torch.no_grad():
        model.layers[2].up.bias.add_(1)
    with pytest.raises(ckpt.RecomputeError, match="modified in place"):
        loss.backward()


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("policy", ["selective", "full", "uniform:2"])
def test_no_step_after_the_first_waits_for_the_gpu(policy, device):
    model, x = ckpt.apply(Net().to(device), policy), batch(device=device)
    loss_of(model(x)).backward()
    torch.cuda.set_sync_debug_mode("error")
    try:
        for _ in range(2):
            loss_of(model(x)).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")
