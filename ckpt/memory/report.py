"""A step's memory as a value that prints as a table and converts to JSON."""

from __future__ import annotations

import dataclasses
import itertools
import json
import textwrap
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from typing import Any

from ckpt.policy import Policy

FORMAT_VERSION = 1
_SIZES = ("peak", "activations", "parameters", "gradients", "optimizer")


@dataclass(frozen=True)
class Finding:
    code: str
    message: str


@dataclass(frozen=True)
class LayerReport:
    name: str
    engine: str  # replay, rerun or none
    why: str
    attention: str  # the kernels that ran, or "unfused"; empty if there was no attention to see


@dataclass(frozen=True)
class Report:
    """Sizes are bytes that tensors have allocated: not what the allocator has reserved, nor what nvidia-smi shows."""

    policy: Policy
    peak: int
    activations: int
    parameters: int
    gradients: int
    optimizer: int
    device: str
    findings: tuple[Finding, ...] = ()
    layers: tuple[LayerReport, ...] = ()

    def to_dict(self) -> dict[str, Any]:
        lists = {name: [dataclasses.asdict(item) for item in getattr(self, name)] for name in ("findings", "layers")}
        return {**vars(self), "policy": str(self.policy), **lists}

    def to_json(self) -> str:
        return json.dumps({"version": FORMAT_VERSION, **self.to_dict()}, indent=2)

    def __str__(self) -> str:
        lines = [f"{'policy':<13}{self.policy}, measured on {self.device}"]
        lines += [f"{name:<13}{format_bytes(getattr(self, name)):>11}" for name in _SIZES]
        for (engine, why, attention), run in itertools.groupby(self.layers, lambda x: (x.engine, x.why, x.attention)):
            names = [layer.name for layer in run]
            span = names[0] if len(names) == 1 else f"{names[0]} to {names[-1]}"
            lines.append(f"{span}: engine {engine} ({why})" + (f"; attention: {attention}" if attention else ""))
        lines += [textwrap.fill(f"{item.code}: {item.message}", 100, subsequent_indent="  ") for item in self.findings]
        return "\n".join(lines)


def reports_as_json(reports: Iterable[Mapping[str, Any]], **context: Any) -> str:
    """What a command prints with `--json`."""
    return json.dumps({"version": FORMAT_VERSION, **context, "reports": list(reports)}, indent=2)


def format_bytes(nbytes: float) -> str:
    for unit, size in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if abs(nbytes) >= size:
            return f"{nbytes / size:.2f} {unit}"
    return f"{nbytes:.0f} B"
