"""A policy under `torch.compile`, where the compiler does the recomputing and a tape has nothing to see."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch.utils.checkpoint import CheckpointPolicy, checkpoint, create_selective_checkpoint_contexts

from ckpt import _torch
from ckpt.engine.layer import Notices, Stack
from ckpt.kernels.facts import FACTS, Kind


def call_lowered(stack: Stack, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    policy = stack.policy
    if policy.parts or policy.distribute or policy.kind == "uniform":
        _warn_of_nearest(stack.notices.number, "selective" if policy.parts else "full")

    def region(*inputs: Any) -> Any:
        return forward(*inputs, **kwargs)  # keeps the layer's keywords apart from checkpoint's own

    if policy.kind == "selective":
        return checkpoint(region, *args, use_reentrant=False, context_fn=_selective_contexts)
    return checkpoint(region, *args, use_reentrant=False)


@_torch.at_compile_time
def _warn_of_nearest(notices: int, nearest: str) -> bool:
    Notices.by_number[notices].warn(
        "compiled",
        f"Under torch.compile the policy runs as {nearest}: the compiler saves every layer's whole input, and knows "
        f"nothing of named parts. Ask for {nearest}, or leave the layers uncompiled.",
    )
    return True


def _selective_contexts() -> Any:
    return create_selective_checkpoint_contexts(_keep_what_is_dear)


def _keep_what_is_dear(context: Any, op: Any, *args: Any, **kwargs: Any) -> CheckpointPolicy:
    facts = FACTS[op]
    # With no tape to tell weights from activations, batched products stand for attention's.
    cheap = facts.kind in (Kind.VIEW, Kind.RESHAPE_IN_PLACE, Kind.CHEAP) or facts.name in ("aten::bmm", "aten::baddbmm")
    return CheckpointPolicy.PREFER_RECOMPUTE if cheap else CheckpointPolicy.MUST_SAVE
