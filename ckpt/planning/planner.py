"""`ckpt.plan`: the quickest way to fit a budget. Every plan that is returned has been traced whole, and fits."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from ckpt.engine.graph import storage
from ckpt.errors import BudgetError
from ckpt.memory import findings
from ckpt.memory.estimate import evidence_for, job_for, report_on
from ckpt.memory.optimizers import MakeOptimizer
from ckpt.memory.trace import Trace
from ckpt.memory.tracer import Job, Tracer
from ckpt.memory.trial import Step
from ckpt.planning.cases import cases_of, describe
from ckpt.planning.moves import Moves
from ckpt.plans import LayerSizes, Plan, Sizes
from ckpt.simulation.targets import Description
from ckpt.sizes import format_bytes, parse_bytes

# Layers' costs add up exactly for a plain stack. Where they do not, the goal is lowered by the miss, this many times.
_ATTEMPTS = 6
_NOTABLY_MORE = 1.02  # a refusal names the case that sets the peak if it needs this much more than the given one


def plan(
    model: nn.Module,
    step: Step,
    budget: int | str,
    *,
    target: Description | None = None,
    optimizer: MakeOptimizer | str | None = None,
    accumulate: bool = False,
    layers: Any = None,
    attention: str | None = None,
    fsdp: int = 1,
) -> Plan:
    """Choose what each layer keeps, so that a step's peak fits the budget with the least predicted time.

    Give the step the longest batch that training will see, with its mask if training passes one. The plan then fits it
    with and without padding, and however tokens are routed to experts. Nothing is allocated, and the model is left as
    it was: pass the result to `apply`. The other arguments are `estimate`'s.

    Args:
        budget: a limit on a report's `peak`, as bytes or as text such as "70GiB", "70 GB" or "70g".

    Raises:
        BudgetError: with the lowest peak that can be reached, and what sets it.
    """
    nbytes = parse_budget(budget)
    return Planner(job_for(model, step, target, optimizer, accumulate, layers, attention, fsdp)).fit(nbytes).plan


def parse_budget(budget: object) -> int:
    try:
        return parse_bytes(budget, "A budget")
    except ValueError as error:
        raise BudgetError(str(error)) from None


class Traced(NamedTuple):
    plan: Plan
    trace: Trace  # of the step as it was given
    fullest: tuple[Tracer, Trace]  # the case that sets the plan's peak
    sizes: Sizes


class Planner:
    def __init__(self, job: Job) -> None:
        self.tracer = Tracer(job)
        self.cases = cases_of(self.tracer)
        self.moves = Moves(*self.cases)
        self._tried: dict[Plan, Traced] = {}

    def fit(self, budget: int) -> Traced:
        found = self._search(budget) or self.leanest
        if found.plan.peak > budget:
            raise self._refusal(budget)
        return found._replace(plan=dataclasses.replace(found.plan, budget=budget, sizes=found.sizes))

    @functools.cached_property
    def leanest(self) -> Traced:
        problem = self.moves.nested
        found = self._try(self.moves.plan_of(problem.solve(lowest := problem.needs()[0])))
        if found.plan.peak <= lowest + self._checking_bytes:
            return found
        return min(found, self._try(self.moves.full()), key=lambda traced: traced.plan.peak)

    def _search(self, budget: int) -> Traced | None:
        plain = [case.plain for case in self.cases]
        if max(peaks := [trace.timeline.peak for trace in plain]) <= budget:
            return self._describe(self.moves.plan_with({}), plain, peaks)
        goal = budget - self._checking_bytes
        for _ in range(_ATTEMPTS):
            problem = self.moves.flat if goal >= self.moves.flat.needs()[0] else self.moves.nested
            if goal < problem.needs()[0]:
                break
            moves = problem.solve(goal)
            found = self._try(self.moves.plan_of(moves))
            if found.plan.peak <= budget:
                return found
            goal = problem.peak_of(moves) - (found.plan.peak - budget)
        return None

    def _try(self, plan: Plan) -> Traced:
        if plan not in self._tried:
            traces = [case.trace(plan) for case in self.cases]
            self._tried[plan] = self._describe(plan, traces, [*map(self._peak_of_any_step, traces)])
        return self._tried[plan]

    def _peak_of_any_step(self, trace: Trace) -> int:
        """A layer's first call holds all that it saves until it ends, and is checked."""
        in_layers = [phase.peak for phase in trace.timeline.phases if phase.mark.event == "backward"]
        first = [
            *(phase.peak for phase in trace.first_forward),
            *(peak + trace.first_surplus for peak in in_layers),
        ]
        return max(trace.timeline.peak, max(first) + self._checking_bytes)

    @functools.cached_property
    def _checking_bytes(self) -> int:
        """A bound on the checksums of a layer's first call, which simulated tensors do not have."""
        kept = ([block.nbytes for blocks in case.plain.kept.values() for block in blocks] for case in self.cases)
        return max(storage.checksum_bytes(sizes, on_cuda=self.tracer.job.target.is_cuda) for sizes in kept)

    def _describe(self, plan: Plan, traces: Sequence[Trace], peaks: Sequence[int]) -> Traced:
        """From a trace and a peak for each case."""
        extra_time, extra_flops = traces[0].extra_over(self.tracer.plain)
        target, top = self.tracer.job.target.name, peaks.index(max(peaks))
        plan = dataclasses.replace(plan, target=target, peak=peaks[top], extra_time=extra_time, extra_flops=extra_flops)
        by_layer = (
            [trace.attached.sizes.get(index, LayerSizes()) for trace in traces] for index in range(len(plan.layers))
        )
        layers = tuple(LayerSizes._make(map(max, zip(*found, strict=True))) for found in by_layer)
        sizes = Sizes(max(plan.peak - traces[top].states.at_start, 0), layers)
        return Traced(plan, traces[0], (self.cases[top], traces[top]), sizes)

    def _refusal(self, budget: int) -> BudgetError:
        lowest, (case, trace) = self.leanest.plan.peak, self.leanest.fullest
        report = report_on(case, trace)
        remedy = findings.remedy(evidence_for(report, case, trace), budget, can_keep_less=False)
        if not self.moves.plain.order and trace.timeline.floor <= budget:
            remedy = "No stack of layers was found to recompute: point at one with layers=."
        if lowest > _NOTABLY_MORE * (given := self._peak_of_any_step(self.leanest.trace)):
            remedy += f" That peak is for {describe(case.variation)}; the batch as given needs {format_bytes(given)}."
        return BudgetError(
            f"No plan fits {format_bytes(budget)} on {report.device}. The lowest reachable peak is "
            f"{format_bytes(lowest)} ({lowest} bytes). {report.describe_peak()} {remedy} Or raise the budget.",
            lowest,
        )
