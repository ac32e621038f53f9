"""`ckpt bench` and the example, as a user runs them."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from ckpt.cli.main import main

ROOT = Path(__file__).parents[2]
SMALL = ["bench", "--num-layers", "4", "--hidden-size", "64", "--seq-length", "64", "--steps", "1", "--device", "cpu"]


def run(*arguments):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, cwd=ROOT, check=True)


def test_json_is_all_that_goes_to_standard_output():
    output = json.loads(run("-m", "ckpt", *SMALL, "--json", "--bf16").stdout)
    reports = {report["policy"]: report for report in output["reports"]}
    assert output["version"] == 1
    assert list(reports) == ["none", "selective:core_attn", "selective", "block:2", "full", "uniform:2"]
    sbh = 64 * 2 * 64
    assert reports["none"]["expected_activations"] == 4 * sbh * (34 + 5 * 8)
    for report in reports.values():
        assert report["activations"] == pytest.approx(report["expected_activations"], rel=0.02)
        assert report["gradients_match"] == "identical"
    assert 0 == reports["none"]["extra_flops"] < reports["selective"]["extra_flops"] < reports["full"]["extra_flops"]


def test_the_table_has_a_row_for_each_policy_and_the_findings(capsys, tmp_path):
    chart = tmp_path / "chart.png"
    flags = ["--arch", "llama", "--policy", "selective:core_attn", "--recompute-granularity", "full"]
    assert main([*SMALL, *flags, "--plot", str(chart)]) == 0
    printed = capsys.readouterr().out
    assert re.findall(r"^(\S+) .*identical$", printed, re.MULTILINE) == ["none", "selective:core_attn", "full"]
    assert "fused-attention (selective:core_attn)" in printed
    assert chart.read_bytes().startswith(b"\x89PNG")


@pytest.mark.long
def test_the_default_shape_is_one_where_checkpointing_helps(capsys):
    policies = ["--policy", "selective", "--policy", "full", "--policy", "auto:60MiB"]
    assert main(["bench", "--device", "cpu", "--steps", "1", "--json", *policies]) == 0
    none, selective, full, auto = reports = json.loads(capsys.readouterr().out)["reports"]
    assert full["peak"] < selective["peak"] < none["peak"] / 2
    assert full["peak"] < auto["peak"] <= 60 * 2**20
    assert (auto["expected_activations"], [report["findings"] for report in reports]) == (None, [[]] * 4)


def test_a_finding_that_several_policies_share_is_given_once(capsys):
    assert main([*SMALL, "--seq-length", "2", "--policy", "selective", "--policy", "full"]) == 0
    assert re.findall(r"^states-dominate \((.*?)\)", capsys.readouterr().out, re.MULTILINE) == ["none, selective, full"]


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--policy fulll", "Did you mean 'full'"),
        ("--policy selective:nothing", "matches nothing"),
        ("--recompute-num-layers 2", "no effect"),
        ("--num-attention-heads 7", "do not divide"),
        ("--num-layers 0", "at least 1"),
        ("--dropout 1.5", "below 1"),
        ("--bf16 --fp16", "not allowed with"),
        ("--device cuda:99", "no device"),
        ("--hidden-size 10000000", "needs over"),
        ("--plot nowhere/chart.png", "cannot write"),
        ("--plot chart.doc", "must end in"),
        ("--attention flash-attn", "--attention flash-attn needs"),
        ("--attention te", "--attention te needs"),
        ("--nonsense", "unrecognized"),
    ],
)
def test_bad_input_gives_one_line_and_status_2(flags, message, capsys):
    with pytest.raises(SystemExit, match="2"):
        sys.exit(main([*SMALL, *flags.split()]))
    printed = capsys.readouterr()
    assert printed.out == ""
    assert message in printed.err
    assert printed.err.count("\n") == 1


@pytest.mark.long
def test_the_example_fine_tunes_to_the_same_losses_with_less_memory():
    huggingface_hub = pytest.importorskip("huggingface_hub")
    try:
        huggingface_hub.hf_hub_download("distilbert/distilgpt2", "config.json")
    except OSError:
        pytest.skip("distilbert/distilgpt2 cannot be downloaded")

    def fine_tune(*flags):
        printed = run("-m", "examples.finetune", "--steps", "2", "--seq-length", "32", *flags).stdout
        return re.findall(r": loss (\S+)", printed), float(re.search(r"\nactivations +(\S+) MiB", printed)[1])

    (plain_losses, plain), (losses, kept) = fine_tune(), fine_tune("--recompute-granularity", "full")
    assert losses == plain_losses
    assert float(losses[-1]) < float(losses[0])
    assert kept < 0.4 * plain
