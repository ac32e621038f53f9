"""DeepSpeed's ZeRO stages, the real package on two ranks."""

import contextlib
import gc
import os
import warnings
import weakref
from typing import NamedTuple

import pytest
import torch
import torch.distributed as dist

import ckpt
from benchmarks.stock import transformers_switch
from ckpt.memory.meter import Meter
from tests import budgets, toys
from tests.ranks.pool import Pool

LLAMA = budgets.Run(layers=4, hidden=64, tokens=128)
LORA = budgets.Run(layers=4, hidden=64, tokens=128, lora=True)
GPT = budgets.Run("gpt2", layers=4, hidden=64, tokens=128, config={"attn_pdrop": 0.0})
EXPERTS = budgets.Run("mixtral", layers=3, hidden=64, tokens=128, config={"num_local_experts": 4})
# With DeepSpeed's defaults, no weight of so small a model would be released after the first step.
RELEASING = {
    "stage3_param_persistence_threshold": 0,
    "stage3_max_reuse_distance": 0,
    "stage3_prefetch_bucket_size": 9000,
}


@pytest.fixture(scope="module")
def ranks(tmp_path_factory):
    """Of their own, as DeepSpeed replaces `F.linear` for good."""
    pytest.importorskip("deepspeed")
    yield (pool := Pool(2, "cpu", tmp_path_factory))
    pool.close()


def initialize(model, stage, options):
    os.environ.update(DS_ACCELERATOR="cpu", LOCAL_RANK=str(dist.get_rank()), RANK=str(dist.get_rank()), WORLD_SIZE="2")
    warnings.simplefilter("ignore", FutureWarning)
    warnings.filterwarnings("ignore", ".*over the budget of 1.00 KiB")
    import deepspeed

    deepspeed.ops.__compatible_ops__["deepspeed_shm_comm"] = False  # it would be compiled
    zero = {"stage": stage, "reduce_bucket_size": 50_000, "allgather_bucket_size": 50_000, **options}
    config = {"train_micro_batch_size_per_gpu": 2, "zero_optimization": zero, "zero_allow_untested_optimizer": True}
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], 1e-2)
    return deepspeed.initialize(model=model, optimizer=optimizer, config=config)[0]


def whole_weights(model):
    with torch._C.DisableTorchFunction():  # or the engine would take each for a raw pointer
        return [weight.untyped_storage() for weight in model.parameters() if weight.numel()]


class Trained(NamedTuple):
    losses: list[float]
    kept: int  # by the last forward, without the weights that DeepSpeed has whole
    held: int  # of weights that DeepSpeed has released, and that are still alive
    paths: set[str]


def train(run, stage, policy, options, before):
    toys.seed()
    model = run.build()
    if policy == "stock":
        transformers_switch(model)
    elif before:
        ckpt.apply(model, policy)
    engine = initialize(model, stage, options)
    if not before and policy != "stock":
        ckpt.apply(engine, policy)
    gathered, losses = weakref.WeakSet(), []
    for layer in (module for module in model.modules() if hasattr(module, "_can_checkpoint_with_cache")):
        for module in layer.modules():
            module.register_forward_pre_hook(lambda module, _: gathered.update(whole_weights(module)))
    toys.seed(1 + dist.get_rank())
    for step in range(4):
        batch = run.batch(tokens=run.tokens - 8 * (3 - step) * dist.get_rank(), padding=3)
        earlier = weakref.WeakSet(whole_weights(model))
        with (meter := Meter(torch.device("cpu"))) if step == 3 else contextlib.nullcontext(str) as mark:
            loss = engine(**batch).loss
            mark("forward")
        held = sum(storage.nbytes() for storage in set(gathered) - set(whole_weights(model)))
        fetched = sum(storage.nbytes() for storage in set(whole_weights(model)) - set(earlier))
        engine.backward(loss)
        engine.step()
        losses.append(loss.item())
    engine.destroy()
    return Trained(losses, meter.readings["forward"].allocated - fetched, held, toys.paths(model))


def compare(run, stage, policies, options, before):
    return {policy: train(run, stage, policy, options, before) for policy in ("none", *policies)}


@pytest.mark.parametrize(("stage", "before"), [(1, True), (2, False), toys.long(1, False), toys.long(2, True)])
def test_stages_1_and_2_replay_as_usual(ranks, stage, before):
    for found in ranks(compare, LLAMA, stage, ["selective", "full"], {}, before):
        plain, selective, full = found.values()
        assert plain.losses == selective.losses == full.losses
        assert full.kept < 0.2 * plain.kept < selective.kept < 0.6 * plain.kept
        assert full.paths == selective.paths == {"steady"}


@pytest.mark.parametrize(
    ("run", "options", "before"),
    [
        (LLAMA, RELEASING, True),
        toys.long(LORA, RELEASING, False),
        toys.long(LLAMA, {}, False),
        toys.long(GPT, RELEASING, True),
        toys.long(EXPERTS, RELEASING, False),
    ],
)
def test_stage_3_trains_the_same_keeps_less_and_holds_no_weight(ranks, run, options, before):
    for found in ranks(compare, run, 3, ["stock", "full", "selective"], options, before):
        plain, stock, full, selective = found.values()
        print({policy: round(each.kept / plain.kept, 3) for policy, each in found.items()})
        assert plain.losses == full.losses == selective.losses
        assert full.kept <= stock.kept
        assert selective.kept <= 0.7 * plain.kept
        assert (full.held, selective.held) == (0, 0)
        assert (full.paths, selective.paths) == ({"rerun"}, {"steady"})


@pytest.mark.long
def test_stage_3_with_groups_auto_and_offload(ranks):
    for found in ranks(compare, LLAMA, 3, ["auto:1GiB", "uniform:3", "auto:1KiB", "full+offload"], RELEASING, True):
        plain, roomy, *others = found.values()
        assert (roomy.losses, roomy.held, roomy.paths) == (plain.losses, plain.held, {"none"})
        assert all((each.losses, each.held) == (plain.losses, 0) for each in others)
        assert all(each.kept < 0.2 * plain.kept for each in others)


# In the first the weights make most of the peak, and in the second the activations.
WIDE = budgets.Run(layers=4, hidden=128, tokens=32)
LONG = budgets.Run(layers=4, hidden=64, tokens=256)
ADAPTED = budgets.Run(layers=4, hidden=128, tokens=64, lora=True)
BUCKET = {"reduce_bucket_size": 50_000}  # as `initialize` sets it
FEW_LIVE = RELEASING | {"stage3_max_live_parameters": 100_000, "stage3_prefetch_bucket_size": 50_000}


def measured_and_estimated(run, stage, policy, options):
    """The allocator is read from before the model is built, so every tensor of DeepSpeed's counts."""
    batch, config = run.batch(), {"zero_optimization": BUCKET | options}
    settings = {"optimizer": "adamw", "zero_stage": stage, "ranks": 2, "deepspeed": config}
    estimate = ckpt.estimate(run.build(), lambda model: model(**batch).loss, policy=policy, **settings)
    gc.collect()
    with (meter := Meter(torch.device("cpu"))) as mark:
        engine = initialize(ckpt.apply(run.build(), policy), stage, BUCKET | options)
        for step in range(4):
            dist.barrier()
            mark(f"before {step}")
            engine.backward(engine(**batch).loss)
            mark(f"backward {step}")
            engine.step()
            mark(f"step {step}")
    engine.destroy()
    return max(meter.readings[f"{part} 3"].peak for part in ("backward", "step")), estimate.peak


@pytest.mark.parametrize(
    ("run", "stage", "policy", "options"),
    [
        toys.long(WIDE, 3, "none", {}),
        (LONG, 3, "full", RELEASING),
        toys.long(LONG, 3, "selective", FEW_LIVE),
        toys.long(WIDE, 3, "full", FEW_LIVE),
        toys.long(ADAPTED, 3, "full", FEW_LIVE),
        toys.long(ADAPTED, 3, "none", RELEASING),
        toys.long(LONG, 3, "uniform:2", {"reduce_bucket_size": 2_000_000}),
        (WIDE, 2, "none", {}),
        toys.long(LONG, 2, "full", {"reduce_bucket_size": 2_000_000}),
        toys.long(WIDE, 1, "none", {}),
        toys.long(LONG, 1, "full", {}),
    ],
)
def test_the_estimate_is_within_5_percent_of_the_measured_peak(ranks, run, stage, policy, options):
    measured, estimated = min(ranks(measured_and_estimated, run, stage, policy, options))
    print(f"estimated {estimated / measured:.3f} of the measured peak")
    assert estimated == pytest.approx(measured, rel=0.05)
