"""The function mode that finds a layer's token-wise parts as it runs.

NOTE [The layer runs once]
Calling a submodule on each tile would need a list of which ones may be cut, and would run their hooks and counters many
times. Here the layer's Python runs once, on all tokens. A call that treats each token alone is put off, and returns a
deferred tensor. When some other call needs its content, all the calls behind it run, a tile at a time. In a Llama:

    x ──norm, q, k, v, RoPE──▶ attention ──o_proj, residual, norm, MLP, residual──▶ y
            in tiles          by groups of heads               in tiles

Each run is one autograd node and one node of the layer's graph, and keeps only what it starts from.
"""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.parameter import is_lazy

from ckpt.compat import frames, torch_autograd, torch_modes, torch_ops, torch_tensors
from ckpt.engine.capture.modes import CallMode
from ckpt.engine.capture.routes import GET_DATA, ROUTES, Route, name_of
from ckpt.engine.graph import storage
from ckpt.engine.runtime import variables
from ckpt.engine.tiling import attention, dropout, functions, gradients, metadata
from ckpt.engine.tiling.calls import Calls
from ckpt.engine.tiling.deferred import Deferred
from ckpt.engine.tiling.functions import WHOLE
from ckpt.engine.tiling.loops import current_loops
from ckpt.engine.tiling.pending import Pending
from ckpt.engine.tiling.program import Context
from ckpt.engine.tiling.recording import recording_under
from ckpt.engine.tiling.sizes import Tokens
from ckpt.errors import RecomputeError
from ckpt.integrations.functions import is_transparent, leaves_arguments_alone
from ckpt.undo import Undo

# A deferred tensor has the strides of the real one too.
_KNOWN = frozenset({*metadata.METHODS, *metadata.PROPERTIES, "stride", "is_contiguous", "__hash__"})
_CALLS = Route.CALL, Route.VIEW, Route.VIEW_OR_CALL
_WRITE_UNASKED = "batch_norm", "instance_norm", "embedding", "__setitem__", "__set__"


class Tiling(NamedTuple):
    """What a call's tiles came to."""

    tiles: int = 0  # 0 if nothing ran in tiles
    whole: int = 0  # about the bytes that the tiled calls would have needed at once in their backward, with no tiles
    work: int = 0  # and what they do need, beside their sources and those sources' gradients
    untiled: tuple[str, ...] = ()  # the calls that needed a tensor whole


def tokens_in(main: Tensor | None) -> Tokens | None:
    """None for a batch that is too small to cut."""
    loops = current_loops()
    with torch_modes.no_torch_function():
        if main is None or main.dim() < 2 or not storage.is_plain(main) or not (device := loops.device_type(main)):
            return None
        tokens = Tokens(main, on_cpu=device == "cpu")
    return tokens if tokens.tiles > 1 else None


class TiledForward:
    """A forward under the tiler. A rerun calls it again, and cuts the same tiles."""

    def __init__(self, name: str, forward: Callable[..., Any], tokens: Tokens, rules: dict[Any, Any]) -> None:
        self.name, self.forward, self.tokens, self.rules = name, forward, tokens, rules
        self.outcome = Tiling()

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        around = torch_modes.function_modes()
        modes = [mode for mode in around if type(mode) is not CallMode]
        if not all(map(torch_modes.is_repeatable, modes)):  # it must see each call when the layer makes it
            return self.forward(*args, **kwargs)
        context = Context(self.name, self.tokens.nbytes, modes, variables.current(), current_loops(), weakref.WeakSet())
        pending = Pending(context, self.tokens.numel, recording_under(around))
        tiler = Tiler(Calls(pending, self.tokens, self.rules))
        torch_modes.push_function_mode(tiler)
        try:
            with tiler.computing_what_is_saved(), Undo() as undo:
                functions.route_known(undo)
                outputs = self.forward(*args, **kwargs)
        except RuntimeError as error:
            if torch_tensors.is_missing_data(error):
                raise RecomputeError(
                    f"{self.name}: an extension asked for the memory of a tensor that +tile had not computed yet. Call "
                    "tensor.data_ptr() first, which computes it, or drop +tile."
                ) from error
            raise
        finally:
            torch_modes.pop_function_mode()
            tiler.function = None  # that frame holds the layer's own, and so tensors that the layer has let go of
        with torch_modes.only_function_modes():
            pending.compute([tensor for _, tensor in pending.still_held()])
            for tensor in pending.passed_over():
                gradients.mark_passed_over(tensor, context.who)
        self.outcome = Tiling(pending.tiles, pending.saved + 3 * pending.widest, pending.work, tuple(tiler.untiled))
        return outputs


class Tiler(torch.overrides.TorchFunctionMode):
    def __init__(self, calls: Calls) -> None:
        self.calls, self.pending = calls, calls.pending
        self.depth = torch_modes.count_modes()
        self.untiled: dict[str, None] = {}
        self.function: object = None  # the frame of the custom Function that is running
        self.hooks: Any = None
        self.nodes = -1  # autograd's count when that was last looked at; it moves with each Function

    @contextlib.contextmanager
    def computing_what_is_saved(self) -> Iterator[None]:
        """TorchScript and torch's checkpoint save tensors that no mode has seen them take."""
        outer: Any = self.pending.hooks

        def pack(tensor: Tensor) -> Any:
            if type(tensor) is Deferred and tensor.formula.sources and (tiler := ref()) is not None:
                with torch_modes.only_function_modes():
                    tiler.pending.compute([tensor])
            return outer[0](tensor)

        ref = weakref.ref(self)  # autograd holds `pack`
        with torch.autograd.graph.saved_tensors_hooks(pack, outer[1]) if outer else contextlib.nullcontext():
            self.hooks = torch_autograd.outer_saved_hooks()
            yield

    @torch_modes.never_compiled
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_dynamo_compiling():
            return func(*args, **kwargs)
        with torch_modes.only_function_modes() as below:
            if torch_autograd.outside_function() or torch.is_inference_mode_enabled():
                self.function = None
                result = self._outside_function(func, args, kwargs, below)
            else:
                result = self._inside_function(func, args, kwargs)
        if result is not WHOLE:
            return result
        if ROUTES[func] is Route.INSIDE:
            with self:
                return torch_modes.without_overrides(func)(*args, **kwargs)
        return func(*args, **kwargs)

    def _outside_function(self, function: Any, args: Any, kwargs: dict[str, Any], below: Sequence[Any]) -> Any:
        route, name = ROUTES[function], name_of(function)
        if route is Route.INSIDE:
            return WHOLE
        if route is Route.QUERY and name in _KNOWN and function.__name__ != "__set__":
            return function(*args, **kwargs) if args and type(args[0]) is Deferred else WHOLE
        if route in _CALLS and function != GET_DATA and self._may_defer():

            def run(function: Any, /, *args: Any, **kwargs: Any) -> Any:
                with torch_modes.only_function_modes(below):
                    return function(*args, **kwargs)

            if function is F.scaled_dot_product_attention:
                result = attention.attend(self.calls, run, *args, **kwargs)
            elif function in dropout.FUNCTIONS:
                result = dropout.drop(self.calls, run, *args, **kwargs)
            else:
                result = self.calls.defer(function, args, kwargs)
            if result is not WHOLE:
                return result
        tensors = storage.tensors_in([args, kwargs])
        if any(type(tensor) is Deferred for tensor in tensors):
            self.untiled[name] = None
        self._before_whole(tensors, _may_write(function, route, name, kwargs))
        request, asked = gradients.request_in(function, args, kwargs)
        if asked and not {*map(id, asked)}.isdisjoint(map(id, self.pending.passed_over())):
            raise gradients.too_late(self.pending.context.who, request)
        return WHOLE

    @torch_modes.never_compiled
    def defer_function(self, function: Any, inputs: int, args: Any, kwargs: dict[str, Any]) -> Any:
        """The `apply` of a Function that treats each token alone calls this first. See `functions.py`."""
        if not (torch_autograd.outside_function() and self._may_defer()):
            return WHOLE
        with torch_modes.only_function_modes():
            self.function = None
            if (result := self.calls.defer_function(function, inputs, args, kwargs)) is WHOLE:
                self.pending.compute(storage.tensors_in([args, kwargs]))  # before it takes their autograd nodes
        return result

    def _may_defer(self) -> bool:
        """Not under anything that the layer has entered and that must see the call, such as its own checkpoint."""
        if torch_modes.count_modes() != self.depth or torch_modes.in_functorch() or torch.is_inference_mode_enabled():
            return False
        return bool(torch_autograd.outer_saved_hooks() == self.hooks)

    def _before_whole(self, tensors: list[Tensor], may_write: bool) -> None:
        self.pending.compute(tensors)
        if may_write:
            self.pending.before_write(t for t in tensors if not is_lazy(t) and storage.is_plain(t))

    def _inside_function(self, function: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        if (nodes := torch_autograd.nodes_created()) != self.nodes:
            running = frames.running_functions()
            if not running or running[0].frame is not self.function:
                self._begin_function(running, nodes)
            self.nodes = torch_autograd.nodes_created()
        self._before_whole(storage.tensors_in([args, kwargs]), may_write=False)
        return WHOLE

    def _begin_function(self, running: list[frames.FunctionCall], nodes: int) -> None:
        """It runs whole. It has taken its arguments' autograd nodes by now: see NOTE [Becoming real]."""
        self.function, given = None, []
        if running:
            function, args, kwargs, self.function, _ = running[0]
            given = storage.tensors_in([args, kwargs])
            if not is_transparent(function) or any(type(tensor) is Deferred for tensor in given):
                self.untiled[f"the Function {function.__name__}"] = None
        self._before_whole(given, may_write=bool(running) and not leaves_arguments_alone(running[0].function))
        if torch_autograd.nodes_created() != nodes:
            self.pending.recording.function_began(nodes)


def _may_write(function: Any, route: Route, name: str, kwargs: dict[str, Any]) -> bool:
    if route in (Route.QUERY, Route.VIEW):
        return bool(function == GET_DATA or name == "requires_grad_" or function.__name__ == "__set__")
    by_name = name.startswith("__i") or (name.endswith("_") and not name.endswith("__"))
    by_name = by_name or any(word in name for word in _WRITE_UNASKED)
    return bool(
        by_name
        or route not in _CALLS
        or kwargs.get("out") is not None
        or kwargs.get("inplace")
        or torch_ops.namespace_of(function)
    )
