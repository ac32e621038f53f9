"""Printing for the commands. Text from a user's files is shown as text: no markup, and no terminal escapes."""

from __future__ import annotations

import collections
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from rich import box
from rich.console import Console
from rich.table import Table

_WIDTH = 100


def printable(text: str) -> str:
    """The text on one line, with control characters escaped."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in " ".join(text.split()))


def print_paragraph(text: str, indent: str = "") -> None:
    print(
        textwrap.fill(printable(text), _WIDTH, subsequent_indent=indent, break_on_hyphens=False, break_long_words=False)
    )


def print_table(headings: Sequence[str], rows: Iterable[Sequence[str]], left: Sequence[int] = (0,)) -> None:
    table = Table(box=box.SIMPLE_HEAD, pad_edge=False, show_edge=False)
    for index, heading in enumerate(headings):
        table.add_column(heading, justify="left" if index in left else "right")
    for row in rows:
        table.add_row(*(cell if cell.isprintable() else printable(cell) for cell in row))
    console = Console(markup=False, highlight=False, emoji=False)
    # A narrow terminal should wrap the table's lines, not cut its numbers short.
    console.width = max(console.width, console.measure(table, options=console.options.update_width(500)).maximum)
    console.print(table)


def print_findings(reports: Iterable[Mapping[str, Any]]) -> None:
    """A finding that several policies share is printed once, with the numbers of the one that peaks lowest."""
    by_code = collections.defaultdict(list)
    for report in reports:
        for finding in report["findings"]:
            by_code[finding["code"]].append((report["peak"], report["policy"], finding["message"]))
    for code, having in by_code.items():
        _, best, message = min(having, key=lambda found: found[0])
        policies = ", ".join(policy for _, policy, _ in having)
        print()
        print_paragraph(f"{code} ({policies}): {f'Under {best}: ' * (len(having) > 1)}{message}", "  ")
