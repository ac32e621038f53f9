"""The end of a layer's call: from all that was recorded to the moment when only what the layer keeps is left.

NOTE [Dropping at the end]
What autograd saves is held until the layer returns, and only then dropped. So whatever a call turns out to do, its
tensors are still there: they can be saved, or left to a rerun. A call that expects no surprise drops some of them on
the way (see `capture/early_drops.py`).
"""

from __future__ import annotations

import functools
import operator
from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Any
from weakref import ref

from torch import Tensor, nn

from ckpt.compat import distributed, internals
from ckpt.engine.capture import determinism_check
from ckpt.engine.capture.recorder import Recorder
from ckpt.engine.capture.storages import SUBCLASS, Slot
from ckpt.engine.graph import checksums, storage
from ckpt.engine.graph.values import Graph
from ckpt.engine.layer import Layer
from ckpt.engine.offload.offloader import Offloader
from ckpt.engine.parallel import units, wrappers
from ckpt.engine.parallel.evicted import EVICTED
from ckpt.engine.partition.parts import attention_cores
from ckpt.engine.rerun.layer_node import LayerNode
from ckpt.engine.runtime import randomness
from ckpt.engine.runtime.handover import Handover, Output
from ckpt.engine.runtime.pending_residuals import publish
from ckpt.engine.runtime.residual import Residual
from ckpt.engine.runtime.saved import Group, Saved
from ckpt.engine.runtime.tape import EarlierOutput, Tape
from ckpt.engine.runtime.tape_graph import graph_of
from ckpt.engine.schedule.schedule import Schedule
from ckpt.engine.tiling.tiler import Tiling
from ckpt.errors import RecomputeError
from ckpt.integrations import deepspeed
from ckpt.integrations.attention import UNFUSED

_VALUE_OF, _version = operator.attrgetter("slot.value"), internals.counter_of


class Finalizer:
    schedule: Schedule
    was_cached = True
    waste: str | None = None  # why a replay would keep more than the policy asks for
    rerun: LayerNode | None = None  # set if it takes the replay's place
    attention: set[str] | None = None  # None if this call did not look
    offloaded: Collection[int] = ()
    tiling: Tiling | None = None  # if it ran under the tiler

    def __init__(
        self,
        layer: Layer,
        module: nn.Module,
        recorder: Recorder,
        snapshot: LayerNode | None,
        inner_units: Sequence[distributed.FsdpUnit],
        inputs: Sequence[Tensor],
    ) -> None:
        self.layer, self.module, self.recorder, self.snapshot = layer, module, recorder, snapshot
        self.inner_units, self.inputs = inner_units, inputs
        self.is_zero_3 = deepspeed.is_sharded(module)
        # ZeRO-3 prefetches by the last step's order of modules, so a rerun must not come and go with what it releases.
        self.must_rerun = self.is_zero_3 and snapshot is not None and not layer.spec.selective
        self.recording, self.storages = recorder.recording, recorder.recording.storages
        self.tape = self.recording.tape
        self.handles: list[Saved] = []  # of activations
        self.undropped: list[Saved] = []  # at least those of them that still hold their tensors
        self.others: list[Saved] = []  # see `Recording.close`
        self.saved: dict[int, Saved] = {}  # one of the handles for each value
        self.kept: dict[int, Residual] = {}

    def run(
        self, returned: list[Tensor], handed_over: Sequence[tuple[Tensor, Output]], offloader: Offloader | None
    ) -> None:
        recording, storages, layer = self.recording, self.storages, self.layer
        outputs = wrappers.locals_in(returned)
        self.recorder.end(outputs)
        if self.is_zero_3:
            self._evict_weights()
        if recording.partitioner.solving:
            _forget_dead_branches(recording.handles())
        self.handles, self.others = recording.close(filter(storage.is_plain, outputs))
        recording.group.length += 1
        sharded, hooks = [*units.units_of(self.module), *self.inner_units], internals.outer_saved_hooks()
        hands_over = layer.hands_over(recording.group) and (bool(sharded) or not self._takes_turns())
        slots = [storages.find(tensor) if storage.is_plain(tensor) else None for tensor in outputs]
        # An output may yet be written to, and the next layer holds it anyway. So what autograd saved of it stays.
        staying = set(filter(None, slots)) if hands_over or not (hooks or layer.stack.split) else set()
        self._place(staying, hands_over)
        passed_on = self._outputs_to_pass_on(slots) if hands_over else {}
        if self.rerun is None:
            self._keep()
            self._drop_saved(staying)
        else:
            self._leave_to_rerun(self.rerun, staying, outputs, passed_on.values())
        if recording.checked:
            digests = storages.digests.items()
            self.tape.expected = {
                value: digest.expected
                for value, digest in digests
                if digest.expected is not None and value in self.schedule.recomputable
            }
        for tensor, output in handed_over:
            self._drop_saved_input(storages.find(tensor), output, staying)
        if recording.peers or self.inner_units:
            self._agree_with_peers()
        self._guard(sharded, returned)
        if hooks or layer.stack.split or offloader:
            self._pack(hooks, offloader, {slot.value for slot in staying})
        if offloader:
            self.offloaded = offloader.finish(outputs, self.undropped)
        if passed_on:
            self._hand_over(returned, slots, passed_on, sharded)

    def _evict_weights(self) -> None:
        """ZeRO-3 may release any of them later."""
        for weight in filter(deepspeed.is_sharded, self.module.parameters()):
            if self.snapshot is not None or not deepspeed.stays_whole(weight):
                self.recording.evict(weight)

    def _takes_turns(self) -> bool:
        stack = self.layer.stack
        if self.is_zero_3:
            turns = deepspeed.gathers_for_itself(self.module)
        else:
            turns = stack.places.may_take_turns(self.module, self.recording.checked)
        if turns and not self.recording.checked:  # on a first call, the model may only have moved to its device
            stack.notices.warn(
                "moving-weights",
                f"{self.layer.name}: {stack.policy} keeps the next layer's input, as a hook seems to bring this "
                "layer's weights in for each pass, so they cannot be used ahead of its backward. Use full.",
            )
        return turns

    def _place(self, staying: set[Slot], hands_over: bool) -> None:
        """Find the schedule that says which values keep their residuals, and choose between a replay and a rerun."""
        recording, storages, tape, partitioner = self.recording, self.storages, self.tape, self.recording.partitioner
        self.saved = saved = dict(zip(map(_VALUE_OF, self.handles), self.handles))  # noqa: B905 (that would be slower)
        wanted = [*saved, *recording.dropped, *recording.read_by_tiles]
        wanted += [slot.value for slot in staying] if hands_over else ()
        if recording.checked or partitioner.solving:
            self.attention = recording.attention | ({UNFUSED} if attention_cores(graph_of(tape)) else set())
        for slot in () if hands_over else staying:
            if slot.value in saved and not slot.argument and self._hold(slot.value):
                tape.forget_maker(slot.value)
                tape.names.pop(slot.value, None)
        if partitioner.solving:
            self._solve(graph_of(tape, lost=self._look_up(wanted).lost if recording.evicted else ()))
        for value in saved if partitioner.places_saved else ():
            site = tape.sites.get(tape.maker_of(value) or 0)
            if site and partitioner.keeps_saved(site, tape.names.get(value)) and self._hold(value):
                tape.temporary.discard(value)
        self.schedule = self._look_up(wanted)
        while recording.has_untried and determinism_check.try_out(recording, self.schedule):
            self.schedule = self._look_up(wanted)
        if self.schedule.missing and not self.schedule.missing.isdisjoint(recording.dropped + recording.read_by_tiles):
            self.layer.state.checks_next_call = True
            raise RecomputeError(
                f"{self.layer.name}: code that runs no operator overwrote a tensor that is needed for recomputing, "
                "which it had not done before. The layer is now checked, so run the step again, or use check='always'."
            )
        self.waste = EVICTED if self.must_rerun else self._waste() if storages.opaque is not None else None
        possible = storages.rerunnable and not (
            recording.altered or (self.layer.spec.selective and recording.raw_attention)
        )
        if possible and (self.waste is not None or self.layer.stack.engine == "rerun"):
            self.rerun = self.snapshot
        if self.rerun is not None and self._has_unchecked_reset(self.rerun):
            self.rerun = None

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

    def _solve(self, graph: Graph) -> None:
        tape, chosen = self.tape, self.recording.partitioner.solve(graph, graph.values_at(self.saved))
        for value in () if chosen is None else graph.values:
            if value.node is not None and value in chosen and self._hold(value.index):  # type: ignore[operator]
                tape.temporary.discard(value.index)
            elif value.node is not None and value.held:
                tape.temporary.add(value.index)

    def _look_up(self, wanted: Iterable[int]) -> Schedule:
        tape = self.tape
        holdable = filter(self._can_hold, self.saved) if tape.has_lost else ()
        schedule, was_cached = self.layer.stack.schedules.get(tape.structure(wanted, holdable))
        self.was_cached = self.was_cached and was_cached
        for value in schedule.to_hold:
            self._hold(value)
            tape.temporary.add(value)  # a later schedule of this call may not need it
        return schedule

    def _can_hold(self, value: int) -> bool:
        """The nodes that read a value take its own tensor. Autograd may have saved only a view of that."""
        return value in self.tape.layouts or self.saved[value].slot.own() is not None

    def _hold(self, value: int) -> bool:
        """Give a value that autograd saved a residual, unless it has one."""
        if value not in self.tape.residuals:
            if value in self.tape.earlier_outputs or not self._can_hold(value):
                return False
            handle, layout = self.saved[value], self.tape.layouts.get(value)
            self.storages.hold(value, storage.view_of(handle.tensor.detach(), layout) if layout else handle.slot.own())
        return True

    def _waste(self) -> str | None:
        if any(handle.slot is None and not storage.is_parameter(handle.tensor) for handle in self.others):
            return SUBCLASS
        tape, schedule = self.tape, self.schedule
        for value in sorted(schedule.needed - schedule.recomputable):
            residual = tape.residuals.get(value)
            is_lost = value in schedule.lost and (residual is None or value in tape.temporary)
            few_indices = residual and not residual.tensor.is_floating_point() and tape.sizes[value] <= 4096
            if (tape.opaque.get(value) or is_lost) and not (few_indices or (residual and residual.resident)):
                return tape.opaque.get(value) or self.storages.opaque
        return None

    def _keep(self) -> None:
        """The schedule is final."""
        tape, self.tape.schedule = self.tape, self.schedule
        self.kept = tape.residuals = {value: tape.residuals[value] for value in self.schedule.kept}
        for save in self.recording.dropped_handles:
            if (handle := save()) is not None:
                handle.sources = tape.sources_of(handle.value)

    def _drop_saved(self, staying: Collection[Slot]) -> None:
        """It runs for each saved tensor of each step, so it does in line what `Saved.drop` does."""
        tape, group, schedule, undropped = self.tape, self.recording.group, self.schedule, self.undropped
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
                undropped.append(handle)
                if handle.by_function and value in schedule.read and value in self.kept and slot not in staying:
                    self._drop_to_residual(handle)  # it then gets a copy, if a recompute needs the original
        group.saved += self.recording.saves

    def _drop(self, handle: Saved, value: int, layout: storage.Layout | None) -> None:
        handle.drop(self.recording.group, self.tape, value, layout, self.tape.sources_of(value))

    def _drop_to_residual(self, handle: Saved) -> None:
        self.storages.watch(handle.slot, handle.tensor)
        self._drop(handle, handle.slot.value, storage.layout_of(handle.tensor))

    def _leave_to_rerun(
        self, rerun: LayerNode, staying: Collection[Slot], outputs: Sequence[Tensor], passed_on: Iterable[int]
    ) -> None:
        recording, self.undropped = self.recording, self.handles
        rerun.inner_units, rerun.needs_mode = self.inner_units, self.recorder.call_mode.looked_inside
        handles = {*self.handles, *self.others}
        drops = rerun.adopt(recording, self.schedule, handles, self.layer.spec.selective, staying)
        for tensor in outputs if recording.evicted else ():
            if internals.node_number(tensor) >= self.storages.first_node and (node := internals.grad_fn_of(tensor)):
                node.register_prehook(functools.partial(_rerun_now, ref(recording.group), ref(self.tape)))
        rerun.expect(self.storages, outputs if recording.checked else ())
        used = [drops[handle][0] if handle in drops else handle.slot.value for handle in handles if handle.slot]
        made = [value for value, _ in drops.values()]
        self.schedule = self._look_up([*used, *made, *rerun.inputs, *recording.read_by_tiles, *passed_on])
        self._keep()
        for handle, (value, layout) in drops.items():
            self._drop(handle, value, layout)

    def _drop_saved_input(self, slot: Slot | None, output: Output, staying: Collection[Slot]) -> None:
        """What the layer before saved of an output, now that this layer has left it alone."""
        group, source = output.ref_to_group() or self.recording.group, output.source
        for save in output.saved if slot is not None and not slot.written and slot not in staying else ():
            if (handle := save()) is not None and handle.group is None:
                handle.drop(group, source.tape, source.value, storage.layout_of(handle.tensor), source.sources)

    def _agree_with_peers(self) -> None:
        """A rerun redoes every collective and a replay only those it needs, so ranks must share the engine as well."""
        stack, name = self.layer.stack, self.layer.name
        groups = [group for group, replayable in self.recording.peers if replayable or self.rerun]
        stack.agree_with(groups, name, f"{'rerun' if self.rerun else 'replay'} of {name}")
        stack.agree_with((unit.peers for unit in self.inner_units), name)

    def _guard(self, sharded: Sequence[units.Unit], returned: Sequence[Tensor]) -> None:
        """Set up what lets each residual tell, until the backward, whether it is still what it was."""
        residuals = self.kept.values()
        if sharded:
            owners = {held: unit for unit in sharded for held in unit.storages()}
            for residual in residuals:
                residual.unit = owners.get(residual.held)
        if self.recorder.distributed:  # a later write through a wrapper moves only the wrapper's version counter
            tensors = *self.storages.wrappers.values(), *returned
            around = {local.untyped_storage(): t for t in tensors if (local := wrappers.local_of(t)) is not t}
            for residual in residuals:
                if (wrapper := around.get(residual.held)) is not None:
                    residual.watch(wrappers.counter_of(wrapper))
        for slot in self.storages.entered:
            if not slot.parameter and slot.value in self.kept:
                self._guard_from_outside(slot)
        publish(self.tape.listing, self.kept)

    def _guard_from_outside(self, slot: Slot) -> None:
        """Buffers move on before the backward: in a forward under `no_grad`, in DDP's broadcast, through `.data`."""
        residual, nbytes = self.kept[slot.value], self.tape.sizes[slot.value]
        is_read = slot.value in self.schedule.read or slot.value in self.storages.read_elsewhere
        if slot.resident and is_read and self.rerun is None:
            input_bytes, shape = self.inputs[0].nbytes if self.inputs else 0, residual.tensor.shape
            # Statistics are vectors. A mask or a table would cost each layer a copy, and seldom changes.
            vector = shape.numel() in (1, *shape) and nbytes <= input_bytes // 8
            if vector or (slot.written and nbytes <= max(input_bytes, storage.SMALL_BUFFER)):
                residual.copy()
        if not residual.held.resizable() and residual.tensor.is_cpu:  # NumPy can refill it with no version moving
            residual.checksum = checksums.checksum(residual.tensor)

    def _pack(self, hooks: Any, offloader: Offloader | None, staying: Collection[int]) -> None:
        """Offload kept activations, split the input across ranks, and hand the rest to the hooks around the layer."""
        split, main = self.layer.stack.split, self.storages.find(self.inputs[0]) if self.inputs else None
        activations = (value for value, residual in self.kept.items() if not residual.resident)
        chosen = {value: split if split and main and value == main.first else hooks for value in activations}
        moving = offloader.chosen(value for value in chosen if value not in staying) if offloader else []
        for handle in self.undropped:
            if handle.group is None and (chosen.get(handle.slot.value) or handle.slot.value in moving):
                self._drop_to_residual(handle)
        for value in moving:
            assert offloader is not None
            offloader.move(value, split if chosen.pop(value) is split else None)
        for value, packing in chosen.items():
            if packing:
                self.kept[value].pack(packing, self.recording.checked)

    def _outputs_to_pass_on(self, slots: Sequence[Slot | None]) -> dict[int, int]:
        """By their positions, the values of those that the next layer need not keep. The first must be among them."""
        values = {}
        for position, slot in enumerate(slots):
            if slot is not None and self.rerun is not None and (slot.written or slot.first is None):
                values[position] = self.rerun.output(self.tape, position, self.tape.sizes[slot.value])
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
        sharded: Sequence[units.Unit],
    ) -> None:
        recording, stack, outputs = self.recording, self.layer.stack, []
        compare = (recording.checked or stack.compares_handovers) and not randomness.is_capturing()
        for position, value in values.items():
            source, slot = EarlierOutput(self.tape, value), slots[position]
            if self.rerun is not None and value != slot.value:
                self.rerun.outputs.append(ref(source))
            saves = [handle for handle in self.undropped if handle.slot is slot]
            digest = self.storages.digests[slot.value].for_next_layer()
            outputs.append(Output(returned[position], source, digest, recording.group, saves, compare))
        stack.offer(recording.group, Handover(outputs, self.tape.listing, sharded))


def _rerun_now(group_ref: ref[Group], tape_ref: ref[Tape], _: Any) -> None:
    """Ahead of the layer's backward. Later, its hooks would empty the weights of a module whose backward has begun."""
    if (group := group_ref()) is not None and (tape := tape_ref()) is not None:
        executor = group.begin()
        executor.replay_of(tape).rerun_now()


def _forget_dead_branches(handles: list[Saved]) -> None:
    """A saved result keeps its own autograd node alive. Detached, it lets a branch that nothing uses go."""
    while handles:
        handle = handles.pop()
        if handle.slot is not None and not handle.slot.external:
            handle.tensor = handle.tensor.detach()
