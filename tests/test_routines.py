"""A steady layer follows a routine with no dispatch mode, and is exact whatever it starts to do later."""

import contextlib
import threading

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ckpt
from ckpt.engine.graph import storage
from tests import toys, zoo
from tests.conftest import NEEDS_GPU
from tests.toys import Layer, Net, batch, loss_of

CHANGES_AT = 4  # the call; by the third, the layer has a routine


@pytest.fixture(autouse=True)
def one_thread(monkeypatch):
    """With the test runner's own threads about, dropout on a CPU would stay on the tape."""
    monkeypatch.setattr(threading, "active_count", lambda: 1)


class Counting:
    """Of the calls of a layer, those that ran under a dispatch mode."""

    def __init__(self, model):
        self.taped = []
        layer = next(module for module in model.modules() if isinstance(module, ckpt.Checkpointed))
        part = next(module for module in layer.modules() if "Norm" in type(module).__name__)
        part.register_forward_hook(lambda *_: self.taped.append(torch._C._len_torch_dispatch_stack() > 0))


@pytest.mark.parametrize("policy", ["selective", "full"])
@pytest.mark.parametrize("name", ["llama", "gpt2", "bert", "gemma2", "torch"])
def test_from_its_third_call_a_layer_needs_no_tape_and_keeps_and_redoes_the_same(name, policy, device):
    model, step = zoo.build(name, device)
    calls = Counting(ckpt.apply(model, policy))
    figures = [toys.first_step(model, step, device) for _ in range(4)]
    assert calls.taped == [True, True, False, False]
    assert figures[3][0] == figures[1][0]
    assert figures[3][1] <= figures[1][1]

    taped, loss = toys.Operators(), step(model)
    with toys.Operators():
        watched = step(model)
    with taped:
        watched.backward()
    with toys.Operators() as routine:
        loss.backward()
    assert calls.taped[-2:] == [False, True]
    matmuls = "mm", "addmm", "bmm", "_softmax", "_safe_softmax", "native_layer_norm"
    assert routine.count(*matmuls) == taped.count(*matmuls)


def test_a_dropout_whose_result_and_mask_are_both_needed_is_drawn_again_only_once():
    class Dropping(Layer):
        def act(self, h):
            return torch.native_dropout(h, 0.1, True)[0]  # what CUDA runs

    model = ckpt.apply(Net(Dropping), "full")
    calls = Counting(model)
    for _ in range(2):
        toys.one_step(model)
    loss = loss_of(model(batch()))
    with toys.Operators() as backward:
        loss.backward()
    assert calls.taped == [True, True, False]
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


@pytest.mark.parametrize("policy", ["selective", "full"])
@pytest.mark.parametrize("change", CHANGES)
@pytest.mark.filterwarnings("ignore::ckpt.RecomputeWarning")
def test_a_layer_that_leaves_its_routine_trains_the_same(change, policy):
    toys.assert_same_training(changing(CHANGES[change]), toys.one_step, policy, steps=CHANGES_AT + 2)


BOUNDS = [torch.tensor([bound]) for bound in range(9)]
STEADY = {
    "a split at other places": lambda layer, h: h * h.tensor_split(layer.bounds, 1)[1].mean(1, True),
    "a reshape in place": lambda layer, h: F.gelu(h.unsqueeze_(0)).squeeze(0),
}


@pytest.mark.parametrize("policy", ["selective", "full"])
@pytest.mark.parametrize("case", STEADY)
def test_what_a_journal_cannot_see_stays_on_the_tape(case, policy):
    class Steady(Layer):
        calls = 0

        def act(self, h):
            self.calls += 1
            self.bounds = BOUNDS[self.calls]
            return STEADY[case](self, h)

    toys.assert_same_training(lambda: Net(Steady), toys.one_step, policy, steps=4)


def test_leaving_a_routine_costs_one_layer_a_few_tensors_once():
    model, x = ckpt.apply(changing(CHANGES["another number"], calls=(4, 8))(), "full"), batch()
    kept = [toys.first_step(model, lambda model: loss_of(model(x)), x.device)[0] for _ in range(8)]
    assert set(kept[:3] + kept[4:]) == {kept[0]}
    assert kept[0] < kept[3] <= kept[0] + (4 + 4 + 1 + 1) * x.nbytes  # the GELU's input and output, and two residuals


def test_other_shapes_go_to_the_tape_and_get_a_routine_if_they_last():
    model = ckpt.apply(Net(), "selective")
    calls = Counting(model)
    for tokens in (8, 8, 8, 9, 8, 9, 9, 9, 9):
        loss_of(model(batch(tokens))).backward()
    assert [index for index, taped in enumerate(calls.taped) if not taped] == [2, 8]


def test_with_another_thread_about_dropout_on_a_cpu_stays_on_the_tape(monkeypatch):
    monkeypatch.setattr(threading, "active_count", lambda: 2)
    for training, taped in ((True, True), (False, False)):
        calls = Counting(model := ckpt.apply(Net().train(training), "full"))
        for _ in range(4):
            toys.one_step(model)
        assert calls.taped[-1] == taped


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
        for _ in ("on the tape", "by the routine"):
            loss_of(model(x)).backward()
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("policy", ["selective", "full"])
def test_no_step_after_the_first_reads_a_tensors_bytes(policy, monkeypatch):
    """On a GPU, that is what would wait for the device."""
    model, read = ckpt.apply(Net(), policy), []
    fingerprint = storage.checksum
    monkeypatch.setattr(storage, "checksum", lambda tensor: read.append(tensor.shape) or fingerprint(tensor))
    counts = [(toys.one_step(model), len(read))[1] for _ in range(4)]
    assert 0 < counts[0] == counts[-1]
