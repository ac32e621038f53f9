"""ckpt's policies beside torch's checkpoint and torch's selective checkpoint, interleaved in one run.

python -m benchmarks.peers [the shape flags of ckpt bench] [--rounds N] [--json]
"""

import argparse
import json
import statistics
from typing import Any

import torch

from benchmarks import stock
from ckpt.cli import shape_flags
from ckpt.memory.cost import time_step
from ckpt.models.shape import Shape
from ckpt.models.transformer import build


def contenders(layers: int) -> dict[str, stock.Setting]:
    half = max(layers // 2, 1)
    theirs = stock.settings(layers)
    return {
        "none": theirs["none"],
        "torch selective": theirs["selective, all matmuls"],
        "ckpt selective": stock.under("selective"),
        f"torch checkpoint, first {half}": theirs[f"checkpoint on {half}"],
        f"ckpt block:{half}": stock.under(f"block:{half}"),
        "torch checkpoint": theirs[f"checkpoint on {layers}"],
        "ckpt full": stock.under("full"),
        "ckpt uniform:2": stock.under("uniform:2"),
    }


def compare(shape: Shape, device: torch.device, rounds: int) -> list[dict[str, Any]]:
    """Each figure is a ratio to no checkpointing. The peak is what lies above weights and gradients."""
    torch.manual_seed(0)
    model, step = build(shape, device)
    measured = stock.measure_all(model, step, contenders(shape.layers))
    times = [{name: time_step(one.model, step, device) for name, one in measured.items()} for _ in range(rounds)]
    return [
        {
            "name": name,
            **{key: getattr(one, key) / getattr(measured["none"], key) for key in ("activations", "peak", "flops")},
            "time": statistics.median(seconds[name] / seconds["none"] for seconds in times),
            "seconds": statistics.median(seconds[name] for seconds in times),
        }
        for name, one in measured.items()
    ]


def as_table(rows: list[dict[str, Any]]) -> str:
    keys = "activations", "peak", "flops", "time"
    lines = [f"{'':<28}" + "".join(f"{key:>13}" for key in keys)]
    lines += [f"{row['name']:<28}" + "".join(f"{row[key]:>13.3f}" for key in keys) for row in rows]
    return "\n".join([*lines, f"Ratios to none, whose step took {rows[0]['seconds'] * 1000:.1f} ms."])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--rounds", type=shape_flags.positive, default=9)
    parser.add_argument("--json", action="store_true")
    shape_flags.define(parser)
    args = parser.parse_args()
    try:
        device = shape_flags.device_from(args)
        shape = shape_flags.shape_from(args, device)
    except ValueError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")
    rows = compare(shape, device, args.rounds)
    title = f"{shape_flags.describe(shape)}; measured on {device}, torch {torch.__version__}"
    print(json.dumps({"setting": title, "rows": rows}, indent=2) if args.json else f"{title}\n{as_table(rows)}")


if __name__ == "__main__":
    main()
