"""The results of `ckpt bench` as a chart. matplotlib is an extra, and is imported only to draw."""

from __future__ import annotations

import importlib.util
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from ckpt.overwriting import require_replaceable

_SIGNATURES = {".png": rb"^\x89PNG", ".svg": rb"<svg", ".pdf": rb"^%PDF"}


def require_writable(file: str) -> None:
    """Called before the measurements, so that none is made in vain."""
    path = Path(file)
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib. Install it with: pip install matplotlib")
    if path.suffix.lower() not in _SIGNATURES:
        raise ValueError(f"--plot {file!r} must end in {', '.join(_SIGNATURES)}.")
    require_folder("--plot", file)
    require_replaceable(path, f"{path.suffix[1:].upper()} file", _SIGNATURES[path.suffix.lower()])


def require_folder(flag: str, file: str) -> None:
    path = Path(file)
    if path.is_dir() or not path.parent.is_dir() or not os.access(path if path.exists() else path.parent, os.W_OK):
        raise ValueError(f"{flag} cannot write {file}. Name a file in a folder that exists and is writable.")


def draw(title: str, rows: Sequence[Mapping[str, Any]], file: str) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(10, 1.8 + 0.5 * len(rows)), layout="constrained")
    memory, cost = figure.subplots(1, 2, sharey=True, width_ratios=(3, 1))
    unit, size = ("GiB", 2**30) if rows[0]["peak"] >= 2**31 else ("MiB", 2**20)
    for offset, key, color in ((-0.2, "peak", "#9db4c8"), (0.2, "activations", "#2c6a9e")):
        bars = memory.barh([i + offset for i in range(len(rows))], [row[key] / size for row in rows], 0.38, color=color)
        bars.set_label(f"{key}, measured")
        memory.bar_label(bars, fmt="%.1f", padding=8, fontsize=8)
    expected = {i + 0.2: nbytes / size for i, row in enumerate(rows) if (nbytes := row["expected_activations"])}
    memory.scatter(list(expected.values()), list(expected), 200, "#d9541e", marker="|", label="activations, by formula")
    memory.set_yticks(range(len(rows)), [row["policy"] for row in rows])
    memory.invert_yaxis()
    memory.set_xlabel(unit)
    is_timed = rows[0]["time_ratio"] is not None
    ratios = [row["time_ratio"] if is_timed else 1 + row["extra_flops"] for row in rows]
    cost.bar_label(cost.barh(range(len(rows)), ratios, 0.5, color="#777777"), fmt="%.2f", padding=3, fontsize=8)
    cost.set_xlabel(f"{'step time' if is_timed else 'FLOPs'}, as a ratio to none")
    for axes in (memory, cost):
        axes.margins(x=0.15)
        axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=3, frameon=False)
    figure.suptitle(title.replace("; ", "\n"), fontsize=10)
    figure.savefig(file, dpi=130)
