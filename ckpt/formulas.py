"""Closed forms from Korthikanti et al., "Reducing Activation Recomputation in Large Transformer Models" (2205.05198).

They hold for the paper's layer: 16-bit values, one-byte dropout masks and a GELU MLP of width 4h. As in the paper, `s`
is the sequence length, `b` the micro-batch size, `h` the hidden size, `a` the number of heads and `t` the
tensor-parallel size.
"""

from ckpt.errors import PolicyError
from ckpt.policy import Policy

__all__ = ["core_flops_fraction", "layer_bytes", "pipeline_factor", "stack_bytes"]


def layer_bytes(
    s: int,
    b: int,
    h: int,
    a: int,
    policy: Policy | str = "none",
    *,
    t: int = 1,
    sequence_parallel: bool = False,
    fused_attention: bool = False,
) -> int:
    """Activation bytes of one layer on one device, under `none`, `selective:core_attn` or `full`."""
    _require_positive(s=s, b=b, h=h, a=a, t=t)
    policy = Policy.parse(policy)
    sbh = s * b * h
    if policy.kind == "full":
        return 2 * sbh // (t if sequence_parallel or policy.distribute else 1)
    if policy not in ("none", "selective:core_attn"):
        raise PolicyError(
            f"The paper has no formula for one layer under {policy}, only for none, selective:core_attn and full. "
            "Use stack_bytes for uniform:K and block:K, and ckpt.measure for any policy."
        )
    scores = 5 * a * s * s * b if policy == "none" and not fused_attention else 0
    unsplit = 0 if sequence_parallel else 10 * sbh
    return unsplit + (34 * sbh - unsplit + scores) // t


def stack_bytes(
    layers: int,
    s: int,
    b: int,
    h: int,
    a: int,
    policy: Policy | str = "none",
    *,
    t: int = 1,
    sequence_parallel: bool = False,
    fused_attention: bool = False,
) -> int:
    """Activation bytes of a stack of layers on one device. It also takes `uniform:K` and `block:K`."""
    _require_positive(layers=layers)
    policy = Policy.parse(policy)

    def each(layer_policy: Policy | str) -> int:
        return layer_bytes(
            s, b, h, a, layer_policy, t=t, sequence_parallel=sequence_parallel, fused_attention=fused_attention
        )

    if policy.count is None:
        return layers * each(policy)
    inputs, whole = count_kept(policy, layers)
    return inputs * each(Policy("full", distribute=policy.distribute)) + whole * each("none")


def count_kept(policy: Policy, layers: int) -> tuple[int, int]:
    """How many layers keep only their input, and how many are not recomputed whole. The rest keep nothing."""
    count = min(policy.count or 1, layers)
    if policy.kind == "block":
        return count, layers - count
    return (-(-layers // count), 0) if policy.kind in ("full", "uniform") else (0, layers)


def pipeline_factor(p: int, m: int = 1) -> float:
    """What the first of `p` stages holds, as a multiple of all the layers' bytes, with `m` chunks a stage."""
    _require_positive(p=p, m=m)
    return 1.0 if m == 1 else 1 + (p - 1) / (p * m)


def core_flops_fraction(layers: int, s: int, h: int, vocabulary: int) -> float:
    """One more forward of every attention core, as a fraction of a step's FLOPs. The paper counts it three times."""
    _require_positive(layers=layers, s=s, h=h, vocabulary=vocabulary)
    return 4 * s * layers / (72 * h * layers + 12 * s * layers + 6 * vocabulary)


def _require_positive(**sizes: int) -> None:
    for name, size in sizes.items():
        if size < 1:
            raise ValueError(f"{name} must be at least 1, not {size}.")
