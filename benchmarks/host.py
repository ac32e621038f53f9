"""Host time: a step on models too small to hide it, as a ratio to torch's non-reentrant checkpoint on each layer.

    python -m benchmarks.host [--job NAME]... [--rounds N]

In each round every contender takes one step on the same batch. A figure is the median of the rounds' ratios, so that a
machine that slows down for a while slows both sides of a ratio. The jobs are in benchmarks/host_jobs.py.
"""

import argparse
import dataclasses
import functools
import gc
import importlib.util
import random
import statistics
import sys
from collections.abc import Iterable

import torch
from torch import nn

import ckpt
from benchmarks import stock
from benchmarks.host_jobs import JOBS, LAYERS, LONGEST_STEP, WARM_UP, Job
from ckpt.cli import shape_flags
from ckpt.memory.cost import time_step

BASELINE, TIGHT = "torch checkpoint", "auto tight"


def _remat_selective(model: nn.Module) -> None:
    """Saves every linear and a fused attention. It leaves out the last layer, and so works on 7 of the 8."""
    from benchmarks import remat

    every_linear = len(list(stock.layers_of(model)[0].modules()))  # an upper bound is enough
    fused = hasattr(model, "config") and model.config._attn_implementation == "sdpa"
    remat.annotate(model, every_linear, attention=fused)


def _remat_full(model: nn.Module) -> None:
    from benchmarks import remat

    remat.checkpoint_layers(model)


# Peers that cannot run every job, which is shown as n/a. An error under a policy of ckpt makes the benchmark fail.
OPTIONAL: dict[str, stock.Setting] = {
    "torch selective": functools.partial(stock.checkpoint_layers, count=LAYERS, form="all"),
    **(
        {"remat selective": _remat_selective, "remat full": _remat_full}
        if importlib.util.find_spec("torch_remat")
        else {}
    ),
}
CONTENDERS: dict[str, stock.Setting] = {
    BASELINE: functools.partial(stock.checkpoint_layers, count=LAYERS),
    "none": lambda model: None,
    **OPTIONAL,
    **{policy: stock.under(policy) for policy in ("selective", "full", "uniform:2")},
    "auto roomy": stock.under("auto:1GiB"),
    TIGHT: lambda model: None,  # its budget depends on the job
    **{
        f"rerun {policy}": functools.partial(ckpt.apply, policy=policy, engine="rerun")
        for policy in ("selective", "full")
    },
}


@dataclasses.dataclass(frozen=True)
class Result:
    milliseconds: float  # of a step under torch's checkpoint
    ratios: dict[str, float]
    cannot_run: dict[str, str]  # the error of each peer that has no ratio
    problems: list[str]  # the errors under ckpt's policies


def prepare(job: str, contender: str, device: torch.device) -> Job:
    """A job under a contender, warmed up. Its next step has the number WARM_UP."""
    built = JOBS[job](device)
    CONTENDERS[contender](built.model)
    if contender == TIGHT:
        ckpt.apply(built.model, f"auto:{_tight_budget(built)}")
    built.warm_up()
    return built


def _tight_budget(job: Job) -> int:
    """Halfway between the peaks of `full` and of `selective`, on the longest batch."""
    step = job.step(LONGEST_STEP)
    return sum(ckpt.measure(ckpt.apply(job.model, policy), step).peak for policy in ("full", "selective")) // 2


def compare(job: str, device: torch.device, rounds: int, contenders: Iterable[str] = CONTENDERS) -> Result:
    """The contenders must include the baseline and "none"."""
    jobs, cannot_run, problems = {}, {}, []
    for name in contenders:
        try:
            jobs[name] = prepare(job, name, device)
        except Exception as error:
            if name in (BASELINE, "none"):
                raise
            reason = f"{type(error).__name__}: {error}".splitlines()[0]
            if name in OPTIONAL:
                cannot_run[name] = reason
            else:
                problems.append(f"{name}: {reason}")

    # The collector stays on, as in training, but need not search the other contenders' models during a step.
    gc.collect()
    gc.freeze()
    try:
        times = [_time_round(jobs, number) for number in range(WARM_UP, WARM_UP + rounds)]
    finally:
        gc.unfreeze()
    ratios = {name: statistics.median(seconds[name] / seconds[BASELINE] for seconds in times) for name in jobs}
    return Result(1000 * statistics.median(seconds[BASELINE] for seconds in times), ratios, cannot_run, problems)


def _time_round(jobs: dict[str, Job], number: int) -> dict[str, float]:
    plain = jobs["none"]
    step = plain.step(number)
    # oneDNN and cuDNN prepare kernels for each new shape. This untimed step pays for that, so no contender does.
    time_step(plain.model, step, plain.device)
    # A step is quicker after one that left the same code in the processor's caches, so the order changes.
    order = random.Random(number).sample(list(jobs), len(jobs))
    return {name: time_step(jobs[name].model, step, plain.device) for name in order}


def header() -> str:
    """Two lines, with a contender's name split between them."""
    names = [["", *name.split()][-2:] for name in CONTENDERS]
    return "\n".join(
        f"{corner:<13}" + "".join(f"{name[line]:>11}" for name in names) for line, corner in enumerate(("", "job"))
    )


def as_row(job: str, result: Result) -> str:
    cells = {name: f"{ratio:.2f}" for name, ratio in result.ratios.items()}
    cells |= dict.fromkeys(result.cannot_run, "n/a")
    cells[BASELINE] = f"{result.milliseconds:.1f} ms"
    return f"{job:<13}" + "".join(f"{cells.get(name, 'ERROR'):>11}" for name in CONTENDERS)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--job", action="append", choices=list(JOBS), help="may be repeated; default: all")
    parser.add_argument("--rounds", type=shape_flags.positive, default=40)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(header())
    notes, problems = [], []
    for job in args.job or JOBS:
        result = compare(job, torch.device("cpu"), args.rounds)
        print(as_row(job, result), flush=True)
        notes += [f"n/a: {name} on {job}: {error}" for name, error in result.cannot_run.items()]
        problems += [f"ERROR: on {job}, {problem}" for problem in result.problems]
    print(f"Ratios to torch's checkpoint: medians of {args.rounds} rounds on one thread, torch {torch.__version__}.")
    for note in notes + problems:
        print(note)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
