"""Why memory is what it is, and what to try next. Each finding is read off a step that ran or was traced."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ckpt.memory import remedies
from ckpt.memory.report import Estimate, Finding, Report
from ckpt.memory.timeline import Timeline
from ckpt.plans import Plan
from ckpt.sizes import format_bytes as size

_SAME = 0.97  # a peak above this share of another has not fallen
# Shares of the peak. States (weights, gradients, optimizer) dominate at the first, or the second if no policy helps.
_STATES_SHARE, _STATES_SHARE_AT_FLOOR, _FLOOR_SHARE, _LOGITS_SHARE = 0.8, 0.6, 0.95, 0.1
_ACTIVATIONS_SHARE = 0.2  # of the peak; less than this is not worth a remedy beside the states'
_WORTH_NAMING = 0.2
_CACHE_SHARE = 0.01  # of the activations


class Baseline(NamedTuple):
    """The same step with no policy."""

    activations: int
    peak: int


@dataclass(frozen=True)
class Evidence:
    report: Report
    timeline: Timeline
    baseline: Baseline
    notices: Mapping[str, str]  # the policy's warnings
    logits: tuple[torch.Size, torch.dtype] | None
    cache: int
    limit: int | None  # what the device leaves to the allocator
    setup: remedies.RunTraits

    @property
    def states(self) -> int:
        return self.report.parameters + self.report.gradients + self.report.optimizer

    @property
    def states_dominate(self) -> bool:
        peak = self.report.peak
        at_floor = self.timeline.floor >= _FLOOR_SHARE * peak
        return self.states >= (_STATES_SHARE_AT_FLOOR if at_floor else _STATES_SHARE) * peak

    @property
    def head_bytes(self) -> int:
        """The peak of the head and the loss, above what is allocated when the last layer returns."""
        head = self.timeline.head
        return max(phase.peak for phase in head) - head[0].allocated if head else 0

    @property
    def logits_dominate(self) -> bool:
        if self.logits is None or self.head_bytes < _LOGITS_SHARE * self.report.peak:
            return False
        before_head = self.timeline.head[0].allocated - self.timeline.phases[0].allocated
        # A loss holds about three float32 copies. What is far more than that is the head's weight gradient.
        return self.head_bytes > before_head and 3 * 4 * self.logits[0].numel() > self.head_bytes / 2


def find(evidence: Evidence) -> tuple[Finding, ...]:
    """Figures that leave out something which could change them give no advice."""
    rules = {} if isinstance(evidence.report, Estimate) and evidence.report.unmodelled else _RULES
    return (*_warnings(evidence), *(Finding(code, text) for code, rule in rules.items() if (text := rule(evidence))))


def _warnings(evidence: Evidence) -> Iterator[Finding]:
    report, plain = evidence.report, evidence.baseline
    figures = {
        "fused-attention": (
            f" The forward keeps {size(report.activations)}, against {size(plain.activations)} with no policy."
        ),
        "one-group": f" The peak is {size(report.peak)}, against {size(plain.peak)} with no policy.",
    }
    for code, message in evidence.notices.items():
        yield Finding(code, message + figures.get(code, ""))


def _states_dominate(evidence: Evidence) -> str | None:
    report = evidence.report
    if not evidence.states_dominate:
        return None
    return (
        f"Weights, gradients and optimizer state take {size(evidence.states)} of the {size(report.peak)} peak, and "
        f"activations {size(report.activations)}. No policy can bring the peak below {size(evidence.timeline.floor)}. "
        + remedies.for_states(report, evidence.setup)
    )


def _logits_dominate(evidence: Evidence) -> str | None:
    if evidence.logits is None or not evidence.logits_dominate:
        return None
    shape, dtype = evidence.logits
    top = max(phase.peak for phase in evidence.timeline.head)
    return (
        f"The logits, {' x '.join(map(str, shape))}, are {size(shape.numel() * dtype.itemsize)}. With their copies and "
        f"gradients the head and the loss take {size(evidence.head_bytes)}, more than all the layers keep, and bring "
        f"memory to {size(top)}. No fixed policy reaches them. "
        + remedies.for_logits(evidence.setup, evidence.report.policy)
    )


def _cache_held(evidence: Evidence) -> str | None:
    if evidence.cache <= _CACHE_SHARE * max(evidence.report.activations, 0):
        return None
    return (
        f"The layers put {size(evidence.cache)} in a cache or on themselves, as keys and values are for generation. "
        "It stays allocated for as long as the program holds it, whatever the policy. Pass use_cache=False in training."
    )


def _peak_elsewhere(evidence: Evidence) -> str | None:
    report, plain = evidence.report, evidence.baseline
    if report.activations >= _SAME * plain.activations or report.peak < _SAME * plain.peak:
        return None
    return (
        f"{report.policy} keeps {size(plain.activations - report.activations)} less than no policy, but the peak is "
        f"{size(report.peak)} against {size(plain.peak)}, since it lies in {evidence.timeline.place_of_peak}. "
        + remedy(evidence, evidence.limit)
    )


def _does_not_fit(evidence: Evidence) -> str | None:
    report, limit = evidence.report, evidence.limit
    peak = report.highest_peak if isinstance(report, Estimate) else report.peak
    if limit is None or peak <= limit:
        return None
    place = evidence.timeline.place_of_peak if peak == report.peak else "the first step's forward, which is checked"
    return (
        f"The peak of {size(peak)}, in {place}, is {size(peak - limit)} over "
        f"the {size(limit)} that {report.device} leaves for tensors. " + remedy(evidence, limit)
    )


def remedy(evidence: Evidence, limit: int | None, planned_with: tuple[bool, bool] | None = None) -> str:
    """Advice for a peak that is over the limit, or that a policy did not lower. The largest cause comes first.

    After a failed plan, `planned_with` has the planner's `offload` and `tile` options.
    """
    report = evidence.report
    own = _remedy_for_the_model(evidence, limit, planned_with)
    if report.others < _WORTH_NAMING * report.peak:
        return own
    return remedies.for_others(report) + ("" if report.others > (limit or report.peak) else f" {own}")


def _remedy_for_the_model(evidence: Evidence, limit: int | None, planned_with: tuple[bool, bool] | None) -> str:
    report, place, states = evidence.report, evidence.timeline.place_of_peak, evidence.states
    goal = _SAME * report.peak if limit is None or limit >= report.peak else limit
    for_states = remedies.for_states(report, evidence.setup)
    if limit is not None and states > limit:
        for_states = f"The states alone are {size(states)}, so no policy is enough. {for_states}"
    elif place == "the optimizer's step":
        return f"Use a fused optimizer (fused-adamw), which needs no temporaries. {for_states}"

    rest = report.peak - states - report.others
    if evidence.logits_dominate and place == "the head and the loss":
        for_rest = remedies.for_logits(evidence.setup, report.policy, planned_with is not None)
    elif "one-group" in evidence.notices:
        for_rest = "Use full."
    elif _cache_held(evidence):
        for_rest = "Pass use_cache=False."
    else:
        can_keep_less = planned_with is None and not isinstance(report.policy, Plan)
        first = (
            "Let ckpt.plan choose for the peak." if can_keep_less else f"Beside the states, {place} takes {size(rest)}."
        )
        for_rest = " ".join(
            [first, *_for_long_context(evidence, planned_with), remedies.for_activations(evidence.setup)]
        )
    if evidence.timeline.floor < goal:  # the states leave room
        return f"{for_rest} {for_states}" if evidence.states_dominate else for_rest
    if report.peak - evidence.timeline.floor < _ACTIVATIONS_SHARE * report.peak:
        return for_states
    return f"{for_rest} {for_states}" if rest > states else f"{for_states} {for_rest}"


def _for_long_context(evidence: Evidence, planned_with: tuple[bool, bool] | None) -> Iterator[str]:
    """Suggest +offload or +tile, where it would shrink a large part of what the peak holds beside the states."""
    report, timeline, policy = evidence.report, evidence.timeline, evidence.report.policy
    offloads, tiles = planned_with or (policy.offload, policy.tile)
    kept = timeline.head[0].allocated - timeline.phases[0].allocated if timeline.head else 0
    kept = min(kept, report.activations)  # the last layer's weights may still be gathered
    in_layer, least = timeline.most_in_a_layer, _WORTH_NAMING * (report.peak - evidence.states)
    if (policy.kind == "none" and planned_with is None) or evidence.setup.is_megatron:
        return
    how = "Plan with {0}=True (--{0}), which like +{0}" if isinstance(policy, Plan) else "Add +{0} to the policy, which"
    nests = isinstance(policy, Plan) and any(layer.drops_input for layer in policy.layers)
    if not offloads and (kept > least or nests):
        yield f"{how.format('offload')} moves the {size(kept)} that the layers keep to the host, and is exact."
    if not tiles and evidence.setup.is_long and in_layer > least:
        yield f"{how.format('tile')} cuts the {size(in_layer)} that one layer's backward takes, equal to rounding."


_RULES: dict[str, Callable[[Evidence], str | None]] = {
    "does-not-fit": _does_not_fit,
    "states-dominate": _states_dominate,
    "logits-dominate": _logits_dominate,
    "cache-held": _cache_held,
    "peak-elsewhere": _peak_elsewhere,
}
