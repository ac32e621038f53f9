"""A layer with a graph break. Dynamo compiles the pieces between its breaks, as it would with no policy.

Under `full` an engine runs around the pieces, and keeps the layer's input alone. A selective policy must look inside
them, so there each piece is lowered as a layer would be.
"""

from __future__ import annotations

import contextlib
import contextvars
import functools
import sys
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import fx, nn

from ckpt import _torch
from ckpt import _torch_compile as compiler
from ckpt.engine import region
from ckpt.engine.layer import Layer
from ckpt.engine.recorder import PointerWatch, call_layer, module_path

Forward = Callable[..., Any]

_RUNNING: contextvars.ContextVar[tuple[Layer, nn.Module]] = contextvars.ContextVar("running")
_HIDDEN: contextvars.ContextVar[PointerWatch | None] = contextvars.ContextVar("hidden", default=None)
_CALLERS: weakref.WeakKeyDictionary[Any, dict[str | None, Forward]] = weakref.WeakKeyDictionary()


def under_engine(dynamo: Any, layer: Layer, forward: Forward) -> Forward:
    """The forward with Dynamo switched on, for an engine to call in the forward and again in the backward.

    Dynamo would trace into the engine's function mode, and break the graph at some tensor methods. A rerun needs the
    mode only inside the compiled graphs. A replay needs it everywhere (rule 9).
    """
    call, replayed = _caller(dynamo, None), layer.experience.engine == "replay"

    def run(*args: Any, **kwargs: Any) -> Any:
        modes = _torch.function_modes()
        if replayed or not modes or not isinstance(modes[-1], PointerWatch):
            return call(forward, args, kwargs)
        token = _HIDDEN.set(_torch.pop_function_mode())
        try:
            return call(forward, args, kwargs)
        finally:
            _HIDDEN.reset(token)
            _torch.push_function_mode(modes[-1])

    return run


def call_lowered(
    dynamo: Any, layer: Layer, recipe: str, module: nn.Module, forward: Forward, args: Any, kwargs: Any
) -> Any:
    layer.experience.engine, layer.experience.why = region.ENGINE, "it runs under torch.compile, with graph breaks"
    layer.stack.notices.warn(
        "graph-break",
        f"{layer.name}: the layer has a graph break, so {layer.stack.policy} runs on each compiled piece, and also "
        "keeps the pieces' inputs and what runs uncompiled. Remove the break (fullgraph=True shows it), or use full.",
    )
    token = _RUNNING.set((layer, module))
    try:
        return call_layer(_caller(dynamo, recipe), (forward, args, kwargs), {})
    finally:
        _RUNNING.reset(token)


def _caller(dynamo: Any, recipe: str | None) -> Forward:
    callers = _CALLERS.setdefault(dynamo, {})
    if recipe not in callers:
        callers[recipe] = compiler.compiled_with(_Backend(compiler.backend_of(dynamo), recipe), _call)
    return callers[recipe]


@compiler.only_inlined
def _call(forward: Forward, args: Any, kwargs: Any) -> Any:
    return forward(*args, **kwargs)


@dataclass(frozen=True)
class _Backend:
    """The user's backend, given pieces that are lowered if there is a recipe. Equal backends share compiled code."""

    backend: compiler.Backend = field(hash=False)
    recipe: str | None

    def __call__(self, graph: fx.GraphModule, inputs: Any, **options: Any) -> Any:
        if self.recipe is None:
            return functools.partial(_run_watched, self.backend(graph, inputs, **options))
        layer, module = _RUNNING.get()
        paths = region.paths_in(module)
        returned = graph.graph.output_node().all_input_nodes
        region.note(graph.graph, layer, paths, returned, None, module_path(sys._getframe(), paths))
        return self.backend(compiler.as_region(graph, region.runner), inputs, **options)


def _run_watched(piece: Forward, *inputs: Any) -> Any:
    with _HIDDEN.get() or contextlib.nullcontext():
        return piece(*inputs)
