"""Memory over the step by category, with the policies side by side."""

from __future__ import annotations

from collections.abc import Sequence

from ckpt.cli.console import printable
from ckpt.memory.report import Estimate

_COLORS = {
    "parameters": "#4b5563",
    "buffers": "#6b7280",
    "workspaces": "#374151",
    "optimizer": "#9ca3af",
    "gradients": "#d1d5db",
    "gathered": "#8e6bbf",
    "activations": "#2c6a9e",
    "recompute": "#e69f00",
    "logits": "#cc4f6b",
    "temporaries": "#7fc4e8",
    "others": "#8d7b68",
    "optimizer temporaries": "#5aa581",
}
_LIMIT_IN_VIEW = 4  # times the highest peak; a limit further up would flatten the picture


def draw(title: str, reports: Sequence[Estimate], file: str) -> None:
    from matplotlib.figure import Figure
    from matplotlib.patches import Patch

    figure = Figure(figsize=(max(2.4 * len(reports) + 0.8, 7), 4.4), layout="constrained")
    top, limit = max(report.peak for report in reports), reports[0].limit
    unit, size = ("GiB", 2**30) if top >= 2**31 else ("MiB", 2**20)
    in_view = limit is not None and limit <= _LIMIT_IN_VIEW * top
    names = [name for name in _COLORS if any(max(r.timeline.get(name, (0,))) > top / 1000 for r in reports)]
    legend = [Patch(color=_COLORS[name], label=name) for name in names]
    panels = figure.subplots(1, len(reports), sharex=True, sharey=True, squeeze=False)[0]
    for axes, report in zip(panels, reports, strict=True):
        time = [moment * (1 + report.extra_time) for moment in report.timeline["time"]]
        shown = [name for name in names if name in report.timeline]
        series = [[nbytes / size for nbytes in report.timeline[name]] for name in shown]
        axes.stackplot(time, *series, colors=[_COLORS[name] for name in shown], linewidth=0, step="pre")
        axes.set_title(f"{report.policy}\npeak {report.peak / size:.1f} {unit}", fontsize=10, parse_math=False)
        axes.spines[["top", "right"]].set_visible(False)
        axes.margins(x=0.02)
        if limit is not None:
            label = printable(
                f"{report.device} leaves {limit / size:.1f} {unit}{'' if in_view else ' (off the scale)'}"
            )
            line = axes.axhline(
                limit / size, color="#b91c1c", linestyle="--", linewidth=1, label=label.replace("$", "")
            )
            legend[len(names) :] = [line]
    panels[0].set_ylim(0, 1.06 * max(top, limit if limit is not None and in_view else 0) / size)
    panels[0].set_ylabel(f"allocated, {unit}")
    panels[len(reports) // 2].set_xlabel("time, in steps with no recompute")
    figure.legend(handles=legend, loc="outside lower center", ncols=min(5, len(reports) + 2), frameon=False, fontsize=9)
    figure.suptitle(printable(title), fontsize=10, parse_math=False, wrap=True)
    figure.savefig(file, dpi=130)
