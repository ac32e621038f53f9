"""Advice on lowering a peak. It leaves out whatever the run already does."""

from __future__ import annotations

from typing import Literal, NamedTuple

from torch import nn

from ckpt.memory.report import Report
from ckpt.policy import Policy
from ckpt.sizes import format_bytes

_MOSTLY = 0.5  # of the weights' bytes
Weights = Literal["trained", "frozen", "quantized"]


class RunTraits(NamedTuple):
    """What a run does that its report's figures do not show."""

    one_sequence: bool  # the micro-batch cannot be smaller
    sharded: bool
    is_long: bool  # the batch has enough tokens to be cut into tiles
    weights: Weights  # what most of them are
    is_cross_entropy: bool  # nothing else in the loss reads the logits
    is_megatron: bool = False


def weights_of(model: nn.Module) -> Weights:
    sizes = [(weight, weight.numel() * weight.itemsize) for weight in model.parameters()]
    if sum(size for weight, size in sizes if weight.requires_grad) >= _MOSTLY * sum(size for _, size in sizes):
        return "trained"
    return "frozen" if all(weight.is_floating_point() for weight, _ in sizes) else "quantized"


def for_logits(setup: RunTraits, policy: Policy, has_planned: bool = False) -> str:
    if setup.is_megatron:
        return (
            "Fuse the loss, with --cross-entropy-loss-fusion --cross-entropy-fusion-impl te, or split the logits over "
            "more tensor-parallel ranks."
        )
    has_tried = has_planned or policy.kind in ("auto", "plan")
    small = "Use auto or a plan, whose small loss is exact for cross_entropy and log_softmax. " * (not has_tried)
    if not setup.is_cross_entropy:
        return (
            f"{small}The loss is more than a cross-entropy, so chunk_loss cannot help. For less memory, compute the "
            "head and the loss on a slice of the hidden states at a time, each under torch.utils.checkpoint."
        )
    return (
        f"{small}For less memory, equal to rounding, compute the loss in chunks; for a Transformers model, with "
        "ckpt.chunk_loss(model) or --chunk-loss."
    )


def for_states(report: Report, setup: RunTraits) -> str:
    """Advice on shrinking the weights, gradients and optimizer state."""
    if setup.weights != "trained":
        how = "over more devices" if setup.sharded else "with FSDP"
        if setup.weights == "quantized":
            return f"The weights are quantized already: use 4 bits if they have 8, or shard 4-bit ones {how}."
        return f"Most of the weights are frozen: quantize them, or shard them {how}."
    how = "over more devices" if setup.sharded else "(FSDP, or the distributed optimizer)"
    leaner = "a leaner optimizer or " if report.optimizer else ""
    return f"Shard the states {how}, or use {leaner}adapters."


def for_others(report: Report) -> str:
    return (
        f"The step also reads {format_bytes(report.others)} that the model does not own, such as a teacher's weights. "
        "No policy reaches those: quantize them, move them to another device, or compute their results beforehand."
    )


def for_activations(setup: RunTraits) -> str:
    """Advice on shrinking the activations of a layer or the head."""
    if setup.one_sequence:
        return "Shorten the sequence, or split it over devices with tensor or context parallelism."
    return "Take a smaller micro-batch."
