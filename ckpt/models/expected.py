"""What a built-in model should keep, counted by hand from its layer. The engine has no say in it.

For a GPT in 16 bits with dropout, these are the paper's formulas. The norms' statistics are left out, as there.
"""

from __future__ import annotations

from ckpt.formulas import count_kept
from ckpt.models.shape import Shape
from ckpt.policy import Policy


def expected_activations(shape: Shape, policy: Policy) -> int | None:
    """Bytes for the whole stack. None for a plan, for `auto`, and for named parts other than the attention core."""
    if policy.kind in ("plan", "auto") or policy.parts not in ((), ("core_attn",)):
        return None
    inputs, whole = count_kept(policy, shape.layers)
    per_token = inputs * shape.dtype.itemsize * shape.hidden + whole * _layer_bytes_per_token(shape, policy)
    return shape.seq * shape.batch * per_token


def _layer_bytes_per_token(shape: Shape, policy: Policy) -> int:
    size, h, f = shape.dtype.itemsize, shape.hidden, shape.ffn
    gpt, fused, masks = shape.arch == "gpt", shape.attention != "unfused", shape.dropout > 0
    qkv = size * (h + 2 * shape.kv_width)
    log_sum_exp = 4 * shape.heads if fused else 0
    if policy == "selective":
        residuals, widened = 2 * size * h, size * f * (1 if gpt else 2)
        return residuals + qkv + widened + (size * h if fused else 0) + log_sum_exp

    # A LayerNorm keeps its input and output; an RMSNorm a float32 input, and its output before and after the weight.
    norms = 2 * h * (2 * size if gpt else 4 + 2 * size)
    mlp = size * f * (2 if gpt else 4)
    kept = norms + qkv + size * h + log_sum_exp + mlp + (2 * h if masks else 0)
    if not fused and policy.kind != "selective":
        expanded_keys = size * 2 * (h - shape.kv_width) if shape.groups > 1 or shape.batch > 1 else 0
        kept += expanded_keys + shape.heads * shape.seq * (2 * size + 1 if masks else size)
    return kept
