"""The commands end with a line to act on, and say so when they cannot tell."""

import gc
import json
import os
import re
import signal
import subprocess
import sys

import pytest
import torch

import ckpt
from ckpt.cli import forks
from ckpt.memory.optimizers import optimizer_maker
from ckpt.plans import LayerPlan
from tests import toys
from tests.commands import assert_refused, config_file, estimate, output_of, run

MODEL = {"hidden_size": 1024, "intermediate_size": 4096, "num_hidden_layers": 3, "vocab_size": 8000}
MODEL |= {"num_attention_heads": 8, "dtype": "bfloat16"}
MEGATRON = "--num-layers 4 --hidden-size 1024 --num-attention-heads 8 --seq-length 2048 --bf16"


def card(mebibytes):
    return json.dumps({"like": "h100", "memory": f"{mebibytes}MiB", "context": 0}, separators=(",", ":"))


def last_line(command):
    status, out, err = run(command)
    assert (status, err) == (0, "")
    return out.splitlines()[-1]


def test_the_last_line_is_the_quickest_policy_that_fits(tmp_path):
    command = (
        f"--model {config_file(tmp_path, **MODEL)} --seq-length 8192 --policy full --policy none --policy selective"
    )
    reports = estimate(command)
    between = (reports["selective"]["reserved"] + reports["none"]["peak"]) // 2 >> 20
    assert reports["selective"]["reserved"] < between << 20 < reports["none"]["peak"]
    assert last_line(f"estimate {command} --target {card(between)}").endswith(': ckpt.apply(model, "selective")')


def test_barely_comes_with_its_remedy_and_megatron_gets_its_own_flags():
    report = estimate(f"{MEGATRON} --policy full")["full"]
    line = last_line(f"estimate {MEGATRON} --policy full --target {card((report['peak'] >> 20) + 1)}")
    assert "PYTORCH_ALLOC_CONF=expandable_segments:True" in line
    assert list(estimate(f"{MEGATRON} --policy none {line.rpartition(': ')[2]}")) == ["none", "full"]


@pytest.mark.parametrize(
    ("flags", "mebibytes", "named"),
    [
        ("--seq-length 128", 300, "--lora-rank"),
        ("--seq-length 2048 --micro-batch-size 16", 1500, "--micro-batch-size"),
        toys.long("--seq-length 128", 160, "--load-in-4bit"),
        toys.long("--seq-length 128", 660, "--optimizer fused-adamw"),
        toys.long("--seq-length 32768", 1500, "--chunk-loss"),
        toys.long("--seq-length 128 --fsdp 2", 400, "--fsdp"),
        toys.long("--seq-length 128 --zero-stage 3 --data-parallel-size 1", 2000, "--data-parallel-size"),
        toys.long(MEGATRON, 1400, "--use-distributed-optimizer"),
    ],
)
def test_where_nothing_fits_the_change_that_is_named_does(tmp_path, flags, mebibytes, named):
    model = "" if flags is MEGATRON else f"--model {config_file(tmp_path, **MODEL)}"
    command = f"{model} {flags} --target {card(mebibytes)} --policy full"
    output = output_of(f"estimate {command}")
    assert output["reports"][0]["fits"] == "no"
    change = output["answer"].rpartition(": ")[2]
    assert named in change
    assert estimate(f"{command} {change}")[change.split()[-1]]["fits"] in ("yes", "barely")


@pytest.mark.long
def test_a_budget_that_no_plan_meets_is_refused_with_a_change_that_one_does(tmp_path):
    command = f"plan --model {config_file(tmp_path, **MODEL)} --seq-length 128 --budget 300MiB"
    status, _, err = run(command)
    assert status == 2
    assert output_of(f"{command} {err.partition('A plan fits if you add: ')[2]}")["plan"]["peak"] <= 300 * 2**20


@pytest.mark.parametrize("command", ["estimate --policy full", "plan"])
def test_what_is_not_modelled_makes_fits_unknown_and_says_why_above_the_table(command):
    command = f"{command} {MEGATRON} --num-layers 2 --some-new-buffer 4"
    out, output = run(command)[1], output_of(command)
    assert out.index("not modelled: --some-new-buffer") < out.index("activations")
    assert re.search(r"%\s+unknown$", out, re.M)
    assert out.splitlines()[-1].startswith("Whether it fits is unknown")
    assert (output["version"], output["reports"][0]["fits"]) == (1, "unknown")
    assert output["unmodelled"] == ["--some-new-buffer"]


def test_a_plan_says_in_words_what_its_layers_keep():
    listed = (
        ("self_attn.q_proj.base_layer", "MatMul4Bit", 0, 0),
        ("self_attn", "attention", 0, 0),
        ("self_attn", "attention", 0, 1),
        ("mlp.act_fn", "aten.silu.default", 0, 0),
        ("mlp.up_proj", "aten.mm.default", 0, 0),
    )
    plan = ckpt.Plan(layers=(LayerPlan("0", "input"), LayerPlan("1", "input"), LayerPlan("2", "listed", listed)))
    assert plan.describe() == (
        "Of 3 layers, 2 keep only the input; "
        "1 keeps the input, the results of q_proj, attention and up_proj, and some tensors of act_fn."
    )


def test_a_config_with_any_number_of_positions_gets_the_default_length(tmp_path):
    file = config_file(tmp_path, max_position_embeddings=-1, num_hidden_layers=1)
    assert "batch 1 x 2048" in output_of(f"estimate --model {file} --policy none")["model"]


def test_a_size_that_a_config_leaves_out_is_named(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "gpt2", "n_embd": 48, "n_layer": 1, "n_head": 4}')
    report = estimate(f"--model {tmp_path} --policy none --seq-length 8")["none"]
    assert "The config leaves these to Transformers' defaults: vocab_size 50257." in report["assumptions"]


@pytest.mark.parametrize("key", ["text_config", "notes"])
def test_a_config_that_nests_without_end_is_refused(tmp_path, key):
    (tmp_path / "config.json").write_text(f'{{"model_type": "llama", "{key}": ' * 700 + "{}" + "}" * 700)
    assert_refused("nests its fields", f"estimate --model {tmp_path}")


def test_help_and_refused_flags_import_no_torch():
    commands = [
        "--help", "estimate --help", "plan --help", "bench --help", "bench --policy fulll", "estimate --seq-length x",
        "estimate --policy fulll", "estimate --nonsense", "plan --budget lots", "estimate --model absent.json",
        "estimate --model x --load-in-4bit", "estimate --num-layers 2 --target h1000",
        "estimate --model x --optimizer adamm", f"estimate {MEGATRON} --tensor-model-parallel-size 3",
    ]  # fmt: skip
    code = f"import sys, tests.commands as c; print([c.run(line)[0] for line in {commands}], 'torch' in sys.modules)"
    printed = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True).stdout
    assert printed == f"{[0] * 4 + [2] * 10} False\n"


def test_every_optimizer_of_torch_can_be_named():
    classes = {name for name, kind in vars(torch.optim).items() if isinstance(kind, type)} - {"Optimizer", "LBFGS"}
    assert {optimizer_maker(name).__name__ for name in classes} == classes


def test_a_remedy_has_no_change_that_it_can_do_without(tmp_path):
    """A chunked loss is tried first and saves a little, but the smaller batch that follows is enough alone."""
    command = f"--model {config_file(tmp_path, **MODEL)} --seq-length 2048 --micro-batch-size 2 --optimizer none"
    whole, half = (estimate(f"{command} --micro-batch-size {n} --policy full")["full"]["peak"] >> 20 for n in (2, 1))
    chunked = estimate(f"{command} --chunk-loss --policy full")["full"]["peak"] >> 20
    assert half + 1 < chunked < whole
    answer = output_of(f"estimate {command} --policy full --target {card(chunked - 1)}")["answer"]
    assert answer.endswith(": --micro-batch-size 1 --recompute full")


needs_two_cores = pytest.mark.skipif(
    len(getattr(os, "sched_getaffinity", lambda _: ())(0)) < 2, reason="it forks only with two cores"
)


@needs_two_cores
def test_the_process_traces_in_forks_and_prints_what_one_process_would():
    command = f"estimate {MEGATRON} --num-layers 2 --pipeline-model-parallel-size 2 --policy full --json"
    code = "import os, runpy; os.register_at_fork(before=lambda: os.write(2, b'fork '))\n"
    code += "runpy.run_module('ckpt', run_name='__main__')"
    forked = subprocess.run([sys.executable, "-c", code, *command.split()], capture_output=True, text=True)
    assert (forked.returncode, forked.stdout) == run(command)[:2]
    assert forked.stderr == "fork " * 4  # two stages, each with the policy and without


@needs_two_cores
@pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork")
def test_a_task_that_a_fork_does_not_finish_runs_in_the_parent():
    parent = os.getpid()

    def killed_in_a_fork():
        return parent if os.getpid() == parent else os.kill(os.getpid(), signal.SIGKILL)

    first, second, third = forks.run_all([os.getpid, killed_in_a_fork, os.getpid], may_fork=True)
    assert second == parent and len({first, third, parent}) == 3
    with pytest.raises(ZeroDivisionError):
        forks.run_all([os.getpid, lambda: 1 / 0], may_fork=True)
    gc.unfreeze()


@pytest.mark.parametrize(
    ("flags", "advice"),
    [("--zero-stage 2 --data-parallel-size 2", "Shard the states"), ("--lora-rank 1 --load-in-8bit", "already")],
)
def test_the_advice_on_states_suits_the_weights(tmp_path, flags, advice):
    pytest.importorskip("bitsandbytes")
    file = config_file(tmp_path, hidden_size=4096, intermediate_size=16384, num_hidden_layers=4, dtype="bfloat16")
    output = output_of(f"estimate --model {file} --seq-length 8 --policy full {flags} --target {card(900)}")
    assert advice in output["reports"][0]["findings"][0]["message"]
    assert "8bit" not in flags or output["answer"].endswith("of --load-in-8bit: --load-in-4bit --recompute full")


def test_a_budget_with_no_unit_is_refused_at_once():
    assert_refused("as in 24GiB", f"plan {MEGATRON} --budget 24")


def test_the_default_budget_of_a_small_card_leaves_room_for_its_context():
    shape = "--num-layers 1 --hidden-size 64 --num-attention-heads 4 --seq-length 16 --vocab-size 128"
    assert output_of(f"plan {shape} --target 2GiB")["budget"] == (2048 - 768) * 2**20
