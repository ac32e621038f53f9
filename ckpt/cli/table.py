"""The results of `ckpt bench` as a table."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

from ckpt.sizes import format_bytes

_HEADINGS = ("activations\nexpected", "activations\nmeasured", "peak", "extra\nFLOPs", "step time")


def show(title: str, rows: Sequence[Mapping[str, Any]]) -> None:
    table = Table("policy", box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for heading in _HEADINGS:
        table.add_column(heading, justify="right")
    table.add_column("gradients")
    for row in rows:
        expected = row["expected_activations"]
        table.add_row(
            row["policy"],
            "no formula" if expected is None else format_bytes(expected),
            format_bytes(row["activations"]),
            format_bytes(row["peak"]),
            f"{row['extra_flops']:.1%}",
            f"{row['step_seconds'] * 1000:.1f} ms  {row['time_ratio']:.2f}x",
            row["gradients_match"],
        )
    console = Console(markup=False, highlight=False, emoji=False)
    # A narrow terminal should wrap the table's lines, not cut its numbers short.
    console.width = max(console.width, console.measure(table, options=console.options.update_width(500)).maximum)
    console.print(title, end="\n\n", soft_wrap=True)
    console.print(table)
    if any(row["gradients_match"] == "within spread" for row in rows):
        console.print("\nwithin spread: a kernel here adds in no fixed order, and two plain runs differ as much.")
    for row in rows:
        for finding in row["findings"]:
            console.print(f"\n{row['policy']} ({finding['code']}): {finding['message']}")
