"""Printing the findings of several policies."""

from __future__ import annotations

import collections
from collections.abc import Iterable, Mapping
from typing import Any

from ckpt.cli.console import print_paragraph


def show(reports: Iterable[Mapping[str, Any]]) -> None:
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
