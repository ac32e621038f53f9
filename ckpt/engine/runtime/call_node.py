"""A torch function call, or one operator, as a node: it is recomputed by calling it again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckpt.compat import internals
from ckpt.engine.graph import storage
from ckpt.engine.graph.arguments import Template
from ckpt.engine.graph.values import ARGUMENTS, SAVES, Content, Node, Value
from ckpt.engine.runtime.randomness import Draw
from ckpt.engine.runtime.settings import Settings


class Read(NamedTuple):
    """A tensor argument. Its source is a value, or only a device if the call does not look at its content."""

    source: Value | torch.device
    layout: storage.Layout
    requires_grad: bool


class StopRecompute(Exception):
    """Raised at the last saved tensor that is needed. Autograd saves an operator's inputs before its kernel runs."""


class CallNode(Node):
    draw: Draw | None = None
    written: Sequence[int] = ()  # among `reads`
    # Whether autograd must see the call again as it saw it first: to hand over what the call saves, or because the call
    # chooses its kernels by what needs a gradient, as `matmul` and attention do.
    with_autograd = False
    grad_mode = False
    stop_after: int | None = None  # this many saves

    def __init__(
        self, layer: str, function: Callable[..., Any], arguments: Template, reads: list[Read], settings: Settings
    ) -> None:
        super().__init__(layer, [source for source, _, _ in reads if type(source) is Value])
        self.function, self.arguments, self.reads, self.settings = function, arguments, reads, settings

    def run(self, contents: Mapping[Value, Content]) -> Mapping[int, Tensor]:
        tensors = []
        for source, layout, _ in self.reads:
            if type(source) is Value:
                tensor, found = contents[source]
                tensors.append(tensor if found == layout else storage.view_of(tensor, layout))
            else:
                tensors.append(storage.empty_with(layout, source))
        moved = self.settings.apply()
        try:
            products = self._run_with_autograd(tensors) if self.with_autograd else results_of(self._call(tensors))
        finally:
            if moved:
                Settings.revert(moved)
        for index in self.written:
            products[ARGUMENTS + index] = tensors[index]
        return {position: t.detach() if t.requires_grad else t for position, t in products.items()}

    def _call(self, tensors: list[Tensor]) -> Any:
        args, kwargs = self.arguments.filled(tensors)
        if self.draw is None:
            return self.function(*args, **kwargs)
        return self.draw.again(self.function, args, kwargs, f"{self.layer}: {self.label}")

    def _run_with_autograd(self, tensors: list[Tensor]) -> dict[int, Tensor]:
        def call() -> Any:
            for index, (_, _, requires_grad) in enumerate(self.reads):
                if requires_grad:
                    tensors[index] = requiring_grad(tensors[index], writable=index in self.written)
            return self._call(tensors)

        return run_with_autograd(call, self.grad_mode, self.stop_after)


def run_with_autograd(
    call: Callable[[], Any], grad_mode: bool, stop_after: int | None = None, saves: list[Any] | None = None
) -> dict[int, Tensor]:
    """The results of a call and what it saved, by position. The autograd graph that it builds holds none of them."""
    saves = [] if saves is None else saves
    grad_before, cache_before = torch.is_grad_enabled(), torch.is_autocast_cache_enabled()
    internals.push_saved_hooks(saves.append if stop_after is None else functools.partial(_save, saves, stop_after), _no)
    internals.set_grad_mode(grad_mode)
    if internals.autocast_state():  # or casts made here would live until the next autocast block ends
        torch.set_autocast_cache_enabled(False)
    try:
        try:
            products = results_of(call())
        except StopRecompute:
            products = {}
        products.update(enumerate(saves, SAVES))
        return products
    finally:
        saves.clear()  # a saved result holds its node, which holds the hook and so this list
        torch.set_autocast_cache_enabled(cache_before)
        internals.set_grad_mode(grad_before)
        internals.pop_saved_hooks()


def _save(saves: list[Tensor], stop_after: int, tensor: Tensor) -> None:
    saves.append(tensor)
    if len(saves) == stop_after:
        raise StopRecompute


def _no(packed: None) -> Tensor:
    raise RuntimeError("A call that is being recomputed cannot run a backward of its own.")


def results_of(result: Any) -> dict[int, Tensor]:
    """An item of a tuple has its own position, as autograd numbers a Function's outputs."""
    if isinstance(result, Tensor):
        return {0: result}
    items = result if isinstance(result, tuple | list) else ()
    return {position: item for position, item in enumerate(items) if isinstance(item, Tensor)}


def requiring_grad(tensor: Tensor, writable: bool = False) -> Tensor:
    if writable:
        with torch.enable_grad():
            return _NotALeaf.apply(tensor.detach(), torch.empty(0, requires_grad=True))  # type: ignore[no-any-return,no-untyped-call]
    return tensor.detach().requires_grad_()


class _NotALeaf(torch.autograd.Function):
    """Autograd refuses an in-place write to a leaf, and a clone would change the tensor's layout."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, anchor: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        return tensor
