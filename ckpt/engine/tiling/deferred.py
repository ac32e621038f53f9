"""Tensors that are not computed yet, and the autograd node of those that then are.

NOTE [Becoming real]
A deferred tensor has a shape and no memory. When its content is needed, the same Python object is given the real
tensor's insides, so whatever holds it, such as a cache or a hook's list, holds an ordinary tensor from then on.

A custom Function takes its arguments' autograd nodes before any mode hears of it, and TorchScript tells none. So each
deferred tensor has a node of its own from the start, which finds its gradients by tiles too. It mostly goes unused.
"""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckpt.compat import thread_state, torch_autograd, torch_modes, torch_tensors
from ckpt.engine.graph import storage
from ckpt.engine.graph.op_info import written_by
from ckpt.engine.runtime import variables
from ckpt.engine.tiling.gradients import refuse_node_hook
from ckpt.engine.tiling.program import Context, Program, Shortcut
from ckpt.engine.tiling.terms import Term
from ckpt.errors import RecomputeError


class Source(NamedTuple):
    tensor: Tensor
    version: int


class Formula:
    """How to compute a deferred tensor."""

    def __init__(self, context: Context, term: Term, sources: Mapping[Term, Source]) -> None:
        self.context, self.layer, self.term, self.sources = context, context.layer, term, sources
        self.content: Tensor | None = None  # once code that asks no mode has read it


class Deferred(Tensor):
    """Only the tiler's function mode answers for it. Anything else that reaches its operators gets it computed."""

    formula: Formula
    __torch_function__ = torch_tensors.NO_TORCH_FUNCTION

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        for target in storage.tensors_in(written_by(op, args, kwargs)):
            if isinstance(target, Deferred) and target.formula.sources:
                raise RecomputeError(
                    f"{target.formula.layer}: TorchScript or an extension wrote to a tensor that +tile had not "
                    "computed yet. Call tensor.data_ptr() first, which computes it, or drop +tile."
                )
        with torch_modes.no_torch_function():
            args, kwargs = torch_tensors.tree_map_only(Deferred, _content, (args, kwargs))
            return op(*args, **kwargs)


def _content(tensor: Deferred) -> Tensor:
    formula = tensor.formula
    if formula.content is None:
        term = formula.term
        program = Program([term], list(formula.sources), formula.context)
        (dense,) = program.forward(unchanged(formula.layer, formula.sources))
        formula.content = dense
        if dense.stride() != term.form.stride and 0 not in term.form.stride:  # views of it go by the strides it claims
            formula.content = dense.new_empty_strided(term.form.shape, term.form.stride).copy_(dense)
    return formula.content


def stand_in(formula: Formula) -> Deferred:
    form = formula.term.form
    tensor = torch_tensors.make_wrapper(Deferred, form.shape, form.stride, form.dtype, form.device)
    tensor.formula = formula
    return tensor


def exchange(one: Tensor, other: Tensor) -> None:
    """Each object becomes what the other was. Attributes that the program has put on them stay where they are."""
    formulas = [vars(tensor).pop("formula") if type(tensor) is Deferred else None for tensor in (one, other)]
    torch_tensors.swap_tensors(one, other)
    for tensor, formula in zip((other, one), formulas, strict=True):
        if formula is not None:
            vars(tensor)["formula"] = formula


def become(deferred: Deferred, real: Tensor) -> None:
    """Nothing else may hold `real`. TorchScript may have saved the stand-in's insides, which lead to the content."""
    formula = deferred.formula
    exchange(deferred, real)
    formula.content, formula.sources = deferred.detach(), {}


def unchanged(layer: str, sources: Mapping[Term, Source]) -> list[Tensor]:
    for term, (tensor, version) in sources.items():
        if torch_tensors.version_of(tensor) != version or tensor.shape != term.form.shape:
            raise RecomputeError(
                f"{layer}: a tensor of shape {list(term.form.shape)} was modified in place after a tiled call read it. "
                "Make the change on a clone, or after the backward."
            )
    return [source.tensor for source in sources.values()]


class Tiled(torch.autograd.Function):
    """It keeps only its sources. With `compute` it runs the tiles, and otherwise it returns deferred tensors."""

    @staticmethod
    def forward(ctx: Any, formulas: Sequence[Formula], program: Program | None, *tensors: Tensor) -> Any:
        first = formulas[0]
        terms = [formula.term for formula in formulas]
        sources = dict(zip(program.sources if program else first.sources, tensors, strict=True))
        needed = {term: tensor for term, tensor in sources.items() if program is None or term in program.needed}
        # Saving a weight costs as much as all else here, and autograd refuses a tensor from inference mode.
        held = (
            item for item in needed.items() if (not program and storage.is_parameter(item[1])) or item[1].is_inference()
        )
        ctx.held = {term: Source(tensor, torch_tensors.version_of(tensor)) for term, tensor in held}
        ctx.saved_terms = [term for term in needed if term not in ctx.held]
        ctx.save_for_backward(*map(needed.get, ctx.saved_terms))
        ctx.layer, ctx.program, ctx.parts = first.layer, program, (terms, list(sources), first.context)
        ctx.shortcut = Shortcut(terms, list(sources), is_computed=program is not None)
        first.context.shortcuts.add(ctx.shortcut)
        ctx.register_hook = functools.partial(refuse_node_hook, first.context.who)
        ctx.set_materialize_grads(False)
        results = program.forward(tensors) if program else [*map(stand_in, formulas)]
        torch_tensors.set_versions(
            results if program else (), [0] * len(results) if program else ()
        )  # the tiles' writes
        ctx.mark_non_differentiable(*(t for t, term in zip(results, terms, strict=True) if not term.form.requires_grad))
        return tuple(results)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> Any:
        may_overwrite = torch_autograd.is_only_holder(gradients)
        if all(gradient is None for gradient in gradients):
            return (None,) * len(ctx.needs_input_grad)
        program = ctx.program or Program(*ctx.parts)
        known = dict(zip(ctx.saved_terms, ctx.saved_tensors, strict=True))
        known.update(zip(ctx.held, unchanged(ctx.layer, ctx.held), strict=True))
        tensors = [*map(known.get, program.sources)]
        wanted = ctx.needs_input_grad[2:]
        run = functools.partial(thread_state.guarded, program.backward, tensors, wanted, gradients, may_overwrite)
        return None, None, *variables.run_with(ctx.parts[2].variables, run)


class OwnNode(torch.autograd.Function):
    """For one of several results of `Tiled`, so that a pre-hook on its `grad_fn` is handed its gradient alone."""

    @staticmethod
    def forward(ctx: Any, tensor: Tensor, context: Context) -> Tensor:
        ctx.register_hook = functools.partial(refuse_node_hook, context.who)
        ctx.set_materialize_grads(False)
        return tensor.detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> Any:
        return gradient, None
