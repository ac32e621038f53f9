"""What a step costs beside memory: FLOPs and time."""

from __future__ import annotations

import math
import time
from typing import Any

import torch
from torch import nn
from torch.utils.flop_counter import FlopCounterMode

from ckpt.memory.isolated_step import StepFunction


def _attention_flops(query: Any, key: Any, *others: Any, **options: Any) -> int:
    return 4 * math.prod(query) * int(key[-2])


def _attention_backward_flops(gradient: Any, query: Any, key: Any, *others: Any, **options: Any) -> int:
    return 5 * _attention_flops(query, key) // 2


# torch's counter prices the CPU's fused attention at nothing, and in 2.11 raises on grouped keys.
_ATTENTION = {
    getattr(torch.ops.aten, f"_scaled_dot_product_{kernel}{suffix}"): formula
    for kernel in ("flash_attention_for_cpu", "flash_attention", "efficient_attention", "cudnn_attention")
    for suffix, formula in (("", _attention_flops), ("_backward", _attention_backward_flops))
}


def count_flops(model: nn.Module, step: StepFunction) -> int:
    """Of the matrix products and attention in one forward and backward."""
    with FlopCounterMode(display=False, custom_mapping=_ATTENTION) as counter:
        step(model).backward()
    model.zero_grad()
    return int(counter.get_total_flops())


def time_step(model: nn.Module, step: StepFunction, device: torch.device) -> float:
    """Seconds for one forward and backward."""
    synchronize = torch.get_device_module(device).synchronize
    synchronize(device)
    start = time.perf_counter()
    step(model).backward()
    synchronize(device)
    seconds = time.perf_counter() - start
    model.zero_grad()
    return seconds
