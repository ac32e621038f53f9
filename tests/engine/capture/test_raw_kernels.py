"""Kernels that no mode can see: exact from the first step, and `full` still drops to the layer's input."""

import shutil

import pytest
import torch

import ckpt
import ckpt.compat.frames
from tests import raw_kernels, toys
from tests.toys import BATCH, TOKENS, WIDTH, Net

INPUT_BYTES = 4 * BATCH * TOKENS * WIDTH
# These can be seen before they overwrite anything that has to be kept.
REPEATABLE = [
    *(name for name in raw_kernels.LAYERS if name.startswith(("fills", "overwrites by numpy", "custom"))),
    "overwrites the input by numpy",
    "clamp in a Function with no context",
]
# The forwards of these make no torch call. From torch 2.14 `apply` has no Python frame either, to show their arguments.
if ckpt.compat.frames.FUNCTION_APPLY is not None:
    REPEATABLE += "overwrites by extension, dirty 0", "clamp in a Function that bites later"


@pytest.mark.parametrize("policy", toys.sampled(["selective", "selective:up,down", "full", "uniform:2"], 2))
@pytest.mark.parametrize("name", raw_kernels.LAYERS)
def test_gradients_are_exact_from_the_first_step(name, policy):
    toys.assert_same_training(lambda: Net(raw_kernels.LAYERS[name]), toys.one_step, policy, steps=6)


@pytest.mark.parametrize("policy", ["selective", "full"])
@pytest.mark.parametrize("name", [name for name in raw_kernels.LAYERS if "Function" in name or name in REPEATABLE])
def test_functions_are_known_by_their_own_frames_as_from_torch_2_14(name, policy, monkeypatch):
    monkeypatch.setattr(ckpt.compat.frames, "FUNCTION_APPLY", None)
    toys.assert_same_training(lambda: Net(raw_kernels.LAYERS[name]), toys.one_step, policy, steps=4)


@pytest.mark.parametrize("name", REPEATABLE)
def test_a_function_or_operator_with_a_raw_kernel_is_one_node_on_the_steady_path(name):
    model, x = ckpt.apply(Net(raw_kernels.LAYERS[name]), "full", engine="replay"), toys.batch()
    toys.one_step(model)
    toys.assert_steady(model, lambda: toys.one_step(model))
    kept = toys.first_step(model, lambda model: toys.loss_of(model(x)), x.device)[0]
    assert kept == pytest.approx(3 * INPUT_BYTES, abs=1024)


@pytest.mark.parametrize("name", [name for name in raw_kernels.LAYERS if name not in REPEATABLE])
def test_replay_alone_is_exact_with_the_others_too_and_warns_that_it_keeps_more(name):
    with pytest.warns(ckpt.RecomputeWarning, match="keeps more than the layer's input"):
        toys.assert_same_training(lambda: Net(raw_kernels.LAYERS[name]), toys.one_step, "full", 4, engine="replay")


@pytest.mark.parametrize(("policy", "inputs"), [("full", 4), toys.long("uniform:2", 2)])
@pytest.mark.parametrize("name", raw_kernels.LAYERS)
def test_full_keeps_only_the_inputs_and_reruns_only_where_it_must(name, policy, inputs):
    model, x = ckpt.apply(Net(raw_kernels.LAYERS[name], depth=4), policy), toys.batch()

    def step(model):
        return toys.loss_of(model(x))

    for _ in ("first step", "steady step"):
        assert toys.first_step(model, step, x.device)[0] == pytest.approx(inputs * INPUT_BYTES, rel=0.12)
    for layer in ckpt.measure(model, step).layers:
        assert layer.engine == ("replay" if name in REPEATABLE else "rerun")
        causes = "Function", "exposed", "no operator", "empty", "DLPack"
        assert name in REPEATABLE or any(word in layer.why for word in causes)


@pytest.mark.parametrize("name", raw_kernels.LAYERS)
def test_selective_still_saves_around_them(name):
    x = toys.batch()
    assert toys.kept_ratio(lambda: Net(raw_kernels.LAYERS[name]), lambda m: toys.loss_of(m(x)), "selective") < 0.85


@pytest.mark.parametrize("policy", ["selective", "full", "uniform:2"])
@pytest.mark.parametrize("view", raw_kernels.VIEWS)
def test_a_pointer_first_taken_on_a_later_step_is_noticed(view, policy):
    layer = raw_kernels.clamping(raw_kernels.VIEWS[view], [None, None, 0.3])
    toys.assert_same_training(lambda: Net(layer), toys.one_step, policy, steps=5)


@pytest.mark.parametrize("policy", ["selective", "full"])
def test_check_always_catches_an_extension_that_bites_later_outside_any_function(policy):
    layer = raw_kernels.clamping(raw_kernels.through_extension, [99, 99, 0.3])
    toys.assert_same_training(lambda: Net(layer), toys.one_step, policy, steps=4, check="always")


def test_verify_names_the_layer_and_tensor_that_an_unseen_write_spoils():
    model, x = ckpt.apply(Net(), "full"), toys.batch()
    toys.one_step(model)  # the checked step passes before the write begins

    def clamp(module, args, output):
        raw_kernels.through_extension(output)[...] *= 0.5

    model.layers[1].up.register_forward_hook(clamp)
    with pytest.raises(ckpt.RecomputeError, match=r"layers\.1: the gradient of layers\.1\.down\.weight differs"):
        ckpt.verify(model, lambda model: toys.loss_of(model(x)))


def test_a_write_through_data_between_two_layers_of_a_group_ends_the_group():
    def program(model):
        model.calls = getattr(model, "calls", 0) + 1
        x = model.layers[0](model.embed(toys.batch()))
        if model.calls > 1:
            x.data.mul_(2)
        toys.loss_of(model.layers[2](model.layers[1](x))).backward()

    toys.assert_same_training(Net, program, "uniform:2")


def test_a_weight_changed_through_data_before_a_checked_backward_is_an_error():
    model = ckpt.apply(Net(), "full")
    loss = toys.loss_of(model(toys.batch()))
    model.layers[1].up.weight.data.mul_(2)
    with pytest.raises(ckpt.RecomputeError, match=r"layers\.1: replaying aten::addmm in up gave other values"):
        loss.backward()


def test_a_module_backward_hook_does_not_cost_the_layer_its_replay():
    model, x, seen = Net(), toys.batch(), []
    for layer in model.layers:
        layer.up.register_full_backward_hook(lambda *args: seen.append(1))
    report = ckpt.measure(ckpt.apply(model, "full"), lambda model: toys.loss_of(model(x)))
    assert {layer.engine for layer in report.layers} == {"replay"}
    assert len(seen) == 2 * 3


def test_what_a_function_allocates_through_numpy_is_dropped_too():
    toys.assert_same_training(lambda: Net(raw_kernels.AllocatingUnseen), toys.one_step, "full")
    model = ckpt.apply(Net(raw_kernels.AllocatingUnseen), "full")
    for _ in ("first step", "steady step"):
        loss = toys.loss_of(model(toys.batch()))
        assert [layer.made() for layer in model.layers] == [None] * 3
        loss.backward()


@pytest.mark.skipif(not shutil.which("g++"), reason="Inductor needs a C++ compiler")
@pytest.mark.parametrize(
    "device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.long])], indirect=True
)
def test_full_drops_what_inductor_allocates_inside_a_layer(device):
    gated = torch.compile(lambda h: (h * h.sigmoid()).softmax(-1))

    class Fused(toys.Layer):
        def act(self, h):
            return gated(h)

    model, x = ckpt.apply(Net(Fused).to(device), "full"), toys.batch(device=device)
    report = ckpt.measure(model, lambda model: toys.loss_of(model(x)))
    assert report.activations == pytest.approx(3 * INPUT_BYTES, rel=0.12)
    ckpt.verify(model, lambda model: toys.loss_of(model(x)))


def test_a_compiled_function_inside_a_layer_stays_compiled():
    runs = []

    def backend(graph, inputs):
        return lambda *args: runs.append(1) or graph(*args)

    gelu = torch.compile(lambda h: h * h.sigmoid(), backend=backend)

    class Fused(toys.Layer):
        def act(self, h):
            return gelu(h)

    toys.assert_same_training(lambda: Net(Fused), toys.one_step, "full")
    assert len(runs) == 2 * 3 * 3


def test_a_raw_kernel_that_is_given_several_views_of_one_tensor_is_still_replayed():
    class Product(torch.autograd.Function):
        @staticmethod
        def forward(ctx, one, other):
            ctx.save_for_backward(one, other)
            return torch.from_numpy(one.detach().numpy() * other.detach().numpy()).clone()

        @staticmethod
        def backward(ctx, gradient):
            return tuple(gradient * tensor for tensor in reversed(ctx.saved_tensors))

    class Gated(toys.Layer):
        def act(self, h):
            return Product.apply(*h.chunk(2, -1)).repeat(1, 1, 2)

    toys.assert_same_training(lambda: Net(Gated), toys.one_step, "full")
    toys.one_step(model := ckpt.apply(Net(Gated), "full"))
    toys.assert_steady(model, lambda: toys.one_step(model))
