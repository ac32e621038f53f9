"""Recognising fused attention by what ran. A config flag cannot tell: one SDPA call is fused or not by its inputs."""

from __future__ import annotations

import re

_OPERATORS = {
    "aten::_scaled_dot_product_flash_attention": "SDPA flash",
    "aten::_scaled_dot_product_efficient_attention": "SDPA efficient",
    "aten::_scaled_dot_product_cudnn_attention": "SDPA cuDNN",
    "aten::_scaled_dot_product_flash_attention_for_cpu": "SDPA CPU flash",
    "aten::_scaled_dot_product_fused_attention_overrideable": "SDPA vendor kernel",
    "aten::_flash_attention_forward": "SDPA flash",
    "aten::_efficient_attention_forward": "SDPA efficient",
    "aten::_cudnn_attention_forward": "SDPA cuDNN",
    "higher_order::flex_attention": "FlexAttention",
    "torch_attn::_varlen_attn": "varlen_attn",
    "torch_attn::_varlen_attn_out": "varlen_attn",
}
# Each build from the Hub's `kernels` has a namespace of its own, such as `_flash_attn3_48fe103_dirty`.
_FLASH_OPERATOR = re.compile(
    r"_?(?:vllm_)?flash_attn(?:_?(?P<version>[234]))?(?:_\w+)?::(?:_flash_attn_(?:varlen_)?forward|(?:varlen_)?fwd)"
)
# These launch their kernel with no operator, so they are known by their autograd Function.
_FUNCTIONS = {
    "flash_attn.cute.interface.FlashAttnFunc": "flash-attn 4",
    "flash_attn.cute.interface.FlashAttnVarlenFunc": "flash-attn 4",
    "transformer_engine.pytorch.attention.dot_product_attention.backends.FusedAttnFunc": "Transformer Engine cuDNN",
}
_FLASH_FUNCTION = re.compile(r"FlashAttn\w*Func")  # in any module, since the Hub's and other copies have their own
FLEX = _OPERATORS["higher_order::flex_attention"]
UNFUSED = "unfused"


def fused_operator(name: str) -> str | None:
    """The kernel's name for reports, or None if the operator is no fused attention."""
    flash = _FLASH_OPERATOR.fullmatch(name)
    return f"flash-attn {flash['version'] or 2}" if flash else _OPERATORS.get(name)


def fused_function(function: type) -> str | None:
    """The same for a custom autograd Function."""
    known = _FUNCTIONS.get(f"{function.__module__}.{function.__name__}")
    return known or ("flash-attn" if _FLASH_FUNCTION.fullmatch(function.__name__) else None)
