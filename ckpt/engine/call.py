"""One checkpointed call of a layer: getting ready for what it may need, and running it under the recorder."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from torch import Tensor, nn

from ckpt.compat import internals
from ckpt.engine import call_status
from ckpt.engine.capture import fused_modules
from ckpt.engine.capture.recorder import DISTRIBUTED, Recorder
from ckpt.engine.capture.recording import Recording
from ckpt.engine.capture.storages import Storages
from ckpt.engine.finalize import Finalizer
from ckpt.engine.graph import storage
from ckpt.engine.layer import EARLY_INPUTS, Layer
from ckpt.engine.offload.offloader import Choose, offloader_for
from ckpt.engine.parallel import units, wrappers
from ckpt.engine.partition.partitioners import ListedPartitioner, Partitioner, SelectivePartitioner
from ckpt.engine.rerun.layer_node import LayerNode
from ckpt.engine.runtime import randomness
from ckpt.engine.runtime.outer_modes import Unwatched
from ckpt.engine.runtime.tape import Tape
from ckpt.engine.tiling.tiler import TiledForward, tokens_in
from ckpt.integrations import deepspeed


class LayerCall:
    """A layer's first call is *checked*: it runs under the dispatch mode, with checksums, and ready for a rerun."""

    def __init__(
        self,
        layer: Layer,
        module: nn.Module,
        forward: Callable[..., Any],
        args: Any,
        kwargs: dict[str, Any],
        sees_operators: bool = False,
        partitioner: Partitioner | None = None,
        offloads: Choose | None = None,
        tiles: bool = False,
    ) -> None:
        """The last arguments are `auto`'s choices for this call."""
        self.layer, self.module, self.args, self.kwargs = layer, module, args, kwargs
        stack, state = layer.stack, layer.state
        if not stack.has_checked_torch:
            stack.check_torch(layer.name)
        due = state.checks_next_call or stack.checks_next_call
        checked = (due or state.always_check or stack.check == "always") and not randomness.is_capturing()
        if due or state.stale:
            state.paths = {id(submodule): path for path, submodule in module.named_modules()}
            state.fusing = fused_modules.inside(module)
        if state.fusing and not sees_operators:
            forward = fused_modules.allowing(state.fusing, forward)
        self.inner_units = units.units_inside(module) if due or state.holds_units else []
        state.holds_units = bool(self.inner_units)
        self.gathers = state.holds_units or deepspeed.is_sharded(module)
        self.tiled = self._tiled(forward) if (tiles or layer.spec.tiled) and not sees_operators else None
        self.forward = forward = self.tiled or forward
        with internals.no_torch_function(), Unwatched():
            self.rerun = LayerNode(layer.name, module, forward, args, kwargs) if self._may_rerun(checked) else None
            partitioner = partitioner or self._partitioner()
            storages = Storages(Tape(layer.name, partitioner.keeps_nodes), checked, rerunnable=self.rerun is not None)
            storages.compares_at_once = state.always_check
            given = inputs_of(args, kwargs)
            storages.meet_wrappers(given)
            self.inputs = [tensor for tensor in wrappers.locals_in(given) if storage.is_plain(tensor)]
            group, self.handed_over = layer.join(self.inputs)
            if self.inputs and self.inputs[0].is_cuda:
                group.run_on(self.inputs[0].device)
            self.recording = Recording(storages, group, partitioner, state.paths)
            self._enter(storages)
            self.offloader = offloader_for(layer, storages, group, self.inputs, offloads) if stack.host else None
        self.recorder = self._recorder(due, sees_operators)

    def run(self, at_end: Callable[[Finalizer], None] | None = None) -> Any:
        recording = self.recording
        try:
            outputs = self.recorder.run(self.forward, self.args, self.kwargs)
            with internals.no_torch_function(), Unwatched():
                ending = Finalizer(self.layer, self.module, self.recorder, self.rerun, self.inner_units, self.inputs)
                ending.run(storage.tensors_in(outputs), self.handed_over, self.offloader)
                ending.tiling = self.tiled.outcome if self.tiled else None
                call_status.report(self.layer, self.recorder, ending)
                recording.release(ending.undropped + ending.others)
                if at_end is not None:
                    at_end(ending)
                recording.tape.seal()
            return outputs
        except BaseException:
            with internals.no_torch_function(), Unwatched():
                recording.release(recording.handles())
            raise
        finally:
            self.recorder.close()

    def _tiled(self, forward: Callable[..., Any]) -> TiledForward | None:
        layer = self.layer
        with internals.no_torch_function():
            main = next((tensor for tensor in inputs_of(self.args, self.kwargs) if tensor.is_floating_point()), None)
        if self.gathers or (main is not None and wrappers.local_of(main) is not main):
            call_status.warn_of_no_tiles(layer, DISTRIBUTED)
        elif (tokens := tokens_in(main)) is not None:
            return TiledForward(layer.name, forward, tokens, layer.stack.tile_rules)
        return None

    def _may_rerun(self, checked: bool) -> bool:
        """A rerun needs a snapshot from before the layer runs."""
        engine, state = self.layer.stack.engine, self.layer.state
        may_need = checked or state.needs_snapshot or deepspeed.is_sharded(self.module)
        likely = engine == "auto" and not self.layer.spec.selective and may_need
        if not (likely or engine == "rerun"):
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

    def _enter(self, storages: Storages) -> None:
        for tensor, output in self.handed_over:
            storages.enter_handed_over(tensor, output)
        state = self.layer.state
        copies = storages.checked or state.needs_spares or state.needs_snapshot
        for tensor in self.inputs:
            if storages.find(tensor) is None:
                slot = storages.enter(tensor, argument=True)
                # A slice of a much larger tensor is not worth a copy of all of that.
                flows = copies and slot.argument and (tensor.requires_grad or tensor is self.inputs[0])
                if flows and storages.tape.sizes[slot.value] <= 2 * tensor.nbytes:
                    slot.spare = storage.copy_storage(tensor)
        for tensor in self.rerun.small_buffers() if self.rerun else ():
            if storages.find(tensor) is None:
                slot = storages.enter(tensor, argument=False)
                slot.spare = storage.copy_storage(tensor)
                if not tensor.untyped_storage().resizable():  # a NumPy view of it was taken at some time
                    storages.overwritten(slot, tensor, "")

    def _recorder(self, due: bool, sees_operators: bool) -> Recorder:
        recording, state, selective = self.recording, self.layer.state, self.layer.spec.selective
        wrapped = due and any(wrappers.local_of(weight) is not weight for weight in self.module.parameters())
        distributed = bool(wrapped or recording.storages.wrappers or self.inner_units or state.distributed)
        if self.rerun is not None and selective:
            recording.intensive = []
        sees_operators = sees_operators or distributed or recording.checked or state.needs_operators
        recorder = Recorder(recording, self.layer.stack.kinds, self.inputs[0] if self.inputs else None, sees_operators)
        recorder.distributed, recorder.holds_units = distributed, self.gathers
        recorder.redoes_collectives = not selective
        expects_surprise = self.rerun or sees_operators or recording.partitioner.solving or state.needs_spares
        expects_surprise = expects_surprise or self.gathers or state.evicts
        if not expects_surprise and (self.layer.may_set_peak() or internals.outer_saved_hooks()):
            recorder.calls.drop_at = state.saves // 2  # by then the first are finished with
            recorder.calls.drop_bytes = EARLY_INPUTS * self.inputs[0].nbytes if self.inputs else 0
        return recorder


def inputs_of(args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    tensors = storage.tensors_in((args, kwargs))
    # With none, they come as attributes of some object.
    return tensors or storage.tensors_in([getattr(item, "__dict__", None) for item in (*args, *kwargs.values())])


def needs_gradient(module: nn.Module, args: Any, kwargs: dict[str, Any]) -> bool:
    if args and isinstance(args[0], Tensor) and args[0].requires_grad:
        return True
    tensors = storage.tensors_in((args, kwargs))
    return not tensors or any(tensor.requires_grad for tensor in (*tensors, *module.parameters()))
