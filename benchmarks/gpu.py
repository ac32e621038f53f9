"""Everything that needs a GPU, from a bare checkout, with no install and no network.

    python -m benchmarks.gpu --output gpu.json

It runs the `gpu` tests, which compare estimates and plans with the allocator, a report from the field at its real
size, and the benchmark beside the peers. With --dry-run it goes through the same steps at a small size on the CPU.
"""

import argparse
import dataclasses
import importlib.metadata
import importlib.util
import json
import platform
import subprocess
import sys
import tempfile
import time
import warnings
from pathlib import Path
from typing import Any
from xml.etree import ElementTree

import torch

import ckpt
from benchmarks import peers
from ckpt.cli.shape_flags import describe
from ckpt.models import packaged_attention
from ckpt.models.shape import Shape
from ckpt.models.transformer import build

ROOT = Path(__file__).parent.parent
PACKAGES = ("torch", "transformers", "transformer-engine", "flash-attn", "megatron-core")
# A Megatron-LM user expected 20 GB from selective recompute on this model, and got under 1.
FIELD_CASE = Shape("gpt", 20, 1024, 16, seq=1024, batch=12, dtype=torch.bfloat16, dropout=0.1)
BENCHMARKS = (
    Shape("llama", 8, 4096, 32, seq=4096, batch=2, groups=8, dtype=torch.bfloat16, attention="fused"),
    Shape("gpt", 8, 2048, 16, seq=2048, batch=4, dtype=torch.bfloat16, dropout=0.1, attention="fused"),
    Shape("gpt", 8, 2048, 16, seq=2048, batch=4, dtype=torch.bfloat16, dropout=0.1, attention="unfused"),
    *(
        Shape("llama", 8, 4096, 32, 4096, 2, 8, dtype=torch.bfloat16, attention=kind)
        for kind in packaged_attention.KINDS
    ),
)


def installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def run_tests(dry_run: bool) -> dict[str, Any]:
    selection = ["tests/test_measure.py", "-k", "counted_by_hand"] if dry_run else ["-m", "gpu"]
    workers = ["-n", "8"] if importlib.util.find_spec("xdist") and not dry_run else []
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder, "results.xml")
        command = [sys.executable, "-m", "pytest", "-q", "--tb=short", f"--junitxml={results}", *selection, *workers]
        status = subprocess.run(command, cwd=ROOT, check=False).returncode
        cases = list(ElementTree.parse(results).iter("testcase")) if results.exists() else []
    failed = [case.get("name") for case in cases if case.find("failure") is not None or case.find("error") is not None]
    skipped = [reason.get("message") for case in cases for reason in case.iter("skipped")]
    return {
        "status": status,
        "passed": len(cases) - len(failed) - len(skipped),
        "failed": failed,
        "skipped": {reason: skipped.count(reason) for reason in set(skipped)},
    }


def field_case(shape: Shape, device: torch.device) -> list[dict[str, Any]]:
    """Recomputing the attention core saves the score matrices where they exist, and nothing where they never did."""
    rows = []
    for attention in ("unfused", "fused"):
        model, step = build(dataclasses.replace(shape, attention=attention), device)
        sizes = shape.layers, shape.seq, shape.batch, shape.hidden, shape.heads
        for policy in ("none", "selective:core_attn", "selective", "full"):
            predicted = ckpt.estimate(model, step, policy=policy)
            with warnings.catch_warnings(action="ignore", category=ckpt.RecomputeWarning):
                report = ckpt.measure(ckpt.apply(model, policy), step)
            row = {"attention": attention, "policy": policy, "activations": report.activations, "peak": report.peak}
            row |= {
                "predicted_peak": predicted.peak,
                "reserved": report.reserved,
                "predicted_reserved": predicted.reserved,
            }
            if policy != "selective":
                row["formula"] = ckpt.formulas.stack_bytes(*sizes, policy, fused_attention=attention == "fused")
            rows.append({**row, "findings": [finding.code for finding in report.findings]})
            print(rows[-1])
    return rows


def cannot_run(shape: Shape, device: torch.device) -> str | None:
    if shape.attention not in packaged_attention.KINDS:
        return None
    try:
        packaged_attention.load(shape.attention)
    except ValueError as error:
        return str(error)
    return None if device.type == "cuda" else f"{shape.attention} needs a GPU"


def shrunk(shape: Shape) -> Shape:
    return dataclasses.replace(shape, layers=3, hidden=64, heads=2, groups=2, ffn=0, seq=32, batch=2)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("gpu.json"))
    parser.add_argument("--dry-run", action="store_true", help="small sizes on the CPU")
    args = parser.parse_args()
    if not (args.dry_run or torch.cuda.is_available()):
        parser.exit(2, "There is no CUDA device here. Use --dry-run to try the script on the CPU.\n")
    if not args.output.parent.is_dir():
        parser.exit(2, f"There is no folder {args.output.parent} to write --output in.\n")
    device = torch.device("cpu" if args.dry_run else "cuda:0")
    sized = shrunk if args.dry_run else lambda shape: shape
    start = time.monotonic()
    results: dict[str, Any] = {
        "version": 1,
        "device": "cpu (dry run)" if args.dry_run else torch.cuda.get_device_name(device),
        "versions": {"python": platform.python_version(), "cuda": torch.version.cuda}
        | {package: installed(package) for package in PACKAGES},
        "tests": run_tests(args.dry_run),
        "peers": {},
        "peers_skipped": {},
    }
    try:
        results["field_case"] = field_case(sized(FIELD_CASE), device)
        for shape in map(sized, BENCHMARKS):
            if reason := cannot_run(shape, device):
                results["peers_skipped"][describe(shape)] = reason
                continue
            rows = results["peers"][describe(shape)] = peers.compare(shape, device, rounds=1 if args.dry_run else 9)
            print(describe(shape), peers.as_table(rows), sep="\n")
    finally:
        results["seconds"] = round(time.monotonic() - start)
        args.output.write_text(json.dumps(results, indent=2) + "\n")
    misses = [
        row
        for row in results["field_case"]
        if abs(row["activations"] / row.get("formula", row["activations"]) - 1) > 0.02
        or abs(row["predicted_peak"] / row["peak"] - 1) > 0.03
    ]
    print(f"Wrote {args.output}. Rows over 2% from the formula or 3% from the predicted peak: {len(misses)}.")
    return 1 if misses or results["tests"]["status"] else 0


if __name__ == "__main__":
    sys.exit(main())
