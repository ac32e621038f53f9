"""A call that follows its layer's routine. It checks each torch function against the journal, and records nothing.

That needs no dispatch mode, which is most of a tape's host time. At the first difference a tape takes over: the graph
so far is whole, and the tensors that are alive become the inputs of the rest.
"""

from __future__ import annotations

import sys
import threading
import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from ckpt.compat import internals
from ckpt.engine.call import Call
from ckpt.engine.capture.recorder import SET_DATA, PointerWatch, Recorder, call_layer
from ckpt.engine.graph import storage
from ckpt.engine.habit import situation_of
from ckpt.engine.journal import QUESTIONS, Numbering, describe_call
from ckpt.engine.layer import Layer
from ckpt.engine.routine import Routine, Step
from ckpt.engine.routine_rebuild import RoutineGroup, RoutineSaved
from ckpt.engine.runtime.outer_modes import Unwatched
from ckpt.engine.runtime.residual import Residual
from ckpt.engine.runtime.saved import Saved, follow_write, unpack
from ckpt.engine.runtime.settings import Settings

_is_compiling = torch.compiler.is_dynamo_compiling
_nodes_created, _count_modes = internals.nodes_created, internals.count_modes


def run_call(layer: Layer, module: nn.Module, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """By the layer's routine if it has one for this situation, and otherwise with a tape."""
    habit, settings = layer.experience.habit, Settings()
    situation = situation_of(module, args, kwargs, settings) if layer.may_repeat else None
    familiar = situation is not None and habit.is_familiar(situation)
    if familiar and (routine := habit.routine) is not None:
        if routine.needs_one_thread and threading.active_count() > 1:
            return Call(layer, module, forward, args, kwargs).run()
        return Repeat(layer, module, routine, settings).run(forward, args, kwargs)
    return Call(layer, module, forward, args, kwargs, journaled=familiar).run()


class Repeat(torch.overrides.TorchFunctionMode):
    def __init__(self, layer: Layer, module: nn.Module, routine: Routine, settings: Settings) -> None:
        self.layer, self.module, self.routine, self.settings = layer, module, routine, settings
        self.group = RoutineGroup(routine)
        self.keeps: dict[int, Residual] = {}
        self.numbering = Numbering()
        self.first_node = internals.nodes_created()
        self.done = 0  # steps
        self.packed: list[RoutineSaved] | None = None  # by the function that is running
        self.dropped: list[tuple[weakref.ref[Saved], weakref.ref[torch.UntypedStorage]]] = []
        self.originals: list[tuple[weakref.ref[Saved], weakref.ref[Tensor], int]] = []
        self.rest: tuple[Call, Recorder, PointerWatch] | None = None

    def run(self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        outputs, failed = None, True
        internals.push_saved_hooks(self.pack, unpack)
        internals.push_function_mode(self)
        try:
            outputs = call_layer(forward, args, kwargs)
            failed = False
            return outputs
        finally:
            internals.pop_function_mode()
            internals.pop_saved_hooks()
            try:
                self._end(outputs, failed)
            finally:
                vars(self).clear()  # autograd holds `pack` for as long as any tensor that it saved

    @internals.never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in QUESTIONS or _is_compiling():
            return func(*args, **kwargs) if kwargs else func(*args)
        if self.rest is None:
            if self.done < len(self.routine.steps):
                step = self.routine.steps[self.done]
                entry = step.entry
                if (
                    func == entry.function
                    and _nodes_created() - self.first_node == entry.nodes_before
                    and not _count_modes()
                    and describe_call(self.numbering, args, kwargs) == entry.arguments
                    and (step.settings is None or step.settings == Settings().values)
                ):
                    return self._follow(step, func, args, kwargs)
            self._hand_to_tape()
        assert self.rest is not None
        with Unwatched():  # leaving `inference_mode` switches off a dispatch mode that was pushed inside it
            pass
        result = self.rest[2].__torch_function__(func, types, args, kwargs)
        if func == SET_DATA:
            self._follow_data(args[0])
        return result

    @internals.never_compiled
    def pack(self, tensor: Tensor) -> Saved:
        if self.packed is not None:
            self.packed.append(saved := RoutineSaved(tensor, self.group, self.layer.name, self.settings))
            self.originals.append((weakref.ref(saved), weakref.ref(tensor), _nodes_created()))
            return saved
        if self.rest is None:
            self._hand_to_tape()
        assert self.rest is not None
        return self.rest[1].pack_for(tensor, sys._getframe(1))

    def _follow(self, step: Step, func: Any, args: Any, kwargs: dict[str, Any] | None) -> Any:
        entry = step.entry
        packed: list[RoutineSaved] = []
        self.packed = packed
        try:
            if step.draw is not None:
                result = self.group.draws[step.draw].around(lambda: func(*args, **(kwargs or {})))
            else:
                result = func(*args, **kwargs) if kwargs else func(*args)
        finally:
            self.packed = None
        tensors, kinds = self.numbering.note_results(result, len(packed))
        same = kinds == entry.results and _nodes_created() - self.first_node == entry.nodes_after
        same = same and len(packed) == entry.packs and (not step.keeps or self._keep(step, packed, tensors))
        self.numbering.fresh.clear()
        if same and (not packed or self._drop(step, packed)):
            self.done += 1
        else:
            self._hand_to_tape()  # what this function saved stays as it is
        return result

    def _keep(self, step: Step, packed: list[RoutineSaved], results: Any) -> bool:
        """False if tensors that shared a storage no longer do."""
        fresh = self.numbering.fresh
        tensors = [*fresh, *[saved.tensor for saved in packed], *results]
        for place, index in step.keeps:
            tensor, keep = tensors[place], self.keeps.get(index)
            if keep is None:
                self.keeps[index] = Residual(tensor, self.layer.name)
            elif keep.held is not tensor.untyped_storage():
                return False
            elif place < len(fresh) or not self.routine.is_weight[index]:
                keep.watch(tensor)
        return True

    def _drop(self, step: Step, packed: list[RoutineSaved]) -> bool:
        """False if a tensor is not laid out as the routine would rebuild it."""
        for saved, (layout, index) in zip(packed, step.packs, strict=True):
            if index is not None:
                tensor = saved.tensor
                if type(tensor) is not Tensor or storage.layout_of(tensor) != layout:
                    return False
                self.dropped.append((weakref.ref(saved), weakref.ref(tensor.untyped_storage())))
                saved.drop_for(index, layout, self.keeps)
        return True

    def _follow_data(self, tensor: Tensor) -> None:
        """What `Tape.data_assigned` does, for the tensors that were saved before the tape took over."""
        for ref, original, nodes in self.originals:
            if original() is tensor and internals.saved_as_input(tensor, nodes) and (saved := ref()) is not None:
                with Unwatched():
                    saved.point_at(tensor)

    def _seal(self) -> None:
        keeps, self.keeps = self.keeps, {}
        for index, keep in keeps.items():
            if index in self.routine.copied:
                keep.copy()
            keep.seal()

    def _leave_routine(self) -> None:
        """A tensor that is still alive may yet be written to, and autograd would see that (rule 4)."""
        self.layer.stack.keeps_to_routines = False
        self._seal()
        for saved_ref, held_ref in self.dropped:
            if (saved := saved_ref()) is not None and (held := held_ref()) is not None:
                saved.undrop(storage.bytes_in(held, saved.tensor))

    def _hand_to_tape(self) -> None:
        with internals.no_torch_function(), Unwatched():  # modes that the layer has entered stay above the recorder
            with internals.outside_transforms():
                self._leave_routine()
            earlier = [operator for step in self.routine.steps[: self.done] for operator in step.operators]
            alive = [tensor for tensor in self.numbering.alive() if type(tensor) is Tensor]
            call = Call(self.layer, self.module, _not_called, alive, {}, earlier=earlier)
            recorder = call.recorder()
            self.rest = call, recorder, PointerWatch(recorder)
            internals.push_mode(recorder)

    def _end(self, outputs: Any, failed: bool) -> None:
        if self.rest is not None:
            internals.pop_mode()
            self.rest[1].close()
            self.rest[0].end(outputs, failed)
            return
        returned = list(storage.tensors_in(outputs))
        described = self.numbering.describe(returned, [internals.nodes_created() - self.first_node])
        if failed or (self.done == len(self.routine.steps) and described == self.routine.outputs):
            self._seal()
        else:
            self._leave_routine()
        for tensor in filter(storage.is_plain, returned):
            follow_write(tensor)


def _not_called(*args: Any) -> None:
    raise AssertionError("The rest of a call is never rerun.")
