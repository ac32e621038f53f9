"""What is known of custom autograd Functions."""

import sys

import torch

from ckpt.compat import internals
from ckpt.integrations.attention import FUSED_FUNCTIONS

# Functions in these modules touch tensors only through operators, so the tape sees all that they do.
_TRANSPARENT = (
    "torch.nn.modules._functions",
    "torch.distributed.fsdp",
    "torch.distributed.tensor._api",
    "torch.distributed.tensor._redistribute",
    "torch.distributed._functional_collectives",
    "ckpt.",
)
# `torch.library` makes these around one operator, which the tape knows.
_GENERATED = ("GeneratedBackwardFor_te_softmax_", "GeneratedBackwardFor__c10d_functional_")


def is_transparent(function: type) -> bool:
    module = function.__module__
    return module.startswith(_TRANSPARENT) or function.__name__.startswith(_GENERATED) or _wraps_flash_operator(module)


def fused_attention(function: type) -> str | None:
    return FUSED_FUNCTIONS.get(f"{function.__module__}.{function.__name__}")


def _wraps_flash_operator(module: str) -> bool:
    """Early builds of flash-attn 2 and 3 call their extension directly."""
    if module.rpartition(".")[2] != "flash_attn_interface":
        return False
    names = vars(sys.modules[module])
    is_operator = internals.is_custom_op(names.get("_flash_attn_forward"))
    return is_operator or names.get("flash_attn_3_cuda") is torch.ops.flash_attn_3
