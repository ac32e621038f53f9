"""`ckpt plan`: the quickest way to fit a card, as a file for `--recompute-plan`. `plan_search.py` does the work."""

from __future__ import annotations

import argparse
import re
from pathlib import Path

from ckpt.cli import plot, workload_flags
from ckpt.overwriting import require_replaceable
from ckpt.plans import SIGNATURE
from ckpt.sizes import parse_bytes

SUMMARY = "find the quickest way to fit a model in a memory budget, with no GPU"
_LEAST_BARE_BUDGET = 1000  # a bare number below this was not meant as bytes
_MARGIN = 0.1  # of the target's memory, for CUDA's context and for what the allocator reserves and cannot use


def define(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    parser.add_argument("--budget", metavar="SIZE", help=f"as 70GiB; default: the target's memory less {_MARGIN:.0%}%")
    parser.add_argument("--output", metavar="FILE", help="write the plan, for --recompute-plan")
    parser.add_argument("--offload", action="store_true", help="let kept tensors wait in host memory; exact")
    parser.add_argument("--host-budget", metavar="SIZE", help="with --offload, the most host memory to take")
    parser.add_argument(
        "--tile", action="store_true", help="let layers run a tile of tokens at a time; equal to rounding"
    )
    search = parser.add_mutually_exclusive_group()
    search.add_argument("--largest-batch", action="store_true", help="find the largest micro-batch that fits")
    search.add_argument("--longest-sequence", action="store_true", help="find the longest sequence that fits, to 1%%")
    parser.add_argument("--plot", metavar="FILE", help="draw memory over the step (.png, .svg or .pdf)")
    workload_flags.define(parser)


def run(args: argparse.Namespace) -> int:
    asked = None if args.budget is None else parse_bytes(args.budget, "A budget")
    if asked is not None and asked < _LEAST_BARE_BUDGET and re.fullmatch(r"[\d. ]+", args.budget):
        raise ValueError(f"--budget {args.budget} is a number of bytes. Add a unit, as in {args.budget.strip()}GiB.")
    if args.plot is not None:
        plot.require_writable(args.plot)
    if args.output is not None:
        plot.require_folder("--output", args.output)
        require_replaceable(Path(args.output), "plan", SIGNATURE)
        if (args.pipeline_model_parallel_size or 1) > 1:
            raise ValueError("Each pipeline stage has a plan of its own, so --output cannot hold them. Drop the flag.")
    workload_flags.check(args)
    from ckpt.cli import plan_search  # torch is imported only now, once the flags are known to be good

    return plan_search.run(args, asked, _MARGIN)
