"""ckpt's policies beside torch's checkpoint and torch's selective checkpoint, interleaved in one run.

python -m benchmarks.peers [the shape flags of ckpt bench] [--rounds N] [--json]
"""

import argparse
import copy
import functools
import json
import statistics
from collections.abc import Callable
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint, create_selective_checkpoint_contexts

import ckpt
from ckpt.cli import shape_flags
from ckpt.kernels.attention import FUSED_OPERATORS
from ckpt.memory.cost import count_flops, time_step
from ckpt.models.shape import Shape
from ckpt.models.transformer import build


def keep_matmuls_and_attention(context: Any, op: Any, *args: Any, **kwargs: Any) -> bool:
    return op.name().partition(".")[0] in ("aten::mm", "aten::addmm", *FUSED_OPERATORS)


def under_torch(model: nn.Module, layers: int, **options: Any) -> None:
    for layer in model.layers[:layers]:
        layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False, **options)


def contenders(layers: int) -> dict[str, Callable[[nn.Module], object]]:
    selective = functools.partial(create_selective_checkpoint_contexts, keep_matmuls_and_attention)
    half = max(layers // 2, 1)
    return {
        "none": lambda model: None,
        "torch selective": lambda model: under_torch(model, layers, context_fn=selective),
        "ckpt selective": lambda model: ckpt.apply(model, "selective"),
        f"torch checkpoint, first {half}": lambda model: under_torch(model, half),
        f"ckpt block:{half}": lambda model: ckpt.apply(model, f"block:{half}"),
        "torch checkpoint": lambda model: under_torch(model, layers),
        "ckpt full": lambda model: ckpt.apply(model, "full"),
        "ckpt uniform:2": lambda model: ckpt.apply(model, "uniform:2"),
    }


def compare(shape: Shape, device: torch.device, rounds: int) -> list[dict[str, Any]]:
    """Each figure is a ratio to no checkpointing. The peak is what lies above weights and gradients."""
    torch.manual_seed(0)
    original, step = build(shape, device)
    models, figures = {}, {}
    for name, prepare in contenders(shape.layers).items():
        # The copies share their weights, so that all of them fit.
        model = models[name] = copy.deepcopy(original, {id(weight): weight for weight in original.parameters()})
        prepare(model)
        report = ckpt.measure(model, step, accumulate=True)
        peak = report.peak - report.parameters - report.gradients
        figures[name] = {"activations": report.activations, "peak": peak, "flops": count_flops(model, step)}
    times = [{name: time_step(model, step, device) for name, model in models.items()} for _ in range(rounds)]
    return [
        {
            "name": name,
            **{key: value / figures["none"][key] for key, value in figures[name].items()},
            "time": statistics.median(seconds[name] / seconds["none"] for seconds in times),
            "seconds": statistics.median(seconds[name] for seconds in times),
        }
        for name in models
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
