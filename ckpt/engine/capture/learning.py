"""Learning what a kind of call does, from the operators that it runs when it is first met.

NOTE [Kinds and outcomes]
A *kind* is a function with its arguments' dtypes, ranks and flags. `CallInfo` has what must be known of it before it
runs: what it writes to, and whether it draws. What it then makes can still differ from call to call: `reshape` copies
or does not, and attention is fused or is not. Each such *outcome* is told from the others by which of the call's
results and saved tensors have a new storage, which costs next to nothing to see.

For example, `F.linear(x, w)` under autocast makes three products. Two are saved inside it, the casts of x and w, and
each gets a node of its own, so that they can be recomputed without the matmul. The third is the result.
"""

from __future__ import annotations

import collections
import enum
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple
from weakref import ref

import torch
from torch import Tensor

from ckpt.compat import backends, torch_ops
from ckpt.engine.capture.operator_log import Entry, OperatorLog
from ckpt.engine.graph import storage
from ckpt.engine.graph.arguments import TENSOR, Nested
from ckpt.engine.graph.op_info import Kind, OpInfo
from ckpt.engine.graph.opaque import COMMUNICATES, ERRATIC, Opaque
from ckpt.engine.graph.values import ARGUMENTS, SAVES, Verdict
from ckpt.engine.runtime.call_node import Recipe
from ckpt.engine.runtime.settings import EVERY_SWITCH, Switches, call_settings

_HEAVY = Kind.MATMUL, Kind.ATTENTION, Kind.INTENSIVE
_BY_IMPORTANCE = Kind.CHEAP, Kind.MATMUL, Kind.FOREIGN, Kind.COLLECTIVE, Kind.INTENSIVE, Kind.ATTENTION
# Functions that are one operator and no more: those that are cheap, and those that autocast leaves alone.
CHEAP_OPERATORS: set[Any] = set()
IGNORE_AUTOCAST: set[Any] = set()
TAKE_A_LIST = torch.cat, torch.stack  # of tensors, as their first argument
_IMMUTABLE = frozenset({int, float, bool, type(None)})
_OF_A_COPY = _IMMUTABLE | {str, torch.dtype, torch.device, torch.memory_format, torch.Size}


class Part(enum.IntEnum):
    """How much of a call has to run again for one of its products."""

    CAST = 0  # autocast's copy of an argument: only that cast
    NOISE = 1  # a dropout's mask: the call on blank arguments, so that what feeds it need not be recomputed
    OPERANDS = 2  # saved before the call's first matmul: the call up to that save
    EARLY = 3  # the same for its last matmul
    WHOLE = 4


class Product(NamedTuple):
    place: int  # among the call's new and overwritten tensors
    position: int
    name: tuple[str, int, int] | None = None  # its operator, which of the call's it is, and which of that one's results
    decides: bool = False  # routing's indices, which are saved so that a tie cannot break another way
    blank: bool = False
    comparable: bool = False  # its kernel fills all of its storage
    is_mask: bool = False  # a dropout's, which owes nothing to the content of the call's arguments


class NodeTemplate(NamedTuple):
    """One node of a call."""

    recipe: Recipe
    products: Sequence[Product]
    part: Part
    cast_of: int = 0  # among the call's tensors


@dataclass(eq=False)
class Outcome:
    steps: Sequence[NodeTemplate]  # the whole call last
    unexplained: Sequence[int] = ()  # places of new tensors that no operator made, such as an existing `.grad`
    operators: Sequence[OpInfo] = ()
    operands: Sequence[frozenset[int]] = ()  # of each matmul, as the call's tensors that it is made from
    counts: Sequence[tuple[str, int]] = field(init=False)  # of each operator
    needs_slow_path: bool = field(init=False)  # something has to be looked at on each call

    def __post_init__(self) -> None:
        self.counts = tuple(collections.Counter(info.stored_label for info in self.operators).items())
        products = [product for step in self.steps for product in step.products]
        self.attention = next((info.attention for info in self.operators if info.attention), None)
        self.may_leave_device = any(info.copies for info in self.operators) and len(self.operators) == 1
        # The steps again, as plain tuples, which are quicker to take apart.
        self.casts = [(made[0].place, at, recipe) for recipe, made, part, at in self.steps if part is Part.CAST]
        self.parts = [(recipe, [p[:2] for p in made]) for recipe, made, part, _ in self.steps if part is not Part.CAST]
        # A kernel may fill such a tensor after autograd has saved it, as RReLU's does.
        self.saves_inside = any(s.part is Part.WHOLE and any(map(_is_save, s.products)) for s in self.steps)
        self.marks_values = any(product.decides or product.blank for product in products)
        self.marks_values = self.marks_values or any(step.recipe.verdict for step in self.steps)
        for recipe, made, _, _ in self.steps:
            recipe.labels = frozenset(product.name[0] for product in made if product.name)
            recipe.always_named = self.marks_values or recipe.kind is not Kind.CHEAP or not recipe.labels
        # The recipe of a call that is one operator and no more, and so may take the shortcut in `calls.py`.
        step, operator = (
            (self.steps[0], self.operators[0]) if len(self.steps) == len(self.operators) == 1 else (None, None)
        )
        plain = operator and operator.returns_one and not (operator.writes or operator.random or self.marks_values)
        self.alone = (
            step.recipe if step and plain and step.recipe.needs_only_inputs() and not self.unexplained else None
        )
        self.needs_slow_path = bool(self.unexplained or self.may_leave_device or self.casts)


class How(NamedTuple):
    """How a call is made, if not directly and with no other mode about."""

    invoke: Callable[..., Any]  # the function, with the modes that it runs under
    again: Callable[..., Any]  # how to repeat it
    tag: Any = None  # sets its kinds apart
    is_operator: bool = False
    watchers: Sequence[Any] = ()  # the user's dispatch modes, which are off the stack and must see each operator
    opaque: Opaque | None = None  # if set, its products are saved and not recomputed
    occurrence: int = 0  # of its function in the layer, if a rerun can be answered for it


class TorchCall(NamedTuple):
    function: Any
    args: Any
    kwargs: dict[str, Any]
    how: How
    items: list[Any]  # all its arguments, after `arguments.scan`
    tensors: list[Tensor]

    @staticmethod
    def of(
        function: Any, args: Any, kwargs: Any, how: How | None, items: list[Any], tensors: list[Tensor]
    ) -> TorchCall:
        return TorchCall(function, args, kwargs or {}, how or How(function, function), items, tensors)


class CallInfo:
    def __init__(self, call: TorchCall, log: OperatorLog) -> None:
        operators = [entry.info for entry in log.entries]
        kinds = {info.kind for info in operators}
        self.writes, self.reshapes = sorted(log.written), sorted(log.reshaped)
        self.fills = all(info.fills or info.fills_part for info in operators if info.writes)
        self.needs_old = any(info.makes_tensors and info.writes for info in operators)  # as batch norm does
        self.shape_only = _shape_only_argument(call)
        foreign = torch_ops.namespace_of(call.function) not in (None, "aten") or Kind.FOREIGN in kinds
        trusted = any(info.attention or info.softmax or info.kind is Kind.COLLECTIVE for info in operators)
        self.verdict = Verdict() if foreign and not trusted else None
        # A probability that is given as a tensor is no part of the kind, and may be 0 only for now.
        takes_probability = any(word in getattr(call.function, "__name__", "") for word in ("dropout", "attention"))
        self.draws = log.drew or self.verdict is not None
        self.draws = self.draws or (takes_probability and any(tensor.ndim == 0 for tensor in call.tensors))
        self.can_run_twice = not (self.writes or self.reshapes or foreign)
        self.differs_under_modes = self.can_run_twice and any(info.differs_under_modes for info in operators)
        self.opaque = log.opaque
        if Kind.COLLECTIVE in kinds and not call.how.is_operator:
            self.opaque = COMMUNICATES
        elif self.differs_under_modes or any(info.never_replayed for info in operators):
            self.opaque = self.opaque or ERRATIC
        self.switches: dict[bool, Switches] | None = None  # by whether it runs on a CPU
        softmax = any(info.softmax for info in operators)
        if foreign or kinds & {Kind.ATTENTION, Kind.INTENSIVE} or (softmax and Kind.MATMUL in kinds):
            self.switches = dict.fromkeys((True, False), EVERY_SWITCH)
        elif Kind.MATMUL in kinds:
            self.switches = {on_cpu: Switches(settings) for on_cpu, settings in backends.MATMUL_SETTINGS.items()}
        elif any(info.unordered for info in operators):
            self.switches = dict.fromkeys((True, False), Switches([backends.DETERMINISM]))
        self.is_heavy = not kinds.isdisjoint(_HEAVY)
        # Most calls that draw do so on their first tensor's device, from its default generator.
        elsewhere = any(isinstance(item, torch.Generator | torch.device | str) for item in call.items) or foreign
        elsewhere = elsewhere or "device" in call.kwargs or not (call.tensors and call.tensors[0].ndim)
        self.needs_slow_path = bool(
            (self.draws and elsewhere) or self.writes or self.reshapes or self.opaque is not None
        )
        self.outcomes: dict[Any, Outcome] = {}

    def outcome(self, call: TorchCall, log: OperatorLog, tensors: Mapping[int, Tensor]) -> Outcome:
        """`tensors` has the call's new and overwritten tensors by position, in the order of their places."""
        entries = log.entries
        heavy = [index for index, entry in enumerate(entries) if entry.info.kind in _HEAVY]
        labels = [entry.info.stored_label for entry in entries]
        steps, parts, unexplained = [], collections.defaultdict(list), []
        for place, (position, tensor) in enumerate(tensors.items()):
            if (origin := log.origins.get(ref(tensor.untyped_storage()))) is None:
                unexplained.append(place)
                continue
            (index, result), info = origin, entries[origin[0]].info
            name = labels[index], labels[:index].count(labels[index]), 0 if info.attention else result
            whole = tensor.numel() * tensor.element_size() == tensor.untyped_storage().nbytes() or position >= ARGUMENTS
            is_mask = info.masks and result == 1
            # Kernels pad their lesser results with anything.
            comparable = whole and (result == 0 or is_mask) and not info.allocates
            decides = info.decides and not tensor.is_floating_point()
            product = Product(place, position, name, decides, info.allocates, comparable, is_mask)
            part = _part(call, log, heavy, index, product, tensor)
            if part is Part.CAST:
                steps.append(_cast(product, tensor.dtype, entries[index].argument or 0))
            else:
                parts[part].append(product)
        saves = any(_is_save(product) for products in parts.values() for product in products)
        steps += [self._step(call, entries, part, parts[part], len(heavy), saves) for part in sorted(parts)]
        operands = tuple({operand for entry in entries for operand in entry.operands})
        return Outcome(steps, unexplained, [entry.info for entry in entries], operands)

    def unlearnt(self, call: TorchCall, positions: Sequence[int]) -> Outcome:
        """For a call that cannot be run a second time to see. Its products have no names, and take the whole call."""
        like = next((outcome for outcome in self.outcomes.values() if outcome.steps), None)
        step = self._step(call, [], Part.WHOLE, [Product(*pair) for pair in enumerate(positions)], 0, True)
        if like is not None:
            step.recipe.label, step.recipe.kind = like.steps[-1].recipe.label, like.steps[-1].recipe.kind
        return Outcome([step], operands=like.operands if like else ())

    def _step(
        self, call: TorchCall, entries: Sequence[Entry], part: Part, products: list[Product], heavy: int, saves: bool
    ) -> NodeTemplate:
        """With `saves`, the call makes some saved tensor, which its whole node must be able to give too."""
        operators = [entry.info for entry in entries]
        main = max(reversed(operators), key=lambda info: _BY_IMPORTANCE.index(info.kind), default=None)
        recipe = Recipe(
            function=call.how.again, names=tuple(call.kwargs), settings=call_settings(), verdict=self.verdict
        )
        positional = call.items[: len(call.items) - len(call.kwargs)]
        recipe.tensors_first = sum(item is TENSOR for item in positional[: len(call.tensors)]) == len(call.tensors)
        if call.function in TAKE_A_LIST and positional and _holds_only(positional[0], len(call.tensors)):
            recipe.function = _with_a_list(recipe.function, len(call.tensors))
            recipe.tensors_first = recipe.takes_a_list = True
        recipe.written, recipe.label = self.writes, main.name if main else str(call.function)
        recipe.is_matrix = [tensor.ndim > 1 for tensor in call.tensors]
        recipe.blank = range(len(call.tensors)) if part is Part.NOISE else self.shape_only
        softmax = any(info.softmax for info in operators)
        if main is not None and part >= Part.EARLY:
            recipe.kind, recipe.sums, recipe.softmax = main.kind, main.sums, softmax
        recipe.attention_core = softmax and heavy > 1 and part is not Part.WHOLE
        if part is not Part.WHOLE and 0 < (last := products[-1].position - SAVES + 1) <= entries[-1].saves_before:
            recipe.stop_after = last
        self._choose_autograd(call, recipe, operators, heavy, saves)
        if call.how.again is call.function and _is_its_operator(call.function, operators):
            if operators[0].kind is Kind.CHEAP:
                CHEAP_OPERATORS.add(call.function)
            if not backends.has_autocast_rule(operators[0].name):
                IGNORE_AUTOCAST.add(call.function)
                recipe.settings = call_settings().without_autocast
        unusual = recipe.written or recipe.blank or recipe.grad_mode
        one_result = [product.position for product in products] == [0] and not call.kwargs.get("requires_grad")
        recipe.is_simple = bool(main and main.returns_one and one_result and not (unusual or self.draws))
        recipe.is_simple = recipe.is_simple and len(operators) == 1 and recipe.tensors_first
        return NodeTemplate(recipe, products, part)

    def _choose_autograd(
        self, call: TorchCall, recipe: Recipe, operators: list[OpInfo], heavy: int, saves: bool
    ) -> None:
        """One cheap operator gives the same with autograd or without. Other calls may choose their kernels by it."""
        if call.how.is_operator:  # no tensor needs a gradient down here, but some recurrent kernels look at the mode
            recipe.grad_mode = torch.is_grad_enabled() and recipe.kind is Kind.INTENSIVE
        elif call.function is torch.nn.functional.linear and not saves and call.tensors[0].ndim > 1 and not call.kwargs:
            recipe.requiring_grad = [1] * call.tensors[1].requires_grad  # which alone decides whether it folds a batch
        elif saves or len(operators) != 1 or (heavy and not _is_its_operator(call.function, operators)):
            recipe.requiring_grad = [index for index, tensor in enumerate(call.tensors) if tensor.requires_grad]
            recipe.grad_mode = torch.is_grad_enabled()


def _is_its_operator(function: Any, operators: Sequence[OpInfo]) -> bool:
    name = f"aten::{getattr(function, '__name__', '').strip('_')}"
    is_plain = len(operators) == 1 and operators[0].kind in (Kind.CHEAP, Kind.MATMUL)
    return is_plain and name == operators[0].name and torch_ops.namespace_of(function) is None


def _holds_only(item: Any, tensors: int) -> bool:
    return type(item) is Nested and item.items == [TENSOR] * tensors


def _with_a_list(function: Callable[..., Any], tensors: int) -> Callable[..., Any]:
    return lambda *args, **kwargs: function(args[:tensors], *args[tensors:], **kwargs)


def has_shortcut(function: Any, args: Any, kwargs: dict[str, Any] | None, outcome: Outcome, is_copy: bool) -> bool:
    """Only a function that is its operator and no more, given tensors and numbers, does the same for any of those.

    So does a method such as `to` or `reshape`, once it is known to have made a copy on the same device.
    """
    operator, takes_a_list = outcome.operators[0], outcome.steps[0].recipe.takes_a_list
    if kwargs and operator.kind is not Kind.CHEAP:  # with `beta=0` a matmul does not read its addend
        return False
    if is_copy:
        return _OF_A_COPY.issuperset(map(type, (*args[1:], *(kwargs or {}).values())))
    others = [item for item in (*args[takes_a_list:], *(kwargs or {}).values()) if not isinstance(item, Tensor)]
    is_operator = function is torch.nn.functional.linear or _is_its_operator(function, outcome.operators)
    is_told_apart = not takes_a_list or type(args[0]) in (tuple, list)
    return is_operator and is_told_apart and not operator.copies and _IMMUTABLE.issuperset(map(type, others))


def _is_save(product: Product) -> bool:
    return SAVES <= product.position < ARGUMENTS


def _part(call: TorchCall, log: OperatorLog, heavy: list[int], maker: int, product: Product, tensor: Tensor) -> Part:
    entries, save = log.entries, product.position - SAVES if _is_save(product) else None
    if save is not None and save < entries[maker].saves_before:
        return Part.WHOLE  # it was saved before it was filled, so the call cannot stop there
    is_dropout = "dropout" in getattr(call.function, "__name__", "") and log.drew and len(call.tensors) == 1
    if is_dropout and 0 < product.position < ARGUMENTS and not log.sources[ref(tensor.untyped_storage())]:
        return Part.NOISE
    if save is None or not heavy or maker >= heavy[-1] or save >= entries[heavy[-1]].saves_before:
        return Part.WHOLE
    # The call gives the same when it is handed autocast's copy in place of an argument that nothing else reads.
    cast = entries[maker]
    is_cast = cast.info.name == "aten::_to_copy" and cast.argument is not None
    if is_cast and len(heavy) == 1 and not entries[heavy[0]].info.attention:
        alone = sum(cast.inputs[0] in entry.inputs for entry in entries) == 1
        if alone and (tensor.device.type, tensor.dtype) in backends.autocast_state():
            return Part.CAST
    return Part.OPERANDS if save < entries[heavy[0]].saves_before else Part.EARLY


def _cast(product: Product, dtype: torch.dtype, argument: int) -> NodeTemplate:
    def cast(tensor: Tensor) -> Tensor:
        return tensor.to(dtype)

    recipe = Recipe(function=cast, label="aten::_to_copy", settings=call_settings().without_autocast, is_simple=True)
    return NodeTemplate(recipe, [product._replace(position=0)], Part.CAST, argument)


def _shape_only_argument(call: TorchCall) -> list[int]:
    """The tensor argument whose content is not read, if any, so that recomputing the call does not need it."""
    name, beta = getattr(call.function, "__name__", "").partition(".")[0], call.kwargs.get("beta")
    unused_addend = name in ("addmm", "baddbmm") and type(beta) in (int, float) and beta == 0
    if torch_ops.namespace_of(call.function) not in (None, "aten") or "out" in call.kwargs:
        return []
    if name.endswith("_like") or name.startswith("new_") or unused_addend:
        return [0] if call.items and call.items[0] is TENSOR and len(call.items) > len(call.kwargs) else []
    return [1] if name in ("type_as", "to") and len(call.tensors) == 2 else []


def blank_layout(function: Any, tensor: Tensor) -> storage.Layout:
    """Some calls take only a tensor's dtype and device, and then its stand-in needs no elements."""
    name = getattr(function, "__name__", "")
    if name.startswith("new_") or name in ("type_as", "to"):
        return tensor.dtype, (0,), (1,), 0, False, False
    return storage.layout_of(tensor)
