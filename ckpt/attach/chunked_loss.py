"""`ckpt.chunk_loss`: a Transformers causal LM's head and loss, without the logits of all tokens at once.

The model's own forward still runs, with its scaling, capping and auxiliary losses. For that call alone, its head
returns deferred logits and its loss function is one that takes them.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckpt.attach import forward
from ckpt.attach.deferred_logits import DeferredLogits
from ckpt.compat import internals
from ckpt.errors import PolicyError, RecomputeWarning

_Module = TypeVar("_Module", bound=nn.Module)
_CHUNKED = "_ckpt_chunked_loss"
_LOSS_FUNCTION = "_loss_function"  # where Transformers looks first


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
        forward.put_in_front(lm, _ChunkedForward(lm, None, vars(lm).get("forward")))
    return model


def is_chunked(module: nn.Module) -> bool:
    return _CHUNKED in vars(module)


def unchunk(module: nn.Module) -> None:
    if (chunked := forward.take_away(module, _CHUNKED)) is not None:
        chunked.removed = True  # type: ignore[attr-defined]


def _is_causal_lm(module: Any) -> bool:
    if not hasattr(type(module), "loss_function") or not isinstance(module.get_output_embeddings(), nn.Module):
        return False
    code = getattr(inspect.unwrap(type(module).forward), "__code__", None)
    calls_it = code is not None and "loss_function" in code.co_names
    return calls_it and getattr(module.loss_function, "__name__", "") == "ForCausalLMLoss"


class _ChunkedForward(forward.Attachment):
    attribute = _CHUNKED
    removed = warned = False

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        model: Any = self._owner()
        call = self.previous or functools.partial(type(model).forward, model)
        if self.removed or kwargs.get("labels") is None or not torch.is_grad_enabled():
            return call(*args, **kwargs)
        head = model.get_output_embeddings()
        owner, name = next((m, name) for m in model.modules() for name, child in m.named_children() if child is head)
        loss_function = functools.partial(self._loss, model.loss_function)
        with _shadowed(owner, name, _DeferringHead(head)), _shadowed(model, _LOSS_FUNCTION, loss_function):
            return _without_deferred(call(*args, **kwargs))

    def _loss(
        self,
        usual: Callable[..., Tensor],
        logits: DeferredLogits | Tensor,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Tensor:
        if not isinstance(logits, DeferredLogits):
            self._warn_once()
            return usual(logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs)
        targets = F.pad(labels, (0, 1), value=ignore_index)[..., 1:] if shift_labels is None else shift_labels
        targets = targets.flatten().to(logits.hidden.device)
        total = logits.summed_loss(targets, vocab_size, ignore_index)
        count = (targets != ignore_index).sum() if num_items_in_batch is None else num_items_in_batch
        return total / (count.to(total.device) if isinstance(count, Tensor) else count)

    def _warn_once(self) -> None:
        if torch.compiler.is_compiling():  # a change of `warned` would have the model compiled again
            _warn_of_whole_logits(type(self._owner()).__name__)
        elif not self.warned:
            self.warned = _warn_of_whole_logits(type(self._owner()).__name__)


@internals.at_compile_time
def _warn_of_whole_logits(model: str) -> bool:
    warnings.warn(
        f"{model}: chunk_loss saves nothing, as the model does more to its logits than scale or cap them, and so "
        "needs them whole. Use a smaller micro-batch.",
        RecomputeWarning,
        stacklevel=2,
    )
    return True


class _DeferringHead:
    def __init__(self, head: nn.Module) -> None:
        self.head = head

    def __call__(self, hidden: Tensor) -> DeferredLogits:
        return DeferredLogits(self.head, hidden)

    def __getattr__(self, name: str) -> Any:
        return getattr(self.head, name)


@contextlib.contextmanager
def _shadowed(module: nn.Module, name: str, value: Any) -> Iterator[None]:
    """An instance's own attribute is found before a submodule of that name, which stays where it is."""
    attributes = vars(module)
    before = attributes.get(name)
    attributes[name] = value
    try:
        yield
    finally:
        if before is None:
            del attributes[name]
        else:
            attributes[name] = before


def _without_deferred(output: Any) -> Any:
    if isinstance(output, tuple):
        return tuple(None if isinstance(item, DeferredLogits) else item for item in output)
    return type(output)(**{key: item for key, item in output.items() if not isinstance(item, DeferredLogits)})
