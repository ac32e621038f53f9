"""A Megatron-LM user expected 20 GB from selective recompute on this model, and got under 1.

Recomputing the attention core saves the score matrices where they exist, and nothing where a fused kernel never made
them. Each measurement is compared with `ckpt.estimate` and with the formula.
"""

import dataclasses
import functools
import warnings
from typing import Any

import torch

import ckpt
from benchmarks.gpu_parts import Cases
from benchmarks.gpu_parts.peer_shapes import sized_for
from ckpt.models.shape import Shape
from ckpt.models.transformer import build

SHAPE = Shape("gpt", 20, 1024, 16, seq=1024, batch=12, dtype=torch.bfloat16, dropout=0.1)


def compare(shape: Shape, device: torch.device) -> dict[str, Any]:
    model, step = build(shape, device)
    sizes = shape.layers, shape.seq, shape.batch, shape.hidden, shape.heads
    rows, problems = {}, []
    for policy in ("none", "selective:core_attn", "selective", "full"):
        predicted = ckpt.estimate(model, step, policy=policy)
        torch.cuda.empty_cache()  # or the last policy's blocks would count as reserved
        with warnings.catch_warnings(action="ignore", category=ckpt.RecomputeWarning):
            report = ckpt.measure(ckpt.apply(model, policy), step)
        row = rows[policy] = {
            "activations": report.activations,
            "peak": report.peak,
            "predicted_peak": predicted.peak,
            "reserved": report.reserved,
            "predicted_reserved": predicted.reserved,
            "findings": [finding.code for finding in report.findings],
        }
        if abs(predicted.peak / report.peak - 1) > 0.03:
            problems.append(f"{policy}: the predicted peak {predicted.peak} is over 3% from {report.peak}.")
        if policy != "selective":  # which has no formula
            row["formula"] = ckpt.formulas.stack_bytes(*sizes, policy, fused_attention=shape.attention == "fused")
            if abs(report.activations / row["formula"] - 1) > 0.02:
                problems.append(f"{policy}: the activations {report.activations} are over 2% from {row['formula']}.")
    return {"rows": rows, "problems": problems}


def cases(device: torch.device) -> Cases:
    return {
        attention: functools.partial(
            compare, dataclasses.replace(sized_for(device, SHAPE), attention=attention), device
        )
        for attention in ("unfused", "fused")
    }
