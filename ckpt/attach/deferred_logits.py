"""Logits that are not computed yet, and their cross-entropy, a chunk of tokens at a time."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ckpt.compat import internals

_CHUNKS = 8  # at least
_CHUNK_ELEMENTS = 2**26  # at most; in float32, 256 MiB

Step = Callable[[Tensor], Tensor]


def _with_number(function: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def method(self: DeferredLogits, other: Any) -> Any:
        if isinstance(other, int | float):
            return self.then(lambda logits: function(logits, other))
        return function(self.whole(), other)

    return method


class DeferredLogits:
    """Stands for a head's output while a model scales or caps it. Any other use computes all of it."""

    def __init__(self, head: nn.Module, hidden: Tensor, steps: tuple[Step, ...] = ()) -> None:
        self.head, self.hidden, self.steps = head, hidden, steps

    __mul__ = __rmul__ = _with_number(operator.mul)
    __truediv__ = _with_number(operator.truediv)
    __add__ = __radd__ = _with_number(operator.add)
    __sub__ = _with_number(operator.sub)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tanh and not kwargs:
            return args[0].tanh()
        return func(*map(_computed, args), **{key: _computed(item) for key, item in (kwargs or {}).items()})

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return self.hidden.device if name == "device" else getattr(self.whole(), name)

    def __getitem__(self, index: Any) -> Tensor:
        return self.whole()[index]

    def then(self, step: Step) -> DeferredLogits:
        return DeferredLogits(self.head, self.hidden, (*self.steps, step))

    def tanh(self) -> DeferredLogits:
        return self.then(torch.tanh)

    def float(self) -> DeferredLogits:
        return self.then(Tensor.float)

    def contiguous(self) -> DeferredLogits:
        return self

    def whole(self) -> Tensor:
        return self._of(self.hidden)

    def summed_loss(self, targets: Tensor, vocabulary: int, ignore_index: int) -> Tensor:
        hidden = self.hidden.flatten(0, -2)
        rows = max(min(-(-len(hidden) // _CHUNKS), _CHUNK_ELEMENTS // vocabulary), 1)
        if self._suits_torchs_kernel():
            options = nn.LinearCrossEntropyOptions(batch_chunk_size=rows)
            weight, bias = self.head.weight, self.head.bias
            assert isinstance(weight, Tensor) and (bias is None or isinstance(bias, Tensor))
            return F.linear_cross_entropy(
                hidden, weight, targets, linear_bias=bias, reduction="sum", ignore_index=ignore_index, options=options
            )

        def loss_of(part: Tensor, wanted: Tensor) -> Tensor:
            logits = self._of(part).float()
            return F.cross_entropy(logits, wanted.to(logits.device), ignore_index=ignore_index, reduction="sum")

        chunks = zip(hidden.split(rows), targets.split(rows), strict=True)
        draws = type(self.head) is not nn.Linear  # an adapter may have dropout
        losses = [checkpoint(loss_of, *chunk, use_reentrant=False, preserve_rng_state=draws) for chunk in chunks]
        return torch.stack(losses).sum()

    def _of(self, hidden: Tensor) -> Tensor:
        logits: Tensor = self.head(hidden)
        for step in self.steps:
            logits = step(logits)
        return logits

    def _suits_torchs_kernel(self) -> bool:
        """It needs no second matmul, but knows only a bare linear. In 16 bits its memory differs by device."""
        head, hidden = self.head, self.hidden
        return (
            not torch.compiler.is_compiling()  # compiled, it warns and copies the weight's gradient
            and hasattr(nn, "LinearCrossEntropyOptions")
            and type(head) is nn.Linear
            and internals.is_called_bare(head)
            and all(step is Tensor.float for step in self.steps)
            and hidden.dtype is head.weight.dtype is torch.float32
            and internals.holds_own_data(type(hidden))
            and internals.holds_own_data(type(head.weight))
            and not torch.is_autocast_enabled(hidden.device.type)
        )


def _computed(item: Any) -> Any:
    if isinstance(item, list | tuple):
        return type(item)(map(_computed, item))
    return item.whole() if isinstance(item, DeferredLogits) else item
