"""What is known of custom autograd Functions."""

import functools
import sys

import torch

from ckpt.compat import internals
from ckpt.integrations.attention import FUSED_FUNCTIONS

# Functions in these modules touch tensors only through torch's calls, which are recorded in the Function's place.
_TRANSPARENT = (*internals.BOOKKEEPING_MODULES, "ckpt.")
_GENERATED = "GeneratedBackwardFor_"  # `torch.library` makes one around each custom operator
# The raw kernels of these write only to what their Function allocates, and to their package's own state. Liger's rotary
# embedding and losses work in place, so they are not here.
_READ_ONLY = (
    "bitsandbytes.",
    "transformer_engine.",
    "flash_attn.cute.",
    *(f"liger_kernel.ops.{name}." for name in ("rms_norm", "layer_norm", "swiglu", "geglu")),
)


@functools.lru_cache(256)
def is_transparent(function: type) -> bool:
    module = function.__module__
    return module.startswith(_TRANSPARENT) or function.__name__.startswith(_GENERATED) or _wraps_flash_operator(module)


def leaves_arguments_alone(function: type) -> bool:
    """Or else moves their version counters, as compiled code does."""
    return f"{function.__module__}.".startswith(_READ_ONLY) or internals.is_compiled(function)


def fused_attention(function: type) -> str | None:
    return FUSED_FUNCTIONS.get(f"{function.__module__}.{function.__name__}")


def _wraps_flash_operator(module: str) -> bool:
    """Early builds of flash-attn 2 and 3 call their extension directly."""
    if module.rpartition(".")[2] != "flash_attn_interface":
        return False
    names = vars(sys.modules[module])
    is_operator = internals.is_custom_op(names.get("_flash_attn_forward"))
    return is_operator or names.get("flash_attn_3_cuda") is torch.ops.flash_attn_3
