"""Feeding a recording: each torch call is recorded as it is, or else by its operators."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ckpt.compat import distributed, frames, torch_autograd, torch_modes, torch_tensors
from ckpt.engine.capture.calls import CallRecorder
from ckpt.engine.capture.functions import Functions, RunningFunction
from ckpt.engine.capture.learning import How
from ckpt.engine.capture.modes import CallMode, OperatorMode
from ckpt.engine.capture.recording import Recording
from ckpt.engine.capture.routes import Route, name_of
from ckpt.engine.graph import storage
from ckpt.engine.graph.arguments import Unsupported
from ckpt.engine.graph.op_info import Kind, OpInfo, argument, written_places
from ckpt.engine.graph.opaque import COLLECTIVE, COMMUNICATES, INFERENCE, SUBCLASS, Opaque
from ckpt.engine.parallel.wrappers import Wrapping, local_of
from ckpt.engine.runtime.outer_modes import Unwatched
from ckpt.engine.runtime.saved import Saved
from ckpt.integrations import transformer_engine

_version = torch_tensors.counter_of
_CALLS = Route.CALL, Route.VIEW_OR_CALL
_HARMLESS = Route.QUERY, Route.VIEW, *_CALLS  # inside a custom Function
_BACKWARDS = torch.autograd.grad, torch.autograd.backward, Tensor.backward
DISTRIBUTED = "the layer has DTensors, or gathers weights inside itself"


class Recorder:
    """With `sees_operators`, the dispatch mode is on for the whole layer, and finds what no torch function shows.

    That is TorchScript, extensions that call operators, collectives, and the inside of a Function that is new.
    """

    serves_operators = False  # a rerun can be answered for them
    is_moving_weights: Callable[[], bool] | None = None  # set if weights are gathered inside the layer
    redoes_collectives = True
    distributed = False  # every call is recorded by its operators
    by_operator: str | None = None  # why the first call that was recorded by its operators was

    def __init__(self, recording: Recording, kinds: dict[Any, Any], main: Tensor | None, sees_operators: bool) -> None:
        self.recording, self.storages = recording, recording.storages
        self.layer, self.saves = recording.layer, recording.saves
        self.functions = Functions(recording, kinds, main)
        self.calls = CallRecorder(recording, kinds, self.functions.identify)
        self.sees_operators = sees_operators
        self.call_mode, self.operator_mode = CallMode(self), OperatorMode(self)
        self.watchers = torch_modes.user_modes() if torch_modes.count_modes() else []
        self.depth = torch_modes.count_modes() + sees_operators
        self.delegating = False  # a call's operators are being recorded in its place

    def run(self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self.serves_operators, self.call_mode.unmet_results = self.distributed, self.functions.ended
        self.call_mode.only_cheap = self.recording.intensive is not None
        self._resume_direct_calls()
        torch_autograd.push_saved_hooks(self.pack, Saved.unpack)
        torch_modes.push_function_mode(self.call_mode)
        if self.sees_operators:
            torch_modes.push_mode(self.operator_mode)
        try:
            return frames.call_layer(forward, args, kwargs)
        finally:
            if self.sees_operators:
                torch_modes.pop_mode()
            torch_modes.pop_function_mode()
            torch_autograd.pop_saved_hooks()

    def end(self, outputs: Iterable[Tensor]) -> None:
        self.storages.count_writes()
        self.functions.finish()
        if self.functions.ended:
            self._identify(outputs)

    def close(self) -> None:
        """Autograd holds `pack`, and so this object, for as long as any tensor that it saved."""
        vars(self).clear()

    def catch_up(self) -> None:
        """For code that adds to the recording with no torch call, and so must first let it see what has ended."""
        self.storages.count_writes()
        if self.functions.running is not None and torch_autograd.outside_function():
            self.functions.finish()
            self._resume_direct_calls()

    def _resume_direct_calls(self) -> None:
        self.call_mode.follows_views = self.distributed
        self.call_mode.calls = None if self.distributed or self.sees_operators or self.is_moving_weights else self.calls

    def on_call(self, route: Route, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.is_moving_weights and self.is_moving_weights():
            if route is Route.SET_DATA:
                self._before_assigning(*args)
            return function(*args, **kwargs)
        functions, obstacle = self.functions, None
        self.storages.count_writes()
        if torch_autograd.outside_function():
            if functions.running is not None:
                functions.finish()
                self._resume_direct_calls()
        elif torch.is_inference_mode_enabled():
            obstacle = "a part of the layer runs in inference mode"
        elif (running := functions.current(by_python=True)) is not None:
            self._wait_for_function(running)
            if route is not Route.SET_DATA:
                return functions.on_call(running, route, function, args, kwargs)
        if functions.ended and route is not Route.QUERY and route is not Route.CALL:
            self._identify(args[:1])

        if route in _CALLS and not (obstacle or self.distributed):
            try:
                return self._record(route, function, args, kwargs)
            except Unsupported as unsupported:
                obstacle = str(unsupported)
        elif route is Route.INSIDE:
            return self.call_mode.look_inside(function, args, kwargs)
        elif route is Route.POINTER:
            self._expose(args[0], name_of(function))
        elif route is Route.SET_DATA:
            return self._assign_data(*args)
        if route in _CALLS or route is Route.OPERATORS or (route is Route.VIEW and self.distributed):
            return self.on_unsupported(obstacle or f"the layer calls {name_of(function)}", function, args, kwargs)
        return function(*args, **kwargs)

    def _wait_for_function(self, running: RunningFunction) -> None:
        """Its end must be noticed, so for now no call goes past this object."""
        mode = self.call_mode
        mode.calls, mode.follows_views = None, True
        if running.info is not None and running.made is None and not mode.only_cheap:
            mode.known_function = self.functions.number
            mode.ignored_inside = (*_HARMLESS, Route.POINTER) if running.read_only else _HARMLESS

    def _identify(self, arguments: Any) -> None:
        with torch_modes.no_torch_function():
            for tensor in storage.tensors_in(arguments):
                self.functions.identify(tensor)

    def _record(self, route: Route, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if torch_modes.count_modes() != self.depth or torch_modes.in_functorch():
            raise Unsupported("the layer enters a dispatch mode or a torch.func transform")
        modes = torch_modes.function_modes() if torch_modes.count_function_modes() else ()
        if not all(map(torch_modes.is_repeatable, modes)):
            raise Unsupported("the layer runs under a torch function mode")
        answerable = route is Route.CALL and self.recording.intensive is not None
        if not (modes or self.depth or answerable):
            return (self.calls.record_direct if route is Route.CALL else self.calls.record_copy)(function, args, kwargs)
        invoke = torch_modes.under_function_modes(modes, function)
        tag = tuple((type(mode), getattr(mode, "device", None)) for mode in modes) or None
        how = How(invoke, invoke, tag, False, self.watchers, None, self.call_mode.counts[function] if answerable else 0)
        with torch_modes.only_function_modes(), Unwatched():
            return self.calls.record(function, args, kwargs, how)

    def on_unsupported(self, why: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Record a call by its operators. The dispatch mode goes below any that the layer has entered."""
        self.by_operator = self.by_operator or why
        self.recording.cannot_skip |= function in _BACKWARDS
        self.delegating, before = True, self.delegating
        try:
            if self.sees_operators:
                return function(*args, **kwargs)
            with torch_modes.mode_inserted(self.operator_mode, above=len(self.watchers)):
                return function(*args, **kwargs)
        finally:
            self.delegating = before
            self.storages.count_writes()

    def on_wrappers(self, tensors: Iterable[Tensor]) -> None:
        self.distributed = self.call_mode.follows_views = self.recording.needs_operators = True
        self.call_mode.calls = None
        self.by_operator = DISTRIBUTED
        self.storages.meet_wrappers(tensors)

    def on_operator(self, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.is_moving_weights and self.is_moving_weights():
            return info.call(*args, **kwargs)
        inference = torch.is_inference_mode_enabled()
        running = None if torch_autograd.outside_function() or inference else self.functions.current(by_python=False)
        if running is not None:
            self._wait_for_function(running)
            return self.functions.on_operator(running, info, args, kwargs)
        if info.kind is Kind.VIEW:
            return info.call(*args, **kwargs)
        self.storages.count_writes()
        self.functions.finish()
        if info.name == "aten::set_" and len(args) == 2 and args[0] is args[1]:
            self.recording.needs_operators = True
            self.by_operator = self.by_operator or "the layer registers a parametrization in its forward"
            self.storages.note_set_to_itself(args[0])
            return args[0]
        if not self.delegating and _matters(info, args, kwargs):
            self.recording.needs_operators = True
            self.by_operator = self.by_operator or f"{info.name} is run by TorchScript, an extension or a process group"
        opaque = self._reason_to_save_collective(info, args, kwargs) if info.kind is Kind.COLLECTIVE else None
        with Unwatched() as watchers, torch_modes.views_tracked(True):
            if info.higher_order or (info.kind is Kind.COLLECTIVE and not info.functional):
                why = Opaque(f"{info.name} is a higher-order operator") if info.higher_order else COLLECTIVE
            else:
                again = functools.partial(_collect, info) if info.functional else info.call
                # A checksum must not read a pending result.
                invoke = functools.partial(_untracked, again if self.recording.checked else info.call)
                occurrence = self.operator_mode.counts[info.op] if self.serves_operators else 0
                how = How(invoke, again, "operator", True, watchers, INFERENCE if inference else opaque, occurrence)
                try:
                    return self.calls.record(info.op, args, kwargs, how)
                except Unsupported as unsupported:
                    why = Opaque(str(unsupported))
            self._before_opaque_operator(info, args, kwargs, why)
        result = info.call(*args, **kwargs)
        with Unwatched(), torch_modes.views_tracked(True):
            for tensor in filter(storage.is_plain, storage.tensors_in(result)):
                if self.storages.find(tensor) is None:
                    self.storages.add(tensor, self.storages.opaque_value(tensor, why))
        return result

    def _before_opaque_operator(self, info: OpInfo, args: Any, kwargs: dict[str, Any], why: Opaque) -> None:
        """A collective that is not functional writes in place, undeclared and later."""
        places = written_places(info, args, kwargs)
        targets = [args, kwargs] if info.kind is Kind.COLLECTIVE else [argument(at, args, kwargs) for at in places]
        for tensor in storage.tensors_in(targets):
            if storage.is_plain(tensor):
                self.functions.identify(tensor)
                self.storages.expose(tensor, why, lasting=False)
                self.storages.uncounted += filter(None, [self.storages.residual_of(self.storages.slot_of(tensor))])
            elif tensor.grad_fn is None and not tensor.requires_grad and not info.fills:
                self.storages.rerunnable = False  # it may be a buffer, which a rerun would advance again
        self.storages.note_opaque(why)
        if info.attention:
            self.recording.attention.add(info.attention)

    def _reason_to_save_collective(self, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Opaque | None:
        """Ranks that run one program replay in one order. Only DTensor promises that, so the others need a rerun."""
        opaque = None
        if not (info.functional and self.redoes_collectives):
            opaque = COLLECTIVE
        elif not frames.is_called_by_dtensor():
            opaque = COMMUNICATES
        if info.group is not None:
            self.recording.peers.append((argument(info.group, args, kwargs), opaque is None))
        return opaque

    def _expose(self, tensor: Tensor, method: str) -> None:
        with torch_modes.no_torch_function(), Unwatched():
            if storage.is_plain(tensor) and not transformer_engine.only_compares_pointers(frames.calling_package()):
                self.storages.expose(tensor, Opaque(f"a tensor's memory is exposed through {method}"))

    def _assign_data(self, tensor: Tensor, data: Tensor) -> None:
        self._before_assigning(tensor, data)
        with torch_modes.no_torch_function(), Unwatched():
            self.recording.assign_data(tensor, data)

    def _before_assigning(self, tensor: Tensor, data: Tensor) -> None:
        with torch_modes.no_torch_function(), Unwatched():
            if isinstance(tensor, torch.nn.Parameter) and not is_lazy(tensor) and data.numel() < tensor.numel():
                self.functions.finish()
                self.recording.evict(tensor)

    @torch_modes.never_compiled
    def pack(self, tensor: Tensor) -> Saved:
        handle = Saved()
        handle.layer, handle.tensor = self.layer, tensor
        self.saves.append(ref(handle))
        if (packed := self.calls.packed) is not None:
            handle.version = _version(tensor)
            packed.append(handle)
        else:
            with torch_modes.no_torch_function(), Unwatched():
                self._pack_outside_call(handle, tensor)
        return handle

    def _pack_outside_call(self, handle: Saved, tensor: Tensor) -> None:
        """By a custom Function, or by an operator that is recorded on its own or not at all."""
        if type(tensor) is not Tensor and (local := local_of(tensor)) is not tensor:
            self.storages.meet_wrappers([tensor])
            handle.wrapping, tensor = Wrapping(tensor), local
        handle.tensor, handle.version = tensor, torch_tensors.version_of(tensor)
        if (running := self.functions.current(by_python=True, saving=True)) is not None:
            self._wait_for_function(running)
            running.saves.append(handle)
            handle.by_function = True
        elif storage.is_plain(tensor):
            self.functions.identify(tensor)
            handle.slot = self.storages.slot_of(tensor)
            self.recording.last_unsettled = len(self.saves)
            self.recording.needs_operators |= not (self.delegating or self.sees_operators or frames.running_functions())
        else:
            self.storages.note_opaque(SUBCLASS)


def _matters(info: OpInfo, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether later calls must see this operator too. Another's result is just saved, as one from outside is."""
    tensors = storage.tensors_in([args, kwargs])
    return info.kind is Kind.COLLECTIVE or bool(info.writes) or any(tensor.requires_grad for tensor in tensors)


def _untracked(operator: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    with torch_modes.views_tracked(False):
        return operator(*args, **kwargs)


def _collect(info: OpInfo, *args: Any, **kwargs: Any) -> Any:
    """A functional collective, waited for."""
    result = info.call(*args, **kwargs)
    for tensor in storage.tensors_in(result):
        distributed.wait_for(tensor)
    return result
