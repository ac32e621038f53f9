"""Feeding a recording: each torch call goes to its recorder, or to the dispatch mode where only its operators will do."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ckpt.compat import distributed, frames, internals
from ckpt.engine.capture import early_drops
from ckpt.engine.capture.calls import Call
from ckpt.engine.capture.functions import Functions
from ckpt.engine.capture.modes import CallMode, OperatorMode
from ckpt.engine.capture.recording import COMMUNICATES, SUBCLASS, Recording
from ckpt.engine.capture.routes import Route, name_of
from ckpt.engine.graph import storage
from ckpt.engine.graph.arguments import Unsupported
from ckpt.engine.graph.op_info import Kind, OpInfo, argument, written_places
from ckpt.engine.parallel import units
from ckpt.engine.runtime.outer_modes import Unwatched
from ckpt.engine.runtime.saved import Saved, unpack
from ckpt.integrations import transformer_engine

_CALL, _VIEW = Route.CALL, Route.VIEW
DISTRIBUTED = "the layer has DTensors, or gathers weights inside itself"


class Recorder:
    """With `sees_operators`, the dispatch mode is on for the whole layer, and finds what no torch function shows.

    That is TorchScript, extensions that call operators, collectives, and the inside of a Function that is new.
    """

    holds_units = False  # FSDP gathers weights inside the layer
    redoes_collectives = True
    distributed = False  # every call is recorded by its operators
    follows_views = False
    by_operator: str | None = None  # why the first call that was recorded by its operators was

    def __init__(self, recording: Recording, kinds: dict[Any, Any], main: Tensor | None, sees_operators: bool) -> None:
        self.recording, self.storages, self.kinds = recording, recording.storages, kinds
        self.functions = Functions(recording, kinds, main)
        self.sees_operators = sees_operators
        self.call_mode, self.operator_mode = CallMode(self), OperatorMode(self)
        self.watchers = internals.user_modes() if internals.count_modes() else []
        self.depth = internals.count_modes() + sees_operators
        self.call: Call | None = None  # the one that is running
        self.delegating = False  # a call's operators are being recorded in its place
        self.serves_operators = False
        self.drops_at: list[int] = []  # counts of saved tensors at which to drop some, the last first

    def run(self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        self.follows_views = self.serves_operators = self.distributed
        internals.push_saved_hooks(self.pack, unpack)
        internals.push_function_mode(self.call_mode)
        if self.sees_operators:
            internals.push_mode(self.operator_mode)
        try:
            return frames.call_layer(forward, args, kwargs)
        finally:
            if self.sees_operators:
                internals.pop_mode()
            internals.pop_function_mode()
            internals.pop_saved_hooks()

    def end(self, outputs: Iterable[Tensor]) -> None:
        self.functions.finish()
        if self.functions.ended:
            self._identify(outputs)

    def close(self) -> None:
        """Autograd holds `pack`, and so this object, for as long as any tensor that it saved."""
        vars(self).clear()

    def on_call(self, route: Route, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.holds_units and frames.is_moving_fsdp_weights():
            return function(*args, **kwargs)
        functions, obstacle = self.functions, None
        if internals.outside_function():
            functions.finish()
            if self.drops_at and len(self.recording.saves) >= self.drops_at[-1]:
                self._drop_early()
        elif torch.is_inference_mode_enabled():
            obstacle = "a part of the layer runs in inference mode"
        elif (running := functions.current(by_python=True)) is not None:
            self.follows_views = True
            return functions.on_call(running, route, function, args, kwargs)
        if functions.ended and route is not Route.QUERY:
            self._identify((args, kwargs))

        if route is _CALL and not (obstacle or self.distributed):
            try:
                call = self._call_of(function, args, kwargs)
            except Unsupported as unsupported:
                obstacle = str(unsupported)
            else:
                return self._run_call(call)
        elif route is Route.POINTER:
            self._expose(args[0], name_of(function))
        elif route is Route.SET_DATA:
            return self._assign_data(*args)
        if route is _CALL or route is Route.OPERATORS or (route is _VIEW and self.distributed):
            self.by_operator = self.by_operator or obstacle or f"the layer calls {name_of(function)}"
            return self._run_by_operators(function, args, kwargs)
        return function(*args, **kwargs)

    def _drop_early(self) -> None:
        self.drops_at.pop()
        with internals.no_torch_function(), Unwatched():
            early_drops.drop_finished(self.recording)

    def _identify(self, arguments: Any) -> None:
        with internals.no_torch_function():
            for tensor in storage.tensors_in(arguments):
                self.functions.identify(tensor)

    def _call_of(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Call:
        if internals.count_modes() != self.depth or internals.in_functorch():
            raise Unsupported("the layer enters a dispatch mode or a torch.func transform")
        modes = internals.function_modes() if internals.count_function_modes() else ()
        if modes and not all(map(internals.is_repeatable, modes)):
            raise Unsupported("the layer runs under a torch function mode")
        if not (modes or self.depth):
            call = Call(self.recording, self.kinds, function, args, kwargs, is_operator=False)
        else:
            with internals.no_torch_function(), Unwatched():
                call = Call(self.recording, self.kinds, function, args, kwargs, is_operator=False)
            call.invoke = internals.under_function_modes(modes, function)
            call.key += tuple(map(type, modes))
        call.occurrence = self.call_mode.counts[function]
        call.look_up()
        return call

    def _run_call(self, call: Call) -> Any:
        self.call = call
        try:
            if not self.depth and call.invoke is call.function:
                return call.run()
            with internals.without_function_modes(), Unwatched():
                return call.run(self.watchers)
        finally:
            self.call = None

    def _run_by_operators(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """The dispatch mode goes below the modes that the layer has entered, so it sees what really runs."""
        self.delegating, before = True, self.delegating
        try:
            if self.sees_operators:
                return function(*args, **kwargs)
            with internals.mode_inserted(self.operator_mode, above=len(self.watchers)):
                return function(*args, **kwargs)
        finally:
            self.delegating = before

    def on_wrappers(self, tensors: Iterable[Tensor]) -> None:
        self.distributed = self.follows_views = self.recording.needs_operators = True
        self.by_operator = DISTRIBUTED
        self.storages.meet_wrappers(tensors)

    def on_operator(self, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.holds_units and frames.is_moving_fsdp_weights():
            return info.call(*args, **kwargs)
        inference = torch.is_inference_mode_enabled()
        if not (internals.outside_function() or inference):
            if (running := self.functions.current(by_python=False)) is not None:
                return self.functions.on_operator(running, info, args, kwargs)
        if info.kind is Kind.VIEW:
            return info.call(*args, **kwargs)
        self.functions.finish()
        if self.functions.ended:
            self._identify((args, kwargs))
        if not self.delegating and _matters(info, args, kwargs):
            self.recording.needs_operators = True
            self.by_operator = self.by_operator or f"{info.name} is run by TorchScript, an extension or a process group"
        opaque = self._reason_to_save_collective(info, args, kwargs) if info.kind is Kind.COLLECTIVE else None
        with Unwatched() as watchers:
            try:
                if info.higher_order or (info.kind is Kind.COLLECTIVE and not info.functional):
                    raise Unsupported("" if info.kind is Kind.COLLECTIVE else f"{info.name} is a higher-order operator")
                call = Call(self.recording, self.kinds, info.op, args, kwargs, is_operator=True)
            except Unsupported as unsupported:
                self._before_opaque_operator(info, args, kwargs, str(unsupported))
                opaque = str(unsupported)
            else:
                call.look_up()
                call.opaque = "" if inference else opaque
                call.occurrence = self.operator_mode.counts[info.op] if self.serves_operators else 0
                if info.functional:
                    call.again = functools.partial(_collect, info)
                    call.invoke = call.again if self.recording.checked else call.invoke  # before a checksum reads it
                return call.run(watchers)
        result = info.call(*args, **kwargs)
        for tensor in filter(storage.is_plain, storage.tensors_in(result)):
            if self.storages.find(tensor) is None:
                self.storages.add(tensor, self.storages.opaque_value(tensor, opaque))
        return result

    def _before_opaque_operator(self, info: OpInfo, args: Any, kwargs: dict[str, Any], why: str) -> None:
        """A collective that is not functional writes in place, undeclared and later."""
        places = written_places(info, args, kwargs)
        targets = [args, kwargs] if info.kind is Kind.COLLECTIVE else [argument(at, args, kwargs) for at in places]
        for tensor in storage.tensors_in(targets):
            if storage.is_plain(tensor):
                self.storages.expose(tensor, why, lasting=False)
            elif tensor.grad_fn is None and not tensor.requires_grad and not info.fills:
                self.storages.rerunnable = False  # it may be a buffer, which a rerun would advance again
        self.storages.opaque = self.storages.opaque or why or None
        if info.attention:
            self.recording.attention.add(info.attention)

    def _reason_to_save_collective(self, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> str | None:
        """Ranks that run one program replay in one order. Only DTensor promises that, so the others need a rerun."""
        opaque = None
        if not (info.functional and self.redoes_collectives):
            opaque = ""
        elif not frames.is_called_by_dtensor():
            opaque = COMMUNICATES
        if info.group is not None:
            self.recording.peers.append((argument(info.group, args, kwargs), opaque is None))
        return opaque

    def _expose(self, tensor: Tensor, method: str) -> None:
        with internals.no_torch_function(), Unwatched():
            if storage.is_plain(tensor) and not transformer_engine.only_compares_pointers(frames.calling_package()):
                self.storages.expose(tensor, f"a tensor's memory is exposed through {method}")

    def _assign_data(self, tensor: Tensor, data: Tensor) -> None:
        if isinstance(tensor, torch.nn.Parameter) and not is_lazy(tensor) and data.numel() < tensor.numel():
            raise units.swapped_weight(self.recording.layer, tensor.shape)
        tensor.data = data
        with internals.no_torch_function(), Unwatched():
            self.recording.data_assigned(tensor)

    @internals.never_compiled
    def pack(self, tensor: Tensor) -> Saved:
        if (call := self.call) is not None and call.invoke is call.function:
            handle, save, tensor = self.recording.save(tensor)
            call.saves.append((save, tensor))
            return handle
        with internals.no_torch_function(), Unwatched():
            handle, save, tensor = self.recording.save(tensor)
            if call is not None:
                call.saves.append((save, tensor))
            elif (running := self.functions.current(by_python=True, saving=True)) is not None:
                running.saves.append((save, tensor))
                handle.by_function = self.follows_views = True
            elif storage.is_plain(tensor):
                self.functions.identify(tensor)
                save.lies_in(self.storages.slot_of(tensor))
                self.recording.needs_operators |= not (
                    self.delegating or self.sees_operators or frames.running_functions()
                )
            else:
                self.storages.opaque = self.storages.opaque or SUBCLASS
            return handle


def _matters(info: OpInfo, args: Any, kwargs: dict[str, Any]) -> bool:
    """Whether later calls must see this operator too. Another's result is just saved, as one from outside is."""
    tensors = storage.tensors_in([args, kwargs])
    return info.kind is Kind.COLLECTIVE or bool(info.writes) or any(tensor.requires_grad for tensor in tensors)


def _collect(info: OpInfo, *args: Any, **kwargs: Any) -> Any:
    """A functional collective, waited for."""
    result = info.call(*args, **kwargs)
    for tensor in storage.tensors_in(result):
        distributed.wait_for(tensor)
    return result
