"""What is known of DeepSpeed's ZeRO-3.

Its hooks gather each submodule's weights before its forward and again before its backward, and empty them afterwards.
They keep their accounts in attributes of modules and weights, which a rerun has to carry forward and not rewind.
"""

from __future__ import annotations

from typing import Any

import torch.distributed as dist
from torch import Size, Tensor, nn

PACKAGE = "deepspeed.runtime.zero."
HOOKS = frozenset({"pre_sub_module_forward_function", "post_sub_module_forward_function"})
SHARED_ACCOUNT = "ds_recompute_parameters"  # of a module: the weights to release after its backward


def is_sharded(item: Tensor | nn.Module) -> bool:
    return "ds_id" in vars(item)


def group_of(weight: Tensor) -> Any:
    """The process group that it is sharded over."""
    return getattr(weight, "ds_process_group", None) or dist.group.WORLD


def whole_shape(weight: Tensor) -> Size:
    return getattr(weight, "ds_shape", weight.shape)


def stays_whole(weight: Tensor) -> bool:
    """Small weights do, from the second step on."""
    return getattr(weight, "ds_persist", False)


def gathers_for_itself(module: nn.Module) -> bool:
    """Its own hooks gather weights, and not only those of its submodules."""
    return next(module.parameters(recurse=getattr(module, "_z3_leaf", False)), None) is not None
