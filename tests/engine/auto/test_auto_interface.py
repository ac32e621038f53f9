"""Spelling `auto`, its status, copies, the compiler."""

import argparse
import copy
import gc
import json
import pickle
import weakref

import pytest
import torch
import yaml
from torch.optim import optimizer as optimizers

import ckpt
from ckpt.attach.forward import layers_in
from ckpt.compat import frames
from tests import compiled, toys
from tests.budgets import peaks_of
from tests.engine.auto.test_auto import budget_for, flops_of, toy_step
from tests.toys import Net, loss_of


@pytest.mark.parametrize(
    ("spelled", "text"),
    [
        (" Auto ", "auto"),
        ("auto: 70 gib", "auto:70GiB"),
        ("auto:70g", "auto:70GiB"),
        ("auto:1.5GB", "auto:1500MB"),
        ("auto:123457", "auto:123457"),
        ("auto:82.5 %", "auto:82.5%"),
        ("auto:100%", "auto:100%"),
    ],
)
def test_it_is_read_from_text_flags_and_yaml(spelled, text):
    flags = ckpt.add_arguments(argparse.ArgumentParser()).parse_args(["--recompute", spelled])
    config = yaml.safe_load(yaml.safe_dump({"recompute": spelled}))
    policies = [ckpt.Policy.parse(spelled), ckpt.Policy.from_args(flags), ckpt.Policy.from_args(config)]
    assert [*map(str, policies)] == [text] * 3
    assert ckpt.Policy.parse(text).limit == policies[0].limit


@pytest.mark.parametrize(
    ("spelled", "message"),
    [
        ("auto:70", "Give a unit"),
        ("auto:0.8", "auto:80%"),
        ("auto:120%", "at most 100%"),
        ("auto:plenty", "such as 70GiB"),
        ("auto:", "such as 70GiB"),
        ("auto+distribute", "no effect"),
        ("atuo", "Did you mean 'auto'"),
    ],
)
def test_a_bad_budget_is_refused_with_the_remedy(spelled, message):
    with pytest.raises(ckpt.PolicyError, match=message):
        ckpt.Policy.parse(spelled)


def test_on_a_cpu_it_needs_a_budget():
    with pytest.raises(ckpt.PolicyError, match="Give a budget"):
        toys.one_step(ckpt.apply(Net(), "auto"))


def test_it_can_be_estimated_planned_measured_and_verified():
    model, step = ckpt.apply(Net(), "auto:1GiB"), toy_step(32)
    assert ckpt.estimate(model, step).peak == ckpt.estimate(model, step, policy="none").peak
    with pytest.raises(ckpt.PolicyError, match="Give a budget"):
        ckpt.estimate(model, step, policy="auto", target="cpu")
    assert ckpt.estimate(model, step, policy="full").activations < ckpt.measure(model, step).activations
    assert ckpt.plan(model, step, "1GiB").extra_flops == 0
    ckpt.verify(model, step, steps=3)


def test_status_has_the_budget_the_peak_and_the_shares():
    model, step = Net(depth=6), toy_step(64)
    budget = budget_for(model, step, 1.7)
    (plain,), (full,) = (flops_of(ckpt.apply(model, policy), [step]) for policy in ("none", "full"))
    real = sum(flops_of(ckpt.apply(model, f"auto:{budget}"), [step] * 4)) / 4
    counted = ckpt.status(model)
    peak = max(peaks_of(ckpt.apply(model, f"auto:{budget}"), [step] * 4))
    status = ckpt.status(model)
    assert peak <= status.peak <= status.budget == budget
    assert counted.recomputed / counted.full_recomputes == pytest.approx((real - plain) / (full - plain), abs=0.1)
    assert "(an upper estimate)" in str(status)
    assert json.loads(status.to_json())["peak"] == status.peak
    assert f"recomputed {status.recomputed:.0%} of the layers' forward, where full" in str(status)


def test_a_copy_has_a_budget_of_its_own_and_nothing_outlives_the_model(no_collector):
    hooks = len(optimizers._global_optimizer_post_hooks)
    model, step = Net(depth=6), toy_step(64)
    flops = flops_of(ckpt.apply(model, f"auto:{budget_for(model, step, 1.7)}"), [step] * 3)
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert flops_of(duplicate, [step] * 3) == flops
    weight = weakref.ref(model.layers[0].up.weight)
    del model, duplicate
    gc.collect()
    assert (weight(), len(optimizers._global_optimizer_post_hooks)) == (None, hooks)


def test_a_policy_that_was_replaced_takes_no_room(no_collector):
    model, step = Net(depth=6), toy_step(96)
    budget = 2 * ckpt.measure(model, step).peak
    for _ in range(8):
        ckpt.apply(model, f"auto:{budget}")
        for _ in range(2):
            step(model).backward()
        assert toys.paths(model) == {"none"}


def test_what_it_learns_is_bounded():
    model = ckpt.apply(Net(depth=2), "auto:600KiB")
    for step in range(200):
        with torch.autocast("cpu", enabled=step % 2 == 1):
            loss_of(model(torch.randn(1 + step % 3, 1 + step // 7, toys.WIDTH))).backward()
    (learnt,) = layers_in(model)[0].stack.controller.devices.values()
    forecast = learnt.last.forecast
    assert len(forecast.observed) <= 2 * 3 * 10  # precisions, rows, and lengths at two for each doubling
    assert len(learnt.last.pool.heap) <= 2 * 10


def test_compiled_on_a_cpu_it_runs_as_full_says_so_and_compiles_no_more():
    with pytest.warns(ckpt.RecomputeWarning, match="runs as full"):
        auto = compiled.train("auto:1GiB", depth=3)
    full = compiled.train("full", depth=3)
    assert (auto.graphs, auto.kept) == (full.graphs, full.kept)
    assert all(map(torch.equal, auto.gradients, full.gradients))


def test_a_backward_whose_start_cannot_be_found_leaves_it_lean_and_warns(monkeypatch):
    model, step = Net(), toy_step(32)
    full = flops_of(ckpt.apply(model, "full"), [step] * 2)
    monkeypatch.setattr(frames, "_RUN_BACKWARD", None)
    with pytest.warns(ckpt.RecomputeWarning, match="The loss is not found"):
        assert flops_of(ckpt.apply(model, "auto:1GiB"), [step] * 2) == full
