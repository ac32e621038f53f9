"""The flags that DeepSpeed's config stands for: the batch, the precision and the optimizer. Given flags win."""

from __future__ import annotations

import argparse
from collections.abc import Mapping
from typing import Any

from ckpt.cli.megatron_launch import replicas
from ckpt.memory.zero_settings import is_enabled, read_config, section

_DTYPES = {"bf16": "bfloat16", "bfloat16": "bfloat16", "fp16": "float16"}


def fill_in(args: argparse.Namespace) -> None:
    config = read_config(args.deepspeed)
    _batch(args, config)
    if dtype := next((dtype for name, dtype in _DTYPES.items() if is_enabled(config, name)), None):
        args.dtype = args.dtype or dtype
    optimizer = section(config, "optimizer")
    if args.optimizer is None and (kind := optimizer.get("type")) is not None:
        if str(kind).lower() not in ("adam", "adamw"):
            args.spec.unmodelled.append(f"DeepSpeed's optimizer {kind}")
        elif not section(optimizer, "params").get("torch_adam"):
            args.optimizer = "fused-adamw"


def _batch(args: argparse.Namespace, config: Mapping[str, Any]) -> None:
    """DeepSpeed works out a size that is left out from the other two."""
    keys = "train_micro_batch_size_per_gpu", "gradient_accumulation_steps", "train_batch_size"
    micro, steps, whole = (_count(config, key) for key in keys)
    if whole and not micro:
        micro = max(whole // (replicas(args) or 1) // (steps or 1), 1)
    args.micro_batch_size = args.micro_batch_size or micro
    args.global_batch_size = args.global_batch_size or whole
    args.accumulate = args.accumulate or (steps or 1) > 1


def _count(config: Mapping[str, Any], key: str) -> int | None:
    value = config.get(key)
    if value in (None, "auto"):
        return None
    if type(value) is not int or value < 1:
        raise ValueError(f'DeepSpeed\'s {key} must be a whole number above 0, or "auto", not {value!r}. Mend the file.')
    return value
