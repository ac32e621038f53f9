"""`ckpt estimate`: each policy's memory on a target, predicted with no GPU."""

from __future__ import annotations

import argparse
import dataclasses
import functools
import itertools
from typing import TYPE_CHECKING

from ckpt.cli import estimate_table, plot, timeline_plot, workload_flags
from ckpt.cli.console import printable
from ckpt.flags import add_arguments
from ckpt.integrations.attention import UNFUSED
from ckpt.memory.report import Estimate, Finding, reports_as_json
from ckpt.policy import Policy
from ckpt.sizes import format_bytes

if TYPE_CHECKING:
    from ckpt.memory.tracer import Tracer

SUMMARY = "predict each policy's memory for a model and a card, with no GPU, and say why it is what it is"
_OPTIONS_OF_PLAN = ("tile", "offload")


def define(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    parser.add_argument("--policy", action="append", help="may repeat; default: one of each of the five kinds")
    parser.add_argument("--kept", action="store_true", help="list the tensors that a layer keeps")
    parser.add_argument("--plot", metavar="FILE", help="draw memory over the step (.png, .svg or .pdf)")
    for option in _OPTIONS_OF_PLAN:
        parser.add_argument(f"--{option}", action="store_true", help=argparse.SUPPRESS)
    workload_flags.define(parser)
    add_arguments(parser)


def run(args: argparse.Namespace) -> int:
    if options := [option for option in _OPTIONS_OF_PLAN if getattr(args, option)]:
        raise ValueError(
            f"--{options[0]} is a flag of ckpt plan. Here it is part of a policy: use --policy "
            f"full+{'+'.join(options)}{'' if len(options) > 1 else ', or for both options --policy full+tile+offload'}."
        )
    asked = [Policy.parse(text) for text in args.policy or ()]
    flagged = Policy.from_args(args)
    if args.plot is not None:
        plot.require_writable(args.plot)
    workload_flags.check(args)
    return _estimate(args, asked, flagged)


def _estimate(args: argparse.Namespace, asked: list[Policy], flagged: Policy) -> int:
    """torch is imported only now, once the flags are known to be good."""
    from ckpt.cli import answer, forks, workload
    from ckpt.memory.summary import Summary
    from ckpt.memory.tracer import Tracer

    work, batch = workload.Workload(args), args.micro_batch_size or 1
    tracers = [Tracer(job, skips_layers=True) for job in work.jobs(batch)]
    policies = asked or _default_policies(tracers[0])
    if flagged != "none" and flagged not in policies:
        policies.append(flagged)

    def summarize(tracer: Tracer, policy: Policy) -> Summary:
        return Summary.of(tracer.job, tracer.trace(policy))

    runs = list(itertools.product(tracers, dict.fromkeys([Policy(), *policies])))
    with workload.failures_in_one_line():
        # For a CPU target oneDNN's kernels really run, on all threads, and a fork has only one.
        may_fork = args.owns_process and work.target.is_cuda
        tasks = [functools.partial(summarize, *run) for run in runs]
        summaries = dict(zip(runs, forks.run_all(tasks, may_fork), strict=True))
    fullest = {policy: max(tracers, key=lambda tracer: summaries[tracer, policy].timeline.peak) for policy in policies}
    traced = {policy: summaries[tracer, policy] for policy, tracer in fullest.items()}
    reports = [traced[policy].report(summaries[tracer, Policy()]) for policy, tracer in fullest.items()]
    if args.recompute is None and flagged == "selective":
        reports = [_with_megatrons_meaning(report) if report.policy == flagged else report for report in reports]
    title = f"{work.describe(batch)}; predicted for {work.target.name}"
    if not args.json:  # first, as finding a change that fits can take many more traces
        estimate_table.show(title, reports, args.kept)
        print(flush=True)
    with workload.failures_in_one_line():
        last_line = answer.line(work, reports, traced)
    if args.json:
        context = {
            "model": work.describe(batch),
            "target": dataclasses.asdict(work.target),
            "unmodelled": work.unmodelled,
            "answer": last_line,
        }
        print(reports_as_json((report.to_dict() for report in reports), **context))
    else:
        print(printable(last_line))
    if args.plot is not None:
        timeline_plot.draw(title, reports, args.plot)
    return 0


def _default_policies(tracer: Tracer) -> list[Policy]:
    depth = max(map(len, tracer.stacks), default=1)
    return list(map(Policy.parse, ("none", "selective", f"block:{max(depth // 2, 1)}", "full", "uniform:2")))


def _with_megatrons_meaning(report: Estimate) -> Estimate:
    """Add a finding: in Megatron these flags recompute only attention, which `selective` here does not mean."""
    kernels = {layer.attention for layer in report.layers} - {""}
    if not kernels or any(UNFUSED in kernel for kernel in kernels):
        return report
    finding = Finding(
        "fused-attention",
        f"In Megatron these flags mean selective:core_attn, which saves nothing here, as attention runs fused "
        f"({', '.join(sorted(kernels))}) and never stores the score matrix. Here they mean selective, which also drops "
        f"activations and unfused norms, and keeps {format_bytes(report.activations)}. Use that, or full.",
    )
    return dataclasses.replace(report, findings=(finding, *report.findings))
