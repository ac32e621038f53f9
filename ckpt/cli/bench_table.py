"""The results of `ckpt bench` as a table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from ckpt.cli.console import print_findings, print_table
from ckpt.sizes import format_bytes

_HEADINGS = (
    "policy",
    "activations\nexpected",
    "activations\nmeasured",
    "peak",
    "extra\nFLOPs",
    "step time",
    "gradients",
)


def show(title: str, rows: Sequence[Mapping[str, Any]]) -> None:
    print(title, end="\n\n")
    print_table(_HEADINGS, map(_cells, rows), left=(0, len(_HEADINGS) - 1))
    if any(row["gradients_match"] == "within spread" for row in rows):
        print("\nwithin spread: a kernel here adds in no fixed order, and two plain runs differ as much.")
    if rows[0]["step_seconds"] is None:
        print("\nno time: the bytes are those of CUDA's allocator, but the software GPU runs no kernel to time.")
    print_findings(rows)


def _cells(row: Mapping[str, Any]) -> list[str]:
    expected, seconds = row["expected_activations"], row["step_seconds"]
    return [
        row["policy"],
        "no formula" if expected is None else format_bytes(expected),
        format_bytes(row["activations"]),
        format_bytes(row["peak"]),
        f"{row['extra_flops']:.1%}",
        "no time" if seconds is None else f"{seconds * 1000:.1f} ms  {row['time_ratio']:.2f}x",
        row["gradients_match"],
    ]
