"""The picture of `benchmarks.frontier`."""

from pathlib import Path
from typing import Any

from matplotlib.figure import Figure

_STYLES = {
    "torch": ("#6b7280", "s"),
    "best mix of torch's": ("#e69f00", "D"),
    "torch_remat": ("#5aa581", "^"),
    "activation_memory_budget": ("#cc4f6b", "v"),
    "compiled ckpt plan": ("#7fc4e8", "o"),
    "ckpt plan": ("#2c6a9e", "o"),
}


def draw(title: str, rows: list[dict[str, Any]], file: Path) -> None:
    figure = Figure(figsize=(10, 4.4), layout="constrained")
    for axes, key, label in zip(figure.subplots(1, 2), ("flops", "time"), ("FLOPs", "step time"), strict=True):
        for family, (color, marker) in _STYLES.items():
            if points := sorted((row["peak"], row[key]) for row in rows if row["family"] == family and row[key]):
                line = "-" if "ckpt" in family else ""
                axes.plot(*zip(*points, strict=True), color=color, marker=marker, ms=5, ls=line, label=family)
        axes.set(xlabel="peak above weights and gradients", ylabel=f"{label}, as a ratio to no checkpointing")
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.2)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=6, frameon=False, fontsize=9)
    figure.suptitle(title, fontsize=10)
    figure.savefig(file, dpi=130)
