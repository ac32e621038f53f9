"""Beginning and ending the small loss for one head, step after step."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor

from ckpt.engine.small_loss.program import Chunks, chunk_rows
from ckpt.engine.small_loss.tensors import Watch

_MOST_COMPILATIONS = 3  # a teacher that is compiled takes two, for static and for dynamic shapes


class Watcher:
    def __init__(self) -> None:
        self.why_not = ""  # once the loss has turned out to be one that must be left alone
        self._compilations = 0  # in a row, each of which began while logits were watched

    def watch(self, logits: Tensor, chunks: Any = Chunks) -> None:
        """Until the loss, or their gradient. `chunks` makes a `Chunks` of a number of rows."""
        node, rows = logits.grad_fn, chunk_rows(logits.numel() // logits.shape[-1])
        if not self.why_not:
            watch = Watch(logits, chunks(rows))
            if node is not None:
                node.register_prehook(functools.partial(self._end, watch))

    def _end(self, watch: Watch, gradients: Any) -> None:
        watch.end()
        self._compilations = self._compilations + 1 if watch.met_compiler else 0
        if self._compilations >= _MOST_COMPILATIONS:  # it would be compiled anew for each step's watched logits
            self.why_not = "the loss is compiled"
        elif torch.is_grad_enabled():
            self.why_not = "the program takes a second derivative"
