"""A layer with a graph break. Dynamo compiles the pieces between its breaks, as it would with no policy.

Under `full` an engine runs around the pieces, and keeps the layer's input alone. A selective policy must look inside
them, so there each piece is lowered as a layer would be.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import weakref
from collections.abc import Callable, Iterator
from typing import Any

from torch import fx, nn

from ckpt.compat import compiler, frames, torch_modes
from ckpt.engine.capture.modes import CallMode
from ckpt.engine.compile import region
from ckpt.engine.layer import Layer

Forward = Callable[..., Any]

_RUNNING: contextvars.ContextVar[tuple[Layer, nn.Module]] = contextvars.ContextVar("running")
_HIDDEN: contextvars.ContextVar[CallMode | None] = contextvars.ContextVar("hidden", default=None)
_CALLING: contextvars.ContextVar[_Backend | None] = contextvars.ContextVar("calling", default=None)
_BACKENDS: weakref.WeakKeyDictionary[Any, dict[str | None, _Backend]] = weakref.WeakKeyDictionary()


def under_engine(dynamo: Any, layer: Layer, forward: Forward) -> Forward:
    """The forward with Dynamo switched on, for an engine to call in the forward and again in the backward.

    Dynamo would trace into the engine's function mode, and break the graph at some tensor methods. A rerun needs the
    mode only inside the compiled graphs. A replay needs it everywhere, to see pointers being taken.
    """
    backend, replayed = _newest_backend(dynamo, None), layer.state.engine == "replay"

    def run(*args: Any, **kwargs: Any) -> Any:
        modes = torch_modes.function_modes()
        if replayed or not modes or not isinstance(modes[-1], CallMode):
            return backend.run(forward, args, kwargs)
        with _holding(_HIDDEN, torch_modes.pop_function_mode()):
            try:
                return backend.run(forward, args, kwargs)
            finally:
                torch_modes.push_function_mode(modes[-1])

    return run


def call_lowered(
    dynamo: Any, layer: Layer, recipe: str, module: nn.Module, forward: Forward, args: Any, kwargs: Any
) -> Any:
    region.note_compiled(layer, "it runs under torch.compile, with graph breaks")
    layer.stack.notices.warn(
        "graph-break",
        f"{layer.name}: the layer has a graph break, so {layer.stack.policy} runs on each compiled piece, and also "
        "keeps the pieces' inputs and what runs uncompiled. Remove the break (fullgraph=True shows it), or use full.",
    )
    with _holding(_RUNNING, (layer, module)):
        return frames.call_layer(_newest_backend(dynamo, recipe).run, (forward, args, kwargs), {})


def _newest_backend(dynamo: Any, recipe: str | None) -> _Backend:
    backends = _BACKENDS.setdefault(dynamo, {})
    if recipe not in backends or backends[recipe].generation != _Backend.compiled:
        backends[recipe] = _Backend(compiler.backend_of(dynamo), recipe)
    return backends[recipe]


class _Backend:
    """The user's backend, given pieces that are lowered if there is a recipe.

    Dynamo runs the newest code that fits, among that of equal backends. But a rerun must run what its forward ran, and
    not code for dynamic shapes that has been compiled since. So to a call, a backend newer than its own is unequal.
    """

    compiled = 0

    def __init__(self, backend: compiler.Backend, recipe: str | None) -> None:
        self.backend, self.recipe, self.generation = backend, recipe, _Backend.compiled
        self._call = compiler.compiled_with(self, _call)

    def run(self, forward: Forward, args: Any, kwargs: Any) -> Any:
        with _holding(_CALLING, self):
            return self._call(forward, args, kwargs)

    def __call__(self, graph: fx.GraphModule, inputs: Any, **options: Any) -> Any:
        _Backend.compiled += 1
        if self.recipe is None:
            return functools.partial(_run_watched, self.backend(graph, inputs, **options))
        layer, module = _RUNNING.get()
        paths = region.paths_in(module)
        returned = graph.graph.output_node().all_input_nodes
        region.note(graph.graph, layer, paths, returned, None, frames.module_path(paths))
        return self.backend(compiler.as_region(graph, region.runner), inputs, **options)

    @torch_modes.never_compiled
    def __eq__(self, other: object) -> bool:
        if not isinstance(other, _Backend) or (self.backend, self.recipe) != (other.backend, other.recipe):
            return False
        calling = _CALLING.get()
        return calling is None or max(self.generation, other.generation) <= calling.generation

    def __hash__(self) -> int:
        return hash(self.recipe)


@compiler.only_inlined
def _call(forward: Forward, args: Any, kwargs: Any) -> Any:
    return forward(*args, **kwargs)


def _run_watched(piece: Forward, *inputs: Any) -> Any:
    with _HIDDEN.get() or contextlib.nullcontext():
        return piece(*inputs)


@contextlib.contextmanager
def _holding(variable: contextvars.ContextVar[Any], value: Any) -> Iterator[None]:
    token = variable.set(value)
    try:
        yield
    finally:
        variable.reset(token)
