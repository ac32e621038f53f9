"""Recording one torch function call, or one operator, as nodes and values. This is the steady path.

A node holds this call's own arguments, and nothing is compared with an earlier call. So shapes, numbers, routing and
hooks may change freely. Only a kind of call that has never been met runs under a dispatch mode (see `learning.py`).

This code runs for every call of every step, and a GPU waits for it. So it does the usual case in line, and whatever
only some calls need is in `Care`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import ref

import torch
from torch import Tensor

from ckpt.compat import frames, internals
from ckpt.engine.capture import early_drops, learning
from ckpt.engine.capture.care import Care, Fresh, How
from ckpt.engine.capture.learning import CallInfo, Outcome, Part, Product, Step
from ckpt.engine.capture.recording import SUBCLASS, Recording
from ckpt.engine.capture.storages import NO_TENSOR, Slot
from ckpt.engine.graph import storage
from ckpt.engine.graph.arguments import Unsupported, scan
from ckpt.engine.graph.op_info import Kind
from ckpt.engine.graph.values import Placement, Value, next_in_order
from ckpt.engine.runtime.call_node import CallNode, results_of
from ckpt.engine.runtime.saved import Saved
from ckpt.engine.runtime.settings import Settings

_NOT_RUN, _NEVER, _CAST, _CHEAP = object(), 1 << 60, Part.CAST, Kind.CHEAP
_LINEAR, _NO_KEYWORDS = torch.nn.functional.linear, dict[str, Any]()
_CONSTANTS = frozenset({int, float, bool, type(None)})
_new, _grad_mode, _default_dtype = object.__new__, torch.is_grad_enabled, torch.get_default_dtype
_any_autocast, _autocast_state, _version = internals.any_autocast, internals.autocast_state, internals.counter_of


class Calls:
    """The calls of one layer call. `identify` is asked about each tensor whose storage is not known."""

    packed: list[Saved] | None = None  # by the call that is running
    drop_at, drop_bytes = _NEVER, 0  # the count of saved tensors at which to drop some early, and how many bytes

    def __init__(self, recording: Recording, kinds: dict[Any, Any], identify: Callable[[Tensor], None]) -> None:
        self.recording, self.storages, self.kinds, self.identify = recording, recording.storages, kinds, identify
        self.slots, self.values, self.layer = recording.storages.slots, recording.graph.values, recording.layer
        self.names_values = recording.names_values
        self.needs_layouts = recording.checked or recording.partitioner.solving or recording.intensive is not None

    def record_direct(self, function: Any, args: Any, kwargs: dict[str, Any] | None) -> Any:
        """Most calls are one operator, such as `x * y`. Their arguments' types tell all that `record` would find."""
        key = function, _any_autocast() and _autocast_state(), _default_dtype(), *map(type, args)
        if kwargs:
            key += (*kwargs, *map(type, kwargs.values()), kwargs.get("inplace"))
        elif function is _LINEAR:
            key += args[0].ndim, args[1].ndim, args[1].requires_grad
        if (shortcut := self.kinds.get(key)) is None:
            return self.record(function, args, kwargs, shortcut_key=key)
        recipe, count, info, outcome = shortcut
        slots, views = self.slots, None
        inputs: list[Value] = []
        tensor: Any
        for tensor in args[:count]:
            try:
                slot = slots.get(ref(tensor.untyped_storage()))
            except RuntimeError:
                raise Unsupported(SUBCLASS) from None
            if slot is None or slot.own() is not tensor or _version(tensor) != slot.version:  # type: ignore[arg-type]
                slot, layout = self._read(slot, tensor)
                if slot.exposed or slot.value.blank:
                    return self.record(function, args, kwargs)
                if layout is not None:
                    views = {**views, len(inputs): layout} if views else {len(inputs): layout}
            inputs.append(slot.value)
        packed: list[Saved] = []
        self.packed = packed
        try:
            result = function(*args, **kwargs) if kwargs else function(*args)
        finally:
            self.packed = None
        if (known := ref(held := result.untyped_storage())) in slots:
            return self.record(function, args, kwargs, None, result, packed)
        slots[known] = slot = Slot()
        for handle in packed:
            handle.slot = slots.get(ref(handle.tensor.untyped_storage()))
            if handle.slot is None:  # it saved something of its own making after all
                del slots[known]
                return self.record(function, args, kwargs, None, result, packed)
        slot.value = value = _new(Value)
        slot.own, slot.version = ref(result), _version(result)
        value.node = node = _new(CallNode)
        node.traits, node.layer, node.order, node.inputs = recipe, self.layer, next_in_order(), inputs
        node.args, node.views, node.kwargs = args[count:], views, kwargs or _NO_KEYWORDS
        if info.switches is not None:
            node.kernel_settings = Settings(info.switches[result.is_cpu])
        for source in inputs:
            source.read = True
        value.nbytes = held.nbytes()
        self.values.append(value)
        if self.names_values:
            self._describe(outcome, outcome.steps[0], [(result, slot, held)], self._locate(outcome))
        if packed and len(self.recording.saves) >= self.drop_at:
            self._drop_early()
        return result

    def record_copy(self, function: Any, args: Any, kwargs: dict[str, Any] | None) -> Any:
        """For a method such as `to` or `reshape`, which most often makes nothing. So it runs first."""
        packed: list[Saved] = []
        self.packed = packed
        try:
            result = function(*args, **kwargs) if kwargs else function(*args)
        finally:
            self.packed = None
        if result is args[0] and not packed:
            return result
        try:
            if not packed and result.untyped_storage() is args[0].untyped_storage():
                return result
        except RuntimeError:  # it has no storage
            pass
        try:
            return self.record(function, args, kwargs, None, result, packed)
        except Unsupported:
            del self.recording.saves[len(self.recording.saves) - len(packed) :]
            raise

    def record(
        self,
        function: Any,
        args: Any,
        kwargs: dict[str, Any] | None,
        how: How | None = None,
        result: Any = _NOT_RUN,
        packed: Any = None,
        shortcut_key: Any = None,
    ) -> Any:
        """Run a call and record it. `Unsupported` is raised before anything has happened that cannot be done twice."""
        key = [function, how and how.tag, _grad_mode(), _any_autocast() and _autocast_state(), _default_dtype()]
        tensors: list[Tensor] = []
        if kwargs:
            items = [*args, *kwargs.values()]
            key += kwargs
        else:
            items = [*args]
        scan(items, key, tensors, how is None or not how.is_operator)

        slots, views, plain = self.slots, None, how is None
        inputs: list[Value] = []
        for tensor in tensors:
            try:
                slot = slots.get(ref(tensor.untyped_storage()))
            except RuntimeError:
                raise Unsupported(SUBCLASS) from None
            if slot is None or slot.own() is not tensor or _version(tensor) != slot.version:
                slot, layout = self._read(slot, tensor)
                if layout is not None:
                    views = views or {}
                    views[len(inputs)] = layout
                    plain = plain and not (slot.exposed or slot.value.blank)
            inputs.append(slot.value)

        info: CallInfo | None = self.kinds.get(kind := tuple(key))
        care = None
        if info is None or info.needs_care or not plain or (info.is_heavy and len(set(inputs)) < len(inputs)):
            if result is not _NOT_RUN and (info is None or how is not None):  # to be run again, under the log
                del self.recording.saves[len(self.recording.saves) - len(packed) :]
                result = _NOT_RUN
            care = Care(self.recording, self.kinds, kind, function, args, kwargs or {}, how, items, tensors, inputs)
        if result is _NOT_RUN:
            self.packed = packed = []
            try:
                if care is not None:
                    result = care.run(packed)
                else:
                    result = function(*args, **kwargs) if kwargs else function(*args)
            finally:
                self.packed = None
        if care is not None:
            info = care.info_after_run()
            if care.note_if_not_plain(result, packed):
                return result
        assert info is not None

        # The outcome is known by a number with one digit for each result and save: whether its storage is new.
        outcome_key, fresh = 1, []
        for tensor in (result,) if type(result) is Tensor else results_of(result).values():
            outcome_key *= 4
            if (known := ref(held := tensor.untyped_storage())) not in slots:
                slots[known] = slot = Slot()
                fresh.append((tensor, slot, held))
                outcome_key += 1
        for handle in packed:
            outcome_key = outcome_key * 4 + 2
            if (slot := slots.get(known := ref(held := handle.tensor.untyped_storage()))) is None:
                slots[known] = slot = Slot()
                fresh.append((handle.tensor, slot, held))
                outcome_key += 1
            handle.slot = slot
        if not (fresh or info.writes):
            return result
        if key[3] and info.is_heavy and tensors:  # a cast is a node of its own only if it is not copied again
            outcome_key = outcome_key * 2 + tensors[0].is_contiguous()

        outcome = info.outcomes.get(outcome_key)
        if care is None and (outcome is None or (outcome.needs_care and not _is_usual(outcome, fresh, tensors))):
            care = Care(self.recording, self.kinds, kind, function, args, kwargs or {}, how, items, tensors, inputs)
        if care is not None and (outcome := care.settle(outcome_key, result, packed, fresh)) is None:
            return result
        assert outcome is not None
        if shortcut_key is not None and outcome.alone and not care and _has_shortcut(function, args, kwargs, outcome):
            self.kinds[shortcut_key] = outcome.alone, len(tensors), info, outcome
        self._add_nodes(info, outcome, items, tensors, inputs, views, fresh, care)
        if packed:
            if outcome.saves_inside:
                self.recording.last_unsettled = max(self.recording.last_unsettled, len(self.recording.saves))
            if len(self.recording.saves) >= self.drop_at:
                self._drop_early()
        return result

    def _drop_early(self) -> None:
        self.drop_at = _NEVER
        early_drops.drop_finished(self.recording, self.drop_bytes)

    def _read(self, slot: Slot | None, tensor: Tensor) -> tuple[Slot, storage.Layout | None]:
        """For a tensor that is new to the layer, or a view, or has been written to."""
        storages = self.storages
        if slot is None and type(tensor) is torch.nn.Parameter:
            return storages.enter(tensor, argument=False), None
        if not storage.is_plain(tensor):
            raise Unsupported(SUBCLASS)
        if slot is None:
            self.identify(tensor)
            slot = storages.slot_of(tensor)
        storages.observe(slot, tensor)
        if slot.own() is tensor:
            return slot, None
        storages.watch(slot, tensor)
        return slot, storage.layout_of(tensor)

    def _add_nodes(
        self,
        info: CallInfo,
        outcome: Outcome,
        items: list[Any],
        tensors: list[Tensor],
        inputs: list[Value],
        views: dict[int, storage.Layout] | None,
        fresh: list[Fresh],
        care: Care | None,
    ) -> None:
        for value in inputs:
            value.read = True
        describes = self.names_values or outcome.marks_values or info.verdict is not None
        site = self._locate(outcome) if describes else None
        part = None
        for step in outcome.steps:
            recipe, products, how_much, cast_of = step
            node = _new(CallNode)
            node.traits, node.layer, node.order = recipe, self.layer, next_in_order()
            if how_much is _CAST:
                node.inputs = [inputs[cast_of]]
                if views and cast_of in views:
                    node.views = {0: views.pop(cast_of)}
                tensor, slot, held = fresh[place := products[0].place]
                fresh[place] = storage.owner_of(tensor), slot, held
            else:
                node.inputs, node.args, node.views = inputs, items, views
                if recipe.tensors_first:
                    node.args = items[len(tensors) : len(items) - len(recipe.names)]
                    if recipe.names:
                        node.kwargs = dict(zip(recipe.names, items[-len(recipe.names) :], strict=True))
                if not recipe.is_simple:
                    self._complete(node, info, tensors, care)
                if part is not None:
                    part.whole = ref(node)
                part = node
            for product in products:
                tensor, slot, held = fresh[product.place]
                slot.value = value = _new(Value)
                value.node, value.nbytes, value.position = node, held.nbytes(), product.position
                slot.own, slot.version = ref(tensor), _version(tensor)
                self.values.append(value)
            if site is not None:
                self._describe(outcome, step, fresh, site)
            if how_much is _CAST:  # the call's other nodes read it in place of the argument
                inputs[cast_of], value.read = value, True
        if care is not None:
            care.finish(outcome, fresh)

    def _complete(self, node: CallNode, info: CallInfo, tensors: list[Tensor], care: Care | None) -> None:
        recipe = node.traits
        if info.switches is not None:
            node.kernel_settings = Settings(info.switches[not tensors or tensors[0].is_cpu])
        if care is not None:
            node.draw = care.draw
            if recipe.written:
                written = (node.inputs[index] for index in recipe.written if index not in recipe.blank)
                node.overwrites = list(dict.fromkeys(written))
        if recipe.blank:
            node.blanks = [
                (at, learning.blank_layout(recipe.function, tensors[at]), tensors[at].device) for at in recipe.blank
            ]
            read = [index for index in range(len(tensors)) if index not in recipe.blank]
            views = node.views or {}
            node.views = {place: views[index] for place, index in enumerate(read) if index in views}
            node.inputs = [node.inputs[index] for index in read]

    def _locate(self, outcome: Outcome) -> tuple[str, dict[str, int]]:
        """The running submodule, and how often it has run each of this call's operators before."""
        if not self.names_values:
            return "", {}
        recording, firsts = self.recording, {}
        path, counts = frames.module_path(recording.paths), recording.counts
        for label, count in outcome.counts:
            firsts[label] = first = counts.get(site := (path, label), 0)
            counts[site] = first + count
        if outcome.attention:
            recording.attention.add(outcome.attention)
        return path, firsts

    def _describe(self, outcome: Outcome, step: Step, fresh: list[Fresh], site: tuple[str, dict[str, int]]) -> None:
        """Name the values that one node makes, and place them."""
        recording, (path, firsts) = self.recording, site
        node = fresh[step.products[0].place][1].value.node
        assert isinstance(node, CallNode)
        node.path, weight = path, True
        for source in node.inputs:
            if not source.weight:
                weight = False
                break
        if node.traits.kind is not _CHEAP:
            node.compute_intensive = _is_intensive(node, outcome)
        if self.needs_layouts:
            recording.graph.nodes.append(node)
        for product in step.products:
            tensor, slot, _ = fresh[product.place]
            value = slot.value
            value.weight = weight
            if firsts and (name := product.name) is not None:
                value.name = path, name[0], firsts[name[0]] + name[1], name[2]
            if self.needs_layouts or node.traits.verdict is not None:
                value.layout = storage.layout_of(tensor)
            if product.decides:
                value.node, value.name, value.placement = None, None, Placement.SAVE
                self.storages.hold(value, tensor)
            else:
                recording.place(value, node, tensor)
            if product.blank:
                value.blank, slot.own = True, NO_TENSOR
            if recording.checked:
                self._note_checksum(value, node, product, outcome, tensor)
                slot.own = NO_TENSOR

    def _note_checksum(self, value: Value, node: CallNode, product: Product, outcome: Outcome, tensor: Tensor) -> None:
        # On an accelerator, or on several threads, some kernels add in no fixed order.
        serial = tensor.is_cpu and torch.get_num_threads() == 1
        unordered = any(
            (op.unordered and not serial) or (op.convolves and not tensor.is_cpu) for op in outcome.operators
        )
        self.recording.unordered |= unordered
        ordered = not unordered and all(source.repeats for source in node.inputs)
        value.repeats = product.decides or (product.repeats and ordered)
        value.checksum = storage.checksum(tensor)


def _has_shortcut(function: Any, args: Any, kwargs: dict[str, Any] | None, outcome: Outcome) -> bool:
    """Only a function that is its operator and no more, given tensors and numbers, does the same for any of those."""
    is_operator = f"aten::{getattr(function, '__name__', '').strip('_')}" == outcome.operators[0].name
    # A matmul in a call with no gradient would be learnt with no autograd, which another call of it may need.
    is_operator = is_operator and outcome.operators[0].kind is _CHEAP
    others = [item for item in (*args, *(kwargs or {}).values()) if not isinstance(item, Tensor)]
    return (
        (is_operator or function is _LINEAR)
        and internals.namespace_of(function) is None
        and _CONSTANTS.issuperset(map(type, others))
    )


def _is_usual(outcome: Outcome, fresh: list[Fresh], tensors: list[Tensor]) -> bool:
    """Whether the few things that can differ within an outcome are as they most often are."""
    if outcome.unexplained or (outcome.may_leave_device and fresh and fresh[0][0].is_cpu and not tensors[-1].is_cpu):
        return False
    for place, argument in outcome.casts:  # noqa: SIM110 (a generator would take twice as long)
        if not Care.is_cast_of(fresh[place][0], tensors[argument]):
            return False
    return True


def _is_intensive(node: CallNode, outcome: Outcome) -> bool:
    """A product of two activations, as in unfused attention, is cheap for the bytes that it would keep."""
    recipe = node.traits
    if recipe.kind is Kind.MATMUL:
        shift = len(recipe.blank)  # an unused addend comes first
        weights = {index for index, value in enumerate(node.inputs, shift) if value.weight}
        return any(operand <= weights for operand in outcome.operands)
    if recipe.kind is Kind.FOREIGN:  # priced by what it is handed
        return any(value.weight and recipe.is_matrix[index] for index, value in enumerate(node.inputs))
    return recipe.kind is not Kind.COLLECTIVE
