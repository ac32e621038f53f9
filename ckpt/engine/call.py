"""One checkpointed call of a layer, from its arguments to the moment when only the kept values are left."""

from __future__ import annotations

import collections
import functools
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from torch import Tensor, nn

from ckpt.compat import internals
from ckpt.engine.capture.recorder import Recorder
from ckpt.engine.capture.slots import SMALL_BUFFER, Slots
from ckpt.engine.capture.tape import SUBCLASS, Tape
from ckpt.engine.graph import storage
from ckpt.engine.graph.op_info import OpInfo
from ckpt.engine.graph.values import Value, reachable
from ckpt.engine.journal import Journal
from ckpt.engine.layer import Layer
from ckpt.engine.parallel import units, wrappers
from ckpt.engine.partition.partitioners import Choice, ListedChoice, SelectiveChoice
from ckpt.engine.parts import attention_cores
from ckpt.engine.rerun.layer_node import Rerun
from ckpt.engine.runtime import randomness
from ckpt.engine.runtime.handover import Handover
from ckpt.engine.runtime.outer_modes import Unwatched
from ckpt.engine.runtime.residual import Residual
from ckpt.engine.runtime.saved import follow_write, note_returned
from ckpt.integrations.attention import UNFUSED


class Call:
    """A first call is *careful*: it holds every saved tensor until the layer ends, so that whatever it finds out on the
    way, it can still keep them or hand them to a rerun. Later calls drop as they go, unless the layer has given cause
    for doubt.
    """

    def __init__(
        self,
        layer: Layer,
        module: nn.Module,
        forward: Callable[..., Any],
        args: Any,
        kwargs: dict[str, Any],
        journaled: bool = False,
        earlier: Sequence[tuple[str, OpInfo]] | None = None,
    ) -> None:
        """With `earlier`, it records only the rest of a call that has run those operators already."""
        self.layer, self.forward, self.args, self.kwargs = layer, forward, args, kwargs
        self.module = module
        stack, known = layer.stack, layer.experience
        if known.stale:
            known.paths = {id(submodule): path for path, submodule in module.named_modules()}
        self.inner_units = units.units_inside(module) if known.stale or known.holds_units else []
        known.holds_units = bool(self.inner_units)
        capturing = randomness.is_capturing()
        checked = (not known.seen or known.always_check or stack.check == "always") and not capturing
        careful = checked or known.stale or known.doubt is not None
        may_rerun = stack.engine == "rerun" or (stack.engine == "auto" and careful and not layer.selective)
        may_rerun = may_rerun and earlier is None
        if may_rerun and not known.seen:  # a lazy module's first call cannot be repeated
            may_rerun = not any(map(nn.parameter.is_lazy, (*module.parameters(), *module.buffers())))
        with internals.no_torch_function(), Unwatched():
            self.rerun = Rerun(layer.name, module, forward, args, kwargs) if may_rerun and not capturing else None
            slots = Slots(layer.name, careful, checked, rerunnable=self.rerun is not None)
            given = _inputs(args, kwargs)
            slots.meet_wrappers(given)
            self.inputs = [tensor for tensor in wrappers.locals_in(given) if storage.is_plain(tensor)]
            group, handed_over = layer.join(self.inputs)
            self.tape = Tape(slots, group, self._choice(), known.seen)
            self._enter(handed_over)
        self.journal = Journal(self.tape) if journaled else None
        if earlier is not None:
            slots.continues = True
            self.tape.counts = {key: count - 1 for key, count in collections.Counter(earlier).items()}

    def run(self) -> Any:
        outputs, failed = None, True
        try:
            outputs = self.recorder().run(self.forward, self.args, self.kwargs, self.journal)
            failed = False
            return outputs
        finally:
            self.end(outputs, failed)

    def recorder(self) -> Recorder:
        return Recorder(self.tape, self.layer.experience.paths, self.layer.selective, bool(self.inner_units))

    def end(self, outputs: Any, failed: bool) -> None:
        with internals.no_torch_function(), Unwatched():
            if failed:
                self._abandon()
                return
            returned = list(storage.tensors_in(outputs))
            if self.journal is not None:
                self.journal.close(returned)
            self._finish(returned)
            if self.journal is not None:
                self.layer.experience.habit.learn(self.tape, self.journal, self._could_be_routine(returned))

    def _could_be_routine(self, returned: Sequence[Tensor]) -> bool:
        """A saved output has to be followed after the layer ends."""
        slots = self.tape.slots
        if slots.careful or slots.wrappers or self.inner_units or self.layer.experience.stale:
            return False
        return not any((slot := slots.find(t)) and slot.saved for t in returned if storage.is_plain(t))

    def _choice(self) -> Choice:
        layer = self.layer
        if not layer.selective:
            return Choice()
        if layer.listed is not None:
            return ListedChoice(layer.listed)
        # A rerun needs every dear result, so there is nothing to choose unless parts are named.
        solving = layer.experience.stale and (layer.parts is not None or self.rerun is None)
        return SelectiveChoice(layer.parts, layer.experience.decisions, solving)

    def _enter(self, handed_over: Sequence[tuple[Tensor, Value]]) -> None:
        slots = self.tape.slots
        for tensor, value in handed_over:
            value.wanted = False  # whatever its own layer thought of it, this one must not keep it
            slots.enter(tensor, argument=True, handed_over=value)
        fresh = [tensor for tensor in self.inputs if slots.find(tensor) is None]
        buffers: list[Tensor] = []
        if self.rerun is not None and slots.careful:
            flowing = [t for t in fresh if (t.requires_grad or t is self.inputs[0]) and not storage.is_parameter(t)]
            passed = {tensor.untyped_storage() for tensor in self.inputs}
            buffers = [tensor for tensor in self.rerun.small_buffers() if tensor.untyped_storage() not in passed]
            slots.set_aside([*flowing, *buffers])
        for tensor in fresh:
            if slots.find(tensor) is None:
                slots.enter(tensor, argument=True)
        for tensor in buffers:
            if not tensor.untyped_storage().resizable():  # a NumPy view of it was taken at some time
                slots.distrust(slots.slot_of(tensor), tensor, "")
        if self.rerun is not None and self.layer.selective:
            self.tape.on_dear = functools.partial(self.rerun.serve, slots)

    def _abandon(self) -> None:
        """The layer raised. Its graph may be on its way out, but must not be left in a cycle."""
        slots = self.tape.slots
        for keep in {*(value.keep for value in slots.values), *(slot.origin for slot in slots.entered)}:
            if keep is not None:
                keep.seal()

    def _finish(self, returned: list[Tensor]) -> None:
        tape, slots, known = self.tape, self.tape.slots, self.layer.experience
        try:
            outputs = wrappers.locals_in(returned)
            tape.close([tensor for tensor in outputs if storage.is_plain(tensor)])
            saved = {slot.value: None for ref, slot in tape.saved if slot is not None and ref() is not None}
            if slots.careful:
                known.attention = tape.attention | ({UNFUSED} if attention_cores(tape.nodes) else set())
            if isinstance(tape.choice, SelectiveChoice) and tape.choice.solving:
                tape.choice.solve(tape.nodes, slots.values, saved)
            _settle(slots.values, slots.careful)
            doubt = self._doubt_that_costs_memory(saved)
            rerun = self._rerun_if_better(doubt)
            if rerun is None:
                self._point_saved_at_values()
                self._copy_buffers()
                keeps = [value.keep for value in slots.values if value.keep is not None]
            else:
                rerun.adopt(tape, known.paths, keeps_some=self.layer.selective)
                rerun.inner_units = self.inner_units
                rerun.expect(outputs if slots.checked else ())
                held = [*rerun.inputs, *(saved if self.layer.selective else ())]
                keeps = list({value.keep: None for value in held if value.keep is not None})
            if tape.peers or self.inner_units:
                self._agree_with_peers(reran=rerun is not None)
        except BaseException:
            self._abandon()
            raise
        for keep in keeps:
            keep.seal()
        sharded = [*units.units_of(self.module), *self.inner_units]
        if sharded:
            _link_to_units(keeps, sharded)
        elif slots.careful:
            units.refuse_swap_by_hooks(self.layer.name, self.module)
        _watch_wrappers(keeps, [*slots.wrappers.values(), *returned])
        tape.group.saved.extend(ref for ref, _ in tape.saved)
        self._stow(slots.values if rerun is None else rerun.inputs)
        self._hand_over(returned, rerun, keeps, sharded)
        self._follow_outputs(outputs)
        self.layer.learn(tape, doubt, reran=rerun is not None)
        if rerun is None and slots.doubt and all(value.node is None for value in saved):
            self.layer.warn_of_nothing_to_drop(slots.doubt)

    def _agree_with_peers(self, reran: bool) -> None:
        """A rerun redoes every collective and a replay only those it needs, so ranks must share the engine as well."""
        stack, name = self.layer.stack, self.layer.name
        groups = [group for group, replayable in self.tape.peers if replayable or reran]
        stack.agree_with(groups, name, f"{'rerun' if reran else 'replay'} of {name}")
        stack.agree_with((unit.peers for unit in self.inner_units), name)

    def _doubt_that_costs_memory(self, saved: Iterable[Value]) -> str | None:
        """Why replay must keep something beside the layer's input, if a rerun would not."""
        if self.tape.slots.doubt is None or self.layer.selective:
            return None
        if any(slot is None and ref() is not None for ref, slot in self.tape.saved):
            return SUBCLASS
        pending, visited = list(saved), set()
        while pending:
            value = pending.pop()
            if value.node is not None:
                if value.node not in visited:
                    visited.add(value.node)
                    pending.extend(value.node.inputs)
            elif value.keep is not None and value.keep.tensor.is_floating_point() and not value.weight:
                if value.doubt:
                    return value.doubt
                if value.name is not None:  # an operator's result is kept only if something it was made from is lost
                    return self.tape.slots.doubt
        return None

    def _rerun_if_better(self, doubt: str | None) -> Rerun | None:
        possible = self.tape.slots.rerunnable and not self.tape.altered
        possible = possible and not (self.layer.selective and self.tape.raw_attention)
        return self.rerun if possible and (doubt or self.layer.stack.engine == "rerun") else None

    def _point_saved_at_values(self) -> None:
        for ref, slot in self.tape.saved:
            saved = ref()
            if saved is None or slot is None or (slot.external and not slot.argument):
                continue
            slot.value.saved = True
            if slot.value.keep is None or saved.value is not None:
                saved.drop(slot.value)

    def _copy_buffers(self) -> None:
        """Buffers move on before the backward: in a forward under `no_grad`, in DDP's broadcast, through `.data`."""
        input_bytes = self.inputs[0].nbytes if self.inputs else 0
        for slot in self.tape.slots.entered:
            value = slot.value
            if value.keep is None or not value.read or slot.argument or slot.parameter:
                continue
            # Statistics are vectors. A mask or a table would cost each layer a copy, and seldom changes.
            vector = value.keep.shape.numel() in (1, *value.keep.shape) and value.nbytes <= input_bytes // 8
            if vector or (slot.overwritten and value.nbytes <= max(input_bytes, SMALL_BUFFER)):
                value.keep.copy()

    def _stow(self, values: Iterable[Value]) -> None:
        """Hand kept activations to the saved-tensor hooks around the layer, or split the input across ranks."""
        outer, split = internals.outer_saved_hooks(), self.layer.stack.split
        if outer is None and split is None:
            return
        slots = self.tape.slots
        first = slots.find(self.inputs[0]) if self.inputs else None
        main = None if first is None else first.origin or first.first.keep
        by_storage = {}
        for value in values:
            stowage = split if split is not None and value.keep is main else outer
            if stowage is not None and value.keep is not None and not value.weight:
                by_storage[id(value.keep.held)] = value, value.keep, value.keep.held, stowage
        for ref, _ in self.tape.saved:
            if (saved := ref()) is not None and saved.value is None and saved.layout is not None:
                entry = by_storage.get(id(saved.tensor.untyped_storage()))
                if entry is not None:
                    saved.drop(entry[0])
        needed = reachable(value for _, value in self.tape.group.dropped())
        for value, keep, _, stowage in by_storage.values():
            if value in needed:
                keep.stow(stowage, slots.checked)

    def _follow_outputs(self, outputs: Sequence[Tensor]) -> None:
        """An output that was also saved may yet be written to. Where a group ends, the next layer holds it anyway."""
        tape = self.tape
        held = tape.group.handover is None and self.layer.stack.split is None and not internals.outer_saved_hooks()
        for output in filter(storage.is_plain, outputs):
            if (returned := tape.slots.find(output)) is not None and returned.saved and not returned.parameter:
                note_returned(output, [ref for ref, slot in tape.saved if slot is returned])
            if held:
                follow_write(output)

    def _hand_over(
        self, outputs: Sequence[Tensor], rerun: Rerun | None, keeps: Sequence[Residual], sharded: Sequence[units.Unit]
    ) -> None:
        stack, group, slots = self.layer.stack, self.tape.group, self.tape.slots
        group.length += 1
        if not self.layer.hands_over(group):
            return
        rebuildable: list[tuple[Tensor, Value]] = []
        for position, tensor in enumerate(outputs):
            local = wrappers.local_of(tensor)
            slot = slots.find(local) if storage.is_plain(local) else None
            if slot is not None and rerun is not None and (slot.overwritten or slot not in slots.entered):
                rebuildable.append((tensor, rerun.output(rerun.saved_count + position, slot.value.nbytes, None)))
            elif slot is not None and slot.value.node is not None and (rerun is None or not slot.external):
                rebuildable.append((tensor, slot.value))
            elif position == 0:
                return
        compare = (slots.checked or stack.compares_handovers) and not randomness.is_capturing()
        stack.offer(group, Handover(rebuildable, keeps, compare, sharded))


def _inputs(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    tensors = list(storage.tensors_in((args, kwargs)))
    if not tensors:  # they come as attributes of some object
        tensors = list(storage.tensors_in([getattr(item, "__dict__", None) for item in (*args, *kwargs.values())]))
    return tensors


def _link_to_units(keeps: Sequence[Residual], sharded: Sequence[units.Unit]) -> None:
    owners = {held: unit for unit in sharded for held in unit.storages()}
    for keep in keeps:
        keep.unit = owners.get(keep.held)


def _watch_wrappers(keeps: Sequence[Residual], tensors: Sequence[Tensor]) -> None:
    """A later write through a wrapper moves only the wrapper's version counter (rule 6)."""
    around = {local.untyped_storage(): t for t in tensors if (local := wrappers.local_of(t)) is not t}
    for keep in keeps if around else ():
        if (wrapper := around.get(keep.held)) is not None:
            keep.watch(wrappers.counter_of(wrapper))


def _settle(values: Sequence[Value], careful: bool) -> None:
    """Leave each value with its storage or with its node, never both. That frees whatever nothing needs."""
    for value in values:
        node = value.node
        if node is None:
            value.fingerprint = None
            continue
        # A careful call holds all that autograd saved, so it need not redo a dear operator whose result was lost.
        barred = value.wanted and (careful or value.keep is not None)
        if barred or not all(source.available for source in node.inputs):
            value.node = value.fingerprint = None
        else:
            value.keep = None
            if not value.defined:
                value.fingerprint = None


def needs_gradient(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> bool:
    if args and isinstance(args[0], Tensor) and args[0].requires_grad:
        return True
    tensors = list(storage.tensors_in((args, kwargs)))
    return not tensors or any(tensor.requires_grad for tensor in (*tensors, *module.parameters()))
