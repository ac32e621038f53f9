"""A policy holds whenever, and however often, a library's own checkpointing is switched."""

import ast
import collections
import copy
import io
import re

import peft
import pytest
import torch
import transformers as hf
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import apply_activation_checkpointing
from torch.utils.checkpoint import checkpoint

import ckpt
from ckpt.memory.cost import count_flops
from tests import budgets, toys
from tests.toys import Layer, Net

RUN = budgets.Run(config={"use_cache": True})


def on(model, **options):
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)(options or None)
    return model


def off(model):
    (getattr(model, "activation_checkpointing_disable", None) or model.gradient_checkpointing_disable)()
    return model


def selective(model):
    return ckpt.apply(model, "selective")


def pickled(model):
    model.disable_input_require_grads()  # Transformers' hook is a local function
    torch.save(model, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=False)


def layer_calls(model, step, kind="MLP"):
    """How often the Python of each layer runs in a step. A stock checkpoint runs it twice."""
    calls = []
    parts = [part for part in model.modules() if type(part).__name__.endswith(kind)]
    hooks = [part.register_forward_pre_hook(lambda *_: calls.append(1)) for part in parts]
    step(model).backward()
    for hook in hooks:
        hook.remove()
    model.zero_grad()
    return len(calls) / len(parts)


ORDERS = {
    "on first": [on, selective],
    "on afterwards": [selective, on],
    "reentrant": [selective, lambda model: on(model, use_reentrant=True)],
    "off and on": [on, selective, off, on],
    "through the inner model": [selective, lambda model: (on(model.model), model)[1]],
    "a policy on the inner model": [lambda model: (selective(model.model), model)[1], on],
    "another policy first": [lambda model: ckpt.apply(model, "full"), on, selective],
    "on a copy": [selective, copy.deepcopy, on],
    "after a pickle": [selective, on, pickled, off, on],
}


@pytest.mark.parametrize("order", ORDERS)
def test_the_policy_alone_runs_and_the_cache_is_off(order):
    batch, model = RUN.batch(padding=9), RUN.build()
    alone, step = selective(copy.deepcopy(model)), RUN.step(batch)
    for change in ORDERS[order]:
        model = change(model)
    assert model(**batch).past_key_values is None
    assert layer_calls(model, step) == 1
    uncached = RUN.step(batch | {"use_cache": False})
    assert ckpt.measure(model, step).activations == pytest.approx(ckpt.measure(alone, uncached).activations, rel=0.01)
    assert toys.paths(model) == {"steady"}


def test_switching_in_mid_run_changes_nothing():
    def make():
        return budgets.Run(lora=True, precision="bf16", config={"attention_dropout": 0.1}).build()

    def program(model):
        if ckpt.status(model).layers:
            on(off(model))
        RUN.step(RUN.batch(tokens=int(torch.randint(40, 90, ())), padding=5))(model).backward()

    plain, switched = (toys.trace(make, program, policy, steps=6) for policy in (None, "selective"))
    toys.assert_identical(*({k: v for k, v in seen.items() if "checkpointing" not in k} for seen in (plain, switched)))


@pytest.mark.parametrize(("changes", "calls"), [([on, selective], 2), ([selective, on], 2), ([on, selective, off], 1)])
def test_remove_leaves_the_switch_as_it_was_last_set(changes, calls):
    model, step = RUN.build(), RUN.step(RUN.batch())
    for change in changes:
        change(model)
    assert layer_calls(ckpt.remove(model), step) == calls
    assert layer_calls(on(model), step) == 2
    assert [name for module in model.modules() for name in vars(module) if "ckpt" in name] == []


def test_the_layers_that_block_leaves_are_not_checkpointed_either():
    step = RUN.step(RUN.batch() | {"use_cache": False})
    switched, alone = on(ckpt.apply(RUN.build(), "block:1")), ckpt.apply(RUN.build(), "block:1")
    assert count_flops(switched, step) == count_flops(alone, step)


@pytest.mark.skipif(not hasattr(hf.PreTrainedModel, "activation_checkpointing_enable"), reason="needs offload=")
@pytest.mark.parametrize("is_first", [True, False])
def test_its_offload_is_not_dropped_in_silence(is_first):
    def both(policy):
        changes = [lambda: ckpt.apply(model, policy), lambda: model.activation_checkpointing_enable(offload=True)]
        for change in changes if is_first else changes[::-1]:
            change()

    model = RUN.build()
    with pytest.warns(ckpt.RecomputeWarning, match=r"Use full\+offload"):
        both("full")
    both("full+offload")
    RUN.step(RUN.batch())(model).backward()
    assert ckpt.status(model).layers[0].offloaded == 4 * RUN.rows * RUN.tokens * RUN.hidden


def test_with_no_stack_the_wrapped_modules_are_the_layers():
    model = nn.Sequential(collections.OrderedDict(encoder=Layer(), middle=nn.ReLU(), decoder=nn.Linear(toys.WIDTH, 4)))
    wrap_layers(model)
    toys.one_step(ckpt.apply(model, "full"))
    assert [layer.kept for layer in ckpt.status(model).layers] == [toys.batch().nbytes]


def test_none_leaves_the_switch_alone():
    assert layer_calls(on(ckpt.apply(RUN.build(), "none")), RUN.step(RUN.batch())) == 2


@pytest.mark.parametrize("is_first", [True, False])
def test_pefts_preparation_for_kbit_training(is_first, tmp_path):
    RUN.build().save_pretrained(tmp_path)
    quantized = hf.BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = hf.AutoModelForCausalLM.from_pretrained(tmp_path, quantization_config=quantized, device_map="cpu")
    model = peft.prepare_model_for_kbit_training(selective(model) if is_first else model)
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear")).train()
    model, step = model if is_first else selective(model), RUN.step(RUN.batch())
    assert layer_calls(model, step) == 1
    assert all(layer.dropped for layer in ckpt.status(model).layers)


def test_the_compiler_takes_the_policy_under_the_switch():
    model, step = on(ckpt.apply(budgets.Run(layers=2).build(), "full")), RUN.step(RUN.batch())
    step(torch.compile(model, backend="aot_eager")).backward()
    assert toys.paths(model) == {"compiled"}


class Flagged(Net):
    """As timm's models are."""

    grad_checkpointing = False

    def set_grad_checkpointing(self, enable=True):
        self.grad_checkpointing = enable

    def forward(self, x):
        x = self.embed(x)
        for layer in self.layers:
            x = checkpoint(layer, x, use_reentrant=False) if self.grad_checkpointing else layer(x)
        return x


def wrap_layers(model):
    apply_activation_checkpointing(model, check_fn=lambda module: isinstance(module, Layer))


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("switch", [lambda model: model.set_grad_checkpointing(), wrap_layers], ids=["flag", "wrapper"])
def test_a_flag_and_torchs_wrapper(switch, is_first):
    def step(model):
        return toys.loss_of(model(x))

    model, x = Flagged(), toys.batch()
    alone = selective(copy.deepcopy(model))
    for change in (selective, switch) if is_first else (switch, selective):
        change(model)
    step(model).backward()
    assert layer_calls(model, step, "LayerNorm") == 1
    assert ckpt.measure(model, step).activations == ckpt.measure(alone, step).activations
    assert layer_calls(ckpt.remove(model), step, "LayerNorm") == 2


def test_most_activations_outside_the_layers_is_a_warning_whose_remedy_works():
    class Small(nn.Module):
        def __init__(self):
            super().__init__()
            self.one, self.two = nn.Linear(toys.WIDTH, 4), nn.Linear(4, toys.WIDTH)

        def forward(self, x):
            return self.two(self.one(x).relu())

    class Unlisted(Net):
        def __init__(self):
            super().__init__(Small, depth=2)
            self.first, self.middle, self.last = Layer(), Layer(), Layer()

        def forward(self, x):
            return self.last(self.middle(self.first(super().forward(x))))

    def step(model):
        return toys.loss_of(model(x))

    model, x = ckpt.apply(Unlisted(), "full"), toys.batch()
    with pytest.warns(ckpt.RecomputeWarning, match="activations lie outside the layers") as caught:
        step(model).backward()
    layers = ast.literal_eval(re.search(r"layers=(\[.*\])", str(caught[0].message))[1])
    assert toys.kept_ratio(Unlisted, step, "full", layers=layers) < 0.15
