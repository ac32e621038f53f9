"""After its first calls a layer needs no dispatch mode, whatever its shapes, and is exact whatever it starts to do."""

import contextlib
import threading
import time

import peft
import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ckpt
from ckpt.engine.graph import storage
from ckpt.plans import LayerPlan
from tests import toys, zoo
from tests.conftest import NEEDS_GPU
from tests.toys import Layer, Net, batch, loss_of

CHANGES_AT = 4  # the call; by the third, the layer is steady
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


@every_policy
def test_a_subclass_view_of_either_of_two_tensors_is_exact(policy):
    def change(layer, h, g):
        return (h if layer.calls % 2 else g).as_subclass(torch.Tensor).sin()

    toys.assert_same_training(changing(change, calls=range(9)), toys.one_step, policy, steps=6)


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


@pytest.mark.parametrize("device", [pytest.param("cuda", marks=NEEDS_GPU)])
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


@pytest.mark.parametrize("policy", ["selective", "full"])
def test_no_step_after_the_first_reads_a_tensors_bytes(policy, monkeypatch):
    """On a GPU, that is what would wait for the device."""
    model, read = ckpt.apply(Net(), policy), []
    checksum = storage.checksum
    monkeypatch.setattr(storage, "checksum", lambda tensor: read.append(tensor.shape) or checksum(tensor))
    counts = [(toys.one_step(model), len(read))[1] for _ in range(4)]
    assert 0 < counts[0] == counts[-1]
