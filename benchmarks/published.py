"""Predicted peaks beside those that others measured on GPUs and published. It needs no GPU and no network.

python -m benchmarks.published [dense] [experts] [unknown] [torchtune]
"""

import argparse
import sys
from collections.abc import Iterator

from benchmarks import published_megatron, published_torchtune
from ckpt import Policy
from ckpt.cli import estimate
from ckpt.cli.run_spec import RunSpec
from ckpt.cli.workload import Workload
from ckpt.memory.tracer import Tracer

GIB = 2**30
MEGATRON = {
    "dense": published_megatron.DENSE,
    "experts": published_megatron.EXPERTS,
    "unknown": published_megatron.UNKNOWN,
}


def predict(flags: list[str]) -> int:
    """The peak that `ckpt estimate` gives for these flags."""
    estimate.define(parser := argparse.ArgumentParser())
    args = parser.parse_args(flags, argparse.Namespace(spec=RunSpec()))
    (job,) = Workload(args).jobs(args.micro_batch_size or 1)
    return Tracer(job).trace(Policy.parse(args.policy[0]) if args.policy else Policy.from_args(args)).timeline.peak


def rows(table: str) -> Iterator[tuple[str, float, int]]:
    """Each run's name, its measured peak and its predicted one."""
    if table in MEGATRON:
        return ((run.title, run.peak, predict(run.command)) for run in MEGATRON[table])
    published_torchtune.require_torchtune()
    return ((run.name, run.peak * GIB, published_torchtune.predict(run)) for run in published_torchtune.RUNS)


def main() -> None:
    tables = [*MEGATRON, "torchtune"]
    if not set(tables).issuperset(sys.argv[1:]):
        raise SystemExit(f"The tables are {', '.join(tables)}.")
    for table in sys.argv[1:] or tables:
        runs = rows(table)
        print(f"\n{table}\n\n| Run | Measured, GiB | Predicted, GiB |\n|---|---|---|")
        for name, measured, peak in runs:
            print(f"| {name} | {measured / GIB:.2f} | {peak / GIB:.2f} ({peak / measured - 1:+.1%}) |", flush=True)


if __name__ == "__main__":
    main()
