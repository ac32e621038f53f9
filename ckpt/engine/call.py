"""One checkpointed call of a layer: getting ready for what it may need, recording it, and ending it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor, nn

from ckpt.compat import torch_modes
from ckpt.engine import call_status
from ckpt.engine.capture.recorder import Recorder
from ckpt.engine.capture.recording import Recording
from ckpt.engine.capture.storages import Storages
from ckpt.engine.extension import Extension
from ckpt.engine.finalize import Finalizer
from ckpt.engine.graph import storage
from ckpt.engine.graph.opaque import NUMPY_VIEW
from ckpt.engine.layer import EARLY_INPUTS, Layer
from ckpt.engine.parallel import wrappers
from ckpt.engine.partition.partitioners import ListedPartitioner, Partitioner, SelectivePartitioner
from ckpt.engine.rerun.layer_node import LayerNode
from ckpt.engine.runtime import randomness
from ckpt.engine.runtime.handover import Output
from ckpt.engine.runtime.outer_modes import Unwatched
from ckpt.engine.runtime.tape import Tape
from ckpt.engine.weights import WeightSource


class LayerCall:
    """A layer's first call is *checked*: it runs under the dispatch mode, with checksums, and ready for a rerun."""

    rerun: LayerNode | None = None  # the snapshot for one, if one may be needed
    inputs: list[Tensor]
    handed_over: list[tuple[Tensor, Output]]  # those that the layers before can recompute

    def __init__(self, layer: Layer, module: nn.Module, weights: WeightSource, extensions: Sequence[Extension]) -> None:
        self.layer, self.module, self.weights, self.extensions = layer, module, weights, extensions

    def run(
        self,
        forward: Callable[..., Any],
        args: Any,
        kwargs: dict[str, Any],
        sees_operators: bool,
        partitioner: Partitioner | None,
    ) -> Any:
        with torch_modes.no_torch_function(), Unwatched():
            recording = self._begin(forward, args, kwargs, partitioner)
        recorder = self._recorder(recording, sees_operators)
        try:
            outputs = recorder.run(forward, args, kwargs)
            with torch_modes.no_torch_function(), Unwatched():
                self._end(recorder, storage.tensors_in(outputs))
            return outputs
        except BaseException:
            with torch_modes.no_torch_function(), Unwatched():
                recording.release(recording.handles())
            raise
        finally:
            recorder.close()

    def _begin(
        self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any], partitioner: Partitioner | None
    ) -> Recording:
        layer, state = self.layer, self.layer.state
        wants_check = layer.is_due_for_check or state.always_check or layer.stack.check == "always"
        checked = wants_check and not randomness.is_capturing()
        if self._may_rerun(checked):
            self.rerun = LayerNode(layer.name, self.module, forward, args, kwargs)
        partitioner = partitioner or self._partitioner()
        storages = Storages(Tape(layer.name, partitioner.keeps_nodes), checked, rerunnable=self.rerun is not None)
        storages.compares_at_once = state.always_check
        storages.meet_wrappers(given := inputs_of(args, kwargs))
        self.inputs = [*filter(storage.is_plain, wrappers.locals_in(given))]
        group, self.handed_over = layer.join(self.inputs)
        if self.inputs and self.inputs[0].is_cuda:
            group.run_on(self.inputs[0].device)
        recording = Recording(storages, group, partitioner, state.paths)
        self._enter(storages)
        for extension in self.extensions:
            extension.begin(recording, self.inputs)
        return recording

    def _end(self, recorder: Recorder, returned: list[Tensor]) -> None:
        finalizer = Finalizer(self.layer, self.module, self.weights, recorder, self.rerun, self.inputs)
        packs_outputs = any(extension.packs_outputs for extension in self.extensions)
        result = finalizer.run(returned, self.handed_over, packs_outputs)
        for extension in self.extensions:
            result = extension.finish(result)
        call_status.report(recorder, result, could_rerun=self.rerun is not None)
        result.recording.release([*result.undropped, *finalizer.others])
        for extension in self.extensions:
            extension.after(result)
        result.tape.seal()

    def _may_rerun(self, checked: bool) -> bool:
        """A rerun needs a snapshot from before the layer runs."""
        engine, state = self.layer.stack.engine, self.layer.state
        may_need = checked or state.needs_snapshot or self.weights.prefers_rerun
        # "auto" is here the default engine, which replays where it can, and not the policy of that name.
        likely = engine == "auto" and not self.layer.spec.keeps_values and may_need
        if not (likely or engine == "rerun"):
            return False
        tensors = (*self.module.parameters(), *self.module.buffers()) if state.checks_next_call else ()
        # A lazy module's first call cannot be repeated.
        return not (any(map(nn.parameter.is_lazy, tensors)) or randomness.is_capturing())

    def _partitioner(self) -> Partitioner:
        spec, state = self.layer.spec, self.layer.state
        if not spec.keeps_values:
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
                    storages.overwritten(slot, tensor, NUMPY_VIEW)

    def _recorder(self, recording: Recording, sees_operators: bool) -> Recorder:
        layer, state, weights = self.layer, self.layer.state, self.weights
        parameters = self.module.parameters() if layer.is_due_for_check else ()
        wrapped = any(wrappers.local_of(weight) is not weight for weight in parameters)
        distributed = bool(wrapped or recording.storages.wrappers or weights.inner_units or state.distributed)
        if self.rerun is not None and layer.spec.keeps_values:
            recording.intensive = []
        sees_operators = sees_operators or distributed or recording.checked or state.needs_operators
        recorder = Recorder(recording, layer.stack.kinds, self.inputs[0] if self.inputs else None, sees_operators)
        recorder.distributed, recorder.redoes_collectives = distributed, not layer.spec.keeps_values
        recorder.is_moving_weights = weights.is_moving if weights.moves_inside else None
        expects_surprise = self.rerun or sees_operators or recording.partitioner.solving or state.needs_spares
        if expects_surprise or weights.moves_inside or state.evicts:
            return recorder
        if layer.may_set_peak() or any(extension.moves_inputs for extension in self.extensions):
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
