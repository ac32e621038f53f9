"""What is known of custom autograd Functions."""

import functools
import sys
from collections.abc import Sequence
from typing import Any

import torch

from ckpt.compat import torch_autograd, torch_ops
from ckpt.integrations import attention, deepspeed

# Functions in these modules touch tensors only through torch's calls, which are recorded in the Function's place.
_TRANSPARENT = (*torch_autograd.BOOKKEEPING_MODULES, "ckpt.", deepspeed.PACKAGE)
_GENERATED = "GeneratedBackwardFor_"  # `torch.library` makes one around each custom operator
# The raw kernels of these write only to what their Function allocates, and to their package's own state. Liger's rotary
# embedding and losses work in place, so they are not here.
_LIGER = tuple(f"liger_kernel.ops.{name}." for name in ("rms_norm", "layer_norm", "swiglu", "geglu"))
_READ_ONLY = "bitsandbytes.", "transformer_engine.", *_LIGER
_NEVER_DRAW = "bitsandbytes.", "liger_kernel.ops.rope.", *_LIGER
# Those that treat each token alone, with the number of their first arguments that have tokens. The 8-bit matmul is not
# one, since it picks outliers across all tokens.
TOKEN_WISE = {
    ("bitsandbytes.autograd._functions", "MatMul4Bit"): 1,
    ("liger_kernel.ops.rms_norm", "LigerRMSNormFunction"): 1,
    ("liger_kernel.ops.layer_norm", "LigerLayerNormFunction"): 1,
    ("liger_kernel.ops.swiglu", "LigerSiLUMulFunction"): 2,
    ("liger_kernel.ops.swiglu", "LigerFusedGateUpSiLUMulFunction"): 1,
    ("liger_kernel.ops.geglu", "LigerGELUMulFunction"): 2,
    ("liger_kernel.ops.rope", "LigerRopeFunction"): 4,
}
QUANTIZED_MATMUL = "bitsandbytes::gemm_4bit"  # the operator; with no gradient to find, it runs outside any Function


@functools.lru_cache(256)
def is_transparent(function: type) -> bool:
    module = function.__module__
    if getattr(function, "stands_for_kernel", False):  # in a model that is only traced
        return False
    return module.startswith(_TRANSPARENT) or function.__name__.startswith(_GENERATED) or _wraps_flash_operator(module)


@functools.lru_cache(256)
def leaves_arguments_alone(function: type) -> bool:
    """Or else moves their version counters, as compiled code does."""
    is_known = f"{function.__module__}.".startswith(_READ_ONLY) or fused_attention(function) is not None
    return is_known or torch_autograd.is_compiled(function)


def never_draws(function: type) -> bool:
    return f"{function.__module__}.".startswith(_NEVER_DRAW)


def is_constant(kind: type) -> bool:
    """Whether no Function changes an object of this type. A 4-bit weight's scales are one."""
    return kind.__name__ == "QuantState" and kind.__module__.startswith("bitsandbytes.")


def is_quantized_matmul(function: type) -> bool:
    """Its backward reads only the weight."""
    return function.__module__.startswith("bitsandbytes.") and function.__name__ == "MatMul4Bit"


def is_rotation(function: type) -> bool:
    """Of queries and keys, each `[batch, heads, tokens, width]`, by cosines and sines. It writes over the first two."""
    return (function.__module__, function.__name__) == ("liger_kernel.ops.rope", "LigerRopeFunction")


def is_quantized_operator(function: Any) -> bool:
    """For a function from `torch.ops`."""
    return f"{torch_ops.namespace_of(function)}::{function.__name__}".partition(".")[0] == QUANTIZED_MATMUL


def weight_shape(arguments: Sequence[Any]) -> Any:
    """A packed weight is one long column, and its quantization state has the real shape."""
    return next((item.shape for item in arguments if type(item).__name__ == "QuantState"), None)


def shape_of_product(args: Sequence[Any]) -> Sequence[int]:
    """From the arguments of `QUANTIZED_MATMUL`."""
    return *args[0].shape[:-1], args[2][0]


@functools.lru_cache(256)
def fused_attention(function: type) -> str | None:
    return attention.fused_function(function)


def _wraps_flash_operator(module: str) -> bool:
    """Early builds of flash-attn 2 and 3 call their extension directly."""
    if module.rpartition(".")[2] != "flash_attn_interface":
        return False
    names = vars(sys.modules[module])
    is_operator = torch_ops.is_custom_op(names.get("_flash_attn_forward"))
    return is_operator or names.get("flash_attn_3_cuda") is torch.ops.flash_attn_3
