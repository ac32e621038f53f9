"""From a traced step to its report. A summary holds no allocation log, so it is quick to send between processes."""

from __future__ import annotations

import dataclasses
from typing import NamedTuple

import torch

from ckpt.memory import findings, kept
from ckpt.memory.remedies import RunTraits, weights_of
from ckpt.memory.report import Estimate
from ckpt.memory.timeline import Timeline
from ckpt.memory.trace import ComputeCost, Trace
from ckpt.memory.tracer import Job, Tracer
from ckpt.sizes import format_bytes


class Summary(NamedTuple):
    figures: Estimate  # without the findings and the extra time, which need the step with no policy too
    timeline: Timeline
    work: ComputeCost
    notices: dict[str, str]
    logits: tuple[torch.Size, torch.dtype] | None
    cache: int
    setup: RunTraits

    @staticmethod
    def of(job: Job, trace: Trace) -> Summary:
        target, timeline = job.target, trace.timeline
        top = int(trace.allocated[trace.start :].argmax())
        reserved = max(trace.reserved(), timeline.peak) if target.is_cuda else None
        figures = Estimate(
            policy=trace.attached.policy,
            peak=timeline.peak,
            activations=timeline.activations,
            parameters=trace.states.parameters,
            gradients=trace.states.gradients,
            optimizer=trace.states.optimizer,
            device=target.name,
            layers=trace.attached.layers,
            reserved=reserved,
            host=trace.attached.host,
            others=trace.states.others,
            buffers=trace.states.buffers,
            process=None if reserved is None else reserved + target.context,
            limit=target.usable,
            peak_in=timeline.place_of_peak,
            at_peak={name: int(series[top]) for name, series in trace.by_category.items() if series[top]},
            kept=kept.listing(trace),
            assumptions=trace.assumptions,
            timeline=kept.timeline(trace),
            first_peak=trace.first_peak,
            unmodelled=tuple(dict.fromkeys([*job.unmodelled, *(job.zero.unmodelled if job.zero else ())])),
        )
        weights, is_cross_entropy = weights_of(job.model), trace.is_cross_entropy
        setup = RunTraits(trace.one_sequence, job.is_sharded, trace.is_long, weights, is_cross_entropy, job.is_megatron)
        return Summary(figures, timeline, trace.work, trace.attached.notices, trace.logits, trace.cache, setup)

    def report(self, plain: Summary | Trace) -> Estimate:
        """`plain` is the same step with no policy."""
        extra_time, extra_flops = self.work.extra_over(plain.work)
        found = findings.find(self.evidence(plain))
        return dataclasses.replace(self.figures, extra_time=extra_time, extra_flops=extra_flops, findings=found)

    def evidence(self, plain: Summary | Trace) -> findings.Evidence:
        figures, baseline = self.figures, findings.Baseline(plain.timeline.activations, plain.timeline.peak)
        return findings.Evidence(
            figures, self.timeline, baseline, self.notices, self.logits, self.cache, figures.limit, self.setup
        )


def report_on(tracer: Tracer, trace: Trace) -> Estimate:
    report = Summary.of(tracer.job, trace).report(tracer.plain if trace.attached.layers else trace)
    if not (allowance := tracer.job.optimizer_allowance()) or report.limit is None or report.fits == "no":
        return report
    if max(report.highest_peak, report.reserved or 0) + allowance <= report.limit:
        note = f"No optimizer is counted. AdamW would add up to {format_bytes(allowance)}, and that fits too."
        return dataclasses.replace(report, assumptions=(*report.assumptions, note))
    unmodelled = (*report.unmodelled, "the optimizer")
    return dataclasses.replace(
        report, unmodelled=unmodelled, assumptions=(*report.assumptions, no_optimizer(allowance))
    )


def no_optimizer(allowance: int) -> str:
    return (
        f"No optimizer is counted, and AdamW would add up to {format_bytes(allowance)}. Name yours, as in "
        'optimizer="adamw", or pass optimizer="none".'
    )
