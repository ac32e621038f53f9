"""One checkpointed call of a layer, from its arguments to the moment when only what it keeps is left.

NOTE [Dropping at the end]
What autograd saves is held until the layer returns, and only then dropped. So whatever a call turns out to do, its
tensors are still there: they can be saved, or left to a rerun. A call that expects no surprise drops some of them on the
way (see `capture/early_drops.py`).
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

from torch import Tensor, nn

from ckpt.compat import internals
from ckpt.engine import outcome
from ckpt.engine.capture import trial
from ckpt.engine.capture.recorder import Recorder
from ckpt.engine.capture.recording import SUBCLASS, Recording
from ckpt.engine.capture.storages import Slot, Storages
from ckpt.engine.graph import storage
from ckpt.engine.graph.values import Graph, Placement, Value
from ckpt.engine.layer import Layer
from ckpt.engine.parallel import units, wrappers
from ckpt.engine.partition.partitioners import ListedPartitioner, Partitioner, SelectivePartitioner
from ckpt.engine.rerun.layer_node import LayerNode
from ckpt.engine.runtime import randomness
from ckpt.engine.runtime.handover import Handover, Output
from ckpt.engine.runtime.outer_modes import Unwatched
from ckpt.engine.runtime.residual import Residual, publish
from ckpt.errors import RecomputeError


class LayerCall:
    def __init__(
        self,
        layer: Layer,
        module: nn.Module,
        forward: Callable[..., Any],
        args: Any,
        kwargs: dict[str, Any],
        sees_operators: bool = False,
    ) -> None:
        self.layer, self.module, self.forward, self.args, self.kwargs = layer, module, forward, args, kwargs
        stack, state = layer.stack, layer.state
        if not stack.has_checked_torch:
            stack.check_torch(layer.name)
        due = state.checks_next_call or stack.checks_next_call
        checked = (due or state.always_check or stack.check == "always") and not randomness.is_capturing()
        if due or state.stale:
            state.paths = {id(submodule): path for path, submodule in module.named_modules()}
        self.inner_units = units.units_inside(module) if due or state.holds_units else []
        state.holds_units = bool(self.inner_units)
        with internals.no_torch_function(), Unwatched():
            self.rerun = LayerNode(layer.name, module, forward, args, kwargs) if self._may_rerun(checked) else None
            storages = Storages(layer.name, Graph(), checked, rerunnable=self.rerun is not None)
            given = _inputs(args, kwargs)
            storages.meet_wrappers(given)
            self.inputs = [tensor for tensor in wrappers.locals_in(given) if storage.is_plain(tensor)]
            group, self.handed_over = layer.join(self.inputs)
            self.recording = Recording(storages, group, self._partitioner(), state.paths)
            self._enter(storages)
        self.recorder = self._recorder(due, sees_operators)

    def run(self) -> Any:
        try:
            outputs = self.recorder.run(self.forward, self.args, self.kwargs)
            with internals.no_torch_function(), Unwatched():
                self._finish(list(storage.tensors_in(outputs)))
            return outputs
        finally:
            self.recorder.close()

    def _may_rerun(self, checked: bool) -> bool:
        """A rerun needs a snapshot from before the layer runs."""
        engine, state = self.layer.stack.engine, self.layer.state
        if engine != "rerun" and (
            engine == "replay" or self.layer.spec.selective or not (checked or state.needs_snapshot)
        ):
            return False
        tensors = (*self.module.parameters(), *self.module.buffers()) if state.checks_next_call else ()
        # A lazy module's first call cannot be repeated.
        return not (any(map(nn.parameter.is_lazy, tensors)) or randomness.is_capturing())

    def _partitioner(self) -> Partitioner:
        spec, state = self.layer.spec, self.layer.state
        if not spec.selective:
            return Partitioner()
        if spec.listed is not None:
            return ListedPartitioner(spec.listed)
        # A rerun needs every compute-intensive result, so there is nothing to choose unless parts are named.
        solving = state.stale and (spec.parts is not None or self.rerun is None)
        return SelectivePartitioner(spec.parts, state.placements, solving)

    def _recorder(self, due: bool, sees_operators: bool) -> Recorder:
        recording, state = self.recording, self.layer.state
        weights = self.module.parameters() if due else ()
        wrapped = recording.storages.wrappers or any(wrappers.local_of(weight) is not weight for weight in weights)
        distributed = bool(wrapped or self.inner_units or state.distributed)
        sees_operators = sees_operators or distributed or recording.checked or state.needs_operators
        recorder = Recorder(recording, self.layer.stack.kinds, self.inputs[0] if self.inputs else None, sees_operators)
        recorder.distributed, recorder.holds_units = distributed, bool(self.inner_units)
        recorder.redoes_collectives = not self.layer.spec.selective
        if self.rerun is not None and self.layer.spec.selective:
            recording.intensive = []
        if not (self.rerun or recording.checked or recording.partitioner.solving or state.needs_spares):
            recorder.drops_at = [state.saves, state.saves // 2]
        return recorder

    def _enter(self, storages: Storages) -> None:
        for tensor, output in self.handed_over:
            output.value.place(Placement.RECOMPUTE)  # whatever its own layer thought of it
            storages.enter(tensor, argument=True, handed_over=output.value)
        state = self.layer.state
        copies = storages.checked or state.needs_spares or state.needs_snapshot
        for tensor in self.inputs:
            if storages.find(tensor) is None:
                slot = storages.enter(tensor, argument=True)
                # A slice of a much larger tensor is not worth a copy of all of that.
                flows = slot.argument and (tensor.requires_grad or tensor is self.inputs[0])
                if copies and flows and slot.value.nbytes <= 2 * tensor.nbytes:
                    storages.set_aside(slot, tensor)
        for tensor in self.rerun.small_buffers() if self.rerun else ():
            if storages.find(tensor) is None:
                storages.set_aside(slot := storages.enter(tensor, argument=False), tensor)
                if not tensor.untyped_storage().resizable():  # a NumPy view of it was taken at some time
                    storages.overwritten(slot, tensor, "")

    def _finish(self, returned: list[Tensor]) -> None:
        recording, layer = self.recording, self.layer
        storages, graph = recording.storages, recording.graph
        outputs = wrappers.locals_in(returned)
        self.recorder.end(outputs)
        saved = recording.close(filter(storage.is_plain, outputs))
        recording.group.length += 1
        hands_over = layer.hands_over(recording.group)
        output_slots = [storages.find(tensor) if storage.is_plain(tensor) else None for tensor in outputs]
        hooks = internals.outer_saved_hooks()
        # An output may yet be written to, and the next layer holds it anyway. So what autograd saved of it stays.
        staying = set(filter(None, output_slots)) if hands_over or not (hooks or layer.stack.split) else set()
        dropped = [handle.value for _, handle, _ in recording.handles() if handle.value is not None]
        roots = [*saved, *dropped, *(slot.value for slot in filter(None, output_slots) if hands_over)]
        if not hands_over:
            for slot in staying:
                if slot.value in saved and not slot.argument:
                    slot.value.node = slot.value.name = None

        attention = outcome.attention_of(recording) if recording.checked or recording.partitioner.solving else None
        recording.partitioner.finish(graph, saved)
        needed = self._settle(saved, roots)
        while trial.try_out(recording, needed):
            needed = self._settle(saved, roots)
        if not all(value.available for value in dropped):
            layer.state.checks_next_call = True
            raise RecomputeError(
                f"{layer.name}: code that runs no operator overwrote a tensor that is needed for recomputing, which it "
                "had not done before. Run the step again, since the layer is now checked, or use check='always'."
            )
        waste = self._waste(needed)
        rerun = self.rerun if self._should_rerun(waste) else None
        for value in graph.values:
            if value.node is not None:
                value.residual = None
            value.saved = value.saved or value in saved
        if rerun is None:
            self._drop_saved(staying)
            self._copy_buffers(needed)
        else:
            rerun.inner_units = self.inner_units
            rerun.adopt(recording, layer.spec.selective, staying)
            rerun.expect(outputs if recording.checked and not recording.unordered else ())
            used = [handle.value or slot.value for _, handle, slot in recording.handles() if slot is not None]
            needed = {*rerun.inputs, *graph.needed_for(used)}
        for value in graph.values:
            if not value.repeats or value.node is None:
                value.checksum = None
        self._drop_saved_inputs(staying)
        if recording.peers or self.inner_units:
            self._agree_with_peers(reran=rerun is not None)

        kept = [value for value in graph.values if value.residual is not None and value in needed]
        sharded = [*units.units_of(self.module), *self.inner_units]
        if recording.checked and not sharded:
            units.refuse_swap_by_hooks(layer.name, self.module)
        _guard(kept, sharded, [*storages.wrappers.values(), *returned])
        if hooks or layer.stack.split:
            self._pack(kept, hooks)
        if hands_over:
            self._hand_over(returned, output_slots, rerun, [value.residual for value in kept], sharded)
        outcome.report(layer, self.recorder, outcome.Ending(kept, needed, waste, rerun, self.rerun, attention))

    def _settle(self, saved: dict[Value, Tensor], roots: Sequence[Value]) -> set[Value]:
        """Take the node from each value that is to be saved or cannot be recomputed. Returns those that are needed."""
        recording = self.recording
        for value in recording.graph.values:
            node = value.node
            if node is not None and value.placement is Placement.SAVE:
                value.node = None
            elif node is not None:
                for source in node.inputs:
                    if source.node is None and source.residual is None:
                        value.node = None
                        break
            if value.node is None and value.residual is None and value in saved:
                value.residual = Residual(saved[value], recording.layer)
            elif value.node and value.node.verdict and not value.node.verdict.passed and value in saved:
                value.residual = value.residual or Residual(saved[value], recording.layer)
        return recording.graph.needed_for(roots)

    def _waste(self, needed: Collection[Value]) -> str | None:
        """Why the graph has to keep something that the policy would drop."""
        recording = self.recording
        if (reason := recording.storages.opaque) is None:
            return None
        if any(slot is None and not storage.is_parameter(handle.tensor) for _, handle, slot in recording.handles()):
            return SUBCLASS
        for value in recording.graph.values:
            if value.node is None and value in needed and value.residual and not value.resident:
                lost = value.placement is Placement.RECOMPUTE  # something that it was made from is gone
                if (value.opaque or lost) and (value.residual.tensor.is_floating_point() or value.nbytes > 4096):
                    return value.opaque or reason
        return None

    def _should_rerun(self, waste: str | None) -> bool:
        recording, layer = self.recording, self.layer
        possible = recording.storages.rerunnable and not recording.altered
        possible = possible and not (layer.spec.selective and recording.raw_attention)
        return possible and (waste is not None or layer.stack.engine == "rerun")

    def _drop_saved(self, staying: Collection[Slot]) -> None:
        for _, handle, slot in self.recording.handles():
            if slot is None or handle.value or slot in staying or (slot.external and not slot.argument):
                continue
            value = slot.value
            if value.node is not None:
                handle.drop(value)
            elif handle.by_function and value.read and value.residual is not None:
                value.residual.watch(handle.tensor)
                handle.drop(value)  # the executor gives it a copy, if a recompute still needs the original

    def _drop_saved_inputs(self, staying: Collection[Slot]) -> None:
        """What the layer before saved of its outputs, now that this layer has left them alone."""
        for tensor, output in self.handed_over:
            slot = self.recording.storages.find(tensor)
            for ref in output.saved if slot is not None and not slot.written and slot not in staying else ():
                if (handle := ref()) is not None and handle.value is None:
                    handle.drop(output.value)

    def _copy_buffers(self, needed: Collection[Value]) -> None:
        """Buffers move on before the backward: in a forward under `no_grad`, in DDP's broadcast, through `.data`."""
        input_bytes = self.inputs[0].nbytes if self.inputs else 0
        for slot in self.recording.storages.entered:
            value = slot.value
            if slot.parameter or slot.argument or value.residual is None or not value.read or value not in needed:
                continue
            # Statistics are vectors. A mask or a table would cost each layer a copy, and seldom changes.
            shape = value.residual.shape
            vector = shape.numel() in (1, *shape) and value.nbytes <= input_bytes // 8
            if vector or (slot.written and value.nbytes <= max(input_bytes, storage.SMALL_BUFFER)):
                value.residual.copy()

    def _agree_with_peers(self, reran: bool) -> None:
        """A rerun redoes every collective and a replay only those it needs, so ranks must share the engine as well."""
        stack, name = self.layer.stack, self.layer.name
        groups = [group for group, replayable in self.recording.peers if replayable or reran]
        stack.agree_with(groups, name, f"{'rerun' if reran else 'replay'} of {name}")
        stack.agree_with((unit.peers for unit in self.inner_units), name)

    def _pack(self, kept: Sequence[Value], hooks: Any) -> None:
        """Hand kept activations to the saved-tensor hooks around the layer, or split the input across ranks."""
        recording, split = self.recording, self.layer.stack.split
        main = recording.storages.find(self.inputs[0]) if self.inputs else None
        chosen = {
            value: split if split and main and value is main.first else hooks for value in kept if not value.resident
        }
        for _, handle, slot in recording.handles():
            if handle.value is None and slot is not None and chosen.get(slot.value):
                slot.value.residual.watch(handle.tensor)
                handle.drop(slot.value)
        for value, packing in chosen.items():
            if packing:
                value.residual.pack(packing, recording.checked)

    def _hand_over(
        self,
        returned: Sequence[Tensor],
        slots: Sequence[Slot | None],
        rerun: LayerNode | None,
        residuals: Sequence[Residual],
        sharded: Sequence[units.Unit],
    ) -> None:
        recording, stack = self.recording, self.layer.stack
        compare = (recording.checked or stack.compares_handovers) and not randomness.is_capturing()
        outputs = []
        for position, (tensor, slot) in enumerate(zip(returned, slots, strict=True)):
            if slot is not None and rerun is not None and (slot.written or not (slot.argument or slot.external)):
                value = rerun.output(position, slot.value.nbytes)
            elif slot is not None and slot.value.node is not None:
                value = slot.value
            elif position == 0:
                return
            else:
                continue
            outputs.append(Output(tensor, value, [h for _, h, at in recording.handles() if at is slot], compare))
        stack.offer(recording.group, Handover(outputs, residuals, sharded))


def _inputs(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    tensors = list(storage.tensors_in((args, kwargs)))
    if not tensors:  # they come as attributes of some object
        tensors = list(storage.tensors_in([getattr(item, "__dict__", None) for item in (*args, *kwargs.values())]))
    return tensors


def _guard(kept: Sequence[Value], sharded: Sequence[units.Unit], tensors: Sequence[Tensor]) -> None:
    """Set up what lets each residual tell, until the backward, whether it is still what it was."""
    owners = {held: unit for unit in sharded for held in unit.storages()}
    # A later write through a wrapper moves only the wrapper's version counter.
    around = {local.untyped_storage(): t for t in tensors if (local := wrappers.local_of(t)) is not t}
    for value in kept:
        residual = value.residual
        if owners:
            residual.unit = owners.get(residual.held)
        if around and (wrapper := around.get(residual.held)) is not None:
            residual.watch(wrappers.counter_of(wrapper))
        # Memory that NumPy shares can be refilled with no version counter moving.
        if not residual.held.resizable() and residual.tensor.is_cpu and not residual.of_parameter:
            residual.checksum = storage.checksum(residual.tensor)
    publish(value.residual for value in kept)


def needs_gradient(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> bool:
    if args and isinstance(args[0], Tensor) and args[0].requires_grad:
        return True
    tensors = list(storage.tensors_in((args, kwargs)))
    return not tensors or any(tensor.requires_grad for tensor in (*tensors, *module.parameters()))
