"""Host time: what a step costs in Python and launches, as a ratio to the stock checkpointing of each layer.

    python -m benchmarks.host [--job NAME]... [--rounds N]
    scripts/cuda --target h100 python -m benchmarks.host

On a CPU the models are too small to hide that time (benchmarks/host_jobs.py). On the software GPU they have real widths
(benchmarks/host_wide_jobs.py), and the timed steps have no values, so a step takes the host's time and no other.
There the launches and the waits are counted too, and a policy that adds a wait to a steady step fails the benchmark.

In each round every contender takes one step on the same batch. A figure is the median of the rounds' ratios, so that a
machine that slows down for a while slows both sides of a ratio.
"""

import argparse
import contextlib
import copy
import dataclasses
import functools
import gc
import importlib.util
import random
import statistics
import sys
import time
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import torch
from torch import nn

import ckpt
from benchmarks import stock
from benchmarks.host_jobs import JOBS, LAYERS, LONGEST_STEP, WARM_UP
from benchmarks.host_wide_jobs import WIDE_JOBS
from ckpt import software_gpu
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


def _policies(*policies: str, roomy: str) -> dict[str, stock.Setting]:
    return {
        **{policy: stock.under(policy) for policy in policies},
        "auto roomy": stock.under(roomy),
        TIGHT: lambda model: None,  # its budget depends on the job
        **{
            f"rerun {policy}": functools.partial(ckpt.apply, policy=policy, engine="rerun")
            for policy in ("selective", "full")
        },
    }


class Suite(NamedTuple):
    jobs: Mapping[str, Callable[[torch.device], Any]]
    baseline: tuple[str, stock.Setting]
    peers: dict[str, stock.Setting]  # one that cannot run a job is shown as n/a
    policies: dict[str, stock.Setting]  # an error under one of these makes the benchmark fail

    @property
    def contenders(self) -> dict[str, stock.Setting]:
        return dict([self.baseline]) | {"none": lambda model: None} | self.peers | self.policies


_REMAT = {"remat selective": _remat_selective, "remat full": _remat_full}
TINY = Suite(
    JOBS,
    (BASELINE, functools.partial(stock.checkpoint_layers, count=LAYERS)),
    {"torch selective": functools.partial(stock.checkpoint_layers, count=LAYERS, form="all")}
    | (_REMAT if importlib.util.find_spec("torch_remat") else {}),
    _policies("selective", "full", "uniform:2", roomy="auto:1GiB"),
)
WIDE = Suite(
    WIDE_JOBS,
    ("Transformers checkpoint", stock.transformers_switch),
    {"TRL selective": stock.trl_selective},
    _policies("selective", "full", "uniform:2", "full+offload", roomy="auto"),
)


@dataclasses.dataclass(frozen=True)
class Result:
    milliseconds: float  # of a step under the baseline
    ratios: dict[str, float]
    launches: dict[str, int]  # in the median step; this and the next are counted only on the software GPU
    waits: dict[str, int]  # in the step that has most
    cannot_run: dict[str, str]  # the error of each peer that has no ratio
    problems: list[str]  # the errors under ckpt's policies, and the waits that they add


class Timed(NamedTuple):
    seconds: float
    counted: software_gpu.Counters | None


def prepare(original: Any, name: str, setting: stock.Setting) -> Any:
    """A copy of the job under a contender, warmed up. Its next step has the number WARM_UP."""
    # The copies share their weights, so that all of them fit, and each makes the same choice of experts.
    model = copy.deepcopy(original.model, {id(weight): weight for weight in original.model.parameters()})
    job = dataclasses.replace(original, model=model)
    setting(model)
    if name == TIGHT:
        ckpt.apply(model, f"auto:{_tight_budget(job)}")
    job.warm_up()
    return job


def _tight_budget(job: Any) -> int:
    """Halfway between the peaks of `full` and of `selective`, on the longest batch."""
    step = job.step(LONGEST_STEP)
    return sum(ckpt.measure(ckpt.apply(job.model, policy), step).peak for policy in ("full", "selective")) // 2


def _values(tensors: str) -> contextlib.AbstractContextManager[None]:
    return software_gpu.values_for(tensors) if software_gpu.is_running() else contextlib.nullcontext()


def compare(
    job: str, device: torch.device, rounds: int, contenders: Iterable[str] | None = None, suite: Suite = TINY
) -> Result:
    """The contenders must include the baseline and "none"."""
    jobs, cannot_run, problems, baseline = {}, {}, [], suite.baseline[0]
    with _values("small"):  # a first call compares what it computes
        original = suite.jobs[job](device)
        with original.kernels():
            for name in contenders or suite.contenders:
                try:
                    jobs[name] = prepare(original, name, suite.contenders[name])
                except Exception as error:
                    if name in (baseline, "none"):
                        raise
                    reason = f"{type(error).__name__}: {error}".splitlines()[0]
                    if name in suite.peers:
                        cannot_run[name] = reason
                    else:
                        problems.append(f"{name}: {reason}")

    # The collector stays on, as in training, but need not search the other contenders' models during a step.
    gc.collect()
    gc.freeze()
    try:
        with _values("none"), original.kernels():
            timed = [_time_round(jobs, number) for number in range(WARM_UP, WARM_UP + rounds)]
    finally:
        gc.unfreeze()
    ratios = {name: statistics.median(each[name].seconds / each[baseline].seconds for each in timed) for name in jobs}
    counted = {name: [each[name].counted for each in timed] for name in jobs if timed[0][name].counted}
    launches = {name: statistics.median_low(step.launches for step in steps) for name, steps in counted.items()}
    waits = {name: max(step.waits for step in steps) for name, steps in counted.items()}
    for name in waits.keys() & suite.policies.keys():
        if waits[name] > waits["none"]:
            problems.append(f"{name}: a steady step waits {waits[name]} times, and {waits['none']} with no policy")
    milliseconds = 1000 * statistics.median(each[baseline].seconds for each in timed)
    return Result(milliseconds, ratios, launches, waits, cannot_run, problems)


def _time_round(jobs: dict[str, Any], number: int) -> dict[str, Timed]:
    plain = jobs["none"]
    step = plain.step(number)
    # oneDNN and cuDNN prepare kernels for each new shape. This untimed step pays for that, so no contender does.
    _time_step(plain, step)
    # A step is quicker after one that left the same code in the processor's caches, so the order changes.
    order = random.Random(number).sample(list(jobs), len(jobs))
    return {name: _time_step(jobs[name], step) for name in order}


def _time_step(job: Any, step: stock.StepFunction) -> Timed:
    if not software_gpu.is_running():
        return Timed(time_step(job.model, step, job.device), None)
    before, start = software_gpu.counters(), time.perf_counter()
    step(job.model).backward()
    timed = Timed(time.perf_counter() - start, software_gpu.counters() - before)
    job.model.zero_grad()
    return timed


def header(suite: Suite) -> str:
    """Two lines, with a contender's name split between them."""
    names = [["", *name.split()][-2:] for name in suite.contenders]
    return "\n".join(
        f"{corner:<13}" + "".join(f"{name[line]:>13}" for name in names) for line, corner in enumerate(("", "job"))
    )


def as_rows(job: str, result: Result, suite: Suite) -> str:
    ratios = {name: f"{ratio:.2f}" for name, ratio in result.ratios.items()}
    ratios[suite.baseline[0]] = f"{result.milliseconds:.1f} ms"
    absent = {name: "n/a" if name in result.cannot_run else "ERROR" for name in suite.contenders}
    rows = {job: ratios, "  launches": result.launches, "  waits": result.waits}
    return "\n".join(
        f"{title:<13}" + "".join(f"{cell:>13}" for cell in (absent | cells).values())
        for title, cells in rows.items()
        if cells
    )


def main() -> int:
    suite, device = (WIDE, "cuda") if software_gpu.is_running() else (TINY, "cpu")
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--job", action="append", choices=list(suite.jobs), help="may be repeated; default: all")
    parser.add_argument("--rounds", type=shape_flags.positive, default=40)
    args = parser.parse_args()
    torch.set_num_threads(1)
    print(header(suite))
    notes, problems = [], []
    for job in args.job or suite.jobs:
        result = compare(job, torch.device(device), args.rounds, suite=suite)
        print(as_rows(job, result, suite), flush=True)
        notes += [f"n/a: {name} on {job}: {error}" for name, error in result.cannot_run.items()]
        problems += [f"ERROR: on {job}, {problem}" for problem in result.problems]
    where = f"the host of {torch.cuda.get_device_name()}, with no kernel's time" if suite is WIDE else "one thread"
    print(f"Ratios to {suite.baseline[0]}: medians of {args.rounds} rounds on {where}, torch {torch.__version__}.")
    for note in notes + problems:
        print(note)
    return 1 if problems else 0


if __name__ == "__main__":
    sys.exit(main())
