"""The commands, the example and the benchmarks on the software GPU, each in a process and on a card of its own."""

import json
import re

import pytest

from benchmarks.allocator import CASES
from tests import toys
from tests.software_gpu.launching import needs_the_build, on_software_gpu

pytestmark = needs_the_build
QUICK = ("1B, all weights, autocast", "Mixtral, 4 layers")

LONGEST = "8B, LoRA, 524,288 tokens"
MISSES = pytest.mark.xfail(strict=True, reason="reserved memory is predicted 7% low; see docs/estimating/evidence.md")
OTHERS = [toys.long((name,)) for name in CASES if name not in (*QUICK, LONGEST)]


@pytest.mark.parametrize(
    "names", [QUICK, *OTHERS, pytest.param((LONGEST,), marks=[pytest.mark.long, MISSES])], ids=" and ".join
)
def test_estimate_is_within_1_percent_of_the_allocated_peak_and_5_of_the_reserved(names):
    jobs = (f"--job={name}" for name in names)
    printed = on_software_gpu(
        "-m", "benchmarks.allocator", "--json", *jobs, target=CASES[names[0]].card, values="small"
    )
    results = [json.loads(line) for line in printed.splitlines()]
    assert [result["job"] for result in results] == list(names)
    for result in results:
        measured, predicted = result["measured"], result["predicted"]
        assert predicted["peak"] == pytest.approx(measured["peak"], rel=0.01)
        assert predicted["reserved"] == pytest.approx(measured["reserved"], rel=0.05)
        assert result["paths"] == ["steady"] or CASES[result["job"]].policy.startswith(("none", "block"))


def test_bench_prints_the_allocators_bytes_and_no_time(tmp_path):
    flags = "--num-layers", "3", "--policy", "selective", "--policy", "full", "--plot", str(tmp_path / "chart.png")
    printed = on_software_gpu("-m", "ckpt", "bench", *flags, COLUMNS="200")
    assert "bfloat16, fused attention; measured on NVIDIA A100-80GB (software GPU)" in printed
    rows = re.findall(r"^(\S+) +(\S+ \S+) +(\S+ \S+) .* no time +identical$", printed, re.MULTILINE)
    assert [row[0] for row in rows] == ["none", "selective", "full"]
    assert rows[2][1:] == (
        "384.00 KiB",
        "384.50 KiB",
    )  # three inputs of 2 x 256 x 128 in bfloat16, and the loss's block
    assert not re.search(r"\d ms", printed)


@pytest.mark.long
def test_the_example_fine_tunes_smollm2_under_plain_auto_to_the_losses_of_no_policy():
    huggingface_hub = pytest.importorskip("huggingface_hub")
    try:
        huggingface_hub.hf_hub_download("HuggingFaceTB/SmolLM2-135M-Instruct", "config.json")
    except OSError:
        pytest.skip("SmolLM2 cannot be downloaded")
    plain, auto = (
        on_software_gpu("examples/finetune_lora.py", "--steps", "6", "--recompute", policy)
        for policy in ("none", "auto")
    )
    losses = re.findall(r": loss (\S+)", auto)
    assert losses == re.findall(r": loss (\S+)", plain)
    assert float(losses[4]) < float(losses[0])  # the fifth batch is the first again
    assert "policy auto" in auto


@pytest.mark.parametrize("job", [toys.long(job) for job in ("llama", "lora", "dropout", "qlora", "liger", "experts")])
def test_no_policy_adds_a_wait_to_a_steady_step(job):
    printed = on_software_gpu("-m", "benchmarks.host", "--job", job, "--rounds", "2", target="h100", values="none")
    launches, waits = (re.search(rf"^  {row}(.*)", printed, re.MULTILINE)[1].split() for row in ("launches", "waits"))
    assert max(map(int, waits[3:])) <= int(waits[1])  # the policies' columns, and that of none
    assert int(launches[1]) < int(launches[4])  # none, and full
