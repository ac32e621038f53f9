"""`ckpt.chunked_cross_entropy`: a head and its loss, a chunk of tokens at a time."""

from __future__ import annotations

import functools
import warnings
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckpt.attach import forward, heads
from ckpt.attach.deferred_logits import LAST, DeferredLogits, Formula, Rows, computed, is_deferred
from ckpt.compat import torch_autograd, torch_modes, torch_tensors
from ckpt.compat.thread_state import guarded
from ckpt.engine import entry
from ckpt.engine.auto import head_memory
from ckpt.engine.tiling.loops import current_loops
from ckpt.errors import RecomputeWarning

_CHUNKS = 8  # at least
_CHUNK_ELEMENTS = 2**26  # at most; in float32, 256 MiB
_BYTES_PER_LOGIT = 4  # that chunks save at the least, at the moment when the weight gets its gradient


def chunked_cross_entropy(
    hidden: Tensor,
    head: nn.Module,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    reduction: Literal["mean", "sum"] = "mean",
) -> Tensor:
    """The cross-entropy of `head(hidden).float()` and `labels`, without the logits of all tokens at once.

    Sums are taken in another order, so the loss and the gradients match `F.cross_entropy`'s to rounding.

    Args:
        hidden: of shape `[..., width]`.
        head: a module that gives each token's logits, such as an `nn.Linear`, with or without adapters.
        labels: class indices of shape `[...]`. They are not shifted.
    """
    _require_arguments(hidden, head, labels, reduction)
    arguments = hidden, head, labels, ignore_index, reduction
    return _cross_entropy(*arguments) if torch.compiler.is_compiling() else guarded(_cross_entropy, *arguments)


def _cross_entropy(hidden: Tensor, head: nn.Module, labels: Tensor, ignore_index: int, reduction: str) -> Tensor:
    cause = heads.obstacle(head)
    logits = head(hidden) if cause else heads.deferred_logits(head, hidden)
    like = logits.blank if isinstance(logits, DeferredLogits) else logits
    if not isinstance(like, Tensor) or like.shape[:-1] != labels.shape:
        found = f"shape {list(like.shape)}" if isinstance(like, Tensor) else f"a {type(like).__name__}"
        raise ValueError(f"The head must return one tensor, with logits for each of {list(labels.shape)}, not {found}.")
    if is_deferred(logits):
        total = summed_loss(head, logits, labels, ignore_index)
    else:
        warn_of_whole_logits(head, "chunked_cross_entropy", cause or why_whole())
        total = _loss_of(computed(logits).flatten(0, -2), labels.flatten(), ignore_index)
    return total if reduction == "sum" else total / (labels != ignore_index).sum().to(total.device)


def _require_arguments(hidden: object, head: object, labels: object, reduction: str) -> None:
    if not (isinstance(hidden, Tensor) and isinstance(head, nn.Module) and isinstance(labels, Tensor)):
        given = ", ".join(type(item).__name__ for item in (hidden, head, labels))
        raise TypeError(
            f"chunked_cross_entropy takes a tensor of hidden states, a torch.nn.Module and a tensor of labels, not "
            f"{given}. For a bare weight, make an nn.Linear and assign the parameter to its .weight."
        )
    if hidden.dim() < 2 or not hidden.is_floating_point():
        raise ValueError(
            f"The hidden states must be floating-point, of shape [..., tokens, width], not {hidden.dtype} of shape "
            f"{list(hidden.shape)}. Pass what the head would be given."
        )
    if labels.dtype is not torch.int64:
        raise ValueError(f"The labels must be class indices in torch.int64, not {labels.dtype}. Use labels.long().")
    if labels.shape != hidden.shape[:-1]:
        raise ValueError(
            f"Hidden states of shape {list(hidden.shape)} need labels of shape {list(hidden.shape[:-1])}, not "
            f"{list(labels.shape)}. To predict the next token, pass hidden[:, :-1] and labels[:, 1:]."
        )
    if reduction not in ("mean", "sum"):
        raise ValueError(f"reduction= is 'mean' or 'sum', not {reduction!r}.")


def summed_loss(head: nn.Module, logits: DeferredLogits, labels: Tensor, ignore_index: int) -> Tensor:
    formula = logits.formula
    formula.require_unchanged()
    logits.is_passed_over = True
    if _is_smaller_whole(formula, len(labels.flatten())):
        return _loss_of(formula.compute(lambda rows: rows.tensor).flatten(0, -2), labels.flatten(), ignore_index)
    targets = labels.flatten().to(formula.rows()[0].tensor.device)
    size = max(min(-(-len(targets) // _CHUNKS), _CHUNK_ELEMENTS // logits.blank.shape[-1]), 1)
    first_node = None if torch.compiler.is_compiling() else torch_autograd.nodes_created()
    if len(targets) and _suits_torchs_kernel(formula):
        hidden, weight, *bias = formula.tensors
        arguments = head, ignore_index, size, targets, hidden.flatten(0, -2), weight, *bias
        total: Tensor = _LinearLoss.apply(*arguments)
    else:
        total = _by_chunks(head, formula, targets, ignore_index, size)
    if first_node is not None:
        head_memory.declare(total, first_node, 4 * size * logits.blank.shape[-1])  # one chunk's logits, in float32
    return total


def _is_smaller_whole(formula: Formula, tokens: int) -> bool:
    """Each chunk makes a gradient for the head's weight, beside their sum. That can outweigh few logits."""
    weights = [tensor for tensor in formula.weights() if tensor.requires_grad and tensor.dim() == 2]
    return torch.is_grad_enabled() and any(_BYTES_PER_LOGIT * tokens <= min(w.shape) * w.itemsize for w in weights)


def _by_chunks(head: nn.Module, formula: Formula, targets: Tensor, ignore_index: int, size: int) -> Tensor:
    """Each chunk is a layer under `full`: it keeps its rows, and the engine makes its logits again in the backward."""
    operands = formula.rows()

    def loss_of(*parts: Tensor, wanted: Tensor) -> Tensor:
        return _loss_of(formula.compute(lambda rows: parts[operands.index(rows)]), wanted, ignore_index)

    def total_of(*tensors: Tensor) -> Tensor:
        layer, recipe = forward.loss_layer(head)
        rows = [targets, *(tensor.flatten(0, -2) for tensor in tensors)]

        def chunk_loss(wanted: Tensor, *parts: Tensor) -> Any:
            return entry.run(layer, recipe, head, loss_of, parts, {"wanted": wanted})

        return current_loops().sum_over_chunks(chunk_loss, rows, size)

    return heads.while_gathered(head, total_of, [rows.tensor for rows in operands])


def _loss_of(logits: Tensor, targets: Tensor, ignore_index: int) -> Tensor:
    logits = logits.float()
    return F.cross_entropy(logits, targets.to(logits.device), ignore_index=ignore_index, reduction="sum")


def _suits_torchs_kernel(formula: Formula) -> bool:
    """It needs no second matmul, but knows only a bare linear. In 16 bits its memory differs by device."""
    return (
        not torch.compiler.is_compiling()  # compiled, it warns and copies the weight's gradient
        and hasattr(nn, "LinearCrossEntropyOptions")
        and torch.is_grad_enabled()
        and formula.function is F.linear
        and all(bias.shape == formula.tensors[1].shape[:1] for bias in formula.tensors[2:])
        and formula.autocast is None
        and not torch.is_autocast_enabled(formula.device_type)
        and all(t.dtype is torch.float32 and torch_tensors.holds_own_data(type(t)) for t in formula.tensors)
    )


class _LinearLoss(torch.autograd.Function):
    """torch's `linear_cross_entropy`, which finds the gradients in the forward and scales them in the backward.

    By itself it allows one backward, has no second derivative, and gives NaN for ignored tokens if the scale is
    infinite, as when a sum over no tokens is divided by their count.
    """

    @staticmethod
    def forward(ctx: Any, head: nn.Module, ignore_index: int, size: int, targets: Tensor, *inputs: Tensor) -> Tensor:
        leaves = [tensor.detach().requires_grad_(tensor.requires_grad) for tensor in inputs]
        with torch.enable_grad():
            total = F.linear_cross_entropy(
                leaves[0],
                leaves[1],
                targets,
                linear_bias=leaves[2] if len(leaves) > 2 else None,
                reduction="sum",
                ignore_index=ignore_index,
                options=nn.LinearCrossEntropyOptions(batch_chunk_size=size),
            )
        ctx.save_for_backward(targets, *inputs)
        ctx.first = total, leaves, (targets != ignore_index).any()
        ctx.by_chunks = functools.partial(_by_chunks, head, ignore_index=ignore_index, size=size)
        return total.detach()

    @staticmethod
    def backward(ctx: Any, scale: Tensor) -> tuple[Tensor | None, ...]:
        first, ctx.first, create_graph = ctx.first, None, torch.is_grad_enabled()
        if first is not None and not create_graph:
            total, inputs, has_targets = first
            scale = scale.where(has_targets, 0)
        else:
            del first
            targets, *saved = ctx.saved_tensors
            with torch.enable_grad(), torch.autocast(scale.device.type, enabled=False):
                # Views, so that a tied weight gets here only what comes through the head.
                inputs = [tensor.view_as(tensor) for tensor in saved]
                total = ctx.by_chunks(Formula(F.linear, [Rows(inputs[0]), *inputs[1:]], {}), targets)
        needed = ctx.needs_input_grad[4:]
        wanted = [tensor for tensor, needs in zip(inputs, needed, strict=True) if needs]
        found = iter(torch.autograd.grad(total, wanted, scale, create_graph=create_graph))
        return None, None, None, None, *(next(found) if needs else None for needs in needed)


def why_whole() -> str:
    """For logits that are not deferred when the loss gets them."""
    call = None if torch.compiler.is_compiling() else LAST.needed_by
    found = f"the head, the model or a hook {call}" if call else "the head does more than multiply by its weights"
    return (
        f"{found}, and so needs them whole. Only scaling, shifting and capping can go chunk by chunk. Remove that, or "
        "use a smaller micro-batch."
    )


def warn_of_whole_logits(head: nn.Module, who: str, cause: str) -> None:
    message = f"{who} saves nothing, as {cause}"
    if torch.compiler.is_compiling():
        _warn_while_compiling(message)
    else:
        forward.loss_layer(head)[0].stack.notices.warn(cause, message)


@torch_modes.at_compile_time
def _warn_while_compiling(message: str) -> bool:
    warnings.warn(message, RecomputeWarning, stacklevel=2)
    return True
