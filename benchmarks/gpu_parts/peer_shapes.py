"""`benchmarks.peers` on the built-in models, at sizes that keep a GPU busy."""

import dataclasses
import functools
from typing import Any

import torch

from benchmarks import peers
from benchmarks.gpu_parts import Cases
from ckpt.cli.shape_flags import describe
from ckpt.models import packaged_attention
from ckpt.models.shape import Shape

SHAPES = (
    Shape("llama", 8, 4096, 32, seq=4096, batch=2, groups=8, dtype=torch.bfloat16, attention="fused"),
    Shape("gpt", 8, 2048, 16, seq=2048, batch=4, dtype=torch.bfloat16, dropout=0.1, attention="fused"),
    Shape("gpt", 8, 2048, 16, seq=2048, batch=4, dtype=torch.bfloat16, dropout=0.1, attention="unfused"),
    *(
        Shape("llama", 8, 4096, 32, 4096, 2, 8, dtype=torch.bfloat16, attention=kind)
        for kind in packaged_attention.KINDS
    ),
)


def sized_for(device: torch.device, shape: Shape) -> Shape:
    if device.type == "cuda":
        return shape
    return dataclasses.replace(shape, layers=3, hidden=64, heads=2, groups=2, ffn=0, seq=32, batch=2)


def cannot_run(shape: Shape, device: torch.device) -> str | None:
    if shape.attention not in packaged_attention.KINDS:
        return None
    try:
        packaged_attention.load(shape.attention)
    except ValueError as error:
        return str(error)
    return None if device.type == "cuda" else f"{shape.attention} needs a GPU"


def compare(shape: Shape, device: torch.device) -> dict[str, Any]:
    if reason := cannot_run(shape, device):
        return {"skipped": reason}
    rows = peers.compare(shape, device, rounds=9 if device.type == "cuda" else 1)
    return {"rows": {row.pop("name"): row for row in rows}}


def cases(device: torch.device) -> Cases:
    shapes = [sized_for(device, shape) for shape in SHAPES]
    return {describe(shape): functools.partial(compare, shape, device) for shape in shapes}
