"""The two torch modes through which a forward is recorded, and a rerun is answered.

Both count what they pass on, so that a rerun can find a call of the forward again.
"""

from __future__ import annotations

from collections.abc import Sized
from typing import Any, Protocol

import torch

from ckpt.compat import distributed, torch_autograd, torch_modes, torch_ops
from ckpt.engine.capture.calls import CallRecorder
from ckpt.engine.capture.learning import CHEAP_OPERATORS
from ckpt.engine.capture.routes import GET_DATA, ROUTES, Route
from ckpt.engine.graph.arguments import Unsupported
from ckpt.engine.graph.op_info import OP_INFO, Kind, OpInfo
from ckpt.engine.graph.storage import tensors_in
from ckpt.engine.parallel import wrappers
from ckpt.engine.runtime.outer_modes import OwnMode

_QUERY, _VIEW, _CALL, _VIEW_OR_CALL, _INSIDE = Route.QUERY, Route.VIEW, Route.CALL, Route.VIEW_OR_CALL, Route.INSIDE
_is_compiling, _outside_function = torch.compiler.is_dynamo_compiling, torch_autograd.outside_function
_count_modes, _count_function_modes = torch_modes.count_modes, torch_modes.count_function_modes
_in_functorch, _nodes_created = torch_modes.in_functorch, torch_autograd.nodes_created
_in_inference_mode, _PLAIN = torch.is_inference_mode_enabled, (torch.Tensor, torch.nn.Parameter)


class Handler(Protocol):
    def on_call(self, route: Route, function: Any, args: Any, kwargs: dict[str, Any]) -> Any: ...

    def on_unsupported(self, why: str, function: Any, args: Any, kwargs: dict[str, Any]) -> Any: ...

    def on_operator(self, info: OpInfo, args: Any, kwargs: dict[str, Any]) -> Any: ...

    def on_wrappers(self, tensors: Any) -> None: ...


class CallMode(torch.overrides.TorchFunctionMode):
    """Sees each torch function that Python calls. With no handler it only stands on the stack."""

    def __init__(self, handler: Handler | None) -> None:
        self.handler = handler
        self.counts: dict[Any, int] = {}
        self.calls: CallRecorder | None = None  # while set, ordinary calls go straight to it
        self.only_cheap = False  # the others must be counted, since a rerun may skip them
        self.follows_views = self.looked_inside = False
        self.unmet_results: Sized = ()  # the custom Functions whose results must be found before a view hides them
        # While a known custom Function runs: autograd's count of nodes, and the calls in it that tell nothing.
        self.known_function = -1
        self.ignored_inside: tuple[Route, ...] = ()

    @torch_modes.never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if _is_compiling() or self.handler is None:
            return func(*args, **kwargs) if kwargs else func(*args)
        route = ROUTES[func]
        if _outside_function():
            if route is _QUERY or (route is _VIEW and not (self.follows_views or self.unmet_results)):
                return func(*args, **kwargs) if kwargs else func(*args)
            if (calls := self.calls) and not (_count_modes() or _count_function_modes() or _in_functorch()):
                try:
                    if route is _CALL:
                        if not self.only_cheap or func in CHEAP_OPERATORS:
                            return calls.record_direct(func, args, kwargs)
                    elif (route is _VIEW or route is _VIEW_OR_CALL) and args and type(args[0]) in _PLAIN:
                        if self.unmet_results:
                            calls.identify(args[0])
                        if route is _VIEW_OR_CALL:
                            return calls.record_copy(func, args, kwargs)
                        return func(*args, **kwargs) if kwargs else func(*args)
                except Unsupported as unsupported:
                    why: str | None = str(unsupported)
                else:
                    why = None
                if why is not None:  # outside the handler, whose traceback would hold the call's tensors
                    return self.handler.on_unsupported(why, func, args, kwargs or {})
        elif _nodes_created() == self.known_function and route in self.ignored_inside:  # noqa: SIM102
            if func != GET_DATA and not _in_inference_mode():
                return func(*args, **kwargs) if kwargs else func(*args)
        if route is _INSIDE:
            return self.look_inside(func, args, kwargs or {})
        if route is _CALL:
            self.counts[func] = self.counts.get(func, 0) + 1
        return self.handler.on_call(route, func, args, kwargs or {})

    def look_inside(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        self.looked_inside = True
        with self:
            return torch_modes.without_overrides(function)(*args, **kwargs)


class OperatorMode(OwnMode):
    """Sees each operator, at several times the cost. Of a DTensor it sees those that run on the local tensors."""

    def __init__(self, handler: Handler) -> None:
        self.handler = handler
        self.counts: dict[Any, int] = {}
        self.met_wrappers = False

    @torch_modes.never_compiled
    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        info, kwargs = OP_INFO[op], kwargs or {}
        if types and wrappers.any_wrapper(types):
            self.met_wrappers = True
            with torch_modes.no_torch_function():
                self.handler.on_wrappers(tensors_in([args, kwargs]))
            return NotImplemented  # the wrapper now makes local calls, which come here
        with torch_modes.no_torch_function():
            if self.met_wrappers and distributed.is_faking():
                return info.call(*args, **kwargs)
            if info.kind is Kind.VIEW and info.is_aten and torch_ops.is_composite(op):
                return self._take_apart(op, args, kwargs)
            self.counts[op] = self.counts.get(op, 0) + 1
            return self.handler.on_operator(info, args, kwargs)

    def _take_apart(self, op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        """Wrappers and modes work below autograd, where `reshape` and its like arrive whole and may copy unseen."""
        torch_modes.push_mode(self)
        try:
            return torch_ops.call_composite(op, args, kwargs)
        finally:
            torch_modes.pop_mode()
