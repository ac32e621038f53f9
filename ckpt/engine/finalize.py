"""The end of a layer's call: from all that was recorded to the moment when only what the layer keeps is left.

NOTE [Dropping at the end]
What autograd saves is held until the layer returns, and only then dropped. So whatever a call turns out to do, its
tensors are still there: they can be saved, or left to a rerun. A call that expects no surprise drops some of them on
the way (see `capture/early_drops.py`).
"""

from __future__ import annotations

import functools
from collections.abc import Collection, Sequence
from typing import Any
from weakref import ref

from torch import Tensor, nn

from ckpt.compat import distributed, internals
from ckpt.engine.capture import determinism_check
from ckpt.engine.capture.recorder import Recorder
from ckpt.engine.capture.storages import SUBCLASS, Slot
from ckpt.engine.graph import storage
from ckpt.engine.graph.values import RECOMPUTE, SAVE, Value
from ckpt.engine.layer import Layer
from ckpt.engine.offload.offloader import Offloader
from ckpt.engine.parallel import units, wrappers
from ckpt.engine.parallel.evicted import EVICTED
from ckpt.engine.partition.parts import attention_cores
from ckpt.engine.rerun.layer_node import LayerNode
from ckpt.engine.runtime import randomness
from ckpt.engine.runtime.handover import Handover, Output
from ckpt.engine.runtime.pending_residuals import publish
from ckpt.engine.runtime.saved import Group, Saved
from ckpt.engine.tiling.tiler import Tiling
from ckpt.errors import RecomputeError
from ckpt.integrations import deepspeed
from ckpt.integrations.attention import UNFUSED


class Finalizer:
    waste: str | None = None  # why the graph would keep more than the policy asks for
    rerun: LayerNode | None = None  # set if it takes the graph's place
    attention: set[str] | None = None  # None if this call did not look
    offloaded: Collection[Value] = ()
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
        self.handles: list[Saved] = []  # of activations
        self.others: list[Saved] = []  # see `Recording.close`
        self.saved: dict[Value, Saved] = {}  # one of the handles for each value
        self.needed: set[Value] = set()
        self.kept: list[Value] = []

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
        if self.rerun is None:
            self._drop_saved(staying)
        else:
            self._leave_to_rerun(self.rerun, staying, outputs)
        for value in recording.graph.values if recording.checked else ():
            value.checksum, value.expected = None, None if value.node is None else value.expected
        for tensor, output in handed_over:
            self._drop_saved_input(storages.find(tensor), output, staying)
        if recording.peers or self.inner_units:
            self._agree_with_peers()
        self.kept = [value for value in storages.held if value.residual is not None and value in self.needed]
        self._guard(sharded, returned)
        if hooks or layer.stack.split or offloader:
            self._pack(hooks, offloader, {slot.value for slot in staying})
        if offloader:
            self.offloaded = offloader.finish(outputs, self.handles)
        if hands_over:
            self._hand_over(returned, slots, sharded)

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
        """Leave each value with its residual or with its node, and choose between the graph and a rerun."""
        recording, storages, partitioner = self.recording, self.storages, self.recording.partitioner
        self.saved = saved = {handle.slot.value: handle for handle in self.handles}
        roots = [*saved, *recording.dropped, *recording.read_by_tiles]
        roots += [slot.value for slot in staying] if hands_over else ()
        if recording.checked or partitioner.solving:
            self.attention = recording.attention | ({UNFUSED} if attention_cores(recording.graph) else set())
        for slot in () if hands_over else staying:
            if slot.value in saved and not slot.argument and self._hold(slot.value, saved):
                slot.value.node = slot.value.name = None
        if recording.evicted:
            self._forget_lost(saved)
        partitioner.finish(recording.graph, saved)
        self._settle(saved, roots)
        while recording.has_untried and determinism_check.try_out(recording, self.needed):
            self._settle(saved, roots)
        if storages.has_lost and not all(value.available for value in (*recording.dropped, *recording.read_by_tiles)):
            self.layer.state.checks_next_call = True
            raise RecomputeError(
                f"{self.layer.name}: code that runs no operator overwrote a tensor that is needed for recomputing, "
                "which it had not done before. The layer is now checked, so run the step again, or use check='always'."
            )
        for value in storages.held if partitioner.places_saved or recording.has_untried else ():
            if value.node is not None and value.placement is not SAVE:
                value.residual = None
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

    def _settle(self, saved: dict[Value, Saved], roots: Sequence[Value]) -> None:
        """Take the node from each value that is to be saved or cannot be recomputed."""
        storages, partitioner = self.storages, self.recording.partitioner
        for value in saved if partitioner.places_saved else ():
            if value.placement is SAVE and not self._hold(value, saved):
                value.placement = RECOMPUTE
        for value in () if partitioner.keeps_nodes else storages.held:
            if value.placement is SAVE:
                value.node = None
        if storages.has_lost:
            self._forget_lost(saved)
        self.needed = storages.graph.needed_for(roots)

    def _forget_lost(self, saved: dict[Value, Saved]) -> None:
        for value in self.storages.graph.values:
            if value.node is not None and not all(source.available for source in value.node.inputs):
                value.node = None
            if value.node is None and value in saved:
                self._hold(value, saved)

    def _hold(self, value: Value, saved: dict[Value, Saved]) -> bool:
        """Give a saved value a residual, for the nodes that read it. That takes its own tensor, or the layout of it."""
        if value.residual is None:
            handle = saved[value]
            own = handle.slot.own() if value.layout is None else storage.view_of(handle.tensor.detach(), value.layout)
            if own is None:
                return False
            self.storages.hold(value, own)
        return True

    def _waste(self) -> str | None:
        if any(handle.slot is None and not storage.is_parameter(handle.tensor) for handle in self.others):
            return SUBCLASS
        for value in self.storages.graph.values:
            if value.node is None and value in self.needed and not value.resident:
                lost = value.placement is RECOMPUTE  # something that it was made from is gone
                few_indices = value.residual and not value.residual.tensor.is_floating_point() and value.nbytes <= 4096
                if (value.opaque or lost) and not few_indices:
                    return value.opaque or self.storages.opaque
        return None

    def _drop_saved(self, staying: Collection[Slot]) -> None:
        group, layout_of = self.recording.group, storage.layout_of
        for handle in self.handles:
            value = (slot := handle.slot).value
            if slot in staying:
                value.saved = True
            elif value.node is not None:
                handle.drop(group, value, None if slot.own() is handle.tensor else layout_of(handle.tensor))
            elif handle.by_function and value.read and value.residual is not None:
                self._drop_to_residual(handle)  # the executor then gives it a copy, if a recompute needs the original

    def _drop_to_residual(self, handle: Saved) -> None:
        self.storages.watch(handle.slot, handle.tensor)
        handle.drop(self.recording.group, handle.slot.value, storage.layout_of(handle.tensor))

    def _leave_to_rerun(self, rerun: LayerNode, staying: Collection[Slot], outputs: Sequence[Tensor]) -> None:
        recording = self.recording
        rerun.inner_units, rerun.needs_mode = self.inner_units, self.recorder.call_mode.looked_inside
        rerun.adopt(recording, {*self.handles, *self.others}, self.layer.spec.selective, staying)
        for tensor in outputs if recording.evicted else ():
            if internals.node_number(tensor) >= self.storages.first_node and (node := internals.grad_fn_of(tensor)):
                node.register_prehook(functools.partial(_rerun_now, ref(recording.group), ref(rerun)))
        rerun.expect(self.storages, outputs if recording.checked else ())
        used = [handle.value or handle.slot.value for handle in (*self.handles, *self.others) if handle.slot]
        self.needed = {*rerun.inputs, *recording.graph.needed_for([*used, *recording.read_by_tiles])}

    def _drop_saved_input(self, slot: Slot | None, output: Output, staying: Collection[Slot]) -> None:
        """What the layer before saved of an output, now that this layer has left it alone."""
        for save in output.saved if slot is not None and not slot.written and slot not in staying else ():
            if (handle := save()) is not None and handle.value is None:
                handle.drop(
                    output.ref_to_group() or self.recording.group, output.value, storage.layout_of(handle.tensor)
                )

    def _agree_with_peers(self) -> None:
        """A rerun redoes every collective and a replay only those it needs, so ranks must share the engine as well."""
        stack, name = self.layer.stack, self.layer.name
        groups = [group for group, replayable in self.recording.peers if replayable or self.rerun]
        stack.agree_with(groups, name, f"{'rerun' if self.rerun else 'replay'} of {name}")
        stack.agree_with((unit.peers for unit in self.inner_units), name)

    def _guard(self, sharded: Sequence[units.Unit], returned: Sequence[Tensor]) -> None:
        """Set up what lets each residual tell, until the backward, whether it is still what it was."""
        residuals = [value.residual for value in self.kept]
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
            if not slot.parameter and slot.value.residual is not None and slot.value in self.needed:
                self._guard_from_outside(slot)
        publish(residuals)

    def _guard_from_outside(self, slot: Slot) -> None:
        """Buffers move on before the backward: in a forward under `no_grad`, in DDP's broadcast, through `.data`."""
        value, residual = slot.value, slot.value.residual
        if slot.resident and value.read and self.rerun is None:
            input_bytes, shape = self.inputs[0].nbytes if self.inputs else 0, residual.tensor.shape
            # Statistics are vectors. A mask or a table would cost each layer a copy, and seldom changes.
            vector = shape.numel() in (1, *shape) and value.nbytes <= input_bytes // 8
            if vector or (slot.written and value.nbytes <= max(input_bytes, storage.SMALL_BUFFER)):
                residual.copy()
        if not residual.held.resizable() and residual.tensor.is_cpu:  # NumPy can refill it with no version moving
            residual.checksum = storage.checksum(residual.tensor)

    def _pack(self, hooks: Any, offloader: Offloader | None, staying: Collection[Value]) -> None:
        """Offload kept activations, split the input across ranks, and hand the rest to the hooks around the layer."""
        split, main = self.layer.stack.split, self.storages.find(self.inputs[0]) if self.inputs else None
        activations = (value for value in self.kept if not value.resident)
        chosen = {value: split if split and main and value is main.first else hooks for value in activations}
        moving = offloader.chosen(value for value in chosen if value not in staying) if offloader else []
        for handle in self.handles:
            if handle.value is None and (chosen.get(handle.slot.value) or handle.slot.value in moving):
                self._drop_to_residual(handle)
        for value in moving:
            assert offloader is not None
            offloader.move(value, split if chosen.pop(value) is split else None)
        for value, packing in chosen.items():
            if packing:
                value.residual.pack(packing, self.recording.checked)

    def _hand_over(
        self, returned: Sequence[Tensor], slots: Sequence[Slot | None], sharded: Sequence[units.Unit]
    ) -> None:
        recording, stack = self.recording, self.layer.stack
        compare = (recording.checked or stack.compares_handovers) and not randomness.is_capturing()
        outputs = []
        for position, (tensor, slot) in enumerate(zip(returned, slots, strict=True)):
            if slot is not None and self.rerun is not None and (slot.written or slot.first is None):
                value = self.rerun.output(position, slot.value.nbytes)
            elif slot is not None and slot.value.node is not None:
                value = slot.value
            elif position == 0:
                return
            else:
                continue
            outputs.append(
                Output(
                    tensor, value, recording.group, [handle for handle in self.handles if handle.slot is slot], compare
                )
            )
        stack.offer(recording.group, Handover(outputs, [value.residual for value in self.kept], sharded))


def _rerun_now(group_ref: ref[Group], rerun_ref: ref[LayerNode], _: Any) -> None:
    """Ahead of the layer's backward. Later, its hooks would empty the weights of a module whose backward has begun."""
    if (group := group_ref()) is not None and (rerun := rerun_ref()) is not None:
        group.begin().run_ahead(rerun)


def _forget_dead_branches(handles: list[Saved]) -> None:
    """A saved result keeps its own autograd node alive. Detached, it lets a branch that nothing uses go."""
    while handles:
        handle = handles.pop()
        if handle.slot is not None and not handle.slot.external:
            handle.tensor = handle.tensor.detach()
