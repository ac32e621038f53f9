"""What `+offload` and `+tile` promise in bytes, and that `estimate`, `plan`, `auto` and the commands know them."""

import dataclasses
import json

import peft
import pytest
import torch
import transformers as hf

import ckpt
from ckpt.attach import cross_entropy
from ckpt.memory.cost import count_flops
from ckpt.simulation import repeats
from tests import budgets, commands, tiles, toys

# The proportions of a Llama with hidden size 256 on 2 x 1024 tokens, which is the long case.
SMALL = budgets.Run(layers=16, hidden=64, rows=1, tokens=2048, config={"intermediate_size": 224})
REAL = budgets.Run(layers=16, hidden=256, tokens=1024, config={"intermediate_size": 896, "num_key_value_heads": 1})
LLAMA_3_8B = {
    "model_type": "llama", "hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32,
    "num_attention_heads": 32, "num_key_value_heads": 8, "vocab_size": 128256, "use_cache": False,
}  # fmt: skip


def unpadded(run):
    batch = run.batch()
    del batch["attention_mask"]
    return run.step(batch)


def above_states(report):
    return report.peak - report.parameters - report.gradients


def with_torchs_checkpoint(model):
    (getattr(model, "activation_checkpointing_enable", None) or model.gradient_checkpointing_enable)()
    return model


def first_and_steady_peak(model, step):
    for weight in model.parameters():
        weight.grad = torch.zeros_like(weight) if weight.requires_grad else None
    return toys.first_step(model, step, torch.device("cpu"))[1], above_states(
        ckpt.measure(model, step, accumulate=True)
    )


@pytest.mark.parametrize(
    "run", [dataclasses.replace(SMALL, rows=8, tokens=256), toys.long(REAL)], ids=["small", "real"]
)
def test_the_peak_beside_torchs_checkpoint_and_its_estimate(run):
    step, stock = unpadded(run), with_torchs_checkpoint(run.build())
    limit, flops = above_states(ckpt.measure(stock, step, accumulate=True)), count_flops(stock, step)
    for policy, share in (("full+offload", 0.75), ("full+tile+offload", 0.25)):
        model = ckpt.apply(run.build(), policy)
        first, steady = first_and_steady_peak(model, step)
        assert max(first, steady) <= share * limit
        assert count_flops(model, step) == pytest.approx(flops, rel=0.02)
        estimate = ckpt.estimate(model, step, accumulate=True)
        assert above_states(estimate) == pytest.approx(steady, rel=0.03)
        assert estimate.host == (run.layers - 1) * 4 * run.rows * run.tokens * run.hidden


@pytest.mark.parametrize(
    ("changes", "share"),
    [
        ({"lora": True, "precision": "bf16"}, 0.35),
        ({"family": "gpt2", "config": {"attn_pdrop": 0.0}}, 0.35),
        toys.long({"precision": "autocast"}, 0.4),
        toys.long({"family": "qwen3"}, 0.35),
        toys.long({"family": "mixtral", "config": {"num_local_experts": 4}}, 0.45),
        toys.long({"family": "gemma2"}, 0.35),
    ],
    ids=str,
)
@pytest.mark.long
def test_other_models_on_padded_batches(changes, share):
    run = dataclasses.replace(SMALL, layers=4, rows=16, tokens=64, **changes)
    step, model = run.step(run.batch(padding=9)), run.build()
    full = ckpt.measure(ckpt.apply(model, "full"), step, accumulate=True)
    tiled = ckpt.measure(ckpt.apply(model, "full+tile+offload"), step, accumulate=True)
    assert above_states(tiled) < share * above_states(full) + 2 * 4 * 16 * 64 * 64
    estimate = ckpt.estimate(model, step, accumulate=True)
    assert estimate.peak == pytest.approx(tiled.peak, rel=0.03)


@pytest.mark.parametrize("tokens", [524_288, toys.long(1_048_576)])
@pytest.mark.long
def test_llama_3_8b_with_lora_is_predicted_to_fit_an_h100(tokens):
    with torch.device("meta"):
        model = hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(**LLAMA_3_8B), dtype=torch.bfloat16)
    model = ckpt.chunk_loss(peft.get_peft_model(model.train(), peft.LoraConfig(r=32, target_modules="all-linear")))
    ids = torch.full((1, tokens), 5)
    options = {"policy": "full+tile+offload", "target": "h100", "optimizer": "adamw"}
    report = ckpt.estimate(model, lambda model: model(input_ids=ids, labels=ids).loss, **options)
    assert report.peak <= report.limit
    assert report.host == 31 * tokens * 4096 * 2


def test_a_loss_with_many_chunks_is_estimated_as_if_each_had_run(monkeypatch):
    run = budgets.Run(layers=2, tokens=512, precision="bf16")
    model, step = ckpt.chunk_loss(run.build()), unpadded(run)
    monkeypatch.setattr(cross_entropy, "_CHUNK_ELEMENTS", 24 * budgets.VOCABULARY)
    short_cut = ckpt.estimate(model, step, policy="full")
    monkeypatch.setattr(repeats, "_MOST_SIMULATED", 1000)
    each = ckpt.estimate(model, step, policy="full")
    assert (short_cut.peak, short_cut.extra_flops) == pytest.approx((each.peak, each.extra_flops), rel=1e-3)


PLANNED = dataclasses.replace(SMALL, layers=4, rows=8, tokens=128)
UNIT = 4 * 8 * 128 * 64  # a layer's input


@pytest.mark.long
def test_offload_takes_the_place_of_recompute_in_a_plan(tmp_path):
    model, step = PLANNED.build(), unpadded(PLANNED)
    budget = ckpt.estimate(model, step, policy="full").peak + 4 * UNIT
    without, plan = ckpt.plan(model, step, budget), ckpt.plan(model, step, budget, offload=True, tile=True)
    assert plan.extra_flops < without.extra_flops / 4
    assert not plan.tile
    assert (without.to_dict()["version"], plan.to_dict()["version"]) == (1, 2)
    plan.save(tmp_path / "plan.json")
    loaded = ckpt.Plan.load(tmp_path / "plan.json")
    assert (loaded, loaded.layers, loaded.host) == (plan, plan.layers, plan.host)
    report = ckpt.measure(ckpt.apply(model, loaded), step)
    assert report.peak <= budget
    assert report.host == plan.host > 0
    toys.assert_same_training(PLANNED.build, lambda model: step(model).backward(), loaded, steps=2)


@pytest.mark.long
def test_a_plan_stays_within_its_host_budget():
    model, step = PLANNED.build(), unpadded(PLANNED)
    budget = ckpt.estimate(model, step, policy="full").peak - UNIT
    plan = ckpt.plan(model, step, budget, offload=True, host_budget=3 * UNIT)
    report = ckpt.measure(ckpt.apply(model, plan), step)
    assert report.peak <= budget
    assert 0 < report.host <= 3 * UNIT == plan.host_budget


@pytest.mark.long
def test_a_refusal_points_to_tiles_and_that_works():
    model, step = PLANNED.build(), unpadded(PLANNED)
    budget = int(0.6 * ckpt.estimate(model, step, policy="full").peak)
    with pytest.raises(ckpt.BudgetError, match=r"Plan with tile=True \(--tile\)"):
        ckpt.plan(model, step, budget, offload=True)
    plan = ckpt.plan(model, step, budget, offload=True, tile=True)
    assert ckpt.measure(ckpt.apply(model, plan), step).peak <= budget
    assert min(tiles.tiles_of(model)) > 1


@pytest.mark.long
def test_a_plan_offloads_only_what_the_link_hides():
    with torch.device("meta"):
        config = hf.AutoConfig.for_model(**LLAMA_3_8B | {"num_hidden_layers": 8, "vocab_size": 128})
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    ids = torch.full((1, 8192), 5)

    def step(model):
        return model(input_ids=ids, labels=ids).loss

    budget = ckpt.estimate(model, step, policy="full", target="h100", accumulate=True).peak + 2**28
    slow, usual, fast = (
        ckpt.plan(model, step, budget, target={"like": "h100", "link": link}, accumulate=True, offload=True)
        for link in (1, 50, 1000)
    )
    assert slow.host == 0 < usual.host < fast.host
    assert slow.extra_time > usual.extra_time > fast.extra_time


@pytest.mark.parametrize(
    ("policy", "named"),
    [("full", ["+offload", "+tile"]), ("full+offload", ["+tile"]), ("full+tile", ["+offload"]), ("none", [])],
)
def test_findings_name_the_option_that_would_help(policy, named):
    with torch.device("meta"):
        config = hf.AutoConfig.for_model(**LLAMA_3_8B | {"num_hidden_layers": 12, "vocab_size": 128})
        model = hf.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).train()
    ids = torch.full((1, 600_000), 5)
    report = ckpt.estimate(model, lambda model: model(input_ids=ids, labels=ids).loss, policy=policy, target="h100")
    (message,) = (finding.message for finding in report.findings if finding.code == "does-not-fit")
    assert [option for option in ("+offload", "+tile") if f"Add {option}" in message] == named


def under_auto(policy, lengths):
    toys.seed()
    model, used = ckpt.apply(PLANNED.build(), policy), []

    def step_of(tokens):
        step = unpadded(dataclasses.replace(PLANNED, tokens=tokens))

        def noting(model):
            loss, layers = step(model), ckpt.status(model).layers
            used.append((any(layer.offloaded for layer in layers), any(layer.tiles for layer in layers)))
            return loss

        return noting

    return model, budgets.peaks_of(model, [*map(step_of, lengths)]), used


def test_auto_uses_neither_where_there_is_room():
    toys.assert_same_training(PLANNED.build, lambda m: unpadded(PLANNED)(m).backward(), "auto:1GiB+offload+tile")
    assert under_auto("auto:1GiB+offload+tile", [128] * 3)[2] == [(False, False)] * 3


def test_auto_tiles_only_the_batches_that_would_not_fit():
    budget = int(0.6 * ckpt.estimate(PLANNED.build(), unpadded(PLANNED), policy="full").peak)
    _, peaks, used = under_auto(f"auto:{budget}+offload+tile", [128, 32, 128, 32, 32, 128])
    assert max(peaks) <= budget
    assert [tiled for _, tiled in used[2:]] == [True, False, False, True]


def test_auto_offloads_in_place_of_recomputing():
    budget = ckpt.estimate(PLANNED.build(), unpadded(PLANNED), policy="full").peak + 8 * UNIT
    (plain, _, _), (moving, peaks, used) = (under_auto(f"auto:{budget}{o}", [128] * 3) for o in ("", "+offload"))
    assert max(peaks) <= budget
    assert used[-1] == (True, False)
    step = unpadded(PLANNED)
    least = count_flops(PLANNED.build(), step)
    assert count_flops(moving, step) - least < (count_flops(plain, step) - least) / 2
    toys.assert_same_training(PLANNED.build, lambda model: step(model).backward(), f"auto:{budget}+offload")


@pytest.mark.long
def test_the_command_finds_the_longest_sequence(tmp_path):
    small = {"hidden_size": 512, "intermediate_size": 2048, "num_hidden_layers": 2, "num_attention_heads": 8}
    (tmp_path / "config.json").write_text(json.dumps(LLAMA_3_8B | small | {"vocab_size": 512}))
    model = ["--model", str(tmp_path), "--bf16", "--chunk-loss"]
    found = commands.output_of("plan --offload --tile --budget 2GiB --longest-sequence", *model)
    tokens = found["seq_length"]
    assert found["plan"]["peak"] <= 2 * 2**30
    longer = ["--seq-length", str(int(1.15 * tokens)), "--recompute", "full+tile+offload", "--policy", "full"]
    full, lean = commands.output_of("estimate", *model, *longer)["reports"]
    assert full["peak"] / 3 > lean["peak"] > 2 * 2**30
    assert lean["host"] > full["host"] == 0


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--host-budget 8GiB", "Add offload=True, or --offload"),
        ("--offload --host-budget plenty", "A host budget"),
        ("--longest-sequence --largest-batch", "not allowed with"),
        ("--longest-sequence --budget 1MiB", "No plan fits"),
    ],
)
def test_the_command_refuses_in_one_line(tmp_path, flags, message):
    commands.assert_refused(message, f"plan {flags} --model", commands.config_file(tmp_path))


def test_a_learnt_bias_for_each_pair_of_tokens_takes_no_more_in_tiles():
    config = hf.T5Config(vocab_size=64, d_model=64, d_kv=16, d_ff=256, num_layers=2, num_heads=4, dropout_rate=0.0)
    model, ids = hf.T5Model(config).train(), torch.full((1, 512), 5)

    def step(model):
        return model(ids, decoder_input_ids=ids, use_cache=False).last_hidden_state.sum()

    full, tiled = (ckpt.measure(ckpt.apply(model, policy), step).peak for policy in ("full", "full+tile"))
    assert tiled <= full
