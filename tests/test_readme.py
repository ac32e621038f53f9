"""The Python of the README and of the first guide runs as pasted and does what they say, and every link resolves."""

import re
from pathlib import Path

import pytest

import ckpt
from tests import toys

README = Path(__file__).parent.parent / "README.md"
FIRST, *LATER = re.findall(r"```python\n(.*?)```", README.read_text(encoding="utf-8"), re.DOTALL)
ROOT = README.parent
PAGES = [README, ROOT / "CHANGELOG.md", *sorted((ROOT / "docs").rglob("*.md"))]


def test_the_snippets_run_in_order_with_no_warning(capsys, recwarn):
    names = {}
    exec(FIRST, names)
    model, status = names["model"], ckpt.status(names["model"])
    assert status.policy.kind == "auto"
    assert toys.paths(model) == {"steady"}
    assert 0 < status.recomputed < status.full_recomputes
    assert "of a budget of 70.00 MiB" in capsys.readouterr().out
    for snippet in LATER:
        exec(snippet, names)
    assert "predicted for h100" in capsys.readouterr().out
    planned, plain = (
        ckpt.measure(each(model), names["step"], optimizer="adamw") for each in (lambda m: m, ckpt.remove)
    )
    assert planned.peak <= 70 * 2**20 < plain.peak
    exec(FIRST, names)  # a reader may go back, and then on again
    exec(LATER[-1], names)
    assert not [warning for warning in recwarn if warning.category is ckpt.RecomputeWarning]


def test_getting_started_prints_the_figures_in_its_table(capsys):
    text, names = (ROOT / "docs/guide/getting-started.md").read_text(encoding="utf-8"), {}
    for snippet in re.findall(r"```python\n(.*?)```", text, re.DOTALL):
        exec(snippet, names)
    rows = re.findall(r"^\| `(\S+)` \| (\d+) \| (\d+) \|", text, re.MULTILINE)
    assert rows
    assert re.findall(r"^(\S+) (\d+) (\d+)$", capsys.readouterr().out, re.MULTILINE) == rows


def prose(page):
    return re.sub(r"```.*?```", "", page.read_text(encoding="utf-8"), flags=re.DOTALL)


def anchors(page):
    """As GitHub makes them from headings."""
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_every_relative_link_and_anchor_resolves(page):
    broken = []
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose(page)):
        path, _, anchor = link.partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (anchor and anchor not in anchors(target)):
            broken.append(link)
    assert not broken
