"""Plans at random budgets for random models hold on every step of a run whose batches and code change."""

import functools
import random

import torch

import ckpt
from ckpt.memory.estimate import job_for
from ckpt.planning.planner import Planner
from tests import budgets
from tests.budgets import Run

STEPS = 6


def pytest_generate_tests(metafunc):
    metafunc.parametrize("seed", range(metafunc.config.getoption("--plans")))


def random_run(seed, draw):
    """Any six seeds in a row have each precision with and without adapters."""
    family = draw.choice(["llama", "llama", "gpt2", "bert", "gemma2", "qwen3", "mixtral", "mixtral"])
    config = {"attn_implementation": draw.choice(["sdpa", "sdpa", "eager"])}
    if family == "mixtral":
        config |= {"num_local_experts": draw.choice([3, 4]), "num_experts_per_tok": draw.choice([1, 2])}
        config |= {"experts_implementation": draw.choice(["eager", "eager", "grouped_mm"])}
    elif family == "gemma2":
        config |= {"sliding_window": draw.choice([16, 4096]), "attn_implementation": "eager"}
    elif family != "gpt2":
        config |= {"attention_dropout": draw.choice([0.0, 0.0, 0.1])}
    return Run(
        family,
        layers=draw.randint(2, 3 if family == "mixtral" else 6),
        hidden=draw.choice([32, 64]),
        rows=draw.randint(1, 3),
        tokens=draw.randint(24, 160),
        precision=("fp32", "bf16", "autocast")[seed % 3],
        lora=seed % 2 == 1,
        optimizer=draw.choice([None, "sgd", "adamw"]),
        accumulate=draw.random() < 0.5,
        config=config,
    )


def random_batch(run, draw):
    """Most are nearly as large as the planned one, since those come closest to the budget."""
    tokens = draw.choice([run.tokens, run.tokens, run.tokens - 1, draw.randint(4, run.tokens)])
    rows = draw.choice([run.rows, run.rows, draw.randint(1, run.rows)])
    return run.batch(rows, tokens, draw.choice([0, 1, draw.randrange(tokens - 2)]), left=draw.random() < 0.3)


def random_change(run, draw):
    changes = [budgets.change_scalars, budgets.add_logging]
    if experts := run.config.get("num_local_experts"):
        busy = draw.sample(range(experts), draw.randint(1, 2))
        changes += [functools.partial(budgets.skew_routing, busy=busy, strength=draw.choice([2, 4, 1e3]))] * 2
    return draw.choice(changes)


def test_the_measured_peak_never_passes_the_budget(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    run = random_run(seed, draw)
    model, planned = run.build(), run.step(run.batch(padding=draw.choice([0, 0, run.tokens // 3])))
    planner = Planner(job_for(model, planned, None, run.optimizer, run.accumulate, None, None, 1))
    lowest, plain = planner.leanest.plan.peak, ckpt.measure(model, planned, **run.options).peak
    budget = lowest + int(max(draw.uniform(-0.2, 1.05), 0) ** 2 * max(plain - lowest, 0))
    plan = planner.fit(budget).plan

    steps = [run.step(random_batch(run, draw)) for _ in range(STEPS - 1)]
    steps.insert(draw.randrange(STEPS), planned)
    late, change = draw.choice([3, 4]), random_change(run, draw)
    steps[late] = budgets.after(change, steps[late])
    peaks = budgets.peaks_of(ckpt.apply(model, plan), steps, **run.options)
    assert max(peaks) <= plan.peak <= budget, (run, change, late, [peak - plan.peak for peak in peaks], plan)
