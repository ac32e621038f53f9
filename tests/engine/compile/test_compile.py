"""Under `torch.compile`, the compiler does the recomputing that the policy asks for."""

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn

import ckpt
from ckpt.attach.planned import weights_digest
from ckpt.plans import LayerPlan
from tests import compiled, toys
from tests.compiled import SBH, TOKENS, UP_FLOPS, assert_keeps, compile_model, plain, train
from tests.toys import BATCH, WIDTH, Layer, Net, batch, loss_of


@pytest.mark.parametrize(
    ("policy", "how", "apply_first", "share", "layer_inputs"),
    [
        ("full", compiled.compile_wrapped, False, 0.25, 8),
        ("selective", compiled.compile_in_place, True, 0.8, 8 * 10),  # the paper's 20sbh, at 2 bytes a number
    ],
)
def test_layers_compiled_one_by_one_share_a_graph_and_train_the_same(policy, how, apply_first, share, layer_inputs):
    outcome = train(policy, how, apply_first=apply_first)
    torch.testing.assert_close(outcome.gradients, plain().gradients)
    assert outcome.graphs == 1
    assert outcome.kept <= share * plain().kept
    assert_keeps(outcome, layer_inputs)


class Small(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 4 * WIDTH), nn.Linear(4 * WIDTH, WIDTH)

    def forward(self, x):
        return self.down(F.gelu(self.up(x)))


class SmallWithDropout(Small):
    def forward(self, x):
        return x + F.dropout(super().forward(x), 0.1)


def test_inductor_trains_the_same_with_dropout_on():
    """The layer is small, as each of its kernels takes seconds to build."""
    expected = plain(SmallWithDropout, backend="inductor")
    for policy, share in (("selective", 0.8), ("full", 0.25)):
        outcome = train(policy, layer=SmallWithDropout, backend="inductor")
        torch.testing.assert_close(outcome.gradients, expected.gradients)
        assert outcome.kept <= share * expected.kept


def test_a_backend_with_no_partitioner_still_saves_and_repeats_dropout():
    outcome = train("full", backend="eager")
    torch.testing.assert_close(outcome.gradients, plain(backend="eager").gradients, rtol=0, atol=0)
    assert_keeps(outcome, 8)


def test_a_whole_model_keeps_one_input_for_each_group():
    outcome = train("uniform:2", compile_model, SmallWithDropout, depth=3, apply_first=True)
    torch.testing.assert_close(outcome.gradients, plain(SmallWithDropout, 3).gradients)
    assert outcome.graphs == 1
    assert outcome.kept // SBH == 2


def test_groups_of_layers_that_are_compiled_one_by_one_run_as_full_and_warn_once():
    with pytest.warns(ckpt.RecomputeWarning, match="uniform:2 runs as full") as caught:
        outcome = train("uniform:2", layer=Small)
    assert [item.category for item in caught].count(ckpt.RecomputeWarning) == 1
    assert outcome.graphs == 1
    assert_keeps(outcome, 8)


class Unfused(Layer):
    def attend(self, x, mask=None):
        q, k, v = self.qkv(self.norm1(x)).chunk(3, -1)
        return self.proj(torch.softmax(q @ k.mT / 8, -1) @ v)


def test_a_named_part_is_dropped_and_nothing_else():
    scores = 8 * BATCH * TOKENS * TOKENS * 4
    outcome, expected = train("selective:core_attn", layer=Unfused), plain(Unfused)
    torch.testing.assert_close(outcome.gradients, expected.gradients)
    assert expected.kept - outcome.kept == pytest.approx(scores, rel=0.02)


def test_selective_keeps_the_sum_of_a_linear_and_its_adapter():
    def adapted():
        config = peft.LoraConfig(r=2, target_modules=["qkv", "proj", "up"], init_lora_weights=False)
        return peft.inject_adapter_in_model(config, Layer()).requires_grad_(True)

    assert_keeps(train("selective", layer=adapted), 8 * 10)


def planned(*layers):
    def make(model):
        named = tuple(LayerPlan(f"layers.{index}", **layer) for index, layer in enumerate(layers))
        return ckpt.Plan(layers=named, weights=weights_digest(model))

    return make


UP = ("up", "aten.addmm.default", 0, 0)
KEEPS_UP, KEEPS_INPUT = {"keeps": "listed", "listed": (UP,)}, {"keeps": "input"}


def test_a_plan_keeps_the_listed_results_and_does_not_redo_them():
    full = train(planned(*[KEEPS_INPUT] * 3), depth=3)
    full_flops = full.backward_flops()
    attention = {"keeps": "listed", "listed": (("", "attention", 0, 0),)}
    outcome = train(planned(KEEPS_UP, attention, KEEPS_UP), depth=3)
    torch.testing.assert_close(outcome.gradients, plain(depth=3).gradients)
    assert outcome.graphs == 2
    assert (outcome.kept - full.kept) / SBH == pytest.approx(4 + 1 + 4, abs=0.15)
    assert full_flops - outcome.backward_flops() == 2 * UP_FLOPS


def test_a_plan_groups_layers_and_warns_of_inputs_that_it_would_rebuild():
    plan = planned(KEEPS_INPUT, {**KEEPS_INPUT, "grouped": True}, {**KEEPS_INPUT, "rebuilds": 1})
    with pytest.warns(ckpt.RecomputeWarning, match=r"layers\.2: .* recomputes nothing twice"):
        outcome = train(plan, compile_model, SmallWithDropout, depth=3)
    torch.testing.assert_close(outcome.gradients, plain(SmallWithDropout, 3).gradients)
    assert outcome.kept // SBH == 2


def test_a_listed_tensor_that_the_compiler_does_not_make_is_named():
    with pytest.warns(ckpt.RecomputeWarning, match=r"1 of the 2 tensors .*no aten\.sin\.default in up"):
        train(planned({"keeps": "listed", "listed": (UP, ("up", "aten.sin.default", 0, 0))}), layer=Small, depth=1)


def test_another_policy_takes_effect_on_a_model_that_has_run_compiled():
    torch.compiler.reset()
    model, x = Net(Small, 2), batch(TOKENS)
    run = torch.compile(model, backend="aot_eager", fullgraph=True)
    kept = []
    for policy in ("none", "full", "selective", "none"):
        loss_of(ckpt.apply(run, policy)(x)).backward()
        kept.append(toys.first_step(run, lambda run: loss_of(run(x)), x.device)[0] // SBH)
    assert kept == [2 * (1 + 4 + 4), 2 * 1, 2 * (1 + 4), 2 * (1 + 4 + 4)]


def test_wrap_measure_and_verify_take_a_compiled_layer():
    torch.compiler.reset()
    layer, x = ckpt.wrap(torch.compile(Small(), backend="aot_eager", fullgraph=True), "selective"), batch(TOKENS)
    report = ckpt.measure(layer, lambda layer: loss_of(layer(x)))
    assert report.activations // SBH == 4
    assert [item.engine for item in report.layers] == ["compiler"]
    assert "not-recorded" not in [finding.code for finding in report.findings]
    ckpt.verify(layer, lambda layer: loss_of(layer(x)))


def test_more_kinds_of_layer_than_dynamo_holds_versions_of_a_function():
    torch.compiler.reset()
    kinds = [type(f"Kind{number}", (nn.Linear,), {}) for number in range(torch._dynamo.config.recompile_limit + 1)]
    backend = compiled.Backend()
    for kind in kinds:
        layer = ckpt.wrap(kind(2, 2), "full")
        layer.compile(backend=backend, fullgraph=True)
        with torch.no_grad():
            layer(torch.ones(2))
    assert backend.graphs == len(kinds)


class Centred(Small):
    def __init__(self):
        super().__init__()
        self.register_buffer("centre", torch.ones(WIDTH))

    def forward(self, x):
        self.centre.mul_(0.5)
        return super().forward(x * self.centre)


class AddsToItsInput(Small):
    def forward(self, x):
        x += super().forward(x.clone())
        return x


@pytest.mark.parametrize("layer", [Centred, AddsToItsInput])
def test_what_the_forward_overwrites_is_not_recomputed_from(layer):
    uncompiled = train("none", lambda model, **options: model, layer, depth=2)
    torch.testing.assert_close(train("full", layer=layer, depth=2).gradients, uncompiled.gradients)


class UsesTheDefaultDtype(Small):
    def forward(self, x):
        return super().forward(x * torch.rand(WIDTH) * torch.linspace(0, 1.1, WIDTH) + torch.arange(WIDTH) / 7)


def test_the_default_dtype_may_change_before_the_backward():
    torch.compiler.reset()
    layer = torch.compile(ckpt.wrap(UsesTheDefaultDtype(), "full"), backend="aot_eager", fullgraph=True)

    def gradients(dtype):
        toys.seed()
        loss = loss_of(layer(batch()))
        torch.set_default_dtype(dtype)
        try:
            return list(torch.autograd.grad(loss, list(layer.parameters())))
        finally:
            torch.set_default_dtype(torch.float32)

    assert toys.same(gradients(torch.float32), gradients(torch.bfloat16))


def test_under_a_mode_that_switches_the_compiler_off_the_tape_takes_over():
    torch.compiler.reset()
    model, x = compiled.compile_in_place(ckpt.apply(Net(Small, 2), "selective"), backend="aot_eager"), batch(TOKENS)
    with toys.Operators():
        kept, _ = toys.first_step(model, lambda model: loss_of(model(x)), x.device)
    assert kept // SBH == 2 * (1 + 4)


def llama():
    toys.seed()
    torch.compiler.reset()
    size = {"hidden_size": 32, "intermediate_size": 96, "num_hidden_layers": 2, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**size, vocab_size=4000)).train()


@pytest.mark.parametrize("chunked", [False, True])
def test_llama_compiles_whole_with_its_side_effects_and_a_chunked_loss(chunked):
    """Writing to the cache is a side effect that torch's checkpoint refuses, as it does the `kernels` package's."""
    ids = torch.randint(4000, (2, 64))

    def outcome(model):
        output = model(ids, labels=ids, use_cache=True)
        output.loss.backward()
        return [output.loss, output.past_key_values.layers[1].keys, *(p.grad for p in model.parameters())]

    expected, settings = outcome(llama()), torch._dynamo.config.get_config_copy()
    backend, model = compiled.Backend(), ckpt.apply(llama(), "full")
    whole = not chunked or torch.__version__ >= "2.13"  # before, Dynamo cannot delete from an object's dictionary
    model = torch.compile(ckpt.chunk_loss(model) if chunked else model, backend=backend, fullgraph=whole)
    torch.testing.assert_close(outcome(model), expected)
    kept, _ = toys.first_step(model, lambda model: model(ids, labels=ids, use_cache=True).loss, ids.device)
    logits = 0 if chunked else 125
    assert kept < (8 + logits) * ids.numel() * 32 * 4  # in hidden states, of which a layer alone would keep 25
    assert backend.graphs == 1 or not whole
    assert torch._dynamo.config.get_config_copy() == settings
