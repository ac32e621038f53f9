"""Stacks of Transformer Engine's layers, in float32 and FP8, against the same stacks with no checkpointing."""

import functools

import pytest
import torch

import ckpt
from tests.packages.environment import DEVICE, launches, require
from tests.packages.training import POLICIES, differences, gradients, train

te = require("transformer_engine.pytorch")

from tests.packages.te_models import (  # noqa: E402
    BATCH,
    HEADS,
    RECIPES,
    TOKENS,
    WIDTH,
    MixedLayer,
    Stack,
    build,
    forward,
    llama_layer,
    scales,
    trained,
    transformer_layer,
    use_attention,
)

each_recipe = pytest.mark.parametrize("recipe", RECIPES)
each_policy = pytest.mark.parametrize("policy", POLICIES)
# Behind a fused kernel `selective` may have nothing to drop, which has a test of its own.
may_save_nothing = pytest.mark.filterwarnings("ignore:.*selective saves nothing:ckpt.RecomputeWarning")
bf16_layer = functools.partial(transformer_layer, torch.bfloat16)


def activations(model, recipe="fp32"):
    return ckpt.measure(model, functools.partial(forward, recipe=recipe)).activations


@each_recipe
@each_policy
def test_gradients_and_scale_history_are_those_of_no_checkpointing(policy, recipe):
    expected = trained(build(), recipe)
    assert not differences(trained(ckpt.apply(build(), policy), recipe), expected)


@each_recipe
@pytest.mark.parametrize("policy", ["selective", "full"])
def test_rmsnorm_swiglu_and_grouped_queries_stay_exact(policy, recipe):
    expected = trained(build(llama_layer), recipe)
    assert not differences(trained(ckpt.apply(build(llama_layer), policy), recipe), expected)


@each_recipe
@each_policy
def test_layers_that_mix_te_and_torch_stay_exact(policy, recipe):
    expected = trained(build(MixedLayer), recipe)
    assert not differences(trained(ckpt.apply(build(MixedLayer), policy), recipe), expected)


@each_recipe
@each_policy
def test_a_stack_of_te_layers_and_torch_layers_stays_exact(policy, recipe):
    def alternating():
        torch_layer = functools.partial(torch.nn.TransformerEncoderLayer, WIDTH, HEADS, 4 * WIDTH, device=DEVICE)
        return Stack(layer for te_layer in build(depth=2).layers for layer in (torch_layer(), te_layer))

    expected = trained(alternating(), recipe)
    assert not differences(trained(ckpt.apply(alternating(), policy), recipe), expected)


@each_recipe
@pytest.mark.parametrize("policy", ["selective", "full", "uniform:2"])
def test_weights_cached_by_is_first_microbatch_stay_exact(policy, recipe):
    def run(model):
        return train(model, lambda model, i: forward(model, recipe, is_first_microbatch=i == 0), lambda: scales(model))

    expected = run(build())
    assert not differences(run(ckpt.apply(build(), policy)), expected)


@pytest.mark.parametrize("recipe", ["current", "delayed"])
def test_cached_weights_stay_exact_with_two_micro_batches_in_flight(recipe):
    def run(model):
        return train(model, lambda model, _: sum(forward(model, recipe, is_first_microbatch=i == 0) for i in range(2)))

    expected = run(build())
    assert not differences(run(ckpt.apply(build(), "full")), expected)


def test_a_backward_after_the_weight_cache_was_refilled_is_refused():
    model = ckpt.apply(build(), "full")
    losses = [forward(model, "delayed", is_first_microbatch=first) for first in (True, False, True)]
    with pytest.raises(ckpt.RecomputeError, match="refilled the FP8 weight cache"):
        losses[1].backward()


@pytest.mark.parametrize("recipe", ["current", "delayed"])
def test_autocast_entered_inside_the_layer_updates_the_scales_once(recipe):
    class OwnAutocast(MixedLayer):
        def forward(self, x):
            with te.autocast(recipe=RECIPES[recipe]):
                return super().forward(x)

    expected = trained(build(OwnAutocast))
    assert not differences(trained(ckpt.apply(build(OwnAutocast), "full")), expected)


@each_recipe
def test_checkpoint_core_attention_inside_full_stays_exact(recipe):
    expected = trained(build(), recipe, checkpoint_core_attention=True)
    assert not differences(trained(ckpt.apply(build(), "full"), recipe, checkpoint_core_attention=True), expected)


@each_recipe
@pytest.mark.parametrize("policy", ["selective", "full"])
def test_dropout_from_the_generator_tracker_of_te_stays_exact(policy, recipe):
    def tracked():
        tracker = te.distributed.CudaRNGStatesTracker()
        tracker.add("model-parallel-rng", 7)
        return build(functools.partial(transformer_layer, get_rng_state_tracker=lambda: tracker))

    expected = trained(tracked(), recipe)
    assert not differences(trained(ckpt.apply(tracked(), policy), recipe), expected)


@pytest.mark.parametrize("policy", ["selective", "full", "uniform:2"])
@pytest.mark.parametrize("order", [(0, 1, 2), (2, 1, 0), (1, 2, 0), (1, 2)], ids=str)
def test_delayed_scaling_is_exact_in_any_order_of_backwards(order, policy):
    """Three forwards, and then the backwards in `order`. In the last order the first forward gets none."""

    def run(model):
        for _ in range(3):
            losses = [forward(model, "delayed") for _ in range(3)]
            for index in order:
                losses[index].backward()
        return gradients(model) | scales(model)

    expected = run(build())
    assert not differences(run(ckpt.apply(build(), policy)), expected)


@each_recipe
def test_an_evaluation_between_forward_and_backward_changes_nothing(recipe):
    def loss_then_evaluation(model, _):
        loss = forward(model, recipe)
        with torch.no_grad():
            forward(model.eval())
        model.train()
        return loss

    expected = train(build(), loss_then_evaluation)
    assert not differences(train(ckpt.apply(build(), "full"), loss_then_evaluation), expected)


@each_recipe
def test_measure_leaves_no_trace_on_the_scales(recipe):
    expected = trained(ckpt.apply(build(), "none"), recipe)
    model = ckpt.apply(build(), "full")
    activations(model, recipe)
    assert not differences(trained(model, recipe), expected)


@each_recipe
def test_full_keeps_at_most_a_quarter_of_an_eight_layer_stack(recipe):
    plain = activations(build(depth=8), recipe)
    assert activations(ckpt.apply(build(depth=8), "full"), recipe) <= 0.25 * plain


@each_recipe
def test_uniform_keeps_one_input_for_each_group(recipe):
    one_input = TOKENS * BATCH * WIDTH * 4
    full = activations(ckpt.apply(build(depth=4), "full"), recipe)
    assert activations(ckpt.apply(build(depth=4), "uniform:2"), recipe) <= full - 1.9 * one_input


@each_recipe
@pytest.mark.parametrize("policy", ["selective", "selective:core_attn"])
def test_selective_drops_the_score_matrices_of_an_unfused_core(policy, recipe):
    scores = 3 * BATCH * HEADS * TOKENS * TOKENS * 4
    plain = activations(build(), recipe)
    assert activations(ckpt.apply(build(), policy), recipe) <= plain - 2 * scores  # before and after dropout


@pytest.mark.parametrize("policy", ["selective", "selective:core_attn"])
def test_selective_drops_the_score_matrices_around_the_softmax_kernel_of_te(policy, monkeypatch):
    use_attention("unfused", monkeypatch)
    scores = 3 * BATCH * HEADS * TOKENS * TOKENS * 2
    plain = activations(build(bf16_layer))
    assert activations(ckpt.apply(build(bf16_layer), policy)) <= plain - 2 * scores


@may_save_nothing
@each_policy
@pytest.mark.parametrize("recipe", ["fp32", "delayed"], ids=["bf16", "delayed"])
@pytest.mark.parametrize("backend", ["unfused", "flash", "fused"])
def test_dropout_in_each_attention_backend_stays_exact(backend, recipe, policy, monkeypatch):
    use_attention(backend, monkeypatch)
    expected = trained(build(bf16_layer), recipe)
    assert not differences(trained(ckpt.apply(build(bf16_layer), policy), recipe), expected)


@may_save_nothing
@pytest.mark.parametrize("policy", ["selective", "full"])
@pytest.mark.parametrize(("backend", "name"), [("unfused", "unfused"), ("flash", "flash-attn"), ("fused", "cuDNN")])
def test_report_names_the_attention_backend(backend, name, policy, monkeypatch):
    use_attention(backend, monkeypatch)
    report = ckpt.measure(ckpt.apply(build(bf16_layer), policy), forward)
    assert [name in layer.attention for layer in report.layers] == [True] * 3


@pytest.mark.software_gpu
@may_save_nothing
@pytest.mark.parametrize("engine", ["auto", "rerun"])
@pytest.mark.parametrize(("backend", "kernel"), [("flash", "fwd"), ("fused", "fused_attn_fwd")])
def test_selective_never_redoes_fused_attention(backend, kernel, engine, monkeypatch):
    use_attention(backend, monkeypatch)
    model = ckpt.apply(build(bf16_layer), "selective", engine=engine)
    for _ in range(3):
        launches.clear()
        forward(model).backward()
        assert launches[kernel] == 3


def test_selective_says_so_when_it_can_reach_nothing():
    model = ckpt.apply(build(functools.partial(te.LayerNormMLP, WIDTH, 4 * WIDTH, device=DEVICE)), "selective")
    with pytest.warns(ckpt.RecomputeWarning, match="selective saves nothing"):
        forward(model, "current")


@each_recipe
@pytest.mark.parametrize("policy", ["selective", "full", "uniform:2"])
def test_its_functions_are_nodes_on_the_steady_path(policy, recipe):
    model = ckpt.apply(build(), policy)
    for _ in range(3):
        forward(model, recipe).backward()
    assert [(layer.path, layer.why) for layer in ckpt.status(model).layers] == [("steady", "")] * 3
