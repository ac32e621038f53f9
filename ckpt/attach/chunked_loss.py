"""`ckpt.chunk_loss`: a Transformers causal LM's head and loss, without the logits of all tokens at once.

The model's own forward still runs, with its scaling, capping and auxiliary losses. For that call alone, its head
returns deferred logits and its loss function is one that takes them.
"""

from __future__ import annotations

import functools
import inspect
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckpt.attach import cross_entropy, forward, heads
from ckpt.attach.deferred_logits import LogitsFirst, computed, is_deferred
from ckpt.compat import compiler, torch_modes
from ckpt.compat.thread_state import guarded
from ckpt.engine.auto.loss import Loss
from ckpt.engine.layer import Stack
from ckpt.errors import PolicyError, RecomputeWarning

_Module = TypeVar("_Module", bound=nn.Module)
_CHUNKED = "_ckpt_chunked_loss"
_LOSS_FUNCTION = "_loss_function"  # where Transformers looks first
_OWN_LOSS = (
    "the model has a loss_function of its own, which takes the logits whole. Set the library's back, or compute yours "
    "from the hidden states with ckpt.chunked_cross_entropy."
)
_OWN_HEAD = (
    "chunk_loss has no effect, as the layers are trained without the model's own head and loss. TRL's trainers have a "
    "fused head that never holds all the logits: leave chunk_loss out there. In a loop of your own, call the model "
    "with labels=, or use ckpt.chunked_cross_entropy."
)


def chunk_loss(model: _Module) -> _Module:
    """Compute a Transformers causal LM's head and loss a chunk of tokens at a time, and return the model.

    It holds for calls with `labels` and gradients, whose output then has no logits. Sums are taken in another order,
    so the loss and the gradients match to rounding. `ckpt.remove` undoes it.
    """
    found = (
        (module for module in model.modules() if _is_causal_lm(module)) if isinstance(model, nn.Module) else iter(())
    )
    if (lm := next(found, None)) is None:
        raise PolicyError(
            f"chunk_loss takes a Transformers causal LM that uses the library's own loss, and {type(model).__name__} "
            "has none. Pass the model with its head, as AutoModelForCausalLM gives it."
        )
    if not is_chunked(lm):
        forward.put_in_front(lm, ChunkedForward)
        if (backbone := _backbone_of(lm)) is not lm:
            forward.put_in_front(backbone, BackboneWatch)
    return model


def chunk_if_needed(model: nn.Module, stack: Stack) -> None:
    """For `auto+tile`, whose controller then decides for each batch."""
    if (lm := next(filter(_is_causal_lm, model.modules()), None)) is not None:
        forward.attach_beside(lm, ChunkedIfNeeded, stack)


def is_chunked(module: nn.Module) -> bool:
    return _CHUNKED in vars(module)


def unchunk(module: nn.Module) -> None:
    if (chunked := forward.take_away(module, _CHUNKED)) is not None:
        chunked.removed = True  # type: ignore[attr-defined]
    if (watch := forward.take_away(module, BackboneWatch.attribute)) is not None:
        watch.is_settled = True  # type: ignore[attr-defined]


def _is_causal_lm(module: Any) -> bool:
    if not hasattr(type(module), "loss_function") or not isinstance(module.get_output_embeddings(), nn.Module):
        return False
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    calls_it = code is not None and "loss_function" in code.co_names
    return calls_it and _has_usual_loss(module)


def _backbone_of(lm: Any) -> Any:
    return getattr(lm, "base_model", lm)


def _has_usual_loss(model: Any) -> bool:
    return getattr(model.loss_function, "__name__", "") == "ForCausalLMLoss"


class BackboneWatch(forward.Attachment):
    """Notices a trainer that computes the head itself, as TRL's do, and so never calls the model's own forward."""

    attribute = "_ckpt_backbone_watch"
    is_settled = False  # it has warned, or the model's forward has run with gradients

    @compiler.only_inlined
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        backbone = self.owner()
        if not compiler.is_at_work() and not self.is_settled and torch.is_grad_enabled():
            self.is_settled = True
            warnings.warn(f"{type(backbone).__name__}: {_OWN_HEAD}", RecomputeWarning, stacklevel=2)
        return self.next_forward(backbone)(*args, **kwargs)


class ChunkedForward(forward.Attachment):
    attribute = _CHUNKED
    removed = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        model: Any = self.owner()
        call = self.next_forward(model)
        is_training = not torch.compiler.is_compiling() and torch.is_grad_enabled()
        if is_training and (watch := vars(_backbone_of(model)).get(BackboneWatch.attribute)) is not None:
            watch.is_settled = True
        if self.removed or kwargs.get("labels") is None or not torch.is_grad_enabled():
            return call(*args, **kwargs)
        head, who = model.get_output_embeddings(), f"{type(model).__name__}: chunk_loss"
        if cause := heads.obstacle(head) if _has_usual_loss(model) else _OWN_LOSS:
            cross_entropy.warn_of_whole_logits(head, who, cause)
            return call(*args, **kwargs)
        output = _run_deferring(model, deferring := _DeferringHead(head), functools.partial(call, *args, **kwargs))
        if not (deferring.was_called or torch.compiler.is_compiling()):
            forward.loss_layer(head)[0].stack.notices.warn("own-head", f"{type(model).__name__}: {_OWN_HEAD}")
        return output


class ChunkedIfNeeded(forward.Attachment):
    attribute = "_ckpt_chunked_if_needed"

    @compiler.only_inlined
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        model: Any = self.owner()
        call = self.next_forward(model)
        if self.layer is None or compiler.is_at_work():
            return call(*args, **kwargs)
        head, controller = model.get_output_embeddings(), self.layer.stack.controller
        has_loss = kwargs.get("labels") is not None and torch.is_grad_enabled() and _has_usual_loss(model)
        if not has_loss or is_chunked(model) or not hasattr(head, "out_features") or heads.obstacle(head):
            return call(*args, **kwargs)
        deferring = _DeferringHead(head, lambda hidden: controller.choose_loss(head, hidden, True) is Loss.CHUNKED)
        return _run_deferring(model, deferring, functools.partial(call, *args, **kwargs))


def _run_deferring(model: Any, deferring: _DeferringHead, call: Callable[[], Any]) -> Any:
    head = deferring.head
    owner, name = next((m, name) for m in model.modules() for name, child in m.named_children() if child is head)
    loss_function = functools.partial(_loss, f"{type(model).__name__}: chunk_loss", deferring, model.loss_function)

    def run() -> Any:
        with heads.shadowed([(owner, name, deferring), (model, _LOSS_FUNCTION, loss_function)]):
            try:
                output = call()
                return output if deferring.has_declined else _without_deferred(output)
            finally:
                deferring.leave_mode()

    return run() if torch.compiler.is_compiling() else guarded(run)


def _loss(
    who: str,
    deferring: _DeferringHead,
    usual: Callable[..., Tensor],
    /,
    logits: Any,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **kwargs: Any,
) -> Tensor:
    """Transformers' `ForCausalLMLoss`, for deferred logits."""
    deferring.leave_mode()
    head = deferring.head
    if not is_deferred(logits):
        if not deferring.has_declined:
            cross_entropy.warn_of_whole_logits(head, who, cross_entropy.why_whole())
        return usual(computed(logits), labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs)
    targets = F.pad(labels, (0, 1), value=ignore_index)[..., 1:] if shift_labels is None else shift_labels
    total = cross_entropy.summed_loss(head, logits, targets, ignore_index)
    count = (targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
    return total / (count.to(total.device) if isinstance(count, Tensor) else count)


class _DeferringHead:
    def __init__(self, head: nn.Module, is_needed: Callable[[Tensor], bool] | None = None) -> None:
        self.head, self.is_needed = head, is_needed
        self.in_mode = self.was_called = self.has_declined = False

    def __call__(self, hidden: Tensor) -> Tensor:
        self.was_called = True
        if self.is_needed is not None and not self.is_needed(hidden):
            self.has_declined = True
            return self.head(hidden)  # type: ignore[no-any-return]
        logits = heads.deferred_logits(self.head, hidden)
        if not torch.compiler.is_compiling() and torch_modes.count_function_modes() and not self.in_mode:
            torch_modes.push_function_mode(LogitsFirst())  # until the loss; around the layers it would slow the engine
            self.in_mode = True
        return logits

    def leave_mode(self) -> None:
        if self.in_mode:
            torch_modes.pop_function_mode()
            self.in_mode = False

    def __getattr__(self, name: str) -> Any:
        return getattr(self.head, name)


def _without_deferred(output: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(None if is_deferred(item) else computed(item) for item in output)
    return type(output)(**{key: computed(item) for key, item in output.items() if not is_deferred(item)})
