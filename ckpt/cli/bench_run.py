"""The measurements of `ckpt bench`, and their report."""

from __future__ import annotations

import argparse
import dataclasses
import statistics
import sys
import warnings
from typing import Any

import torch
from rich.console import Console
from rich.progress import Progress
from torch import nn

import ckpt
from ckpt.cli import bench_table, plot, shape_flags
from ckpt.memory.cost import count_flops, time_step
from ckpt.memory.isolated_step import StepFunction
from ckpt.memory.meter import capacity_of
from ckpt.memory.report import Finding, reports_as_json
from ckpt.memory.verify import PlainReference
from ckpt.models.expected import expected_activations
from ckpt.models.shape import Shape
from ckpt.models.transformer import build
from ckpt.simulation.targets import is_software_gpu
from ckpt.sizes import format_bytes

_PLAIN = ckpt.Policy()


def run(args: argparse.Namespace, asked: list[ckpt.Policy], flagged: ckpt.Policy) -> int:
    device = shape_flags.device_from(args)
    shape = shape_flags.shape_from(args, device)
    policies = _policies(asked, flagged, shape)
    _require_room(shape, device)

    rows: list[dict[str, Any]] = []
    messages = Console(stderr=True)
    with torch.random.fork_rng([device] if device.type == "cuda" else []), warnings.catch_warnings():
        warnings.simplefilter("ignore", ckpt.RecomputeWarning)  # they come back as findings
        torch.manual_seed(0)
        model, step = build(shape, device)
        for policy in policies:  # a name that matches nothing should not wait for the policies before it
            ckpt.apply(model, policy)
        with Progress(console=messages, transient=True, disable=not messages.is_terminal) as progress:
            try:
                plain = PlainReference(model, step, layers=())
                for policy in progress.track(policies, description="Measuring"):
                    rows.append(_row(ckpt.apply(model, policy), step, plain, shape, device, args.steps))
            except torch.OutOfMemoryError:
                raise ValueError(f"{device} ran out of memory. Use a smaller shape.") from None
    for row in rows:
        row["extra_flops"] = row["flops"] / rows[0]["flops"] - 1
        row["time_ratio"] = row["step_seconds"] and row["step_seconds"] / rows[0]["step_seconds"]

    title = f"{shape_flags.describe(shape)}; measured on {rows[0]['device']}, torch {torch.__version__}"
    if args.json:
        described = {**dataclasses.asdict(shape), "dtype": str(shape.dtype).removeprefix("torch.")}
        print(reports_as_json(rows, model=described, torch=torch.__version__))
    else:
        bench_table.show(title, rows)
    if args.plot is not None:
        plot.draw(title, rows, args.plot)
    if any(row["gradients_match"] == "different" for row in rows):
        print("ckpt bench: some gradients differ from those with no checkpointing.", file=sys.stderr)
        return 1
    return 0


def _policies(asked: list[ckpt.Policy], flagged: ckpt.Policy, shape: Shape) -> list[ckpt.Policy]:
    if not asked:
        usual = ("selective:core_attn", "selective", f"block:{max(shape.layers // 2, 1)}", "full", "uniform:2")
        asked = [ckpt.Policy.parse(text) for text in usual]
    return list(dict.fromkeys([_PLAIN, *asked, flagged]))


def _require_room(shape: Shape, device: torch.device) -> None:
    """Past its memory a CPU gives no error to catch: the process is killed."""
    needed = 2 * shape.weights * shape.dtype.itemsize + (expected_activations(shape, _PLAIN) or 0)
    room: int | None
    if device.type == "cuda":
        room = torch.cuda.mem_get_info(device)[0]
    else:
        room = capacity_of(device)
        needed += 3 * shape.weights * shape.dtype.itemsize  # the copies that gradients are compared with
    if room is not None and needed > room:
        raise ValueError(
            f"This shape needs over {format_bytes(needed)} with no checkpointing, which every policy is compared "
            f"with, and {device} has {format_bytes(room)}. Use fewer layers or a smaller batch."
        )


def _row(
    model: nn.Module, step: StepFunction, plain: PlainReference, shape: Shape, device: torch.device, steps: int
) -> dict[str, Any]:
    report = ckpt.measure(model, step)
    try:
        match = "identical" if plain.compare() else "within spread"
    except ckpt.RecomputeError as error:
        match = "different"
        report = dataclasses.replace(report, findings=(*report.findings, Finding("gradients-differ", str(error))))
    times = (time_step(model, step, device) for _ in range(steps))
    return {
        **report.to_dict(),
        "expected_activations": expected_activations(shape, report.policy),
        "flops": count_flops(model, step),
        "step_seconds": None if is_software_gpu(device) else statistics.median(times),
        "gradients_match": match,
    }
