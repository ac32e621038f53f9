"""Recognising fused attention by what ran. A config flag cannot tell: one SDPA call is fused or not by its inputs."""

FUSED_OPERATORS = {
    "aten::_scaled_dot_product_flash_attention": "SDPA flash",
    "aten::_scaled_dot_product_efficient_attention": "SDPA efficient",
    "aten::_scaled_dot_product_cudnn_attention": "SDPA cuDNN",
    "aten::_scaled_dot_product_flash_attention_for_cpu": "SDPA CPU flash",
    "aten::_scaled_dot_product_fused_attention_overrideable": "SDPA vendor kernel",
    "aten::_flash_attention_forward": "SDPA flash",
    "aten::_efficient_attention_forward": "SDPA efficient",
    "aten::_cudnn_attention_forward": "SDPA cuDNN",
    "higher_order::flex_attention": "FlexAttention",
    "flash_attn::_flash_attn_forward": "flash-attn 2",
    "flash_attn::_flash_attn_varlen_forward": "flash-attn 2",
    "flash_attn_3::_flash_attn_forward": "flash-attn 3",
    "flash_attn_3::fwd": "flash-attn 3",
}
# These launch their kernel with no operator, so they are known by their autograd Function.
FUSED_FUNCTIONS = {
    "flash_attn.cute.interface.FlashAttnFunc": "flash-attn 4",
    "flash_attn.cute.interface.FlashAttnVarlenFunc": "flash-attn 4",
    "transformer_engine.pytorch.attention.dot_product_attention.backends.FusedAttnFunc": "Transformer Engine cuDNN",
}
FLEX = FUSED_OPERATORS["higher_order::flex_attention"]
UNFUSED = "unfused"
