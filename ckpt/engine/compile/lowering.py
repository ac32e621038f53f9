"""A policy under `torch.compile`, where the compiler does the recomputing and the recorder has nothing to see.

A layer becomes a region of the graph, whose operators are marked as torch's checkpoint marks them. That checkpoint
itself would refuse a layer with side effects, and would run one with a graph break uncompiled.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from typing import Any

from torch import nn

from ckpt.compat import compiler
from ckpt.engine.compile import region
from ckpt.engine.compile.region import TracedSizes
from ckpt.engine.layer import Layer

Forward = Callable[..., Any]
AS_IT_IS = "as with no policy"  # a recipe


def recipe_of(layer: Layer) -> str:
    """All that shapes a layer's compiled code. Layers of one class and recipe share it."""
    spec, stack = layer.spec, layer.stack
    if spec.keeps_all:
        return AS_IT_IS
    listed = None if spec.listed is None else sorted(spec.listed)
    inputs = stack.group_size, stack.split is not None, spec.grouped, bool(spec.rebuilds)
    return sys.intern(repr((spec.keeps_values, listed, spec.parts, inputs)))


def call_lowered(layer: Layer, recipe: str, module: nn.Module, forward: Forward, args: Any, kwargs: Any) -> Any:
    """Only Dynamo runs this. If it meets a graph break in the layer, it gives up on the whole call."""
    runner = functools.partial(region.runner, recipe=recipe)
    return compiler.trace_as_region(runner, _note, (layer, module), lambda: forward(*args, **kwargs))


def _note(trace: compiler.Trace) -> None:
    layer, module = trace.subjects
    region.note(trace.graph, layer, region.paths_in(module), trace.returned, trace.frame)
    report_lowered(layer)


def report_lowered(layer: Layer) -> None:
    region.note_compiled(layer, "it runs under torch.compile")
    if layer.stack.split is not None:
        nearest = layer.stack.policy.name.partition("+")[0]
        cause = "the compiler saves whole tensors"
        region.warn_of_nearest(layer, nearest, cause, "Use sequence parallelism, or leave the layers uncompiled.")
    if layer.spec.offloads or layer.spec.tiled:
        nearest = (
            "if it neither offloaded nor tiled" if layer.spec.planned else layer.stack.policy.name.partition("+")[0]
        )
        cause = "the compiler decides where tensors lie and in which order they are made"
        region.warn_of_nearest(layer, nearest, cause, "To offload or tile, leave the layers uncompiled.")
    if layer.stack.controller is not None and (cause := _why_no_variants(layer)):
        region.warn_of_nearest(layer, "full", cause, "To recompute less, apply a plan from ckpt.plan.")
    if layer.spec.rebuilds:
        remedy = "For the lowest peak, leave the layers uncompiled."
        if layer.spec.planned:
            remedy = "The peak may pass the budget. Plan for a larger one, or leave the layers uncompiled."
        nearest = "if this layer and its like kept their inputs"
        region.warn_of_nearest(layer, nearest, "the compiler recomputes nothing twice", remedy)


def _why_no_variants(layer: Layer) -> str:
    if layer.stack.has_variant:
        return (
            "its layers communicate, so all ranks must run one graph" * layer.stack.state_of(TracedSizes).communicates
        )
    return "it chooses among graphs only on one accelerator, and where the model is called from uncompiled code"
