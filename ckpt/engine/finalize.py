"""The end of a layer's call: from all that was recorded to the moment when only what the layer keeps is left.

NOTE [Dropping at the end]
What autograd saves is held until the layer returns, and only then dropped. So whatever a call turns out to do, its
tensors are still there: they can be saved, or left to a rerun. A call that expects no surprise drops some of them on
the way (see `capture/early_drops.py`).
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any
from weakref import ref

from torch import Tensor, nn

from ckpt.compat import torch_autograd, torch_tensors
from ckpt.compat.thread_state import guarded
from ckpt.engine.capture.recorder import Recorder
from ckpt.engine.capture.storages import Slot
from ckpt.engine.graph import checksums, storage
from ckpt.engine.graph.opaque import EVICTED, SUBCLASS
from ckpt.engine.layer import Layer
from ckpt.engine.parallel import wrappers
from ckpt.engine.partition.parts import attention_cores
from ckpt.engine.placement import Placer
from ckpt.engine.rerun.layer_node import LayerNode
from ckpt.engine.result import CallResult
from ckpt.engine.runtime import randomness, variables
from ckpt.engine.runtime.handover import Handover, Output
from ckpt.engine.runtime.pending_residuals import publish
from ckpt.engine.runtime.saved import Group, Saved
from ckpt.engine.runtime.tape import EarlierOutput, Tape
from ckpt.engine.runtime.tape_graph import graph_of
from ckpt.engine.schedule.schedule import Schedule
from ckpt.engine.weights import WeightSource
from ckpt.errors import RecomputeError
from ckpt.integrations.attention import UNFUSED

_version = torch_tensors.counter_of


class Finalizer:
    schedule: Schedule
    handles: list[Saved]  # of activations
    others: list[Saved]  # see `Recording.close`
    undropped: dict[Saved, int]

    def __init__(
        self,
        layer: Layer,
        module: nn.Module,
        weights: WeightSource,
        recorder: Recorder,
        snapshot: LayerNode | None,
        inputs: Sequence[Tensor],
    ) -> None:
        self.layer, self.module, self.weights, self.recorder = layer, module, weights, recorder
        self.snapshot, self.inputs, self.recording = snapshot, inputs, recorder.recording
        self.storages, self.tape = self.recording.storages, self.recording.tape

    def run(
        self, returned: list[Tensor], handed_over: Sequence[tuple[Tensor, Output]], packs_outputs: bool
    ) -> CallResult:
        recording, storages, tape, layer = self.recording, self.storages, self.tape, self.layer
        outputs = wrappers.locals_in(returned)
        self._close(outputs)
        slots = [storages.find(tensor) if storage.is_plain(tensor) else None for tensor in outputs]
        hands_over = layer.hands_over(recording.group) and self.weights.serve_later_layers(recording.checked)
        staying = _hidden_states(outputs, slots) if hands_over or not packs_outputs else set()
        attention = self._attention() if recording.checked or recording.partitioner.solving else None

        placer = Placer(recording, layer.stack.schedules, self.handles)
        self.schedule = placer.place((), filter(None, slots)) if hands_over else placer.place(staying, ())
        if self.schedule.missing and not self.schedule.missing.isdisjoint(recording.dropped + recording.read_later):
            raise self._overwritten()
        waste = self._waste(placer)
        rerun = self._rerun(waste) if self.snapshot is not None else None
        passed_on = self._outputs_to_pass_on(slots, rerun) if hands_over else {}
        if rerun is None:
            self._keep()
            self._drop_saved(staying)
        else:
            self._leave_to_rerun(rerun, placer, staying, outputs, passed_on.values())
        for tensor, output in handed_over:
            self._drop_saved_input(storages.find(tensor), output, staying)
        self._guard(returned, is_rerun=rerun is not None)
        if passed_on:
            self._hand_over(returned, slots, passed_on, rerun)
        return CallResult(
            layer=layer,
            module=self.module,
            weights=self.weights,
            inputs=self.inputs,
            outputs=outputs,
            recording=recording,
            tape=tape,
            schedule=self.schedule,
            was_cached=placer.was_cached,
            is_rerun=rerun is not None,
            waste=waste,
            attention=attention,
            saved=placer.saved.keys(),
            kept=tape.residuals,
            undropped=self.undropped,
            staying=[slot.value for slot in staying],
        )

    def _close(self, outputs: Sequence[Tensor]) -> None:
        recording = self.recording
        self.recorder.end(outputs)
        self.weights.release(recording, can_rerun=self.snapshot is not None)
        if recording.partitioner.solving:
            _forget_dead_branches(recording.handles())
        self.handles, self.others = recording.close(filter(storage.is_plain, outputs))
        recording.group.length += 1
        self.tape.variables = variables.current()

    def _attention(self) -> set[str]:
        return self.recording.attention | ({UNFUSED} if attention_cores(graph_of(self.tape)) else set())

    def _overwritten(self) -> RecomputeError:
        self.layer.state.checks_next_call = True
        return RecomputeError(
            f"{self.layer.name}: code that runs no operator overwrote a tensor that is needed for recomputing, "
            "which it had not done before. The layer is now checked, so run the step again, or use check='always'."
        )

    def _waste(self, placer: Placer) -> str | None:
        """Why a replay would keep more than the policy asks for."""
        if self.weights.prefers_rerun and self.snapshot is not None and not self.layer.spec.keeps_values:
            return EVICTED.reason
        if self.storages.rerun_reason is None:
            return None
        if any(handle.slot is None and not storage.is_parameter(handle.tensor) for handle in self.others):
            return SUBCLASS.reason
        return placer.waste(self.schedule)

    def _rerun(self, waste: str | None) -> LayerNode | None:
        """The snapshot, if the whole layer is to run again."""
        recording, rerun = self.recording, self.snapshot
        is_wanted = waste is not None or self.layer.stack.engine == "rerun"
        is_barred = recording.altered or (self.layer.spec.keeps_values and recording.cannot_skip)
        if rerun is None or is_barred or not (is_wanted and self.storages.rerunnable):
            return None
        return None if self._has_unchecked_reset(rerun) else rerun

    def _has_unchecked_reset(self, rerun: LayerNode) -> bool:
        """A layer that sets a generator's state may take it from somewhere that a rerun cannot rewind.

        A checked call shows whether it does. Until then the layer is replayed, which needs no rewinding.
        """
        state = self.layer.state
        if state.resets_generator or not rerun.generators.were_reset_before(self.recording.draws):
            return False
        state.resets_generator = self.recording.checked
        self.recording.needs_check |= not self.recording.checked
        return not self.recording.checked

    def _keep(self) -> None:
        """The schedule is final."""
        tape, self.tape.schedule = self.tape, self.schedule
        tape.residuals = {value: tape.residuals[value] for value in self.schedule.kept}
        for save in self.recording.dropped_handles:
            if (handle := save()) is not None:
                handle.sources = tape.sources_of(handle.value)
        for value, digest in self.storages.digests.items() if self.recording.checked else ():
            if digest.expected is not None and value in self.schedule.recomputable:
                tape.expected[value] = digest.expected

    def _drop_saved(self, staying: Collection[Slot]) -> None:
        """It runs for each saved tensor of each step, so it does in line what `Saved.drop` does."""
        tape, group, schedule, self.undropped = self.tape, self.recording.group, self.schedule, {}
        recomputable, sources_of, sources = schedule.recomputable, schedule.sources_of, tape.all_sources()
        for handle in self.handles:
            value, tensor = (slot := handle.slot).value, handle.tensor
            if value in recomputable and slot not in staying and _version(tensor) == handle.version:
                if slot.own() is not tensor:
                    handle.layout = storage.layout_of(tensor)
                handle.tensor = handle.slot = None
                handle.tape, handle.value, handle.sources = tape, value, sources_of[value](sources)
                handle.group = group
            else:
                self.undropped[handle] = value
                if handle.by_function and value in schedule.read and value in tape.residuals and slot not in staying:
                    self.storages.watch(slot, tensor)  # from the residual it gets a copy, if a recompute needs that
                    self._drop(handle, value, storage.layout_of(tensor))
        group.saved += self.recording.saves

    def _drop(self, handle: Saved, value: int, layout: storage.Layout | None) -> None:
        handle.drop(self.recording.group, self.tape, value, layout, self.tape.sources_of(value))

    def _leave_to_rerun(
        self,
        rerun: LayerNode,
        placer: Placer,
        staying: Collection[Slot],
        outputs: Sequence[Tensor],
        passed_on: Iterable[int],
    ) -> None:
        recording, self.undropped = self.recording, {handle: handle.slot.value for handle in self.handles}
        rerun.inner_units, rerun.needs_mode = self.weights.inner_units, self.recorder.call_mode.looked_inside
        handles = {*self.handles, *self.others}
        drops = rerun.adopt(recording, self.schedule, handles, self.layer.spec.keeps_values, staying)
        for tensor in outputs if recording.evicted else ():
            if torch_autograd.node_number(tensor) >= self.storages.first_node and (
                node := torch_autograd.grad_fn_of(tensor)
            ):
                node.register_prehook(functools.partial(_rerun_now, ref(recording.group), ref(self.tape)))
        rerun.expect(self.storages, outputs if recording.checked else ())
        used = [drops[handle][0] if handle in drops else handle.slot.value for handle in handles if handle.slot]
        made = [value for value, _ in drops.values()]
        self.schedule = placer.look_up([*used, *made, *rerun.inputs, *recording.read_later, *passed_on])
        self._keep()
        for handle, (value, layout) in drops.items():
            self._drop(handle, value, layout)

    def _drop_saved_input(self, slot: Slot | None, output: Output, staying: Collection[Slot]) -> None:
        """What the layer before saved of an output, now that this layer has left it alone."""
        group, source = output.ref_to_group() or self.recording.group, output.source
        for save in output.saved if slot is not None and not slot.written and slot not in staying else ():
            if (handle := save()) is not None and handle.group is None:
                handle.drop(group, source.tape, source.value, storage.layout_of(handle.tensor), source)

    def _guard(self, returned: Sequence[Tensor], is_rerun: bool) -> None:
        """Set up what lets each residual tell, until the backward, whether it is still what it was."""
        kept = self.tape.residuals
        residuals = kept.values()
        if self.weights.units:
            owners = {held: unit for unit in self.weights.units for held in unit.storages()}
            for residual in residuals:
                residual.unit = owners.get(residual.held)
        if self.recorder.distributed:  # a later write through a wrapper moves only the wrapper's version counter
            tensors = *self.storages.wrappers.values(), *returned
            around = {local.untyped_storage(): t for t in tensors if (local := wrappers.local_of(t)) is not t}
            for residual in residuals:
                if (wrapper := around.get(residual.held)) is not None:
                    residual.watch(wrappers.counter_of(wrapper))
        for slot in self.storages.entered:
            if not slot.parameter and slot.value in kept:
                self._guard_from_outside(slot, is_rerun)
        publish(self.tape.listing, kept)

    def _guard_from_outside(self, slot: Slot, is_rerun: bool) -> None:
        """Buffers move on before the backward: in a forward under `no_grad`, in DDP's broadcast, through `.data`."""
        residual, nbytes = self.tape.residuals[slot.value], self.tape.sizes[slot.value]
        is_read = slot.value in self.schedule.read or slot.value in self.storages.read_elsewhere
        if slot.resident and is_read and not is_rerun:
            input_bytes, shape = self.inputs[0].nbytes if self.inputs else 0, residual.tensor.shape
            # Statistics are vectors. A mask or a table would cost each layer a copy, and seldom changes.
            vector = shape.numel() in (1, *shape) and nbytes <= input_bytes // 8
            if vector or (slot.written and nbytes <= max(input_bytes, storage.SMALL_BUFFER)):
                residual.copy()
        if not residual.held.resizable() and residual.tensor.is_cpu:  # NumPy can refill it with no version moving
            residual.checksum = checksums.checksum(residual.tensor)

    def _outputs_to_pass_on(self, slots: Sequence[Slot | None], rerun: LayerNode | None) -> dict[int, int]:
        """By their positions, the values of those that the next layer need not keep. The first must be among them."""
        values = {}
        for position, slot in enumerate(slots):
            if slot is not None and rerun is not None and (slot.written or slot.first is None):
                values[position] = rerun.output(self.tape, position, self.tape.sizes[slot.value])
            elif slot is not None and slot.value in self.schedule.recomputable:
                values[position] = slot.value
            elif position == 0:
                break
        return values

    def _hand_over(
        self,
        returned: Sequence[Tensor],
        slots: Sequence[Any],
        values: Mapping[int, int],
        rerun: LayerNode | None,
    ) -> None:
        recording, stack, outputs = self.recording, self.layer.stack, []
        compare = (recording.checked or stack.compares_handovers) and not randomness.is_capturing()
        for position, value in values.items():
            source, slot = EarlierOutput(self.tape, value), slots[position]
            if rerun is not None and value != slot.value:
                rerun.outputs.append(ref(source))
            saves = [handle for handle in self.undropped if handle.slot is slot]
            digest = self.storages.digests[slot.value].for_next_layer()
            outputs.append(Output(returned[position], source, digest, recording.group, saves, compare))
        stack.offer(recording.group, Handover(outputs, self.tape.listing, self.weights.join_group))


def _hidden_states(outputs: Sequence[Tensor], slots: Sequence[Slot | None]) -> set[Slot]:
    """The first output, and those of its shape. The next layer holds them anyway, so what autograd saved of them stays.

    Any other is dropped like an activation, since its caller may throw it away, as most do attention's weights.
    """
    plain = [(tensor.shape, slot) for tensor, slot in zip(outputs, slots, strict=True) if slot is not None]
    return {slot for shape, slot in plain if shape == plain[0][0]}


def _rerun_now(group_ref: ref[Group], tape_ref: ref[Tape], _: Any) -> None:
    """Ahead of the layer's backward. Later, its hooks would empty the weights of a module whose backward has begun."""
    if (group := group_ref()) is not None and (tape := tape_ref()) is not None:
        executor = guarded(group.begin)
        executor.replay_of(tape).rerun_now()


def _forget_dead_branches(handles: list[Saved]) -> None:
    """A saved result keeps its own autograd node alive. Detached, it lets a branch that nothing uses go."""
    while handles:
        handle = handles.pop()
        if handle.slot is not None and not handle.slot.external:
            handle.tensor = handle.tensor.detach()
