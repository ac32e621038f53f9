"""The deferred tensors of one call of a layer: making them, and computing them when their content is needed."""

from __future__ import annotations

import contextlib
import math
import weakref
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any

import torch
from torch import Tensor

from ckpt.compat import torch_autograd, torch_modes, torch_tensors
from ckpt.engine.runtime.outer_modes import OwnMode, Unwatched
from ckpt.engine.tiling import deferred
from ckpt.engine.tiling.deferred import Deferred, Formula, OwnNode, Source, Tiled
from ckpt.engine.tiling.program import Context, Program
from ckpt.engine.tiling.recording import Unrecorded
from ckpt.engine.tiling.samples import Operand
from ckpt.engine.tiling.terms import Axis, Form, Step, Term, terms_behind


class Pending:
    """`narrow` is the number of elements in the layer's input."""

    def __init__(self, context: Context, narrow: int, recording: Unrecorded) -> None:
        self.context, self.narrow, self.recording = context, narrow, recording
        self.hooks = torch_autograd.outer_saved_hooks()  # at the layer's start
        self.alive: weakref.WeakValueDictionary[Term, Deferred] = weakref.WeakValueDictionary()
        self.computed: weakref.WeakValueDictionary[Term, Tensor] = weakref.WeakValueDictionary()
        self.tiles = 0  # the most that any program has run in
        self.saved = self.widest = 0  # with no tiles: all that the calls would save, and their largest result
        self.work = 0  # the most that one program's backward takes
        self._sources: dict[Any, tuple[weakref.ref[Tensor], Term]] = {}

    def term_of(self, operand: Operand, sources: dict[Term, Source]) -> Term:
        """Adds what the operand is made from to `sources`."""
        tensor = operand.tensor
        if type(tensor) is Deferred:
            sources.update(tensor.formula.sources)
            return tensor.formula.term
        version = torch_tensors.version_of(tensor)
        known = self._sources.get(key := (id(tensor), version, operand.form, operand.axis))
        if known is None or known[0]() is not tensor:
            known = self._sources[key] = weakref.ref(tensor), Term(operand.form, operand.axis)
        sources[known[1]] = Source(tensor, version)
        return known[1]

    def add(self, step: Step, results: Sequence[tuple[Form, Axis]], sources: dict[Term, Source]) -> Sequence[Deferred]:
        terms = [Term(form, axis, step, position) for position, (form, axis) in enumerate(results)]
        made = [self._stand_in(Formula(self.context, term, sources)) for term in terms]
        self.alive.update(zip(terms, made, strict=True))
        return made

    def _stand_in(self, formula: Formula) -> Deferred:
        if not formula.term.form.requires_grad:
            return deferred.stand_in(formula)
        with self._computing():
            tensors = [source.tensor for source in formula.sources.values()]
            (made,) = Tiled.apply([formula], None, *_with_gradients_only(tensors, formula.sources, [formula.term]))
        return made  # type: ignore[no-any-return]

    def still_held(self) -> list[tuple[Term, Deferred]]:
        """By the layer's own code, so that a rerun finds the same ones."""
        if self.alive:
            with self._unseen():
                self.recording.catch_up()
        return list(self.alive.items())

    def passed_over(self) -> list[Tensor]:
        """Among the tensors that were deferred and are computed. See NOTE [Passed over]."""
        terms = {term for shortcut in self.context.shortcuts for term in shortcut.passes_over()}
        return [tensor for term, tensor in self.computed.items() if term in terms and term.form.requires_grad]

    def replace(self, tensor: Deferred, result: Deferred) -> None:
        """For a call that wrote to `tensor`."""
        del self.alive[tensor.formula.term]
        deferred.exchange(tensor, result)
        self.alive[tensor.formula.term] = tensor

    def has_views(self, tensor: Deferred) -> bool:
        """Whether another tensor that the program holds shows the same memory."""
        base = tensor.formula.term.base
        return any(term.base is base and other is not tensor for term, other in self.still_held())

    def before_write(self, tensors: Iterable[Tensor]) -> None:
        written = {tensor.untyped_storage() for tensor in tensors}
        self.compute(
            [
                tensor
                for _, tensor in self.still_held()
                if any(source.tensor.untyped_storage() in written for source in tensor.formula.sources.values())
            ]
        )
        with Unwatched():
            self.recording.before_write(written)

    def compute(self, tensors: Iterable[Tensor], apart: bool = False) -> None:
        """Each becomes real, with all its views. With `apart`, a view gets memory of its own and leaves its base.

        One that is made from another is computed after it and from it, so that its gradient passes through it.
        """
        wanted = [tensor for tensor in tensors if type(tensor) is Deferred]
        while wanted := [tensor for tensor in wanted if type(tensor) is Deferred]:
            formulas = {t.formula.term if apart else t.formula.term.base: t.formula for t in wanted}
            formulas = self._with_neighbours(formulas, {tensor.formula.term.base for tensor in wanted})
            behind = {term: terms_behind([term], formula.sources) for term, formula in formulas.items()}
            ready = [
                term for term in formulas if not any(other in behind[term] for other in formulas if other is not term)
            ]
            self._run({term: formulas[term] for term in ready if _same_tiles(term.axis, ready[0].axis)})

    def _with_neighbours(self, formulas: dict[Term, Formula], bases: set[Term]) -> dict[Term, Formula]:
        """Adds the tensors that the program still holds and that would take one of the same matmuls again.

        A wider one that lies on the way, such as an MLP's inner activation, is most likely not used again, and is left.
        A residual stream on the way is added, since many layers return it, and so it must not be passed over.
        """
        real = {term for formula in formulas.values() for term in formula.sources}
        on_the_way = terms_behind(formulas, real).keys() - real
        steps = {term.step for term in on_the_way}
        narrow = max(self.narrow, *(math.prod(term.form.shape) for term in formulas))
        for term, tensor in self.still_held():
            is_left = term.base in bases or (term.base in on_the_way and math.prod(term.base.form.shape) > narrow)
            if not is_left and (not steps.isdisjoint(term.matmuls) or (term.base in on_the_way and term.is_sum)):
                formulas.setdefault(term.base, tensor.formula)
        return formulas

    def _run(self, formulas: dict[Term, Formula]) -> None:
        sources = {term: source for formula in formulas.values() for term, source in formula.sources.items()}
        terms = sorted(formulas, key=lambda term: (term.step and term.step.order, term.position))
        program = Program(terms, list(sources), self.context)
        self.saved, self.widest = self.saved + program.saved, max(self.widest, program.widest)
        self.work = max(self.work, program.work)
        self.tiles = max(self.tiles, program.tiles if program.is_worth_tiling else 0)
        with torch_modes.no_torch_function():
            tensors = deferred.unchanged(self.context.layer, sources)
        with self._computing():
            described = [Formula(self.context, term, sources) for term in terms]
            real = dict(
                zip(terms, Tiled.apply(described, program, *_with_gradients_only(tensors, sources, terms)), strict=True)
            )
            for term in [term for term in terms if term.form.requires_grad] if len(terms) > 1 else ():
                real[term] = OwnNode.apply(real[term], self.context)
        with self._unseen(), Unwatched():
            for term in terms:
                if (tensor := self.alive.pop(term, None)) is not None:
                    deferred.become(tensor, real[term])
                    real[term] = tensor
            with torch_modes.no_torch_function():
                self.recording.add_node(program, tensors, list(real.values()))
            views: dict[Step, list[Tensor]] = {}
            for term, tensor in list(self.alive.items()):
                if term.base in real:
                    deferred.become(tensor, self._view(term, real, views))
                    real[term] = self.alive.pop(term)
            self.computed.update(real)
            moved = self._start_from(real)
        for tensor in moved:  # its node would pass over the new sources
            deferred.exchange(tensor, self._stand_in(tensor.formula))

    def _start_from(self, real: dict[Term, Tensor]) -> list[Deferred]:
        """What is still deferred is made from these from now on. Returns the tensors that this concerns."""
        new = {term: Source(tensor, torch_tensors.version_of(tensor)) for term, tensor in real.items()}
        for term, (tensor, version) in new.items():
            self._sources[id(tensor), version, Form.of(tensor), term.axis] = weakref.ref(tensor), term
        moved = []
        for term, deferred_tensor in self.alive.items():
            formula = deferred_tensor.formula
            known = {**formula.sources, **new}
            formula.sources = {source: known[source] for source in terms_behind([term], known) if source in known}
            moved += [] if new.keys().isdisjoint(formula.sources) else [deferred_tensor]
        return moved

    def _view(self, term: Term, real: dict[Term, Tensor], views: dict[Step, list[Tensor]]) -> Tensor:
        if term in real:
            return real[term]
        assert term.step is not None
        if term.step not in views:
            base = self._view(term.step.operands[0], real, views)
            with torch.set_grad_enabled(term.step.grad_mode):
                views[term.step] = list(term.step.run([base]))
        return views[term.step][term.position]

    @contextlib.contextmanager
    def _computing(self) -> Iterator[None]:
        """As at the layer's start, even inside a custom Function, `no_grad`, or another checkpoint."""
        hooks = torch.autograd.graph.saved_tensors_hooks(*self.hooks) if self.hooks else contextlib.nullcontext()
        with self._unseen(), self.recording.saving(), hooks:
            yield

    @contextlib.contextmanager
    def _unseen(self) -> Iterator[None]:
        """By the engine's modes. The user's go on watching."""
        with torch_modes.only_function_modes(), Unwatched() as modes, torch.inference_mode(False), torch.enable_grad():
            watchers = [mode for mode in modes if not isinstance(mode, OwnMode)]
            for mode in watchers:
                torch_modes.push_mode(mode)
            try:
                yield
            finally:
                for _ in watchers:
                    torch_modes.pop_mode()


def _with_gradients_only(tensors: Sequence[Tensor], sources: Collection[Term], results: Sequence[Term]) -> list[Tensor]:
    """Detaches the sources that no gradient reaches, such as a comparison's. Autograd would run their backward."""
    reached, stack = set(), list(results)
    while stack:
        if (term := stack.pop()).form.requires_grad and term not in reached:
            reached.add(term)
            stack += term.step.operands if term.step and term not in sources else ()
    pairs = zip(sources, tensors, strict=True)
    return [tensor.detach() if term.form.requires_grad and term not in reached else tensor for term, tensor in pairs]


def _same_tiles(one: Axis | None, other: Axis | None) -> bool:
    return one is not None and other is not None and (one.length, one.tiles) == (other.length, other.tiles)
