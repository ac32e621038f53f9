"""The picture of `benchmarks.auto`."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure
from matplotlib.ticker import PercentFormatter

_STYLES = {
    "transformers": {"color": "#6b7280", "marker": "s", "ms": 5, "label": "Transformers' checkpointing"},
    "full": {"color": "#5aa581", "marker": "^", "ms": 3, "label": "full"},
    "fixed plan": {"color": "#e69f00", "marker": "D", "ms": 3, "label": "one plan, for the longest batch"},
    "auto": {"color": "#2c6a9e", "marker": "o", "ms": 4, "label": "auto"},
}


def draw(result: dict[str, Any], file: Path) -> None:
    figure = Figure(figsize=(10, 4), layout="constrained")
    memory, work = figure.subplots(1, 2)
    for name, style in _STYLES.items():
        row = result["rows"][name]
        memory.plot(*zip(*sorted((length, peak / 2**20) for length, peak in row["peaks"]), strict=True), **style)
        work.plot(*zip(*sorted(row["extra_flops"]), strict=True), **style)
    memory.axhline(result["budget"] / 2**20, color="#cc4f6b", ls="--", label="budget")
    memory.set(ylabel="peak of the step, MiB", ylim=(0, None))
    work.set(ylabel="extra FLOPs, against no checkpointing")
    work.yaxis.set_major_formatter(PercentFormatter(1, 0))
    for axes in (memory, work):
        axes.set(xlabel="length of the batch, tokens")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
    figure.legend(*memory.get_legend_handles_labels(), loc="outside lower center", ncols=5, frameon=False, fontsize=9)
    figure.suptitle(f"A {result['workload']['layers']}-layer Llama in bf16 with LoRA, measured on a CPU", fontsize=10)
    figure.savefig(file, dpi=130)
