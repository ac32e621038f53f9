"""Why memory is what it is, and what to try next. Each finding is read off a step that ran or was traced."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

import torch

from ckpt.memory.report import Finding, Report
from ckpt.memory.timeline import Timeline
from ckpt.sizes import format_bytes as size

CHUNK_THE_LOSS = "Compute the loss in chunks; for a Transformers model, with ckpt.chunk_loss(model) or --chunk-loss."
_SAME = 0.97  # a peak above this share of another has not fallen
# Shares of the peak. States dominate by their own, or by a lower one if no policy could lower the peak.
_STATES_SHARE, _STATES_SHARE_AT_FLOOR, _FLOOR_SHARE, _LOGITS_SHARE = 0.8, 0.6, 0.95, 0.1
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
        """What the head and the loss add to all that is there after the last layer."""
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
    return (*_warnings(evidence), *(Finding(code, text) for code, rule in _RULES.items() if (text := rule(evidence))))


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
        "Shard the states (FSDP, or the distributed optimizer), or use a leaner optimizer or adapters."
    )


def _logits_dominate(evidence: Evidence) -> str | None:
    if evidence.logits is None or not evidence.logits_dominate:
        return None
    shape, dtype = evidence.logits
    top = max(phase.peak for phase in evidence.timeline.head)
    return (
        f"The logits, {' x '.join(map(str, shape))}, are {size(shape.numel() * dtype.itemsize)}. With their copies and "
        f"gradients the head and the loss take {size(evidence.head_bytes)}, more than all the layers keep, and bring "
        f"memory to {size(top)}. No policy reaches them. {CHUNK_THE_LOSS}"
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
        + _remedy(evidence)
    )


def _does_not_fit(evidence: Evidence) -> str | None:
    report, limit = evidence.report, evidence.limit
    if limit is None or report.peak <= limit:
        return None
    return (
        f"The peak of {size(report.peak)}, in {evidence.timeline.place_of_peak}, is {size(report.peak - limit)} over "
        f"the {size(limit)} that {report.device} leaves for tensors. " + _remedy(evidence)
    )


def _remedy(evidence: Evidence) -> str:
    place, limit = evidence.timeline.place_of_peak, evidence.limit
    if limit is not None and evidence.states > limit:
        return f"The states alone are {size(evidence.states)}, so no policy helps: shard them over more devices."
    if place == "the optimizer's step":
        return "Use a fused optimizer (fused-adamw), which needs no temporaries, or shard the states."
    if evidence.timeline.floor >= (_SAME * evidence.report.peak if limit is None else min(limit, evidence.report.peak)):
        return "Shard the states, or use a leaner optimizer."
    if evidence.logits_dominate and place == "the head and the loss":
        return CHUNK_THE_LOSS
    if "one-group" in evidence.notices:
        return "Use full."
    return "Let ckpt.plan choose for the peak, or take a smaller micro-batch."


_RULES: dict[str, Callable[[Evidence], str | None]] = {
    "does-not-fit": _does_not_fit,
    "states-dominate": _states_dominate,
    "logits-dominate": _logits_dominate,
    "cache-held": _cache_held,
    "peak-elsewhere": _peak_elsewhere,
}
