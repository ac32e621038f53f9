"""Recording one torch function call, or one operator, on the tape. This is the steady path.

A node holds this call's own arguments, and nothing is compared with an earlier call. So shapes, numbers, routing and
hooks may change freely. Only a kind of call that has never been met runs under a dispatch mode (see `learning.py`).

This code runs for every call of every step, and a GPU waits for it. So it does the usual case in line. Whatever only
some calls need is in `slow_path.py`, and what only some policies need is in `naming.py`.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.nn import Parameter

from ckpt.compat import backends, frames, torch_tensors
from ckpt.engine.capture import early_drops, learning
from ckpt.engine.capture.learning import IGNORE_AUTOCAST, CallInfo, How, Outcome, TorchCall
from ckpt.engine.capture.naming import Namer
from ckpt.engine.capture.recording import Recording
from ckpt.engine.capture.slow_path import NeedsLog, SlowCall, is_cast_of
from ckpt.engine.capture.storages import Fresh, Slot
from ckpt.engine.graph import storage
from ckpt.engine.graph.arguments import Unsupported, scan
from ckpt.engine.graph.opaque import SUBCLASS
from ckpt.engine.runtime import randomness
from ckpt.engine.runtime.call_node import CallNode, results_of
from ckpt.engine.runtime.randomness import Draw
from ckpt.engine.runtime.saved import Saved
from ckpt.engine.runtime.settings import Settings

Views = dict[int, storage.Layout] | None
Ran = tuple[Any, list[Saved]]  # a call's result, and what autograd saved in it

_NEVER, _LINEAR = 1 << 60, torch.nn.functional.linear
_SPECIAL = frozenset({_LINEAR, *learning.TAKE_A_LIST})  # more than the types of their arguments tells them apart
_grad_mode, _default_dtype = torch.is_grad_enabled, torch.get_default_dtype
_any_autocast, _autocast_state, _version = backends.any_autocast, backends.autocast_state, torch_tensors.counter_of


class CallRecorder:
    """The calls of one layer call. `identify` is asked about each tensor whose storage is not known."""

    def __init__(self, recording: Recording, kinds: dict[Any, Any], identify: Callable[[Tensor], None]) -> None:
        self.recording, self.storages, self.kinds, self.identify = recording, recording.storages, kinds, identify
        self.slots, self.tape = recording.storages.slots, recording.tape
        self.saves, self.namer = recording.saves, Namer(recording)
        self.entries, self.nodes, self.sizes = self.tape.entries, self.tape.nodes, self.tape.sizes
        self.names_values = recording.names_values
        self.packed: list[Saved] | None = None  # by the call that is running
        self.drop_at = _NEVER  # the count of saved tensors at which to drop some,
        self.drop_bytes = 0  # and how many bytes

    def record_direct(self, function: Any, args: Any, kwargs: dict[str, Any] | None, result: Any = None) -> Any:
        """The shortcut. Most calls are one operator, as `x * y` is, and their arguments' types tell all.

        `result` is given for a copy, which has been made already.
        """
        autocast = _any_autocast() and function not in IGNORE_AUTOCAST and _autocast_state()
        key = function, autocast, _default_dtype(), *map(type, args)
        if kwargs:
            key += (*kwargs, *map(type, kwargs.values()), kwargs.get("inplace"))
        if function in _SPECIAL:
            if function is _LINEAR:
                key += () if kwargs else (args[0].ndim, args[1].ndim, args[1].requires_grad)
            elif args and type(args[0]) in (tuple, list):
                key += (*map(type, args[0]),)
        if (shortcut := self.kinds.get(key)) is None:
            return self.record(function, args, kwargs, None, None if result is None else (result, []), key)
        node, slots = CallNode(), self.slots
        node.traits, count, outcome, switches = shortcut
        inputs: tuple[int, ...] = ()
        for tensor in args[:count] if count else args[0]:
            try:
                slot = slots.get(ref(tensor.untyped_storage()))
            except RuntimeError:
                raise Unsupported(SUBCLASS.reason) from None
            if slot is None or slot.own() is not tensor or _version(tensor) != slot.version:  # type: ignore[arg-type]
                slot, layout = self._read(slot, tensor)
                if layout is not None:
                    if slot.exposed or slot.value in self.storages.blank:
                        return self.record(function, args, kwargs, None, None if result is None else (result, []))
                    node.views = {**node.views, len(inputs): layout} if node.views else {len(inputs): layout}
            inputs += (slot.value,)
        packed: list[Saved]
        self.packed = packed = []
        try:
            if result is None:
                result = function(*args, **kwargs) if kwargs else function(*args)
        finally:
            self.packed = None
        if slots.setdefault(known := ref(held := result.untyped_storage()), slot := Slot()) is not slot:
            return self.record(function, args, kwargs, None, (result, packed))
        try:
            for handle in packed:
                handle.slot = slots[ref(handle.tensor.untyped_storage())]
        except KeyError:  # it saved something of its own making after all
            del slots[known]
            return self.record(function, args, kwargs, None, (result, packed))
        slot.value = len(self.sizes)
        slot.own = ref(result)
        slot.version = _version(result)
        node.args = args[count or 1 :]
        if kwargs:
            node.kwargs = kwargs
        if switches:
            node.kernel_settings = Settings(switches[result.is_cpu])
        self.entries.append(inputs)
        self.nodes.append(node)
        self.sizes.append(held.nbytes())
        if self.names_values:
            self.namer.describe_simple(outcome, inputs, slot, result)
        if packed and len(self.saves) >= self.drop_at:
            self._drop_early()
        return result

    def record_copy(self, function: Any, args: Any, kwargs: dict[str, Any] | None) -> Any:
        """For a method such as `to` or `reshape`, which most often makes nothing. So it runs first."""
        packed: list[Saved]
        self.packed = packed = []
        try:
            result = function(*args, **kwargs) if kwargs else function(*args)
        finally:
            self.packed = None
        try:
            if not packed and (result is args[0] or result.untyped_storage() is args[0].untyped_storage()):
                return result
        except RuntimeError:  # it has no storage
            pass
        try:
            if not packed and type(result) is Tensor and result.device == args[0].device:
                return self.record_direct(function, args, kwargs, result)
            return self.record(function, args, kwargs, None, (result, packed))
        except Unsupported:
            self.recording.forget_saves(len(packed))
            raise

    def record(
        self,
        function: Any,
        args: Any,
        kwargs: dict[str, Any] | None,
        how: How | None = None,
        ran: Ran | None = None,
        shortcut_key: Any = None,
        wants_log: bool = False,
    ) -> Any:
        """Run a call and record it. `Unsupported` is raised before anything has happened that cannot be done twice."""
        autocast = (shortcut_key and shortcut_key[1]) or (_any_autocast() and _autocast_state())
        key = [function, how and how.tag, _grad_mode(), autocast, _default_dtype()]
        tensors: list[Tensor] = []
        if kwargs:
            items = [*args, *kwargs.values()]
            key += kwargs
        else:
            items = [*args]
        scan(items, key, tensors, how is None or not how.is_operator)
        inputs, views, plain = self.inputs_of(tensors)
        info: CallInfo | None = self.kinds.get(kind := tuple(key))

        slow = draw = None
        plain = plain and how is None and not (wants_log or (info and info.is_heavy and len(set(inputs)) < len(inputs)))
        if info and plain and not info.needs_slow_path and (not info.draws or (draw := _draw_for(tensors[0]))):
            result, packed = ran or self._run(function, args, kwargs, draw, [])
        else:
            slow = SlowCall(
                self.recording, self.kinds, kind, TorchCall.of(function, args, kwargs, how, items, tensors), inputs
            )
            slow.wants_log = wants_log
            if ran and slow.info is None:  # to be run again, under the log
                self.recording.forget_saves(len(ran[1]))
                ran = None
            packed = []
            result, packed = ran or self._run(slow.run, (packed,), None, None, packed)
            if slow.ends_without_nodes(result, packed):
                return result
            info, draw = slow.info, slow.draw
            assert info is not None

        outcome_key, fresh = self._products(result, packed)
        if not (fresh or info.writes):
            return result
        if autocast and info.is_heavy and tensors:  # a cast is a node of its own only if it is not copied again
            outcome_key = outcome_key * 2 + tensors[0].is_contiguous()
        outcome = info.outcomes.get(outcome_key)
        if slow is None and (outcome is None or (outcome.needs_slow_path and not _is_usual(outcome, fresh, tensors))):
            slow = SlowCall(
                self.recording, self.kinds, kind, TorchCall.of(function, args, kwargs, how, items, tensors), inputs
            )
            slow.draw = draw
        if slow is not None:
            try:
                slow.owns_products, wants_log = ran is None, False
                outcome = slow.settle(outcome_key, result, packed, fresh)
            except NeedsLog:
                slow.undo(packed, fresh)
                result, wants_log = None, True
            if wants_log:  # outside the handler, whose traceback holds the products
                return self.record(function, args, kwargs, how, wants_log=True)
            if outcome is None:
                return result
        assert outcome is not None
        if (
            outcome.alone
            and shortcut_key
            and tensors
            and not slow
            and learning.has_shortcut(function, args, kwargs, outcome, is_copy=ran is not None)
        ):
            count = 0 if outcome.alone.takes_a_list else len(tensors)
            self.kinds[shortcut_key] = outcome.alone, count, outcome, info.switches

        self._add_nodes(info, outcome, items, tensors, inputs, views, fresh, draw)
        if self.namer.is_on or outcome.marks_values:
            self.namer.describe(outcome, fresh)
        if slow is not None:
            slow.finish(fresh)
        if packed:
            if outcome.saves_inside:
                self.recording.last_unsettled = len(self.saves)
            if len(self.saves) >= self.drop_at:
                self._drop_early()
        return result

    def _run(
        self, function: Any, args: Any, kwargs: dict[str, Any] | None, draw: Draw | None, packed: list[Saved]
    ) -> Ran:
        self.packed = packed
        try:
            if draw is None:
                return function(*args, **kwargs) if kwargs else function(*args), packed
            self.recording.draws.append(draw)
            return draw.first(function, args, kwargs or {}), packed
        finally:
            self.packed = None

    def _drop_early(self) -> None:
        self.drop_at = _NEVER
        early_drops.drop_finished(self.recording, self.drop_bytes)

    def inputs_of(self, tensors: list[Tensor]) -> tuple[list[int], Views, bool]:
        """Their values, the layouts of those that are views, and whether all can be read on the quick path."""
        slots, views, plain = self.slots, None, True
        inputs: list[int] = []
        for tensor in tensors:
            try:
                slot = slots.get(ref(tensor.untyped_storage()))
            except RuntimeError:
                raise Unsupported(SUBCLASS.reason) from None
            if slot is None or slot.own() is not tensor or _version(tensor) != slot.version:
                slot, layout = self._read(slot, tensor)
                if layout is not None:
                    views = views or {}
                    views[len(inputs)] = layout
                    plain = plain and not (slot.exposed or slot.value in self.storages.blank)
            inputs.append(slot.value)
        return inputs, views, plain

    def _read(self, slot: Slot | None, tensor: Tensor) -> tuple[Slot, storage.Layout | None]:
        """For a tensor that is new to the layer, or a view, or has been written to."""
        storages = self.storages
        if slot is None:
            if type(tensor) is Parameter:
                return storages.enter_weight(tensor), None
        elif type(tensor) is Tensor and (own := slot.own()) is not None and torch_tensors.base_of(tensor) is own:
            is_untouched = _version(tensor) == slot.version  # a view shares the version counter
            if is_untouched and not tensor.is_nested:
                return slot, storage.layout_of(tensor)
        if not storage.is_plain(tensor):
            raise Unsupported(SUBCLASS.reason)
        if slot is None:
            self.identify(tensor)
            slot = storages.slot_of(tensor)
        storages.observe(slot, tensor)
        if slot.own() is tensor:
            return slot, None
        storages.watch(slot, tensor)
        return slot, storage.layout_of(tensor)

    def _products(self, result: Any, packed: list[Saved]) -> tuple[int, list[Fresh]]:
        """The tensors with a new storage, and a number with a digit for each result and save that says which it is."""
        slots, outcome_key, fresh = self.slots, 1, []
        for tensor in (result,) if type(result) is Tensor else results_of(result).values():
            outcome_key *= 4
            if (known := ref(held := tensor.untyped_storage())) not in slots:
                slots[known] = slot = Slot()
                fresh.append((tensor, slot, held))
                outcome_key += 1
        for handle in packed:
            if (known := ref(held := handle.tensor.untyped_storage())) in slots:
                handle.slot, outcome_key = slots[known], outcome_key * 4 + 2
            else:
                handle.slot = slots[known] = slot = Slot()
                fresh.append((handle.tensor, slot, held))
                outcome_key = outcome_key * 4 + 3
        return outcome_key, fresh

    def _add_nodes(
        self,
        info: CallInfo,
        outcome: Outcome,
        items: list[Any],
        tensors: list[Tensor],
        inputs: list[int],
        views: Views,
        fresh: list[Fresh],
        draw: Draw | None,
    ) -> None:
        tape = self.tape
        for place, argument, recipe in outcome.casts:  # the call's other nodes read each in place of the argument
            saved, slot, held = fresh[place]
            fresh[place] = (tensor := storage.owner_of(saved)), slot, held
            (node := CallNode()).traits = recipe
            if views and argument in views:
                node.views = {0: views.pop(argument)}
            slot.value = inputs[argument] = tape.add_product(tape.add_node(node, [inputs[argument]]), 0, held.nbytes())
            slot.own, slot.version = ref(tensor), _version(tensor)
        index = None
        for recipe, products in outcome.parts:
            node, read = CallNode(), inputs
            node.traits, node.views, node.args, node.draw = recipe, views, items, draw
            if recipe.tensors_first:
                node.args = items[1 if recipe.takes_a_list else len(tensors) :]
                if recipe.names:
                    node.kwargs = {name: node.args.pop() for name in reversed(recipe.names)}
            if info.switches:
                node.kernel_settings = Settings(info.switches[not tensors or tensors[0].is_cpu])
            if recipe.written or recipe.blank:
                read = _note_unusual_arguments(node, tensors, inputs)
            if index is not None:
                tape.parts.append(index)
            index = tape.add_node(node, read)
            for place, position in products:
                tensor, slot, held = fresh[place]
                slot.value = tape.add_product(index, position, held.nbytes())
                slot.own, slot.version = ref(tensor), _version(tensor)


def _note_unusual_arguments(node: CallNode, tensors: list[Tensor], inputs: list[int]) -> list[int]:
    """Those that the call writes to, and those whose content it does not read. Returns the values that it does read."""
    recipe = node.traits
    node.overwrites = [*dict.fromkeys([inputs[at] for at in recipe.written if at not in recipe.blank])]
    if not recipe.blank:
        return inputs
    layout_for = learning.blank_layout
    node.blanks = [(at, layout_for(recipe.function, tensors[at]), tensors[at].device) for at in recipe.blank]
    read, views = [index for index in range(len(tensors)) if index not in recipe.blank], node.views
    node.views = views and {place: views[index] for place, index in enumerate(read) if index in views}
    return [inputs[index] for index in read]


def _draw_for(tensor: Tensor) -> Draw | None:
    """For a call that draws on the device of this argument. None if that takes the slow path."""
    if randomness.is_capturing():
        return None
    if tensor.is_cpu:
        return None if frames.other_threads_are_at_work() else Draw(torch.default_generator)
    generator = randomness.generator_of((), tensor.device)
    return None if generator is None else Draw(generator)


def _is_usual(outcome: Outcome, fresh: list[Fresh], tensors: list[Tensor]) -> bool:
    """Whether the few things that can differ within an outcome are as they most often are."""
    if outcome.unexplained or (outcome.may_leave_device and fresh and fresh[0][0].is_cpu and not tensors[-1].is_cpu):
        return False
    for place, argument, _ in outcome.casts:  # noqa: SIM110 (a generator would take twice as long)
        if not is_cast_of(fresh[place][0], tensors[argument]):
            return False
    return True
