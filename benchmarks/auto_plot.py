"""The picture of `benchmarks.auto`."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

_GIB = 2**30
_STYLES = {
    "transformers": {"color": "#6b7280", "label": "Transformers' checkpointing"},
    "TRL selective": {"color": "#e69f00", "ls": "-.", "label": "TRL's selective checkpointing"},
    "auto": {"color": "#2c6a9e", "marker": "o", "ms": 3, "ls": "", "label": "auto, a dot for each step"},
}


def draw(result: dict[str, Any], file: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    memory, work = figure.subplots(1, 2)
    for name, style in _STYLES.items():
        if row := result["rows"].get(name):
            extra = (flops / plain - 1 for flops, plain in zip(row["flops"], result["plain_flops"], strict=True))
            memory.plot(*zip(*sorted((length, peak / _GIB) for length, peak in row["peaks"]), strict=True), **style)
            work.plot(*zip(*sorted(zip(result["lengths"], extra, strict=True)), strict=True), **style)
    memory.axhline(result["budget"] / _GIB, color="#cc4f6b", ls="--", label="auto's budget")
    memory.set(ylabel="peak of the step, GiB", ylim=(0, None))
    work.set(ylabel="extra FLOPs, against no checkpointing")
    work.yaxis.set_major_formatter(PercentFormatter(1, 0))
    for axes in (memory, work):
        axes.set(xlabel="length of the batch's two sequences, tokens")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
    figure.legend(*memory.get_legend_handles_labels(), loc="outside lower center", ncols=4, frameon=False, fontsize=9)
    figure.suptitle(f"Llama 3.2 3B in bf16 with LoRA, measured on: {result['device']}", fontsize=10)
    figure.savefig(file, dpi=130)
