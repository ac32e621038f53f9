"""Counting a step's tokens and noticing an evaluation, by what the embeddings are given."""

from __future__ import annotations

import collections
import functools
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ckpt.compat import torch_autograd


class Tokens:
    def __init__(self, on_card: Callable[[Callable[[], None]], None]) -> None:
        """`on_card` calls a function now, or else at each replay of the CUDA graph that is being captured."""
        self.has_evaluated = False
        self._batches: dict[nn.Embedding, list[torch.Size]] = collections.defaultdict(list)  # in this step
        self._trained: weakref.WeakSet[nn.Embedding] = weakref.WeakSet()  # a teacher in eval mode is no evaluation
        forward = nn.Embedding.forward

        @functools.wraps(forward)
        def counting(module: nn.Embedding, input: torch.Tensor) -> Any:
            embedded = forward(module, input)
            if not torch.compiler.is_compiling() and torch_autograd.current_backward() < 0:
                if torch.is_grad_enabled():
                    on_card(functools.partial(self._count, module, input.shape))
                elif not module.training and module in self._trained:
                    self.has_evaluated = True
            return embedded

        nn.Embedding.forward = counting  # type: ignore[method-assign, assignment]

    def _count(self, module: nn.Embedding, shape: torch.Size) -> None:
        self._batches[module].append(shape)
        self._trained.add(module)

    def take_step(self) -> dict[str, Any]:
        """The tokens' table is usually the largest. With few characters that of the positions is, but gets one row."""
        by_size = [self._batches[each] for each in sorted(self._batches, key=lambda each: -each.num_embeddings)]
        length = by_size[0][0][-1:] if by_size else None
        alike = [found for found in by_size[1:] if found[0][-1:] == length and found[0][-2:-1] != length]  # no pairs
        shapes = max([*by_size[:1], *alike], key=lambda found: found[0].numel(), default=[])
        self._batches.clear()
        return {"tokens": sum(shape.numel() for shape in shapes), "lengths": sorted({s[-1] for s in shapes if s})}
