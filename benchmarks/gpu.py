"""Everything that needs a GPU, from a bare checkout, with no install and no network.

    python -m benchmarks.gpu --output gpu.json [--part NAME]...

Each part is sized to take under 8 minutes on an H100. The output is written again after each case, so a run that is cut
short loses one case at most. With --dry-run the script goes through the same steps at a small size on the CPU.

    tests, tests-models, tests-ranks   the tests marked `gpu`
    field-case                         a report from the field at its real size, beside the estimate and the formula
    peers                              ckpt's policies beside torch's checkpoint, on the built-in models
    lora-1b, lora-8b                   a LoRA fine-tune with varying lengths, beside Transformers' own checkpointing
    auto                               a 3B Llama with LoRA under plain auto, with the allocator held to 24 GB
    long-context                       offload's cost beside its peers, and the longest sequence under a limit
    kernels                            layers with Triton kernels, and with Liger's where that is installed
    host                               host time on tiny models
    estimates                          `estimate` beside the allocator, on the jobs that the software GPU runs too
"""

import argparse
import functools
import gc
import importlib.metadata
import json
import os
import platform
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

from benchmarks import allocator, auto
from benchmarks.gpu_parts import Case, Cases, field_case, finetune, host_time, kernels, long_context, peer_shapes, suite
from ckpt import software_gpu

PACKAGES = (
    "torch",
    "transformers",
    "peft",
    "triton",
    "liger-kernel",
    "transformer-engine",
    "flash-attn",
    "megatron-core",
)
PARTS: dict[str, Callable[[torch.device], Cases]] = {
    **{share: functools.partial(suite.cases, share) for share in suite.SHARES},
    "field-case": field_case.cases,
    "peers": peer_shapes.cases,
    **{f"lora-{size}": functools.partial(finetune.cases, size) for size in finetune.MODELS},
    "auto": auto.cases,
    "long-context": long_context.cases,
    "kernels": kernels.cases,
    "host": host_time.cases,
    "estimates": allocator.cases,
}


def installed(package: str) -> str | None:
    try:
        return importlib.metadata.version(package)
    except importlib.metadata.PackageNotFoundError:
        return None


def run_case(case: Case) -> dict[str, Any]:
    """An error is recorded and the run goes on, since time on a GPU is scarce."""
    start = time.monotonic()
    try:
        result = case()
    except Exception as error:
        result = {"problems": [f"{type(error).__name__}: {error}"], "traceback": traceback.format_exc()}
    gc.collect()
    torch.cuda.empty_cache()
    return result | {"seconds": round(time.monotonic() - start, 1)}


def save(results: dict[str, Any], path: Path) -> None:
    """Through a second file, so that a run killed at its time limit leaves no half-written JSON."""
    draft = path.with_name(f"{path.name}.draft")
    draft.write_text(json.dumps(results, indent=2) + "\n")
    draft.replace(path)


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--output", type=Path, default=Path("gpu.json"))
    parser.add_argument("--part", action="append", choices=list(PARTS), help="may be repeated; default: all")
    parser.add_argument("--dry-run", action="store_true", help="small sizes on the CPU")
    args = parser.parse_args(argv)
    if not (args.dry_run or torch.cuda.is_available()):
        parser.exit(2, "There is no CUDA device here. Use --dry-run to try the script on the CPU.\n")
    if not args.dry_run and software_gpu.is_running():
        parser.exit(2, "The software GPU has no speed to measure. Run this on a card, or use --dry-run.\n")
    if not args.output.parent.is_dir() or (args.output.exists() and not args.output.is_file()):
        parser.exit(2, f"--output {args.output} cannot be written. Name a file in a folder that exists.\n")
    # cuBLAS reads this when it starts, and needs it to be deterministic where gradients are compared.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    # `ckpt.measure` runs the collector, which would otherwise go through all of torch and Transformers each time.
    gc.collect()
    gc.freeze()
    device = torch.device("cpu" if args.dry_run else "cuda:0")
    results: dict[str, Any] = {
        "version": 2,
        "device": "cpu (dry run)" if args.dry_run else torch.cuda.get_device_name(device),
        "versions": {"python": platform.python_version(), "cuda": torch.version.cuda}
        | {package: installed(package) for package in PACKAGES},
        "parts": {},
    }
    save(results, args.output)
    problems = []
    for part in dict.fromkeys(args.part or PARTS):
        done = results["parts"][part] = {}
        for name, case in PARTS[part](device).items():
            done[name] = run_case(case)
            save(results, args.output)
            print(f"{part}, {name}: {json.dumps(done[name])}", flush=True)
            problems += [f"{part}, {name}: {problem}" for problem in done[name].get("problems", ())]
    print(f"Wrote {args.output}. Problems: {len(problems)}.", *problems, sep="\n")
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
