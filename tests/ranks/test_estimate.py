"""`fsdp=2` on the plain model, against the allocator of a real run on two ranks."""

import dataclasses

import pytest
import torch
from torch.distributed.fsdp import fully_shard

import ckpt
from ckpt.memory.layer_hooks import stacks_of
from tests import toys
from tests.ranks import layouts
from tests.ranks.layouts import SHAPE, Model


def heavy_weights():
    """FSDP's buffers make most of its peak."""
    shape = dataclasses.replace(SHAPE, layers=4, hidden=128, seq=8, batch=2)
    x = layouts.batch(shape)
    return Model(shape), lambda model: model(x)


def llama():
    import transformers

    from tests import zoo

    config = zoo.CONFIGS["llama"]()
    config.update({"num_hidden_layers": 3, "vocab_size": 1000})
    toys.seed()
    tokens = torch.randint(3, 1000, (2, 24), device=layouts.device())
    model = transformers.AutoModelForCausalLM.from_config(config).to(tokens.device).train()
    return model, lambda model: model(input_ids=tokens, labels=tokens).loss


def shard(model):
    for module in (*stacks_of(model)[0], model):
        fully_shard(module, mesh=layouts.mesh())
    return model


def peaks(make, policy, **options):
    model, step = make()
    estimate = ckpt.estimate(model, step, policy=policy, fsdp=2, **options)
    return ckpt.measure(ckpt.apply(shard(model), policy), step, **options).peak, estimate.peak


@pytest.mark.parametrize(
    ("make", "policy", "options"),
    [
        (heavy_weights, "none", {}),
        (heavy_weights, "selective", {"accumulate": True}),
        (heavy_weights, "full", {"optimizer": "sgd"}),
        (heavy_weights, "uniform:2", {}),
        (heavy_weights, "uniform:3", {}),
        (llama, "none", {}),
        (llama, "selective", {}),
        (llama, "full", {}),
        (llama, "uniform:2", {"optimizer": "adamw", "accumulate": True}),
    ],
)
def test_the_estimate_is_within_5_percent_of_the_measured_peak(two_ranks, make, policy, options):
    measured, estimated = min(two_ranks(peaks, make, policy, **options))
    assert estimated == pytest.approx(measured, rel=0.05)


def planned_peak():
    """The lowest budget that a plan can meet takes nested groups, whose gathers must have been counted."""
    shape = dataclasses.replace(SHAPE, layers=8, seq=32, batch=32, attention="fused")
    model, x = Model(shape), layouts.batch(shape)
    with pytest.raises(ckpt.BudgetError) as refusal:
        ckpt.plan(model, lambda model: model(x), 1, fsdp=2)
    plan = ckpt.plan(model, lambda model: model(x), refusal.value.lowest, fsdp=2)
    assert any(layer.drops_input for layer in plan.layers)
    return ckpt.measure(ckpt.apply(shard(model), plan), lambda model: model(x)).peak, plan.budget


def test_a_plan_for_two_ranks_keeps_its_budget_on_them(two_ranks):
    measured, budget = min(two_ranks(planned_peak))
    assert 0.9 * budget <= measured <= budget


def measure_first():
    model, step = heavy_weights()
    ckpt.measure(shard(model), step)
    step(model)  # the root stays gathered, until FSDP's hook shards it for `state_dict`
    return model.state_dict()["shift"].to_local().numel()


def test_measuring_before_the_first_forward_leaves_fsdp_its_hooks(two_ranks):
    assert two_ranks(measure_first) == [128 // 2] * 2
