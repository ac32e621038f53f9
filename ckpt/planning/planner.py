"""`ckpt.plan`: the quickest way to fit a budget. Every plan that is returned has been traced whole, and fits."""

from __future__ import annotations

import dataclasses
import functools
import math
import operator
import warnings
from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import nn

from ckpt.compat.thread_state import guarding
from ckpt.engine.auto.loss import SPARED_BYTES
from ckpt.engine.graph import checksums
from ckpt.errors import BudgetError
from ckpt.memory import findings
from ckpt.memory.estimate import job_for, zero_for
from ckpt.memory.isolated_step import StepFunction
from ckpt.memory.optimizers import MakeOptimizer
from ckpt.memory.summary import Summary, no_optimizer
from ckpt.memory.trace import Trace
from ckpt.memory.tracer import Job, Tracer
from ckpt.memory.zero_settings import Config
from ckpt.planning.cases import cases_of, describe
from ckpt.planning.moves import Moves
from ckpt.planning.price import price
from ckpt.plans import LayerSizes, Plan, Sizes
from ckpt.simulation.targets import Description
from ckpt.sizes import format_bytes, parse_bytes

# Layers' costs add up exactly for a plain stack. Where they do not, the goal is lowered by the miss, this many times.
_ATTEMPTS = 6
_TILES_GAIN = 0.02  # of the step's time. Tiles change the rounding, so a plan with none is taken unless they gain this.
_WORTH_TRYING = 0.02  # of what a step with no policy allocates: the least that the small loss must be able to spare
_NOTABLY_MORE = 1.02  # a refusal names the case that sets the peak if it needs this much more than the given one


@guarding
def plan(
    model: nn.Module,
    step: StepFunction,
    budget: int | str,
    *,
    target: Description | None = None,
    optimizer: MakeOptimizer | str | None = None,
    accumulate: bool = False,
    layers: Any = None,
    attention: str | None = None,
    fsdp: int = 1,
    zero_stage: int | None = None,
    ranks: int | None = None,
    deepspeed: Config | None = None,
    offload: bool = False,
    tile: bool = False,
    host_budget: int | str | None = None,
) -> Plan:
    """Choose what each layer keeps, so that a step's peak fits the budget with the least predicted time.

    Give the step the longest batch that training will see, with its mask if training passes one. The plan then fits it
    with and without padding, and however tokens are routed to experts. Nothing is allocated, and the model is left as
    it was: pass the result to `apply`. The other arguments are `estimate`'s.

    Args:
        budget: a limit on a report's `peak`, as bytes or as text such as "70GiB", "70 GB" or "70g".
        offload: let it move kept tensors to the host, as `+offload` does, up to `host_budget` bytes at once.
        tile: let it run layers in tiles, as `+tile` does. Gradients then match only to rounding.

    Raises:
        BudgetError: with the lowest peak that can be reached, and what sets it.
    """
    nbytes, options = parse_budget(budget), Options.of(offload, tile, host_budget)
    zero = zero_for(model, zero_stage, ranks, deepspeed)
    job = job_for(model, step, target, optimizer, accumulate, layers, attention, fsdp, zero)
    found = Planner(job, options).fit(nbytes).plan
    if not (allowance := job.optimizer_allowance()):
        return found
    caveat = no_optimizer(allowance)
    if found.peak <= (job.target.usable or math.inf) < found.peak + allowance:
        warnings.warn(f"This plan may not fit {job.target.name} in training. {caveat}", stacklevel=4)
    return dataclasses.replace(found, caveat=caveat)


def parse_budget(budget: object, what: str = "A budget") -> int:
    try:
        return parse_bytes(budget, what)
    except ValueError as error:
        raise BudgetError(str(error)) from None


class Options(NamedTuple):
    """What a plan may use beside recomputing."""

    offload: bool = False
    tile: bool = False
    host_budget: int | None = None

    @staticmethod
    def of(offload: object, tile: object, host_budget: object) -> Options:
        if not isinstance(offload, bool) or not isinstance(tile, bool):
            raise ValueError(f"offload= and tile= are True or False, not {offload!r} and {tile!r}.")
        if host_budget is None:
            return Options(offload, tile)
        if not offload:
            raise BudgetError(
                "A host budget has no effect unless the plan may offload. Add offload=True, or --offload."
            )
        return Options(offload, tile, parse_budget(host_budget, "A host budget"))


class Traced(NamedTuple):
    plan: Plan
    trace: Trace  # of the step as it was given
    fullest: tuple[Tracer, Trace]  # the case that sets the plan's peak
    sizes: Sizes


class Planner:
    def __init__(self, job: Job, options: Options | None = None, usual: Planner | None = None) -> None:
        """One whose job has the small loss is given the `usual` one, as its times are to be beside that job's."""
        self.tracer, self.options = Tracer(job), options or Options()
        self._baseline = (usual or self).tracer.plain.work
        self.cases = cases_of(self.tracer)
        self.moves = Moves(*self.cases, offload=self.options.offload)
        self._host_budget = self.options.host_budget or math.inf
        self._tried: dict[Plan, Traced] = {}

    @functools.cached_property
    def _small(self) -> Planner | None:
        """The same search with the small loss, if the logits are worth that and the loss is one that it serves."""
        job, plain = self.tracer.job, self.tracer.plain
        if job.small_loss or plain.logits is None or not plain.timeline.head:
            return None
        if SPARED_BYTES * plain.logits[0].numel() < _WORTH_TRYING * (plain.timeline.peak - plain.states.at_start):
            return None
        small = Planner(dataclasses.replace(job, small_loss=True), self.options, self)
        peaks = (max(phase.peak for phase in each.tracer.plain.timeline.head) for each in (small, self))
        return small if operator.lt(*peaks) else None

    def _quickest(self, budget: int, tile: bool) -> Traced | None:
        found = self._search(budget, tile)
        if self._small is None or (found and self._price(found.trace) <= self._price(self._small.tracer.plain)):
            return found
        both = filter(None, (found, self._small._search(budget, tile)))
        return min(both, key=lambda traced: self._price(traced.trace), default=None)

    def _price(self, trace: Trace) -> float:
        return price(self.tracer.job.target, *trace.work)

    def fit(self, budget: int) -> Traced:
        found = self._quickest(budget, tile=False)
        if self.options.tile and (found is None or found.plan.extra_time > _TILES_GAIN):
            tiled = self._quickest(budget, tile=True)
            if found is None or (tiled and tiled.plan.extra_time < found.plan.extra_time - _TILES_GAIN):
                found = tiled
        found = found or self.leanest
        if found.plan.peak > budget:
            raise self._refusal(budget)
        host_budget = self.options.host_budget if found.plan.offload else None
        plan = dataclasses.replace(found.plan, budget=budget, sizes=found.sizes, host_budget=host_budget)
        return found._replace(plan=plan)

    @functools.cached_property
    def leanest(self) -> Traced:
        if self._small is not None:
            return self._small.leanest
        tile = self.options.tile
        problem = self.moves.leanest(tile, self._host_budget)
        found = self._try(self.moves.plan_of(problem.solve(lowest := problem.needs()[0]), tile))
        is_as_priced = found.plan.peak <= lowest + self._checking_bytes and found.plan.host <= self._host_budget
        if is_as_priced and not self.moves.stage_of:  # nested inputs are priced at the largest, so `full` may be lower
            return found
        others = (self._try(self.moves.full(tile, offload)) for offload in {False, self.options.offload})
        allowed = (traced for traced in (found, *others) if traced.plan.host <= self._host_budget)
        return min(allowed, key=lambda traced: traced.plan.peak)

    def low_peak(self) -> int:
        """A peak that `fit` can reach, at or near the lowest. With every input on the host, that takes one trace."""
        if self._small is not None:
            return self._small.low_peak()
        if self.options.offload:
            everything = self._try(self.moves.full(self.options.tile, offload=True)).plan
            if everything.host <= self._host_budget:
                return everything.peak
        return self.leanest.plan.peak

    def _search(self, budget: int, tile: bool) -> Traced | None:
        plain = [case.plain for case in self.cases]
        if max(peaks := [trace.timeline.peak for trace in plain]) <= budget:
            return self._describe(self.moves.plan_with({}), plain, peaks)
        goal, host_goal = budget - self._checking_bytes, self._host_budget
        for _ in range(_ATTEMPTS):
            if (solved := self.moves.quickest(goal, tile, host_goal)) is None:
                break
            problem, moves = solved
            found = self._try(self.moves.plan_of(moves, tile))
            if found.plan.peak <= budget and found.plan.host <= self._host_budget:
                return found
            if found.plan.peak > budget:
                goal = problem.peak_of(moves) - (found.plan.peak - budget)
            if found.plan.host > self._host_budget:
                host_goal = sum(move.host for move in moves) - (found.plan.host - self._host_budget)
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
        return max(checksums.checksum_bytes(sizes, on_cuda=self.tracer.job.target.is_cuda) for sizes in kept)

    def _describe(self, plan: Plan, traces: Sequence[Trace], peaks: Sequence[int]) -> Traced:
        """From a trace and a peak for each case."""
        extra_time, extra_flops = traces[0].work.extra_over(self._baseline)
        target, top = self.tracer.job.target.name, peaks.index(max(peaks))
        plan = dataclasses.replace(plan, target=target, peak=peaks[top], extra_time=extra_time, extra_flops=extra_flops)
        plan = dataclasses.replace(plan, host=max(trace.attached.host for trace in traces))
        plan = dataclasses.replace(plan, small_loss=self.tracer.job.small_loss)
        by_layer = (
            [trace.attached.sizes.get(index, LayerSizes()) for trace in traces] for index in range(len(plan.layers))
        )
        layers = tuple(LayerSizes._make(map(max, zip(*found, strict=True))) for found in by_layer)
        sizes = Sizes(max(plan.peak - traces[top].states.at_start, 0), layers)
        return Traced(plan, traces[0], (self.cases[top], traces[top]), sizes)

    def _refusal(self, budget: int) -> BudgetError:
        lowest, (case, trace) = self.leanest.plan.peak, self.leanest.fullest
        summary = Summary.of(case.job, trace)
        report, evidence = summary.figures, summary.evidence(case.plain if trace.attached.layers else trace)
        remedy = findings.remedy(evidence, budget, self.options[:2])
        if not self.moves.plain.order and trace.timeline.floor <= budget:
            remedy = "No stack of layers was found to recompute: point at one with layers=."
        if self._host_budget < sum(self.moves.plain.input_bytes.values()):
            remedy += f" The host budget of {format_bytes(int(self._host_budget))} does not hold every layer's input."
        if lowest > _NOTABLY_MORE * (given := self._peak_of_any_step(self.leanest.trace)):
            remedy += f" That peak is for {describe(case.variation)}; the batch as given needs {format_bytes(given)}."
        return BudgetError(
            f"No plan fits {format_bytes(budget)} on {report.device}. The lowest reachable peak is "
            f"{format_bytes(lowest)} ({lowest} bytes). {report.describe_peak()} {remedy} Or raise the budget.",
            lowest,
        )
