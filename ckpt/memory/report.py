"""A step's memory as a value that prints as a table and converts to JSON."""

from __future__ import annotations

import dataclasses
import itertools
import json
import textwrap
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from ckpt.policy import Policy
from ckpt.sizes import format_bytes

FORMAT_VERSION = 1
_SIZES = ("peak", "activations", "parameters", "gradients", "optimizer")


@dataclass(frozen=True)
class Finding:
    code: str
    message: str


@dataclass(frozen=True)
class LayerReport:
    name: str
    engine: str  # replay, rerun, compiler or none
    why: str
    attention: str  # the kernels that ran, or "unfused"; empty if there was no attention to see


@dataclass(frozen=True)
class Kept:
    """A tensor that a layer leaves allocated for the backward."""

    module: str
    operator: str
    shape: tuple[int, ...]
    dtype: str
    bytes: int
    why: str


@dataclass(frozen=True)
class Report:
    """Sizes are bytes that tensors have allocated. Only `reserved` is what CUDA's allocator holds around them."""

    policy: Policy
    peak: int
    activations: int
    parameters: int
    gradients: int
    optimizer: int
    device: str
    findings: tuple[Finding, ...] = ()
    layers: tuple[LayerReport, ...] = ()
    reserved: int | None = None
    host: int = field(default=0, kw_only=True)  # the most bytes that are offloaded at once
    others: int = field(default=0, kw_only=True)  # what the step reads and the model does not own: a teacher, the batch

    def to_dict(self) -> dict[str, Any]:
        fields = {name: _plain(value) for name, value in vars(self).items() if name != "timeline"}
        return {**fields, "policy": self.policy.name}

    def to_json(self) -> str:
        return json.dumps({"version": FORMAT_VERSION, **self.to_dict()}, indent=2)

    def __str__(self) -> str:
        lines = list(self._figures("measured on"))
        for (engine, why, attention), run in itertools.groupby(self.layers, lambda x: (x.engine, x.why, x.attention)):
            names = [layer.name for layer in run]
            span = names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}"
            lines.append(f"{span}: engine {engine} ({why})" + (f"; attention: {attention}" if attention else ""))
        return "\n".join([*lines, *(textwrap.fill(note, 100, subsequent_indent="  ") for note in self._notes())])

    def _figures(self, source: str) -> Iterator[str]:
        yield f"{'policy':<13}{self.policy}, {source} {self.device}"
        for name in (*_SIZES, *(name for name in ("others", "reserved", "host") if getattr(self, name))):
            yield f"{name:<13}{format_bytes(getattr(self, name)):>11}"

    def _notes(self) -> Iterator[str]:
        return (f"{item.code}: {item.message}" for item in self.findings)


@dataclass(frozen=True)
class Estimate(Report):
    """A predicted report. `process` is what nvidia-smi would show, and `limit` what the target leaves for tensors."""

    predicted: bool = True
    buffers: int = 0
    process: int | None = None
    limit: int | None = None
    peak_in: str = ""
    at_peak: Mapping[str, int] = field(default_factory=dict, hash=False)
    extra_flops: float = 0.0
    extra_time: float = 0.0
    kept: tuple[Kept, ...] = field(default=(), repr=False)
    assumptions: tuple[str, ...] = ()
    timeline: Mapping[str, tuple[float, ...]] = field(default_factory=dict, repr=False, hash=False)
    unmodelled: tuple[str, ...] = ()  # what could change whether it fits
    first_peak: int = 0  # of the forward in which the layers are checked; `peak` is that of the later steps

    @property
    def highest_peak(self) -> int:
        return max(self.peak, self.first_peak)

    @property
    def fits(self) -> str | None:
        """yes, no, unknown, or barely if the allocator's segments may not. None for a target with no limit."""
        if self.limit is None:
            return None
        if self.unmodelled:
            return "unknown"
        if self.highest_peak > self.limit:
            return "no"
        return "barely" if (self.reserved or 0) > self.limit else "yes"

    def to_dict(self) -> dict[str, Any]:
        return {**super().to_dict(), "fits": self.fits}

    def _figures(self, source: str) -> Iterator[str]:
        yield from super()._figures("predicted for")
        if self.first_peak > self.peak:
            yield f"{'first step':<13}{format_bytes(self.first_peak):>11}"
        if self.process is not None:
            yield f"{'nvidia-smi':<13}{format_bytes(self.process):>11}"
        yield f"{'extra time':<13}{self.extra_time:>11.1%}"
        if self.fits is not None:
            yield f"{'fits':<13}{self.fits:>11}"

    def _notes(self) -> Iterator[str]:
        if self.unmodelled:
            yield self.describe_unmodelled()
        yield self.describe_peak()
        yield from super()._notes()
        yield from (f"assumed: {assumption}" for assumption in self.assumptions)

    def describe_unmodelled(self) -> str:
        return (
            f"Whether it fits is unknown. These could affect memory, and are not modelled: {', '.join(self.unmodelled)}"
        )

    def describe_peak(self) -> str:
        parts = sorted(self.at_peak.items(), key=lambda item: -item[1])
        shares = ", ".join(f"{name} {format_bytes(nbytes)}" for name, nbytes in parts if nbytes >= self.peak / 200)
        return f"The peak lies in {self.peak_in}: {shares}."


def _plain(value: Any) -> Any:
    if isinstance(value, Finding | LayerReport | Kept):
        value = dataclasses.asdict(value)
    if isinstance(value, Mapping):
        return {key: _plain(item) for key, item in value.items()}
    return [_plain(item) for item in value] if isinstance(value, tuple) else value


def reports_as_json(reports: Iterable[Mapping[str, Any]], **context: Any) -> str:
    """What a command prints with `--json`."""
    return json.dumps({"version": FORMAT_VERSION, **context, "reports": list(reports)}, indent=2)
