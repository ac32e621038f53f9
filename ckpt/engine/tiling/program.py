"""Running steps a tile at a time, forwards and backwards.

The backward makes each tile's forward again, with autograd, and runs that tile's backward at once. A matmul whose
result no backward reads, such as an MLP's last, still gets its autograd node but runs no kernel. So the FLOPs
are `full`'s.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple
from weakref import WeakSet

import torch
from torch import Tensor

from ckpt.compat import torch_autograd, torch_modes
from ckpt.engine.graph.op_info import OP_INFO, Kind
from ckpt.engine.runtime.outer_modes import QuietMode
from ckpt.engine.runtime.settings import Settings
from ckpt.engine.runtime.variables import Variables
from ckpt.engine.tiling.loops import Loops
from ckpt.engine.tiling.terms import Form, Step, Term, terms_behind
from ckpt.integrations import functions

_LEAST_STEPS = 3  # with no matmul, fewer leave next to nothing between them to save
_ROOM = 2  # what one tile may take at once, in units of the layer's input
_EFFICIENT = 4  # a tile this many times the smallest runs as quickly as a whole batch, so none is made larger


class Shortcut:
    """An autograd node takes gradients from some terms straight to its sources, past the terms between them."""

    def __init__(self, terms: Sequence[Term], sources: Sequence[Term], is_computed: bool) -> None:
        self.terms, self.sources, self.is_computed = terms, sources, is_computed

    def passes_over(self) -> set[Term]:
        """The node that a tensor had while it was deferred is not the one that it has now, so that passes it too."""
        behind = terms_behind(self.terms, sources := set(self.sources)).keys() - sources
        return behind.difference(self.terms) if self.is_computed else behind


class Context(NamedTuple):
    """Of one call of a layer."""

    layer: str
    input_bytes: int
    modes: Sequence[Any]  # the function modes around it, such as `torch.device`
    variables: Variables
    loops: Loops
    shortcuts: WeakSet[Shortcut]  # of the autograd nodes that are alive

    @property
    def room(self) -> int:
        """The bytes that one tile, or one piece of a dropout's mask, should take at once."""
        return _ROOM * self.input_bytes

    @property
    def who(self) -> str:
        return f"{self.layer}, under +tile"


class _Instruction(NamedTuple):
    step: Step
    reads: Sequence[int]
    frees: Sequence[int]
    makes: Sequence[tuple[int, int]]  # the positions of its results that are used, each with its place
    is_skipped: bool  # in the backward


class Program:
    """The steps from some real tensors, its *sources*, to its outputs."""

    def __init__(self, outputs: Sequence[Term], sources: Sequence[Term], context: Context) -> None:
        self.outputs, self.sources, self.modes, self.loops = outputs, sources, context.modes, context.loops
        real = set(sources)
        self.made = [term for term in terms_behind(outputs, real) if term not in real]
        self.steps = sorted({term.step for term in self.made if term.step}, key=lambda step: step.order)
        assert outputs[0].axis is not None
        self.axis = outputs[0].axis
        self.has_matmul = any(step.is_matmul for step in self.steps)
        self.is_custom = any(step.is_custom for step in self.steps)
        widest, saved = self.widest, self.saved = self._bytes_with_no_tiles()
        # Beside what is saved, a tile's backward holds about three of the widest tensor, or of each of its outputs.
        self._backward_bytes = saved + 3 * max(widest, sum(term.form.nbytes for term in outputs))
        # As one tile, even a single step's backward would hold several tensors of its size.
        is_long, is_wide = (
            sum(not step.is_view for step in self.steps) >= _LEAST_STEPS,
            widest > 2 * context.input_bytes,
        )
        self.is_worth_tiling = self.has_matmul or is_long or is_wide
        if self.is_worth_tiling:
            # A forward holds up to four of the widest: an MLP's gate, and the three results of a linear with LoRA.
            needs = 4 * widest, self._backward_bytes
            counts = (max(math.ceil(need / context.room), self.axis.tiles // _EFFICIENT, 2) for need in needs)
            self.forward_tiles, self.tiles = (min(count, self.axis.tiles) for count in counts)
            if trained := sum(term.form.nbytes for term in sources if term.axis is None and term.form.requires_grad):
                self.tiles = min(self.tiles, max(self._backward_bytes // trained, 2))  # each tile adds to all of these
        else:
            self.forward_tiles = self.tiles = 1

    @property
    def work(self) -> int:
        """The bytes that its backward takes for one tile and for the float32 sums."""
        trained = (term.form for term in self.sources if term.axis is None and term.form.requires_grad)
        return self._backward_bytes // self.tiles + sum(4 * math.prod(form.shape) for form in trained)

    def _bytes_with_no_tiles(self) -> tuple[int, int]:
        """Of the largest tensor that the steps make, and of all that they save."""
        saved = {step.operands[at].base for step in self.steps for at in step.needs.operands}
        saved.update(term for term in self.made if term.step and term.step.needs.results)
        return max(term.base.form.nbytes for term in self.made), sum(term.form.nbytes for term in saved if term.axis)

    @functools.cached_property
    def needed(self) -> set[Term | Step]:
        """The sources, and the steps, whose content some backward reads or is made from."""
        needed: set[Term | Step] = set()
        made = set(self.made)
        for step in reversed(self.steps):
            if step.needs.results:
                needed.add(step)
            read = [term for at, term in enumerate(step.operands) if step in needed or at in step.needs.operands]
            needed.update(term.step if term.step and term in made else term for term in read)
        return needed

    @functools.cached_property
    def _places(self) -> dict[Term, int]:
        return {term: place for place, term in enumerate((*self.sources, *self.made))}

    @functools.cached_property
    def _instructions(self) -> list[_Instruction]:
        made: dict[Step, list[tuple[int, int]]] = {step: [] for step in self.steps}
        for term in self.made:
            assert term.step is not None
            made[term.step].append((term.position, self._places[term]))
        used_later, found = {self._places[term] for term in self.outputs}, []
        for step in reversed(self.steps):
            reads = [self._places[term] for term in step.operands]
            is_skipped = step.is_matmul and step not in self.needed
            found.append(_Instruction(step, reads, [*set(reads) - used_later], made[step], is_skipped))
            used_later.update(reads)
        return found[::-1]

    def forward(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        tensors = [tensor.detach() for tensor in tensors]  # a matmul chooses its kernel by whether they need gradients
        if self.tiles == 1 and all(term.base is term for term in self.outputs) and not self.is_custom:
            return self._run(tensors, range(self.axis.length))
        results = [term.form.empty() for term in self.outputs]
        for span in self._spans(self.forward_tiles):
            made = self._run(self._cut(tensors, span), span)
            for term, result in zip(self.outputs, results, strict=True):
                assert term.axis is not None
                term.axis.paste(made.pop(0), result, span)
        return results

    def backward(
        self,
        tensors: Sequence[Tensor | None],
        wanted: Sequence[bool],
        gradients: Sequence[Tensor | None],
        may_overwrite: bool,
    ) -> list[Tensor | None]:
        """`tensors` has None for a source whose content is not needed. `may_overwrite` is for the first gradient."""
        if (create_graph := torch.is_grad_enabled()) or torch_modes.any_batched(gradients):
            with torch.enable_grad():
                return self._backward_at_once(tensors, wanted, gradients, create_graph)
        totals: dict[Term, Tensor] = {}
        given = list(tensors)
        for at, term in enumerate(self.sources):
            if term.axis is None:
                given[at] = self._leaf(term, tensors[at], wanted[at], totals)
        heir = self._heir_of(gradients[0], wanted) if may_overwrite and self.tiles > 1 else None
        for span in self._spans(self.tiles):
            parts = self._tile_backward(self._cut(given, span), wanted, gradients, span)
            for term in sorted(parts, key=lambda term: term is heir):  # the others may be views of what it overwrites
                self._paste(term, parts.pop(term), span, totals, gradients[0] if term is heir else None)
        found: list[Tensor | None] = []
        for term, leaf, wants in zip(self.sources, given, wanted, strict=True):
            total = totals.pop(term, None)
            if wants and term.axis is None and leaf is not None:
                total = leaf.grad if total is None else total.to(term.form.dtype)
                leaf.grad = None
            found.append(total)
        return found

    def _heir_of(self, gradient: Tensor | None, wanted: Sequence[bool]) -> Term | None:
        """The source whose gradient can take this one's memory, tile by tile, as a residual stream's can."""
        output = self.outputs[0]
        if gradient is None or Form.of(gradient)[:4] != output.form.dense(output.form.shape)[:4]:
            return None
        alike = (term for term, wants in zip(self.sources, wanted, strict=True) if wants and term.axis == output.axis)
        return next((term for term in alike if term.form[:4] == Form.of(gradient)[:4]), None)

    def _paste(self, term: Term, part: Tensor, span: range, totals: dict[Term, Tensor], memory: Tensor | None) -> None:
        assert term.axis is not None
        if self.tiles == 1:
            totals[term] = part
            return
        if term not in totals:
            totals[term] = term.form.empty() if memory is None else memory
        overlaps = part.untyped_storage() is totals[term].untyped_storage()
        term.axis.paste(part.clone() if overlaps else part, totals[term], span)

    def _leaf(self, term: Term, tensor: Tensor | None, wanted: bool, totals: dict[Term, Tensor]) -> Tensor:
        """A stand-in for a weight, so that the weight's own hooks fire once. Its gradients are summed in float32."""
        leaf = (term.form.ones() if tensor is None else tensor.detach()).requires_grad_(wanted)

        def add(leaf: Tensor) -> None:
            assert leaf.grad is not None
            totals[term] = totals[term].add_(leaf.grad) if term in totals else leaf.grad.float()
            leaf.grad = None

        if wanted and leaf.itemsize < 4 and self.tiles > 1:
            leaf.register_post_accumulate_grad_hook(add)
        return leaf

    def _tile_backward(
        self, given: list[Tensor], wanted: Sequence[bool], gradients: Sequence[Tensor | None], span: range
    ) -> dict[Term, Tensor]:
        """Returns the tile's gradient for each source that has tokens. Those of the others are added up."""
        for at, term in enumerate(self.sources):
            if term.axis is not None:
                given[at] = given[at].detach().requires_grad_(wanted[at])
        leaves = {term: leaf for term, leaf in zip(self.sources, given, strict=True) if leaf.requires_grad}
        edges, incoming = [], []
        made = self._run(given, span, with_autograd=True)
        for term, gradient in zip(self.outputs, gradients, strict=True):
            assert term.axis is not None
            if (result := made.pop(0)).requires_grad and gradient is not None:
                edges.append(result)
                part = term.axis.cut(gradient, span)
                incoming.append(part.clone() if self.is_custom else part)
        if edges:
            with torch_modes.only_function_modes():
                torch_autograd.run_backward(edges, incoming, leaves.values())
        return {term: leaf.grad for term, leaf in leaves.items() if term.axis is not None and leaf.grad is not None}

    def _backward_at_once(
        self,
        tensors: Sequence[Tensor | None],
        wanted: Sequence[bool],
        gradients: Sequence[Tensor | None],
        create_graph: bool,
    ) -> list[Tensor | None]:
        """With all the tiles' graphs together, for a second derivative or for a batch of gradients under vmap."""
        given = [
            term.form.ones().requires_grad_(wants) if tensor is None else tensor.view_as(tensor)
            for term, tensor, wants in zip(self.sources, tensors, wanted, strict=True)
        ]
        spans = [self.axis.span(tile, self.tiles) for tile in range(self.tiles)]
        with torch_modes.outside_vmap():
            tiles = [self._run(self._cut(given, span), span, with_autograd=True) for span in spans]
        results = [term.axis.join(parts) for term, *parts in zip(self.outputs, *tiles, strict=True) if term.axis]
        pairs = [pair for pair in zip(results, gradients, strict=True) if pair[0].requires_grad and pair[1] is not None]
        outputs, incoming = zip(*pairs, strict=True)
        inputs = [tensor for tensor, wants in zip(given, wanted, strict=True) if wants]
        found = iter(torch.autograd.grad(outputs, inputs, incoming, create_graph=create_graph, allow_unused=True))
        return [next(found) if wants else None for wants in wanted]

    def _spans(self, tiles: int) -> Iterator[range]:
        return (self.axis.span(tile, tiles) for tile in self.loops.tiles(tiles))

    def _cut(self, tensors: Sequence[Tensor | None], span: range) -> list[Tensor]:
        given = []
        for term, tensor in zip(self.sources, tensors, strict=True):
            if term.axis is None:
                assert tensor is not None
                given.append(tensor)
            elif tensor is None:
                given.append(term.form.dense(term.axis.resized(term.form.shape, len(span))).ones())
            else:
                given.append(term.axis.cut(tensor, span).clone() if self.is_custom else term.axis.cut(tensor, span))
        return given

    def _run(self, given: Sequence[Tensor], span: range, with_autograd: bool = False) -> list[Tensor]:
        values: dict[int, Tensor] = dict(enumerate(given))
        applied, grad_mode = None, torch.is_grad_enabled()
        moved: list[Any] = []
        with torch_modes.only_function_modes(self.modes):
            try:
                for step, reads, frees, makes, is_skipped in self._instructions:
                    if step.settings is not applied:
                        Settings.revert(*moved)
                        applied = step.settings
                        moved = [settings.apply() for settings in applied]
                    torch_autograd.set_grad_mode(with_autograd and step.grad_mode)
                    tensors = [*map(values.__getitem__, reads)]
                    for place in frees:
                        del values[place]
                    if is_skipped and with_autograd:
                        with _SkippedMatmuls():
                            results = step.run(tensors, span)
                    else:
                        results = step.run(tensors, span)
                    for position, place in makes:
                        values[place] = results[position]
                    del tensors, results
            finally:
                Settings.revert(*moved)
                torch_autograd.set_grad_mode(grad_mode)
        return [values[self._places[term]] for term in self.outputs]


class _SkippedMatmuls(QuietMode):
    """Gives zeros for each product, below autograd, which has made its node by then."""

    @torch_modes.never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        info = OP_INFO[op]
        with torch_modes.no_torch_function():
            if info.kind is Kind.MATMUL and not info.writes and args[-1].dim() > 1:
                return args[-2].new_zeros(*args[-2].shape[:-1], args[-1].shape[-1])
            if info.name == "aten::_grouped_mm":
                return args[0].new_zeros(len(args[0]), args[1].shape[-1])
            if info.name == functions.QUANTIZED_MATMUL:
                return args[0].new_zeros(functions.shape_of_product(args))
            return info.call(*args, **kwargs or {})
