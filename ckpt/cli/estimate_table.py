"""Estimates as text: a table of policies, then the findings and what was assumed."""

from __future__ import annotations

from collections.abc import Sequence

from ckpt.cli.console import print_findings, print_paragraph, print_table, printable
from ckpt.memory.report import Estimate
from ckpt.sizes import format_bytes as size

_HEADINGS = (
    "policy", "activations", "peak\nallocated", "peak\nreserved", "nvidia-smi", "host", "extra time\npredicted", "fits"
)  # fmt: skip
_BARELY = (
    "barely: the tensors fit, but the allocator's segments may not. Set PYTORCH_ALLOC_CONF=expandable_segments:True."
)


def show(title: str, reports: Sequence[Estimate], list_kept: bool = False) -> None:
    first = reports[0]
    print(printable(title) + ("" if first.limit is None else f", which leaves {size(first.limit)} for tensors"))
    states = (f"{name} {size(getattr(first, name))}" for name in ("parameters", "gradients", "optimizer"))
    print(", ".join(states), end="\n\n")
    if first.unmodelled:
        print_paragraph(first.describe_unmodelled(), "  ")
        print()
    rows = [_row(report) for report in reports]
    shown = [index for index in range(len(_HEADINGS)) if any(row[index] for row in rows)]
    print_table([_HEADINGS[index] for index in shown], ([row[index] for index in shown] for row in rows))
    print()
    for report in reports:
        print_paragraph(f"{report.policy}: {report.describe_peak()}", "  ")
    if any("barely" in row for row in rows):
        print_paragraph(_BARELY, "  ")
    print_findings(report.to_dict() for report in reports)
    for assumption in dict.fromkeys(text for report in reports for text in report.assumptions):
        policies = [report.policy.name for report in reports for text in report.assumptions if text == assumption]
        which = "" if len(policies) == len(reports) else f" ({', '.join(policies)})"
        print()
        print_paragraph(f"Note{which}: {assumption}", "  ")
    for report in reports if list_kept else ():
        _show_kept(report)


def _row(report: Estimate) -> list[str]:
    fits = report.fits or ""
    sizes = (report.activations, report.highest_peak, report.reserved, report.process, report.host or None)
    return [report.policy.name, *("" if n is None else size(n) for n in sizes), f"{report.extra_time:.1%}", fits]


def _show_kept(report: Estimate) -> None:
    print(f"\nUnder {report.policy} a layer keeps {size(sum(item.bytes for item in report.kept))}:\n")
    rows = (
        [item.module, item.operator, f"{item.dtype}{list(item.shape)}", size(item.bytes), item.why]
        for item in report.kept
    )
    print_table(["module", "operator", "shape", "bytes", "why"], rows, left=(0, 1, 2, 4))
