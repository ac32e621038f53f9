"""A torch function call, or one operator, as a node: it is recomputed by calling it again."""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ckpt.compat import torch_autograd
from ckpt.engine.graph import storage
from ckpt.engine.graph.arguments import fill
from ckpt.engine.graph.values import ARGUMENTS, SAVES, Traits
from ckpt.engine.runtime.node import TapeNode
from ckpt.engine.runtime.randomness import Draw
from ckpt.engine.runtime.settings import Settings


class StopRecompute(Exception):
    """Raised at the last saved tensor that is needed. Autograd saves an operator's inputs before its kernel runs."""


@dataclass(kw_only=True, eq=False)
class Recipe(Traits):
    """How to repeat a call, or a part of it. All calls of one kind and outcome share it."""

    function: Callable[..., Any]
    names: Sequence[str] = ()  # of the keyword arguments
    tensors_first: bool = True  # of the arguments; otherwise some lie among the others, or inside lists
    takes_a_list: bool = False  # its tensors came in one, and `function` puts them in one again
    written: Sequence[int] = ()  # these and the next two are among the tensors
    blank: Sequence[int] = ()  # their content is not read, so they are no inputs of the node
    requiring_grad: Sequence[int] = ()  # for a call that chooses its kernels by that, as `matmul` and attention do
    grad_mode: bool = False  # for such a call, and for one that has to hand over what it saves
    stop_after: int | None = None  # this many saves
    is_matrix: Sequence[bool] = ()  # for each of the tensors
    labels: frozenset[str] = frozenset()  # of the operators that make its products
    always_named: bool = False  # its products may be saved even if the partitioner has never met them

    def needs_only_inputs(self) -> bool:
        return self.tensors_first and not (self.written or self.blank or self.grad_mode or self.verdict)


class CallNode(TapeNode):
    """`capture/calls.py` sets its attributes directly, as a constructor would add a tenth to the cost of a call."""

    traits: Recipe
    # With `tensors_first`, the arguments after the tensors. Otherwise all of them, with `TENSOR` for each tensor.
    args: Sequence[Any] = ()
    kwargs: Mapping[str, Any] | None = None
    blanks: Sequence[tuple[int, storage.Layout, torch.device]] = ()
    draw: Draw | None = None
    kernel_settings: Settings | None = None

    def result(self, tensors: Sequence[Tensor]) -> Tensor:
        """`run`, for a recipe that `is_simple`."""
        if self.views:
            tensors = self._viewed([*tensors])
        if self.kernel_settings is None:
            if self.kwargs is None:
                return self.traits.function(*tensors, *self.args)  # type: ignore[no-any-return]
            return self.traits.function(*tensors, *self.args, **self.kwargs)  # type: ignore[no-any-return]
        tensors = [*tensors]
        for index in self.traits.requiring_grad:
            tensors[index] = tensors[index].detach().requires_grad_()
        moved = self.kernel_settings.apply()
        try:
            return self.traits.function(*tensors, *self.args, **self.kwargs or {})  # type: ignore[no-any-return]
        finally:
            if moved:
                Settings.revert(moved)

    def _viewed(self, tensors: list[Tensor]) -> list[Tensor]:
        for index, layout in (self.views or {}).items():
            tensors[index] = storage.view_of(tensors[index], layout)
        return tensors

    def run(self, tensors: list[Tensor], layer: str) -> Mapping[int, Tensor]:
        recipe = self.traits
        if recipe.is_simple:
            return {0: self.result(tensors)}
        tensors = self._viewed(tensors)
        for index, layout, device in self.blanks:
            tensors.insert(index, storage.empty_with(layout, device))
        for index in recipe.requiring_grad:
            tensors[index] = requiring_grad(tensors[index], index in recipe.written)
        moved = self.kernel_settings and self.kernel_settings.apply()
        try:
            if recipe.grad_mode:
                products = run_with_autograd(functools.partial(self._call, tensors, layer), recipe.stop_after)
            else:
                products = results_of(self._call(tensors, layer))
        finally:
            if moved:
                Settings.revert(moved)
        for index in recipe.written:
            products[ARGUMENTS + index] = tensors[index]
        return {position: tensor.detach() if tensor.requires_grad else tensor for position, tensor in products.items()}

    def _call(self, tensors: list[Tensor], layer: str) -> Any:
        recipe = self.traits
        if recipe.tensors_first:
            args, kwargs = [*tensors, *self.args], self.kwargs or {}
        else:
            args = fill(self.args, iter(tensors))
            kwargs = {name: args.pop() for name in reversed(recipe.names)}
        if self.draw is None:
            return recipe.function(*args, **kwargs)
        return self.draw.again(recipe.function, args, kwargs, f"{layer}: {recipe.label}")


def run_with_autograd(
    call: Callable[[], Any], stop_after: int | None = None, saves: list[Any] | None = None
) -> dict[int, Tensor]:
    """The results of a call and what it saved, by position. The autograd graph that it builds holds none of them."""
    saves = [] if saves is None else saves
    before = torch.is_grad_enabled()
    torch_autograd.push_saved_hooks(
        saves.append if stop_after is None else functools.partial(_save, saves, stop_after), _no
    )
    torch_autograd.set_grad_mode(True)
    try:
        try:
            products = results_of(call())
        except StopRecompute:
            products = {}
        products.update(enumerate(saves, SAVES))
        return products
    finally:
        saves.clear()  # a saved result holds its node, which holds the hook and so this list
        torch_autograd.set_grad_mode(before)
        torch_autograd.pop_saved_hooks()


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
            return _NotALeaf.apply(tensor.detach(), torch.empty(0, requires_grad=True))  # type: ignore[no-any-return]
    return tensor.detach().requires_grad_()


class _NotALeaf(torch.autograd.Function):
    """Autograd refuses an in-place write to a leaf, and a clone would change the tensor's layout."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, anchor: Tensor) -> Tensor:
        ctx.mark_dirty(tensor)
        return tensor
