"""`apply`, `wrap` and `remove`: the right layers are found, and the model stays itself."""

import copy
import functools
import inspect
import io
import pickle
import re
import subprocess
import sys
import weakref

import peft
import pytest
import torch
from torch import nn

import ckpt
from tests import toys, zoo
from tests.toys import WIDTH, Layer, Net, batch, loss_of


def checkpointed(model):
    return [name for name, module in model.named_modules() if isinstance(module, ckpt.Checkpointed)]


def numbered(prefix, count):
    return [f"{prefix}.{index}" for index in range(count)]


def kept(model):
    x = batch()
    return ckpt.measure(model, lambda model: loss_of(model(x))).activations


def test_both_stacks_of_an_encoder_decoder_are_found_and_counted_apart():
    model = ckpt.apply(zoo.build("t5")[0], "block:2")
    assert checkpointed(model) == numbered("encoder.block", 2) + numbered("decoder.block", 2)


def test_every_stage_of_a_staged_model_is_found():
    model = ckpt.apply(zoo.build("swin")[0], "full")
    assert checkpointed(model) == numbered("encoder.layers.0.blocks", 4) + numbered("encoder.layers.1.blocks", 4)


def test_layers_are_found_under_peft():
    model = peft.get_peft_model(zoo.build("llama")[0], peft.LoraConfig(target_modules="all-linear"))
    assert checkpointed(ckpt.apply(model, "full")) == numbered("base_model.model.layers", 6)


class Expert(nn.Sequential):
    def __init__(self):
        super().__init__(nn.LayerNorm(WIDTH), nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH))


@pytest.mark.parametrize("name", ["experts", "branches"])
def test_a_layers_list_of_experts_is_no_stack(name):
    class Routed(Layer):
        def __init__(self):
            super().__init__()
            self.router = nn.Linear(WIDTH, 5)
            self.add_module(name, nn.ModuleList(Expert() for _ in range(5)))

    assert checkpointed(ckpt.apply(Net(Routed), "full")) == numbered("layers", 3)


class Other(Layer):
    pass


def holding(**children):
    module = nn.Module()
    for name, child in children.items():
        module.add_module(name, child)
    return module


@pytest.mark.parametrize(
    ("make", "layers"),
    [
        (lambda: nn.Sequential(nn.Embedding(5, WIDTH), Layer(), Layer(), nn.Linear(WIDTH, 5)), ["1", "2"]),
        (lambda: holding(layers=nn.ModuleList([Layer(), Other()])), ["layers.0", "layers.1"]),
        (lambda: holding(layers=nn.ModuleList([Layer()])), ["layers.0"]),
        (lambda: holding(layers=nn.ModuleDict({"4": Layer(), "5": Layer()})), ["layers.4", "layers.5"]),
        (lambda: holding(block1=Layer(), block2=Layer(), head=Expert()), ["block1", "block2"]),
        (lambda: nn.Sequential(Layer(), Other(), Layer(), Expert()), ["0", "1", "2"]),
        (lambda: holding(action_expert=zoo.build("torch")[0]), numbered("action_expert.layers", 6)),
        (lambda: nn.ModuleList([Layer()] * 3), ["0"]),
        (
            lambda: nn.ModuleList(nn.ModuleList([Layer(), Expert()]) for _ in range(2)),
            ["0.0", "0.1", "1.0", "1.1"],
        ),
    ],
)
def test_stacks_are_found_in_the_forms_that_people_write(make, layers):
    assert checkpointed(ckpt.apply(make(), "full")) == layers


@pytest.mark.parametrize(
    "layers",
    [lambda m: m.layers, lambda m: list(m.layers), Layer, (Layer, Other), "layers", "layers.*", "Layer"],
)
def test_layers_can_be_a_list_a_class_or_a_pattern(layers):
    model = holding(net=Net())
    ckpt.apply(model, "block:2", layers=layers(model.net) if inspect.isfunction(layers) else layers)
    assert checkpointed(model) == numbered("net.layers", 2)


def test_a_second_apply_replaces_the_first_and_remove_leaves_nothing():
    model = Net()
    attributes, plain = [set(vars(module)) for module in model.modules()], kept(model)
    assert checkpointed(ckpt.apply(ckpt.apply(model, "full"), "block:1")) == ["layers.0"]
    assert kept(model) < 0.7 * plain
    for undo in (ckpt.remove, lambda model: ckpt.apply(model, "none")):
        assert undo(ckpt.apply(model, "full")) is model
        assert [set(vars(module)) for module in model.modules()] == attributes
        assert kept(model) == plain


def test_the_model_stays_itself():
    model, calls = Net(), []
    model.layers[0].register_forward_hook(lambda *args: calls.append("before"))
    names, state = [name for name, _ in model.named_parameters()], list(model.state_dict())
    signature, printed = inspect.signature(model.layers[0].forward), repr(model)
    ckpt.apply(model, "full", engine="rerun")
    model.layers[0].register_forward_pre_hook(lambda *args: calls.append("after"))
    toys.one_step(model)
    assert [name for name, _ in model.named_parameters()] == names == state == list(model.state_dict())
    assert type(model.layers[0]) is Layer
    assert (inspect.signature(model.layers[0].forward), repr(model)) == (signature, printed)
    assert calls == ["after", "before"]


def through_torch_save(model):
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


@pytest.mark.parametrize("clone", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model)), through_torch_save])
@pytest.mark.parametrize("policy", ["selective:mlp", "uniform:2"])
def test_a_copy_has_the_policy_and_its_own_weights(clone, policy):
    model = ckpt.apply(Net(), policy)
    in_flight = model(batch())
    twin = clone(model)
    toys.one_step(twin)
    assert all(parameter.grad is None for parameter in model.parameters())
    assert all(parameter.grad is not None for parameter in twin.parameters())
    assert kept(twin) == kept(model) < 0.6 * kept(Net())
    in_flight.sum().backward()


@pytest.mark.parametrize("engine", ["replay", "rerun"])
def test_a_shallow_copy_runs_itself(engine):
    def program(model):
        if len(model.layers) == 3:
            twin = copy.copy(model.layers[0])
            twin._modules = twin._modules | {"up": nn.Linear(WIDTH, 4 * WIDTH)}
            model.layers.append(twin.eval())
        return toys.one_step(model)

    toys.assert_same_training(Net, program, "full", steps=6, engine=engine)


def test_a_shallow_copy_has_the_policy_as_its_own_and_outlives_the_original(no_collector):
    original = ckpt.wrap(Layer(), "full")
    twin, third, gone = copy.copy(original), copy.copy(original), weakref.ref(original)
    assert set(vars(ckpt.remove(third))) == set(vars(Layer()))
    assert kept(original) < 0.2 * kept(third)
    del original
    assert gone() is None
    assert type(twin) is Layer
    assert kept(copy.copy(twin)) == kept(through_torch_save(twin)) == kept(twin) < 0.2 * kept(third)


def test_a_data_parallel_replica_runs_itself():
    layer = ckpt.wrap(nn.Linear(2, 2), "full")
    replica = layer._replicate_for_data_parallel()
    replica.weight, replica.bias = torch.eye(2), torch.zeros(2)
    assert replica(torch.ones(2)).tolist() == [1, 1]


def test_a_forward_that_another_library_set_survives_in_either_order():
    layer, calls = Layer(), []

    def patch(name):
        inner = layer.forward
        layer.forward = functools.wraps(inner)(lambda x: calls.append(name) or inner(x))

    patch("first")
    ckpt.wrap(layer, "full")
    patch("last")
    saving = kept(layer)
    ckpt.remove(layer)
    assert kept(layer) > 5 * saving
    assert calls[-2:] == ["last", "first"]


def test_with_grad_disabled_nothing_is_recorded():
    modes = []

    class Looking(Layer):
        def act(self, h):
            modes.append(torch._C._len_torch_dispatch_stack())
            return h

    model = ckpt.apply(Net(Looking, depth=2), "full")
    for mode in (torch.no_grad, torch.inference_mode, torch.enable_grad):
        with mode():
            model(batch())
    assert modes == [0, 0, 0, 0, 1, 1]


@pytest.mark.parametrize("policy", ["none", "selective", "full"])
def test_wrap_returns_the_layer_itself_as_a_checkpointed(policy):
    layer = Layer()
    assert not isinstance(layer, ckpt.Checkpointed)
    assert ckpt.wrap(layer, policy) is layer
    assert isinstance(layer, ckpt.Checkpointed)
    assert not isinstance(ckpt.remove(layer), ckpt.Checkpointed)


def test_wrap_takes_like_layers_as_a_stack_and_any_other_sequence_as_one_layer():
    stack = ckpt.wrap(nn.Sequential(*(Layer() for _ in range(4))), "uniform:2")
    assert checkpointed(stack) == ["", "0", "1", "2", "3"]
    assert kept(stack) == pytest.approx(batch().nbytes, rel=0.05)  # the first group's input is the batch
    assert checkpointed(ckpt.wrap(nn.Sequential(nn.Linear(2, 2), nn.GELU(), nn.Linear(2, 2)), "full")) == [""]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda m: ckpt.apply(m, "ful"), "Did you mean 'full'"),
        (lambda m: ckpt.apply(m, "selective:nrom1"), "matches nothing in Layer. Did you mean 'norm1'"),
        (lambda m: ckpt.apply(m, "selective:moe"), "matches nothing"),
        (lambda m: ckpt.apply(m, "full", layers="layer.*"), r"matches no module.*Did you mean 'layers.\*'"),
        (lambda m: ckpt.apply(m, "full", layers=re.compile("x")), "matches no module"),
        (lambda m: ckpt.apply(m, "full", layers=nn.Conv1d), "has no Conv1d"),
        (lambda m: ckpt.apply(m, "full", layers=[]), "is empty"),
        (lambda m: ckpt.apply(m, "full", layers=3), "takes a ModuleList"),
        (lambda m: ckpt.apply(m, "full", layers=[m.layers[0], Layer()]), "not part of this Net"),
        (lambda m: ckpt.apply(m, "full", layers=[m.layers[0], m.layers[0].up]), "lies inside"),
        (lambda m: ckpt.apply(m, "full", engine="reply"), "Did you mean 'replay'"),
        (lambda m: ckpt.apply(m, "full", check=True), "first, always"),
        (lambda m: ckpt.apply(m, "full+distribute"), "group="),
        (lambda m: ckpt.apply(m.layers[0], "full"), "no stack of layers in Layer.*ckpt.wrap"),
        (lambda m: ckpt.apply(list(m.layers), "full"), "must be a torch.nn.Module"),
        (lambda m: ckpt.wrap(m.layers[0], "block:1"), "is one layer"),
        (lambda m: ckpt.wrap(m.layers[0], "uniform:2"), "is one layer"),
    ],
)
def test_bad_input_is_refused_with_the_remedy_and_the_model_is_untouched(call, message):
    model = ckpt.apply(Net(), "block:2")
    before = [dict(vars(module)) for module in model.modules()]
    with pytest.raises(ckpt.PolicyError, match=message):
        call(model)
    assert [dict(vars(module)) for module in model.modules()] == before


@pytest.mark.parametrize("policy", ["block:9", "uniform:9"])
def test_a_count_above_the_depth_takes_all_layers_and_warns(policy):
    with pytest.warns(ckpt.RecomputeWarning, match="all the layers.*which has 3 layers"):
        assert checkpointed(ckpt.apply(Net(), policy)) == numbered("layers", 3)


@pytest.mark.parametrize(
    ("name", "part"),
    [
        *[(name, "mlp") for name in ("llama", "bert", "t5", "torch", "opt", "deepseek_v3")],
        *[(name, "layernorm") for name in ("llama", "t5", "torch")],
        *[("qwen2_moe", part) for part in ("moe", "moe_act", "shared_experts")],
        ("deepseek_v3", "mla_up_proj"),
        ("llama", "*_proj"),
    ],
)
def test_megatrons_names_find_their_part_in_any_model(name, part):
    model, step = zoo.build(name)
    plain = ckpt.measure(model, step).activations
    assert ckpt.measure(ckpt.apply(model, f"selective:{part}"), step).activations < 0.97 * plain
    ckpt.verify(model, step)


def test_a_model_with_a_policy_can_be_exported():
    model, x = ckpt.apply(Net().eval(), "full"), batch()
    assert torch.equal(torch.export.export(model, (x,)).module()(x), model(x))


def test_importing_ckpt_imports_no_extra():
    extras = "{'transformers', 'transformer_engine', 'flash_attn', 'matplotlib'}"
    code = f"import sys, ckpt, ckpt.cli.main; print(sorted({extras} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
