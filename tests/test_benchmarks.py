"""The GPU script's dry run, so that it cannot rot between GPUs."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import gpu, host
from benchmarks.gpu_parts import finetune


@pytest.mark.long
def test_the_gpu_script_runs_on_a_cpu(tmp_path):
    output = tmp_path / "gpu.json"
    command = [sys.executable, "-m", "benchmarks.gpu", "--dry-run", "--output", output]
    subprocess.run(command, cwd=Path(__file__).parent.parent, check=True)
    results = json.loads(output.read_text())
    parts = results["parts"]
    assert results["versions"]["torch"]
    assert parts["tests"]["pytest"]["passed"] > 0

    unfused, fused = (parts["field-case"][attention]["rows"] for attention in ("unfused", "fused"))
    assert unfused["selective:core_attn"]["activations"] < unfused["none"]["activations"]
    assert fused["selective:core_attn"]["findings"] == ["fused-attention"]
    assert all(abs(row["predicted_peak"] / row["peak"] - 1) < 0.03 for row in [*unfused.values(), *fused.values()])

    compared = [case["rows"] for case in parts["peers"].values() if "skipped" not in case]
    assert len(compared) == 3
    for rows in compared:
        assert rows["ckpt full"]["peak"] <= rows["torch checkpoint"]["peak"] < 1

    tuned = parts["lora-1b"]["fine-tune"]["rows"]
    losses = {name: {length: step["loss"] for length, step in row["steps"].items()} for name, row in tuned.items()}
    assert losses["none"].keys() == {"8", "32"}
    assert losses["ckpt selective"] == losses["ckpt full"] == losses["transformers"] == losses["none"]
    kept = {name: row["activations_per_token"] for name, row in tuned.items()}
    assert max(kept["ckpt full"], kept["transformers"]) < kept["ckpt selective"] < kept["none"]

    at_budget = parts["auto"]["fine-tune"]
    assert len({row["last_loss"] for row in at_budget["rows"].values()}) == 1
    auto, full = (at_budget["rows"][name] for name in ("auto", "full"))
    assert auto["flops"][-1] == pytest.approx(at_budget["plain_flops"][-1])
    assert auto["flops"][-1] < full["flops"][-1]
    assert auto["tokens_per_second"] > 0

    offloads = parts["long-context"]["offload"]["rows"]
    assert len({row["last_loss"] for name, row in offloads.items() if "tile" not in name}) == 1
    assert offloads.keys() >= {"ckpt full+offload", "save_on_cpu"}
    longest = parts["long-context"]["longest under full+tile+offload"]
    assert (longest["longest"], longest["predicted_host"]) == (256, 256 * 32 * 2)

    control = parts["kernels"]["torch"]["rows"]
    assert control["ckpt selective"]["gradient_errors"] == [0, 0]
    assert control["ckpt full"]["activations"] < control["none"]["activations"]
    assert parts["host"]["llama"]["ratios"].keys() == {"torch checkpoint", "none", "selective"}


def test_the_gpu_script_records_an_error_and_saves_before_the_next_case(tmp_path, monkeypatch):
    output = tmp_path / "gpu.json"
    cases = {"first": lambda: 1 / 0, "second": lambda: {"saved": json.loads(output.read_text())["parts"]}}
    monkeypatch.setitem(gpu.PARTS, "host", lambda device: cases)
    assert gpu.main(["--dry-run", "--part", "host", "--output", str(output)]) == 1
    parts = json.loads(output.read_text())["parts"]
    assert list(parts) == ["host"]
    assert parts["host"]["second"]["saved"]["host"]["first"]["problems"] == ["ZeroDivisionError: division by zero"]


def test_a_fine_tune_that_runs_out_of_memory_is_timed_on_the_batches_that_fit(monkeypatch):
    def small_device(layer, args):
        if args[0].shape[1] > 20:
            raise torch.OutOfMemoryError

    def limit(model):
        model.get_base_model().model.layers[1].register_forward_pre_hook(small_device)

    monkeypatch.setitem(finetune.CONTENDERS, "none", limit)
    rows = finetune.compare(finetune.DRY_RUN, torch.device("cpu"))["rows"]
    assert (rows["none"]["longest"], rows["ckpt full"]["longest"]) == (8, 32)


@pytest.mark.long
@pytest.mark.parametrize("job", host.JOBS)
def test_each_host_job_runs(job):
    result = host.compare(job, torch.device("cpu"), rounds=1, contenders=(host.BASELINE, "none", "selective"))
    assert (result.problems, list(result.ratios)) == ([], [host.BASELINE, "none", "selective"])
