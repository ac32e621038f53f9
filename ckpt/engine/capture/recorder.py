"""The hooks into torch that feed a tape: a dispatch mode, a function mode and saved-tensor hooks."""

from __future__ import annotations

import sys
from collections.abc import Callable
from types import FrameType
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ckpt.compat import distributed, frames, internals
from ckpt.engine.capture.tape import Tape
from ckpt.engine.graph import storage
from ckpt.engine.graph.op_info import OP_INFO, Kind, OpInfo, argument
from ckpt.engine.graph.values import wait_for_all
from ckpt.engine.journal import QUESTIONS, Journal
from ckpt.engine.parallel import units, wrappers
from ckpt.engine.runtime.outer_modes import OwnMode, Unwatched
from ckpt.engine.runtime.saved import Saved, unpack
from ckpt.integrations import attention, functions, transformer_engine

_EXPOSES = {
    getattr(Tensor, name): f"a tensor's memory is exposed through {name}"
    for name in ("numpy", "__array__", "data_ptr", "__dlpack__", "untyped_storage", "storage")
} | {Tensor.__cuda_array_interface__.__get__: "a tensor's memory is exposed through __cuda_array_interface__"}
SET_DATA = Tensor.data.__set__  # type: ignore[attr-defined]
_VIEW, _VIEW_AS = Kind.VIEW, Tensor.view_as
_SEEN_THROUGH = (Kind.CHEAP, Kind.MATMUL, Kind.ATTENTION, Kind.INTENSIVE)
_NO_KEYWORDS: dict[str, Any] = {}
_COMMUNICATES = "the layer exchanges tensors with other ranks"
_UNKNOWN_FUNCTION = "a custom autograd Function runs"


def call_layer(forward: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
    """Its frame marks where a layer's call stack begins."""
    return forward(*args, **kwargs)


_LAYER_ENTRY = call_layer.__code__


def module_path(frame: FrameType | None, paths: dict[int, str]) -> str:
    """The submodule that is running, read off the call stack. Hooks would tell too, but would show on the model."""
    while frame is not None:
        code = frame.f_code
        if code is internals.MODULE_CALL:
            path = paths.get(id(frame.f_locals["self"]))
            if path is not None:
                return path
        elif code is _LAYER_ENTRY:
            break
        frame = frame.f_back
    return ""


def take_apart(mode: OwnMode, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Wrappers work below autograd, where `reshape` and its like arrive whole, and may copy unseen."""
    internals.push_mode(mode)
    try:
        return internals.call_composite(op, args, kwargs)
    finally:
        internals.pop_mode()


def may_copy_unseen(info: OpInfo) -> bool:
    return info.kind is _VIEW and info.name.startswith("aten::") and internals.is_composite(info.op)


class Recorder(OwnMode):
    def __init__(self, tape: Tape, paths: dict[int, str], selective: bool, holds_units: bool) -> None:
        self.tape = tape
        self.paths = paths
        self.selective = selective
        self.holds_units = holds_units  # FSDP gathers weights inside the layer
        self.distributed = holds_units  # some operators may be FSDP's or DTensor's own business
        self.watched = bool(internals.count_modes() and internals.user_modes())
        self.busy = False  # the tensor methods being called are the tape's own
        self.function: tuple[int, str | None] = -1, None
        self.returned: Tensor | None = None  # see `view_as`

    def run(self, forward: Callable[..., Any], args: Any, kwargs: dict[str, Any], journal: Journal | None) -> Any:
        internals.push_saved_hooks(self.pack, unpack)
        internals.push_function_mode(PointerWatch(self, journal))
        internals.push_mode(self)
        try:
            return call_layer(forward, args, kwargs)
        finally:
            internals.pop_mode()
            internals.pop_function_mode()
            internals.pop_saved_hooks()
            self.close()

    def close(self) -> None:
        if self.returned is not None:
            self._meet_maker_of_returned()
        del self.tape  # autograd holds `pack` for as long as any tensor that it saved

    @internals.never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if self.returned is not None:
            self._meet_maker_of_returned()
        info = OP_INFO[op]
        kwargs = kwargs or _NO_KEYWORDS
        if types and wrappers.any_wrapper(types):
            self.distributed = True
            with internals.no_torch_function():
                self.tape.slots.meet_wrappers(storage.tensors_in([args, kwargs]))
            return NotImplemented  # the wrapper now makes local calls, which come here
        if self.distributed and not self.busy:
            if distributed.is_faking() or self._is_moving_weights():
                return info.call(*args, **kwargs)
            if may_copy_unseen(info):
                return take_apart(self, op, args, kwargs)
        if info.reads_values:
            self.tape.reads_values = True
        outside = internals.outside_function()
        if (outside and info.kind is _VIEW) or self.busy:
            return info.call(*args, **kwargs)
        self.busy = True
        try:
            path = module_path(sys._getframe(1), self.paths)
            if outside and not self.watched and info.kind in _SEEN_THROUGH:
                return self.tape.record(info, args, kwargs, path, None, ())
            with Unwatched() as modes:
                doubt = self._doubt(info, args, kwargs, outside)
                if info.kind not in (_VIEW, Kind.RESHAPE_IN_PLACE):
                    result = self.tape.record(info, args, kwargs, path, doubt, modes)
                    if info.functional and self.tape.slots.checked:
                        wait_for_all(result)  # before a checksum reads it
                    return result
                if doubt and info.wraps_array and self.tape.slots.find(args[0]) is None:
                    self.tape.slots.add_unseen(args[0], doubt)
                if info.kind is Kind.RESHAPE_IN_PLACE and storage.is_plain(args[0]):
                    self.tape.slots.before_reshape(args[0])
            return info.call(*args, **kwargs)
        finally:
            self.busy = False

    def _doubt(self, info: OpInfo, args: Any, kwargs: dict[str, Any], outside: bool) -> str | None:
        """Why this call cannot be replayed, having distrusted whatever it may write unseen."""
        doubt = None if outside else self.enter_function()
        if info.kind is Kind.COLLECTIVE:
            return self._doubt_of_collective(info, args, kwargs, doubt)
        if info.kind is Kind.FOREIGN:
            doubt = doubt or f"{info.name} is not one of torch's own operators"
        if doubt and info.kind is not _VIEW:
            self._distrust([args, kwargs], doubt)
        return doubt

    def _doubt_of_collective(self, info: OpInfo, args: Any, kwargs: dict[str, Any], doubt: str | None) -> str | None:
        """Ranks that run one program replay in one order. Only DTensor promises that, so the others need a rerun."""
        if doubt or not info.functional:
            self._distrust([args, kwargs], "")  # they write in place, undeclared and later
            doubt = doubt or ""
        elif self.selective:
            doubt = ""
        elif doubt is None and not distributed.is_called_by_dtensor(sys._getframe(1), _LAYER_ENTRY):
            doubt = _COMMUNICATES
        if info.group is not None:
            self.tape.peers.append((argument(info.group, args, kwargs), doubt is None))
        return doubt

    def _is_moving_weights(self) -> bool:
        return self.holds_units and distributed.is_moving_fsdp_weights(sys._getframe(1), _LAYER_ENTRY)

    def enter_function(self) -> str | None:
        """Distrust what the running custom Function was handed. Returns the cause, or None if it is transparent."""
        if torch.is_inference_mode_enabled():
            return ""
        number = internals.nodes_created()  # it moves on with each Function
        if number != self.function[0]:
            self.function = number, self._inspect_functions(sys._getframe(1))
        return self.function[1]

    def _inspect_functions(self, frame: FrameType | None) -> str | None:
        doubt, found = None, False
        while frame is not None and frame.f_code is not _LAYER_ENTRY:
            for function, handed in frames.calls_in(frame):
                found, doubt = True, self._meet_function(function, handed) or doubt
            if frame.f_code.co_name == "flex_attention":  # compiled, it runs no operator of that name
                self.tape.attention.add(attention.FLEX)
                self.tape.raw_attention = True
            frame = frame.f_back
        return doubt if found else _UNKNOWN_FUNCTION

    def _meet_function(self, function: type, handed: Any) -> str | None:
        if kernel := functions.fused_attention(function):
            self.tape.attention.add(kernel)
            self.tape.raw_attention = True
        self.tape.slots.meet_wrappers(storage.tensors_in(handed))
        doubt = None if functions.is_transparent(function) else f"{function.__name__} is a custom autograd Function"
        if doubt:
            self._distrust(handed, doubt)
        if internals.is_compiled(function):
            self.tape.slots.compiled_function = internals.nodes_created()
        return doubt

    def view_as(self, *args: Any) -> Tensor:
        """A Function that runs only its own kernel may first show itself here, as autograd views a returned argument.

        Its frames are gone by then, so it is known only once the view has a node.
        """
        view = Tensor.view_as(*args)
        if self.function[1] is _UNKNOWN_FUNCTION:
            self.returned = view
        return view

    @internals.never_compiled
    def _meet_maker_of_returned(self) -> None:
        view, self.returned, self.busy = self.returned, None, True
        assert view is not None
        try:
            with internals.no_torch_function(), Unwatched():
                if (function := internals.function_of(view.grad_fn)) is None:
                    self._distrust(view, _UNKNOWN_FUNCTION)
                else:
                    self._meet_function(function, view)
        finally:
            self.busy = False

    def _distrust(self, item: Any, why: str) -> None:
        slots = self.tape.slots
        for tensor in map(wrappers.local_of, storage.tensors_in(item)):
            if storage.is_plain(tensor):
                slot = slots.slot_of(tensor)
                if slot.value.doubt is None:  # else the kernel at hand is what changed it
                    slots.observe(slot, tensor, settled=False)
                slots.distrust(slot, tensor, why)

    @internals.never_compiled
    def notice(self, exposed: Any, why: str | None) -> None:
        """A tensor method was called that hands out a pointer, or that shows a custom Function at work."""
        if self._is_moving_weights():
            return
        self.busy = True
        try:
            with internals.no_torch_function(), Unwatched():
                doubt = None if internals.outside_function() else self.enter_function()
                if why is not None and doubt:  # the pointer is taken to last as long as the Function
                    self._distrust(exposed, doubt)
                elif why is not None and storage.is_plain(exposed):
                    self.tape.slots.expose(exposed, why)
        finally:
            self.busy = False

    def assign_data(self, tensor: Tensor, data: Tensor) -> None:
        if isinstance(tensor, torch.nn.Parameter) and not is_lazy(tensor) and data.numel() < tensor.numel():
            raise units.swapped_weight(self.tape.layer, tensor.shape)
        tensor.data = data
        with internals.no_torch_function(), Unwatched():
            self.tape.data_assigned(tensor)

    @internals.never_compiled
    def pack(self, tensor: Tensor) -> Saved:
        return self.pack_for(tensor, sys._getframe(1))

    def pack_for(self, tensor: Tensor, caller: FrameType) -> Saved:
        if self.returned is not None:
            self._meet_maker_of_returned()
        with internals.no_torch_function(), Unwatched():
            # A Function that calls only its own kernel shows itself first by what it saves.
            if caller.f_code is internals.FUNCTION_APPLY:
                self._inspect_functions(caller)
            return self.tape.pack(tensor)


class PointerWatch(torch.overrides.TorchFunctionMode):
    """Sees the tensor methods that reach no operator. With no recorder it only stands on the stack."""

    def __init__(self, recorder: Recorder | None, journal: Journal | None = None) -> None:
        self.recorder, self.journal = recorder, journal

    @internals.never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not _is_compiling() and (recorder := self.recorder) is not None and not recorder.busy:
            why = _EXPOSES.get(func)
            journal = self.journal
            if journal is not None and (why is not None or func == SET_DATA or not internals.outside_function()):
                journal.regular = False
            if why is not None and transformer_engine.only_compares_pointers(sys._getframe(1)):
                why = None
            if why is not None or not internals.outside_function():
                recorder.notice(args[0] if args else None, why)
            if func == SET_DATA:
                return recorder.assign_data(*args)
            if func is _VIEW_AS and not kwargs and not internals.outside_function():
                return recorder.view_as(*args)
            if journal is not None and journal.regular and func not in QUESTIONS:
                return journal.note(func, args, kwargs)
        return func(*args, **kwargs) if kwargs else func(*args)


_is_compiling = torch.compiler.is_dynamo_compiling
