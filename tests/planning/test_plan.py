"""Plans fit their budget on the real allocator, train the same, and recompute less than torch's settings."""

import copy
import functools
import math

import pytest
import torch
import transformers as hf
from torch import nn

import ckpt
from benchmarks import stock
from benchmarks.stock import transformers_switch
from ckpt.memory.cost import count_flops
from ckpt.memory.tracer import Job
from ckpt.planning.planner import Planner
from ckpt.simulation.targets import find_target
from tests import toys, zoo
from tests.toys import Net, batch, long, loss_of


def llama(layers, hidden, tokens, device="cpu", groups=2):
    sizes = {"hidden_size": hidden, "intermediate_size": 7 * hidden // 2, "num_hidden_layers": layers}
    config = hf.LlamaConfig(**sizes, num_attention_heads=8, num_key_value_heads=groups, vocab_size=64, use_cache=False)
    ids = torch.randint(64, (2, tokens), device=device)
    return hf.LlamaModel(config).to(device), lambda model, n=tokens: loss_of(model(ids[:, :n]).last_hidden_state)


def planner_for(model, step):
    return Planner(Job(model, step, find_target(next(model.parameters()).device), accumulate=True))


def gradients(model, step):
    toys.seed()
    step(model).backward()
    found = [parameter.grad for parameter in model.parameters() if parameter.grad is not None]
    model.zero_grad()
    return found


def assert_fits_and_trains_the_same(model, step, budget, planner=None, **options):
    """Returns the plan, which stays on the model. A planner saves time, as it prices the layers only once."""
    expected = gradients(ckpt.remove(model), step)
    plan = planner.fit(budget).plan if planner else ckpt.plan(model, step, budget, **options)
    ckpt.apply(model, plan)
    for _ in ("first step", "steady step"):
        assert toys.same(expected, gradients(model, step))
    report = ckpt.measure(model, step, **options)
    assert report.peak <= plan.peak <= budget
    assert report.policy == plan
    return plan


@pytest.mark.long
def test_plans_fit_each_budget_with_about_half_the_recompute_of_the_best_stock_setting():
    model, step = llama(8, 128, 128)
    settings = stock.measure_all(model, step, stock.settings(8))
    states, plain = settings["none"].states, settings["none"]
    planner, ours, theirs = planner_for(model, step), 0, 0
    for percent in range(25, 61, 5):
        room = plain.peak * percent // 100
        plan = assert_fits_and_trains_the_same(model, step, states + room, planner, accumulate=True)
        assert plan.peak > states + 0.97 * room or plan.extra_flops == 0
        flops, best = count_flops(model, step), min(other.flops for other in settings.values() if other.peak <= room)
        assert flops <= best
        assert plan.extra_flops == pytest.approx(flops / plain.flops - 1, abs=1e-4)
        ours, theirs = ours + flops - plain.flops, theirs + best - plain.flops
    assert ours <= 0.55 * theirs


@pytest.mark.long
def test_with_dropout_on_a_cpu_a_plan_still_does_no_more_flops_than_torchs_selective():
    model, step = zoo.build("gpt2")
    torchs = stock.measure_all(model, step, {"all": stock.settings(zoo.LAYERS)["selective, all matmuls"]})["all"]
    ckpt.apply(model, ckpt.plan(model, step, torchs.states + torchs.peak, accumulate=True))
    assert count_flops(model, step) <= torchs.flops


@pytest.mark.long
def test_nested_groups_fit_in_two_thirds_of_torchs_checkpoint_on_every_layer():
    model, step = llama(32, 64, 64)
    torchs = stock.measure_all(model, step, {"all": functools.partial(stock.checkpoint_layers, count=32)})["all"]
    plan = assert_fits_and_trains_the_same(model, step, torchs.states + int(0.65 * torchs.peak), accumulate=True)
    assert any(layer.rebuilds for layer in plan.layers)
    assert count_flops(model, step) < 1.5 * torchs.flops


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_full_peaks_no_higher_than_torchs_checkpoint(name):
    model, step = zoo.build(name)
    settings = {"torch": functools.partial(stock.checkpoint_layers, count=zoo.LAYERS), "ours": stock.under("full")}
    measured = stock.measure_all(model, step, settings)
    assert measured["ours"].peak <= measured["torch"].peak


@pytest.mark.parametrize("name", ["gpt2", *map(long, ("bloom", "t5", "mixtral", "torch"))])
def test_the_lowest_peak_that_an_error_names_and_a_budget_above_it_are_met(name, device, repeatable):
    model, step = zoo.build(name, device)
    plain = ckpt.measure(model, step, accumulate=True)
    with pytest.raises(ckpt.BudgetError, match=r"lowest reachable peak is .* The peak lies in the") as refusal:
        (planner := planner_for(model, step)).fit(plain.parameters)
    lowest = refusal.value.lowest
    step(ckpt.remove(model)).backward()
    first_under_full = toys.first_step(ckpt.apply(model, "full"), step, device)[1]
    # On CUDA each checksum of a first call takes a 512-byte block, and a plan leaves room for more than are taken.
    checksums = 2**19 if device.type == "cuda" else 0
    assert lowest - plain.parameters - plain.gradients <= 1.03 * first_under_full + checksums
    for budget in (lowest, (lowest + plain.peak) // 2):
        assert_fits_and_trains_the_same(model, step, budget, planner, accumulate=True)


@pytest.mark.parametrize("engine", ["auto", "rerun"])
@pytest.mark.long
def test_deep_nesting_is_exact_with_dropout_and_a_second_backward(engine):
    x = batch()
    with pytest.raises(ckpt.BudgetError) as refusal:
        ckpt.plan(Net(depth=12), lambda model: loss_of(model(x)), 1, accumulate=True)
    plan = ckpt.plan(Net(depth=12), lambda model: loss_of(model(x)), refusal.value.lowest, accumulate=True)
    assert max(layer.rebuilds for layer in plan.layers) > 1

    def twice(model):
        loss = loss_of(model(batch()))
        loss.backward(retain_graph=True)
        loss.backward()

    toys.assert_same_training(lambda: Net(depth=12), twice, plan, engine=engine)


@pytest.mark.parametrize("share", [0.22, 0.5])
@pytest.mark.long
def test_the_first_step_and_shorter_batches_fit_too(share, device):
    model, step = llama(8, 64, 512, device, groups=8)  # CUDA's float32 attention is unfused on grouped keys until 2.14
    plain = ckpt.measure(model, step, accumulate=True)
    states = plain.parameters + plain.gradients
    budget = states + int(share * (plain.peak - states))
    step(model).backward()
    ckpt.apply(model, ckpt.plan(model, step, budget, accumulate=True))
    assert states + toys.first_step(model, step, device)[1] <= budget
    for tokens in (511, 100, 1):
        assert ckpt.measure(model, functools.partial(step, n=tokens), accumulate=True).peak <= budget


def test_a_layer_that_runs_several_times_is_planned_for():
    class Looped(Net):
        def forward(self, x):
            return super().forward(super().forward(x))

    model, x = Looped(), batch()
    plain = ckpt.measure(model, lambda model: loss_of(model(x)))
    assert_fits_and_trains_the_same(model, lambda model: loss_of(model(x)), plain.peak * 6 // 10)


def test_frozen_layers_and_the_optimizer_count():
    model, x = Net(depth=5), batch()
    nn.ModuleList([model.embed, *model.layers[:2]]).requires_grad_(False)
    plain = ckpt.measure(model, lambda model: loss_of(model(x)), optimizer="adamw")
    budget = plain.peak - plain.activations // 4
    plan = assert_fits_and_trains_the_same(model, lambda model: loss_of(model(x)), budget, optimizer="adamw")
    assert [layer.keeps for layer in plan.layers[:2]] == ["everything"] * 2


@pytest.mark.filterwarnings("ignore::FutureWarning")
@pytest.mark.long
def test_a_plan_takes_the_place_of_transformers_own_checkpointing():
    model, step = zoo.build("llama")
    budget = ckpt.measure(model, step).peak * 7 // 10
    transformers_switch(model)
    assert_fits_and_trains_the_same(model, step, budget)


def test_with_room_to_spare_nothing_is_recomputed_or_attached():
    model, x = Net(), batch()
    plan = assert_fits_and_trains_the_same(model, lambda model: loss_of(model(x)), 2**30)
    assert (plan.extra_flops, plan.extra_time) == (0, 0)
    assert not any(isinstance(layer, ckpt.Checkpointed) for layer in model.layers)


def test_a_copy_of_a_planned_model_has_the_plan():
    model, x = Net(), batch()
    plain = ckpt.measure(model, lambda model: loss_of(model(x)))
    plan = ckpt.plan(model, lambda model: loss_of(model(x)), plain.peak * 7 // 10)
    report = ckpt.measure(copy.deepcopy(ckpt.apply(model, plan)), lambda model: loss_of(model(x)))
    assert (report.policy, report.peak <= plan.peak) == (plan, True)


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [("70GiB", 70 * 2**30), ("70 GB", 70 * 10**9), ("70g", 70 * 2**30), (" 1.5 mib", 3 * 2**19), (7e10, 7 * 10**10)],
)
def test_budgets_parse(text, nbytes):
    assert ckpt.plan(Net(depth=1), lambda model: loss_of(model(batch())), text).budget == nbytes


@pytest.mark.parametrize("budget", ["", "lots", "70 GBs", "1,5g", "-1g", 0, -5, math.nan, math.inf, None, True, "80%"])
def test_a_bad_budget_is_refused(budget):
    with pytest.raises(ckpt.BudgetError, match="such as 70GiB"):
        ckpt.plan(Net(), lambda model: loss_of(model(batch())), budget)
