"""Putting off one torch call, if it treats each token alone."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ckpt.compat import backends, torch_modes, torch_ops, torch_tensors
from ckpt.engine.capture.routes import ROUTES, Route, name_of
from ckpt.engine.graph import storage
from ckpt.engine.graph.arguments import TENSOR, Nested, scan
from ckpt.engine.runtime.settings import EVERY_SWITCH, Settings, Switches, call_settings
from ckpt.engine.tiling import rules
from ckpt.engine.tiling.deferred import Deferred, Source
from ckpt.engine.tiling.functions import WHOLE
from ckpt.engine.tiling.pending import Pending
from ckpt.engine.tiling.samples import Effects, Operand, effects_of
from ckpt.engine.tiling.sizes import Tokens
from ckpt.engine.tiling.terms import Axis, Form, Needs, Step, Term
from ckpt.integrations import functions

# These are given sizes, one of which counts the tokens.
_RESHAPES = frozenset({"view", "reshape", "flatten", "unflatten", "view_as", "reshape_as"})
_EXPANDS = frozenset({"expand", "expand_as", "broadcast_to"})
_GROUPED_ALIGNMENT = 8  # a grouped matmul pads the rows of any other result
_MATMUL_SWITCHES = {on_cpu: Switches(settings) for on_cpu, settings in backends.MATMUL_SETTINGS.items()}


class Calls:
    def __init__(self, pending: Pending, tokens: Tokens, known: dict[Any, Any]) -> None:
        self.pending, self.tokens, self.known = pending, tokens, known
        self.settings: Sequence[Settings] = ()

    def defer(self, function: Any, args: Any, kwargs: dict[str, Any], along: Axis | None = None) -> Any:
        """`along` says where the tokens are in its first tensor, if that is real."""
        step, tensors = _step_for(function, args, kwargs)
        name = name_of(function)
        if not tensors or kwargs.get("out") is not None or not all(map(is_ordinary, tensors)):
            return WHOLE
        if name in _RESHAPES or name in _EXPANDS:
            return self._resize(function, args, kwargs) if args and type(args[0]) is Deferred else WHOLE
        if name == "contiguous" and type(tensors[0]) is Deferred:  # a sample has no gaps, so it cannot tell
            if tensors[0].is_contiguous(**kwargs):
                return tensors[0]
            return self.defer(Tensor.clone, args, {"memory_format": torch.contiguous_format, **kwargs})
        if name in ("to", "type_as") and len(tensors) == 2:  # the second gives only a device and a dtype
            like = tensors[1].device, tensors[1].dtype
            return self.defer(Tensor.to, (tensors[0], *like), {}) if len(args) + len(kwargs) == 2 else WHOLE
        if name == "_grouped_mm":
            return self._experts(*args, **kwargs)
        if (lead := self.lead(function, tensors, along)) is None:
            return WHOLE
        if torch_ops.namespace_of(function):
            step.is_matmul = functions.is_quantized_operator(function)
            dims = rules.by_rows(tensors) if step.is_matmul else None
        elif name in rules.VIEWS:
            dims = _dims_of_view(step, tensors)
        else:
            step.is_matmul, dims = name in rules.PRODUCTS, rules.dims_of(name, args, kwargs, tensors)
        return WHOLE if dims is None else self._defer(step, function, tensors, dims, *lead)

    def defer_function(self, function: Any, inputs: int, args: Any, kwargs: dict[str, Any]) -> Any:
        """For a custom Function that treats each row of its first `inputs` arguments alone."""
        step, tensors = _step_for(function.apply, args, kwargs)
        rows = args[:inputs]
        if len(rows) < inputs or not all(isinstance(item, Tensor) for item in rows):
            return WHOLE
        step.is_custom, step.is_matmul = True, functions.is_quantized_matmul(function)
        step.settings = call_settings(), Settings(EVERY_SWITCH)
        lead = self.lead(F.linear if step.is_matmul else None, rows) if all(map(is_ordinary, tensors)) else None
        if lead is not None and functions.is_rotation(function) and [t.dim() for t in tensors] == [4, 4, 3, 3]:
            step.function, step.needs = functools.partial(_on_copies, function.apply), Needs(frozenset({2, 3}))
            return self._defer(step, function, tensors, [[None, None, 2, None]] * 2 + [[None, 2, None]] * 2, *lead)
        if lead is None or any(item.shape[:-1] != rows[0].shape[:-1] for item in rows):
            return WHOLE
        # A kernel that is told the real number of tokens, or given a tensor that has them, would go wrong on a tile.
        counts = {lead[1].length, lead[1].size(lead[1].length), math.prod(rows[0].shape[:-1])}
        sizes = [size for tensor in tensors[inputs:] if not storage.is_parameter(tensor) for size in tensor.shape]
        if not counts.isdisjoint([*sizes, *_integers_in(step.items)]):
            return WHOLE
        if attributes := {at: vars(t) for at, t in enumerate(args) if isinstance(t, nn.Parameter) and vars(t)}:
            step.function = functools.partial(_with_attributes, function.apply, attributes)
        kind = function, functions.weight_shape(step.items)
        return self._defer(step, kind, tensors, rules.by_rows(tensors, inputs), *lead)

    def lead(self, function: Any, tensors: Sequence[Tensor], along: Axis | None = None) -> tuple[int, Axis] | None:
        """The tensor whose tokens the others follow. The keys in `query @ key.T` have theirs last, and never lead."""
        for place, tensor in enumerate(tensors):
            axis = tensor.formula.term.axis if type(tensor) is Deferred else None
            if axis is not None and (not place or axis.dim < tensor.dim() - 1):
                return place, axis
        if function is not None and ROUTES[function] is Route.VIEW:
            return None
        for place, tensor in enumerate(tensors):
            if type(tensor) is not Deferred and (axis := along or self.tokens.axis_of(tensor, function is F.linear)):
                return place, axis
        return None

    def _defer(
        self, step: Step, kind: Any, tensors: list[Tensor], dims: list[rules.Dims], lead: int, axis: Axis
    ) -> Any:
        if (made_dim := dims[lead][axis.dim]) is None:
            return WHOLE
        axes: list[Axis | None] = []
        for tensor, its_dims in zip(tensors, dims, strict=True):
            dim = its_dims.index(made_dim) if made_dim in its_dims else None
            if dim is not None and tensor.shape[dim] not in (1, axis.size(axis.length)):
                return WHOLE
            axes.append(None if dim is None or tensor.shape[dim] == 1 else axis._replace(dim=dim))
        pairs = [*zip(tensors, axes, strict=True)]
        # Such as the values, in attention.
        self.pending.compute(t for t, wanted in pairs if type(t) is Deferred and t.formula.term.axis != wanted)
        operands = [Operand(tensor, Form.of(tensor), wanted) for tensor, wanted in pairs]
        key, axis = (kind, _constants_in(step.items), step.names), axis._replace(dim=made_dim)
        effects = effects_of(self.known, key, functools.partial(self._call, step), operands, axis)
        return WHOLE if effects is None else self._apply(step, effects, operands, axis)

    def _call(self, step: Step, tensors: list[Tensor]) -> Any:
        with torch_modes.only_function_modes(self.pending.context.modes):
            return step.call(tensors)

    def _apply(self, step: Step, effects: Effects, operands: list[Operand], axis: Axis) -> Any:
        first, aliases = operands[0].tensor, effects.is_view or effects.in_place or effects.returns_operand
        if effects.returns_operand and not step.is_custom:
            return first
        if aliases and (step.is_custom or type(first) is not Deferred or (effects.is_view and len(operands) > 1)):
            return WHOLE
        forms = [form.dense(axis.resized(form.shape, axis.length)) for form in effects.results]
        if effects.is_view:
            with torch_modes.outside_modes():
                views = storage.tensors_in(step.call([_on_meta(first)]))
            forms = [form._replace(stride=view.stride()) for form, view in zip(forms, views, strict=True)]
        step.needs, step.is_view, step.in_place = _needs(step, effects, operands), effects.is_view, effects.in_place
        if step.in_place:
            return self.add_in_place(step, operands, forms[0], axis) if self.can_overwrite(first) else WHOLE
        made = self.add(step, operands, [(form, axis) for form in forms])
        return effects.container(made) if effects.container else made[0]

    def can_overwrite(self, tensor: Tensor) -> bool:
        return type(tensor) is Deferred and not self.pending.has_views(tensor) and torch.is_grad_enabled()

    def add_in_place(self, step: Step, operands: Sequence[Operand], form: Form, axis: Axis) -> Tensor:
        first: Any = operands[0].tensor
        (result,) = self.add(step, operands, [(form._replace(stride=first.stride()), axis)])
        self.pending.replace(first, result)
        return first  # type: ignore[no-any-return]

    def add(self, step: Step, operands: Sequence[Operand], results: Sequence[tuple[Form, Axis]]) -> Sequence[Deferred]:
        sources: dict[Term, Source] = {}
        step.operands = [self.pending.term_of(operand, sources) for operand in operands]
        step.settings = step.settings or self._settings_for(step, operands[0].tensor.is_cpu)
        return self.pending.add(step, results, sources)

    def _settings_for(self, step: Step, on_cpu: bool) -> Sequence[Settings]:
        """Steps with the same settings share one object, so that a tile applies them once."""
        if step.is_matmul or not self.settings or self.settings[0] is not call_settings():
            now = call_settings(), Settings(_MATMUL_SWITCHES[on_cpu])
            if not self.settings or self.settings[0] is not now[0] or self.settings[1].values != now[1].values:
                self.settings = now
        return self.settings

    def _resize(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        tensor, *others = args
        term, expands = tensor.formula.term, name_of(function) in _EXPANDS
        others = [_on_meta(item) if isinstance(item, Tensor) else item for item in others]
        with torch_modes.outside_modes():
            given = _on_meta(tensor)
            try:
                result = function(
                    like := given if expands else torch.empty(given.shape, device="meta"), *others, **kwargs
                )
            except RuntimeError:
                return WHOLE
            if result is like:  # a `flatten` with nothing to do
                return tensor
            if not result.numel():  # no size could be inferred
                return WHOLE
            if expands:
                axis = term.axis._replace(dim=term.axis.dim + result.dim() - tensor.dim())
                stride = result.stride()
            else:
                axis, stride = term.axis.after_reshape(tensor.shape, result.shape), _stride_of_view(given, result.shape)
        if axis is None or any(isinstance(item, torch.dtype) for item in (*others, *kwargs.values())):
            return WHOLE
        shape = [-1 if dim == axis.dim else size for dim, size in enumerate(result.shape)]
        grad_mode = torch.is_grad_enabled()
        step = Step(Tensor.expand if expands else Tensor.reshape, [TENSOR, shape], (), (), (), grad_mode)
        step.is_view = stride is not None
        form = term.form._replace(shape=tuple(result.shape), stride=stride or result.stride())
        form = form._replace(requires_grad=form.requires_grad and grad_mode)
        return self.add(step, [Operand(tensor, term.form, term.axis)], [(form, axis)])[0]

    def _experts(self, rows: Tensor, weights: Tensor, offs: Tensor | None = None, *more: Any, **options: Any) -> Any:
        """A grouped matmul of tokens that are sorted by expert. `offs` has where each expert's tokens end."""
        if (
            rows.dim() != 2
            or weights.dim() != 3
            or offs is None
            or any(i is not None for i in (*more, *options.values()))
        ):
            return WHOLE
        self.pending.compute([weights, offs])
        axis = rows.formula.term.axis if type(rows) is Deferred else self.tokens.rows_of(rows)
        if axis is None or (axis.dim, axis.outer, axis.inner) != (0, 1, 1) or weights.shape[-1] % _GROUPED_ALIGNMENT:
            return WHOLE
        operands = [Operand(rows, Form.of(rows), axis), *(Operand(t, Form.of(t), None) for t in (weights, offs))]
        needs = Needs(frozenset({0, 1, 2} if weights.requires_grad else {1, 2}))
        step = Step(_grouped_matmul, [TENSOR] * 3, (), (), (), torch.is_grad_enabled(), needs, takes_span=True)
        step.is_matmul, (length, width) = True, (len(rows), weights.shape[-1])
        needs_gradient = step.grad_mode and (rows.requires_grad or weights.requires_grad)
        form = Form((length, width), (width, 1), rows.dtype, rows.device, needs_gradient)
        return self.add(step, operands, [(form, axis)])[0]


def _grouped_matmul(tile: Tensor, weights: Tensor, ends: Tensor, span: range) -> Tensor:
    return F.grouped_mm(tile, weights, offs=(ends - span.start).clamp(0, len(span)))


def is_ordinary(tensor: Tensor) -> bool:
    kind = type(tensor)
    return kind is Deferred or (not torch_tensors.overrides_functions(kind) and storage.is_plain(tensor))


def _step_for(function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> tuple[Step, list[Tensor]]:
    items: list[Any] = [*args, *kwargs.values()]
    tensors: list[Tensor] = []
    scan(items, [], tensors, strict=False)
    return Step(function, items, tuple(kwargs), (), (), torch.is_grad_enabled()), tensors


def _dims_of_view(step: Step, tensors: list[Tensor]) -> list[rules.Dims] | None:
    tensor = tensors[0]
    if len(tensors) > 1 or type(tensor) is not Deferred or (axis := tensor.formula.term.axis) is None:
        return None
    shape = tensor.shape
    with torch_modes.outside_modes():
        try:
            found = rules.dim_in_views(lambda given: step.call([given]), shape, axis.dim)
        except (RuntimeError, IndexError, TypeError, ValueError):  # it fails again when it runs whole
            return None
    return [[found if dim == axis.dim else None for dim in range(len(shape))]]


def _needs(step: Step, effects: Effects, operands: Sequence[Operand]) -> Needs:
    if step.is_matmul:  # each factor is needed for the other's gradient, even where autocast saves a cast of it
        trained = {place for place, item in enumerate(operands) if item.form.requires_grad and len(item.form.shape) > 1}
        return Needs(frozenset(place for place in range(len(operands)) if trained - {place}))
    if step.is_custom:  # unless it is known, it may keep any tensor on its context, where nothing shows it
        return step.needs if step.needs.operands else Needs(frozenset(range(len(operands))), True)
    return effects.needs


def _with_attributes(apply: Callable[..., Any], attributes: dict[int, Any], /, *args: Any, **kwargs: Any) -> Any:
    """A tile gets stand-ins for the weights, which lack what the program has put on those."""
    for place, values in attributes.items():
        vars(args[place]).update(values)
    return apply(*args, **kwargs)


def _on_copies(rotate: Callable[..., Any], queries: Tensor, keys: Tensor, *others: Any, **options: Any) -> Any:
    return rotate(queries.clone(), keys.clone(), *others, **options)


def _constants_in(items: Sequence[Any]) -> str:
    """An object, such as a weight's quantization state, counts by its type alone."""
    return repr([type(item) if hasattr(item, "__dict__") else item for item in items])


def _integers_in(items: Sequence[Any]) -> list[int]:
    found = [item for item in items if type(item) is int]
    for item in items:
        if isinstance(item, tuple | list):
            found += _integers_in(item.items if type(item) is Nested else item)
    return found


def _on_meta(tensor: Tensor) -> Tensor:
    with torch_modes.outside_modes():
        return torch.empty_strided(tensor.shape, tensor.stride(), dtype=tensor.dtype, device="meta")


def _stride_of_view(tensor: Tensor, shape: Sequence[int]) -> tuple[int, ...] | None:
    """None if it takes a copy."""
    try:
        return tensor.view(shape).stride() if math.prod(shape) == tensor.numel() else None
    except RuntimeError:
        return None
