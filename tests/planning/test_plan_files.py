"""A plan's file, `--recompute-plan` and `ckpt plan`."""

import argparse
import json
from pathlib import Path

import pytest
import torch
import transformers as hf

import ckpt
from ckpt.cli.plan_search import largest
from tests import tiles, toys
from tests.commands import assert_refused, config_file, estimate, output_of, run
from tests.toys import Net, batch, loss_of

STORED = Path(__file__).parents[1] / "stored" / "plan-v1.json"  # of Net(depth=8), with every kind of choice


def step(model):
    return loss_of(model(batch()))


def test_a_saved_plan_loads_equal_and_a_training_loop_takes_it_as_a_flag(tmp_path):
    plan = ckpt.plan(Net(), step, "700KiB")
    plan.save(file := tmp_path / "plan.json")
    args = ckpt.add_arguments(argparse.ArgumentParser()).parse_args(["--recompute-plan", str(file)])
    for loaded in (ckpt.Plan.load(file), ckpt.Policy.from_args(args), ckpt.Policy.from_args({"recompute-plan": file})):
        assert isinstance(loaded, ckpt.Policy)
        assert (loaded, hash(loaded), loaded.to_dict()) == (plan, hash(plan), plan.to_dict())
    assert plan != ckpt.plan(Net(), step, "900KiB")
    assert list(tmp_path.iterdir()) == [file]
    for other in ({"recompute": "full"}, {"distribute_saved_activations": True}):
        with pytest.raises(ckpt.PolicyError, match=r"contradicts|cannot go with"):
            ckpt.Policy.from_args({"recompute_plan": file, **other})


def test_a_file_of_version_1_opens_whole_and_trains_the_same():
    plan = ckpt.Plan.load(STORED)
    assert json.loads(json.dumps(plan.to_dict())) == json.loads(STORED.read_text())
    toys.assert_same_training(lambda: Net(depth=8), toys.one_step, plan)
    # Two runs of two layers, everything, selective, an input with qkv's result, and an input.
    layers = [ckpt.measure(ckpt.apply(Net(depth=1), policy), step).activations for policy in ("none", "selective")]
    kept = ckpt.measure(ckpt.apply(Net(depth=8), plan), step).activations
    assert kept == pytest.approx(sum(layers) + (2 + 4 + 1 - 1) * batch().nbytes, rel=0.01)


# The tiled plan's sizes leave out dropout's masks, and it is within 2% of its budget, so it says to plan again.
@pytest.mark.filterwarnings("ignore:.*need 64.00 KiB more than was planned")
@pytest.mark.parametrize("option", ["offload", "tile"])
def test_a_file_of_version_2_opens_whole_holds_its_budget_and_trains_the_same(option, request):
    """Commit 0abadc5 wrote them, with ckpt.plan for Net(depth=4) and 256 tokens. Never make them with newer code."""
    file = STORED.parent / "0abadc5" / f"plan-{option}.json"
    plan, written = ckpt.Plan.load(file), json.loads(file.read_text())
    assert (json.loads(json.dumps(plan.to_dict())), written["version"]) == (written, 2)

    def long_step(model):
        return loss_of(model(batch(256)))

    def program(model):
        (loss := long_step(model)).backward()
        return loss

    model = ckpt.apply(Net(depth=4), plan)
    report = ckpt.measure(model, long_step)
    assert report.peak <= written["budget"] < 0.6 * ckpt.measure(Net(depth=4), long_step).peak
    assert (report.host > 0, all(tiles.tiles_of(model))) == (option == "offload", option == "tile")
    if option == "tile":
        tiles.assert_same_to_rounding(lambda: Net(depth=4), program, plan)
    else:
        toys.assert_same_training(lambda: Net(depth=4), program, plan)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda text: text[: len(text) // 2], "cut off"),
        (lambda text: "", "cut off"),
        (lambda text: "[]", "not a plan"),
        (lambda text: text.replace('"version": 1', '"version": 4'), "newer than the 3"),
        (lambda text: text.replace('"weights"', '"w"'), "has no 'weights'"),
        (lambda text: text.replace('"selective"', '"some"'), "keeps 'some'"),
        (lambda text: text.replace('"rebuilds": 1', '"rebuilds": "1"'), "rebuilds is '1'"),
        (lambda text: text.replace('"grouped"', '"group"'), "unknown field 'group'"),
    ],
)
def test_a_damaged_or_newer_file_is_refused(tmp_path, damage, message):
    (file := tmp_path / "plan.json").write_text(damage(STORED.read_text()))
    with pytest.raises(ckpt.PolicyError, match=message):
        ckpt.Plan.load(file)


def test_a_plan_for_another_model_is_refused_and_the_policy_stays():
    plan, wider = ckpt.Plan.load(STORED), Net(depth=8)
    wider.layers[3].up = torch.nn.Linear(32, 256)
    for model in (Net(depth=7), Net(depth=9), wider):
        with pytest.raises(ckpt.PolicyError, match="made for another model"):
            ckpt.apply(ckpt.apply(model, "full"), plan)
        assert all(isinstance(layer, ckpt.Checkpointed) for layer in model.layers)
    ckpt.apply(torch.nn.DataParallel(Net(depth=8).bfloat16()), plan)


@pytest.mark.parametrize(("flag", "name"), [("--output", "config.json"), ("--plot", "a.png"), ("--plot", "a.SVG")])
def test_the_command_leaves_a_file_of_another_kind_alone(flag, name, tmp_path):
    config = Path(config_file(tmp_path))
    (file := tmp_path / name).write_bytes(content := config.read_bytes())
    assert_refused("is left alone", f"plan --model {config} --seq-length 16 {flag} {file}")
    assert file.read_bytes() == content


def test_save_replaces_a_plan_even_if_it_is_cut_off_or_sorted_or_empty_and_nothing_else(tmp_path):
    plan, file, text = ckpt.Plan.load(STORED), tmp_path / "plan.json", STORED.read_text()
    for earlier in (text, text[:60], json.dumps(json.loads(text), sort_keys=True), ""):
        file.write_text(earlier)
        plan.save(file)
        assert ckpt.Plan.load(file) == plan
    file.write_text(script := "ckpt plan --model gpt2")
    with pytest.raises(FileExistsError, match="is no plan"):
        plan.save(file)
    assert file.read_text() == script


def test_the_commands_plan_fits_the_real_model(tmp_path):
    config, file = config_file(tmp_path), tmp_path / "plan.json"
    flags = f"--model {config} --target cpu --seq-length 256 --micro-batch-size 2"
    budget = estimate(f"{flags} --policy none")["none"]["peak"] * 6 // 10
    status, out, _ = run(f"plan {flags} --budget {budget} --output {file} --plot {tmp_path / 'plan.svg'}")
    assert (status, f"--recompute-plan {file}" in " ".join(out.split())) == (0, True)
    model = ckpt.apply(hf.LlamaForCausalLM(hf.LlamaConfig.from_json_file(config)), plan := ckpt.Plan.load(file))
    ids = torch.randint(100, (2, 256))
    peak = ckpt.measure(model, lambda model: model(ids, labels=ids, use_cache=False).loss, optimizer="adamw").peak
    assert (
        0.97 * budget < peak <= estimate(f"{flags} --policy none --recompute-plan {file}")[plan.name]["peak"] <= budget
    )


@pytest.mark.long
def test_the_default_budget_is_nine_tenths_of_the_card_and_the_largest_batch_is_the_last_that_fits():
    command = "plan --num-layers 3 --hidden-size 2048 --num-attention-heads 16 --seq-length 2048 --fp16 --target t4"
    output = output_of(command, "--largest-batch")
    assert output["reports"][0]["peak"] <= output["budget"] == int(0.9 * round(14.56 * 1024) * 2**20)
    assert_refused("lowest reachable peak", command, "--micro-batch-size", output["micro_batch_size"] + 1)


@pytest.mark.parametrize(
    "peak", [lambda n: 100 + 7 * n, lambda n: max(900, 3 * n), lambda n: n * n, lambda n: 5000, abs]
)
def test_the_search_for_a_batch_takes_few_steps(peak):
    asked = []
    expected = max((n for n in range(1, 801) if peak(n) <= 1000), default=1)
    assert largest(lambda n: asked.append(n) or peak(n), 1000, most=800) == expected
    assert len(asked) <= 16


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--budget lots", "such as 70GiB"),
        ("--budget 1MB", "Shard the states"),
        ("--target cpu", "Give a budget"),
        ("--output nowhere/plan.json", "cannot write"),
    ],
)
def test_bad_input_gives_one_line_and_status_2(tmp_path, flags, message):
    assert_refused(message, f"plan --model {config_file(tmp_path)} --seq-length 16 {flags}")
