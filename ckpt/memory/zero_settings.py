"""The settings of DeepSpeed's ZeRO that bear on memory, from a stage or from DeepSpeed's own config."""

from __future__ import annotations

import dataclasses
import json
import os
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

Config = Mapping[str, Any] | str | os.PathLike[str]
_MAX_FILE = 2**20
# These change what is allocated as soon as they are set, in a way that is not followed.
_NOT_MODELLED = (
    "offload_optimizer", "offload_param", "cpu_offload", "cpu_offload_param", "zero_quantized_weights",
    "zero_quantized_nontrainable_weights", "zero_quantized_gradients", "zenflow", "reflow", "mics_shard_size",
    "zero_hpz_partition_size", "use_all_reduce_for_fetch_params", "module_granularity_threshold",
)  # fmt: skip
_LESS_PRECISE = (("bf16", "bf16_master_weights_and_grads"), ("fp16", "fp16_master_weights_and_grads"))
_OFF: tuple[Any, ...] = (None, False, -1, "none", {})


@dataclass(frozen=True)
class Zero:
    """Sizes count elements, and have DeepSpeed's names and defaults."""

    stage: int
    ranks: int
    reduce_bucket_size: int = 500_000_000
    prefetch_bucket_size: int = 50_000_000
    param_persistence_threshold: int = 100_000
    max_live_parameters: int = 1_000_000_000
    max_reuse_distance: int = 1_000_000_000
    sub_group_size: int = 1_000_000_000
    overlap_comm: bool = False
    unmodelled: tuple[str, ...] = ()


_SIZES = [field.name for field in dataclasses.fields(Zero) if field.type == "int"][2:]


def zero_from(stage: object, ranks: object, config: Config | None, hidden: int | None = None) -> Zero | None:
    """`hidden` is the model's hidden size, from which Transformers' Trainer fills in sizes that are "auto"."""
    if stage is None and config is None:
        if ranks is not None:
            raise ValueError("ranks= counts ZeRO's ranks. Add zero_stage=, or for FSDP2 use fsdp=.")
        return None
    whole = read_config(config)
    given = {key.removeprefix("stage3_"): value for key, value in section(whole, "zero_optimization").items()}
    stage = given.get("stage") if stage is None else stage
    if type(stage) is not int or stage not in (1, 2, 3):
        raise ValueError(f"ZeRO's stage is 1, 2 or 3, not {stage!r}. For a run with no sharding, leave ZeRO out.")
    if type(ranks) is not int or ranks < 1:
        raise ValueError(f"ZeRO needs its number of ranks, as in ranks=8 or --data-parallel-size 8, not {ranks!r}.")
    sizes = {name: _size(name, given[name], hidden) for name in _SIZES if name in given}
    unmodelled = [name for name in _NOT_MODELLED if _is_on(name, given.get(name))]
    unmodelled += [name for name in ("contiguous_gradients", "reduce_scatter") if given.get(name) is False]
    unmodelled += [name for name in ("data_types", "communication_data_type") if whole.get(name)]
    unmodelled += ["torch_autocast"] * is_enabled(whole, "torch_autocast")
    unmodelled += [name for part, name in _LESS_PRECISE if section(whole, part).get(name)]
    phrases = tuple(f"DeepSpeed's {name}" for name in unmodelled)
    return Zero(stage, ranks, **sizes, overlap_comm=_is_true("overlap_comm", given), unmodelled=phrases)


def read_config(config: Config | None) -> Mapping[str, Any]:
    if config is None:
        return {}
    fields: Any = config
    if isinstance(config, str | os.PathLike):
        try:
            with Path(config).expanduser().open("rb") as file:
                fields = json.loads(file.read(_MAX_FILE))
        except OSError as error:
            raise ValueError(f"DeepSpeed's config {config} cannot be read: {error.strerror}. Check the path.") from None
        except (ValueError, RecursionError) as error:
            raise ValueError(f"DeepSpeed's config {config} is not valid JSON ({error}). Mend the file.") from None
    if not isinstance(fields, Mapping):
        raise ValueError('DeepSpeed\'s config must be an object, such as {"zero_optimization": {"stage": 3}}.')
    return fields


def section(config: Mapping[str, Any], name: str) -> Mapping[str, Any]:
    part = config.get(name) or {}
    if not isinstance(part, Mapping):
        raise ValueError(f"DeepSpeed's {name} must be an object, in braces, not {part!r}. Mend the file.")
    return part


def is_enabled(config: Mapping[str, Any], name: str) -> bool:
    return _is_true("enabled", section(config, name))


def _is_true(name: str, part: Mapping[str, Any]) -> bool:
    """Where it is "auto", Trainer's flags decide."""
    value = part.get(name)
    if value not in (True, False, None, "auto"):
        raise ValueError(f"DeepSpeed's {name} must be true or false, not {value!r}. Mend the file.")
    return value not in (None, False, "auto")


def _is_on(name: str, value: Any) -> bool:
    if isinstance(value, Mapping) and name.startswith("offload"):
        value = value.get("device")
    return value not in _OFF and not (name == "zero_hpz_partition_size" and value == 1)


def _size(name: str, value: Any, hidden: int | None) -> int:
    if value == "auto" and hidden is not None:
        by_trainer = {
            "reduce_bucket_size": hidden * hidden,
            "prefetch_bucket_size": int(0.9 * hidden * hidden),
            "param_persistence_threshold": 10 * hidden,
        }
        value = by_trainer.get(name, value)
    if type(value) not in (int, float) or not 0 <= value < 2**50:
        raise ValueError(f"DeepSpeed's {name} must be a number of elements, not {value!r}. Write the number out.")
    return int(value)
