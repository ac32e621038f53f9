"""State that changes where no version counter or module attribute shows it, and checks that must not be waived."""

import sys
import types

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.optim import optimizer as optimizers

import ckpt
from ckpt.engine.graph.op_info import OP_INFO, has_no_fixed_order
from tests import toys
from tests.toys import Layer, Net

STEPS = 6
every_engine = pytest.mark.parametrize("engine", ["auto", "rerun"])


class MovesScale(Layer):
    """As bitsandbytes' 8-bit linears do, its first call moves state from a weight to the module."""

    def __init__(self):
        super().__init__()
        self.up.weight.scale, self.up.weight.calls, self.scale = 0.5, 0, None

    def act(self, h):
        self.up.weight.calls += 1
        if self.up.weight.scale is not None:
            self.scale, self.up.weight.scale = self.up.weight.scale, None
        return F.gelu(h * (self.scale or 1) / self.up.weight.calls)


@every_engine
@pytest.mark.parametrize("policy", ["selective", "full"])
def test_state_on_a_weight_advances_once(policy, engine):
    toys.assert_same_training(lambda: Net(MovesScale), toys.one_step, policy, STEPS, engine=engine)


@pytest.fixture
def two_threads():
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(1)


def store_rows(h):
    return torch.zeros_like(h).index_put_((torch.arange(len(h)),), h)


@pytest.mark.parametrize(
    "act",
    [lambda h, factor: store_rows(F.gelu(h * factor)), lambda h, factor: F.gelu(h.cumsum(1) * factor)],
    ids=["before an unordered kernel", "after one that is ordered on a CPU"],
)
def test_a_rerun_is_still_compared_wherever_no_unordered_kernel_reaches(act, two_threads):
    factors = iter(range(1, 100))  # which no rerun can put back

    class Drifts(Layer):
        def act(self, h):
            return act(h, next(factors))

    with pytest.raises(ckpt.RecomputeError, match="running the layer again gave"):
        toys.one_step(ckpt.apply(Net(Drifts), "full", engine="rerun"))


def test_only_kernels_with_no_fixed_order_on_their_device_are_waived(two_threads):
    aten = torch.ops.aten
    operators = [aten.index_put_.default, aten.cumsum.default, aten.convolution.default, aten.mm.default]
    assert [has_no_fixed_order(OP_INFO[op], on_cpu=True) for op in operators] == [True, False, False, False]
    assert [has_no_fixed_order(OP_INFO[op], on_cpu=False) for op in operators] == [True, True, True, False]


class WritesThroughData(torch.optim.Optimizer):
    def __init__(self, parameters):
        super().__init__(parameters, {})

    def step(self):
        for parameter in self.param_groups[0]["params"]:
            parameter.data -= parameter.grad


OPTIMIZERS = {"fused": lambda weights: torch.optim.AdamW(weights, fused=True), "through data": WritesThroughData}


@every_engine
@pytest.mark.parametrize("policy", ["full", "uniform:2"])
@pytest.mark.parametrize("optimizer", OPTIMIZERS)
def test_an_optimizer_step_between_a_forward_and_its_backward_is_refused(optimizer, policy, engine):
    model = ckpt.apply(Net(), policy, engine=engine)
    step = OPTIMIZERS[optimizer]([model.layers[0].up.bias]).step
    for _ in range(3):
        toys.one_step(model)
        step()
    loss = toys.loss_of(model(toys.batch()))
    step()
    with pytest.raises(ckpt.RecomputeError, match="an optimizer step"):
        loss.backward()


def test_a_step_on_other_weights_before_the_backward_is_exact_and_no_hook_outlives_the_backward():
    def program(model):
        loss = toys.loss_of(model(toys.batch()))
        model.embed.bias.grad = torch.ones_like(model.embed.bias)
        torch.optim.AdamW([model.embed.bias], fused=True).step()
        loss.backward()
        return loss

    before = set(optimizers._global_optimizer_post_hooks)
    toys.assert_same_training(Net, program, "full", STEPS)
    assert set(optimizers._global_optimizer_post_hooks) <= before


def taking_turns(first_step):
    """Frozen layers whose `up` weights lie in two buffers, which hooks refill for each pass from `first_step` on."""
    model = Net(depth=4)
    model.layers.requires_grad_(False)
    buffers, model.steps = [torch.empty_like(model.layers[0].up.weight) for _ in range(2)], 0
    for index, layer in enumerate(model.layers):

        def refill(layer, *_, own=layer.up.weight.data, buffer=buffers[index % 2]):
            if model.steps >= first_step:
                layer.up.weight.data = buffer.copy_(own)

        layer.register_forward_pre_hook(refill)
        layer.register_full_backward_pre_hook(refill)
    return model


@pytest.mark.parametrize("first_step", [1, 2, 4])
def test_a_group_ends_at_a_layer_whose_weights_take_turns_in_a_buffer(first_step):
    def program(model):
        model.steps += 1
        return toys.one_step(model)

    def gradients(policy, first_step):
        return toys.trace(lambda: taking_turns(first_step), program, policy, STEPS)

    with pytest.warns(ckpt.RecomputeWarning, match="weights in for each pass"):
        toys.assert_identical(gradients(None, STEPS + 1), gradients("uniform:2", first_step))


def test_a_hook_that_only_watches_frozen_layers_leaves_their_groups_whole():
    def make():
        model = Net(depth=4)
        for layer in model.layers.requires_grad_(False):
            layer.register_forward_pre_hook(lambda *_: None)
        return model

    def step(model):
        return toys.loss_of(model(toys.batch()))

    assert toys.kept_ratio(make, step, "uniform:2") < 0.7 * toys.kept_ratio(make, step, "full")


class Masks(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, count):
        masks = [x.sin() * (index + 1) for index in range(count)]
        return masks[0] if count == 1 else tuple(masks)


@pytest.mark.parametrize("policy", ["selective", "full"])
def test_a_function_with_no_gradient_may_change_its_number_of_results(policy):
    class Varies(Layer):
        calls = 0

        def act(self, h):
            self.calls += 1
            return h * (Masks.apply(h.detach(), 2)[1] if self.calls == 4 else Masks.apply(h.detach(), 1))

    toys.assert_same_training(lambda: Net(Varies), toys.one_step, policy, STEPS)


FUSING = {
    "attention": lambda: nn.MultiheadAttention(toys.WIDTH, 4, batch_first=True),
    "encoder layer": lambda: nn.TransformerEncoderLayer(toys.WIDTH, 4, 64, batch_first=True),
    "encoder": lambda: nn.TransformerEncoder(FUSING["encoder layer"](), 2),
}


@every_engine
@pytest.mark.parametrize("policy", ["selective", "full"])
@pytest.mark.parametrize("part", FUSING)
def test_a_frozen_module_in_eval_mode_takes_its_fused_kernel(part, policy, engine):
    class Teaches(Layer):
        def __init__(self):
            super().__init__()
            self.teacher = FUSING[part]().requires_grad_(False).eval()

        def forward(self, x):
            y = x.detach()
            taught = self.teacher(y, y, y)[0] if part == "attention" else self.teacher(y)
            return x + self.mlp(x * taught.tanh())

    def make():
        model = Net(Teaches)
        models.append(model)
        return model

    models = []
    options = {"engine": engine, "layers": Teaches}
    toys.assert_same_training(make, toys.one_step, policy, STEPS, **options)
    operators = toys.operators_of(models[-1], lambda model: toys.loss_of(model(toys.batch())))
    assert operators.count("_native_multi_head_attention", "_transformer_encoder_layer_fwd") >= len(models[-1].layers)
    assert not any("forward" in vars(module) for module in models[-1].layers[0].teacher.modules())


@pytest.fixture(params=["quantization", "fp8"], ids=["2.9 to 2.14", "up to 2.8"])
def old_transformer_engine(request, monkeypatch):
    """Its FP8 state lies in class attributes, in a module that was renamed in 2.9."""
    for name in ("", ".distributed", f".{request.param}"):
        module = types.ModuleType(f"transformer_engine.pytorch{name}")
        monkeypatch.setitem(sys.modules, module.__name__, module)
    module.FP8GlobalStateManager = type("FP8GlobalStateManager", (), {"FP8_ENABLED": False})


@every_engine
def test_an_old_transformer_engine_that_is_only_imported_changes_nothing(old_transformer_engine, engine):
    toys.assert_same_training(Net, toys.one_step, "full", STEPS, engine=engine)


def test_an_old_transformer_engine_in_use_is_refused_by_name(old_transformer_engine):
    model = Net()
    model.layers[0].extra = nn.Identity()
    model.layers[0].extra.fp8_meta = {}
    with pytest.raises(ckpt.RecomputeError, match=r"transformer-engine 2\.20 or later"):
        toys.one_step(ckpt.apply(model, "full"))
