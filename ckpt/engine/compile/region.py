"""A layer as a region of Dynamo's graph, and what the region does when a backend runs it."""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
import weakref
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx, nn

from ckpt.compat import compiler, torch_autograd, torch_modes, torch_tensors
from ckpt.engine.call import needs_gradient
from ckpt.engine.compile.marks import TracedLayer
from ckpt.engine.diagnostics import LastCall, Path
from ckpt.engine.features import run_layer
from ckpt.engine.graph import storage
from ckpt.engine.graph.op_info import OP_INFO, Kind, OpInfo, argument, written_places
from ckpt.engine.layer import Layer, Stack
from ckpt.engine.runtime.function_node import is_recomputing
from ckpt.plans import ValueName
from ckpt.policy import Policy

# In the `meta` of the region's nodes, which is all that survives a copy of the graph.
_REGION, _PATH, _RETURNED, _WRITES = "ckpt_region", "ckpt_path", "ckpt_returned", "ckpt_writes"
_FRAMES: weakref.WeakKeyDictionary[Any, list[str]] = weakref.WeakKeyDictionary()


@dataclass(eq=False)
class Region:
    layer: Layer  # the one that was traced; like layers share the compiled code
    companions: list[str] | None  # the layers in the same graph, or None for a piece of a layer
    stand_in: Layer | None = None

    def __deepcopy__(self, memo: object) -> Region:
        return self


class TracedSizes:
    """The most that any layer of a stack came to in the latest traces, in bytes. `auto` reads it."""

    saved = costly = 0  # all that autograd saves; the results of matmuls and attention
    is_new = communicates = False
    has_pairs = False  # some saved tensor may have a number for each pair of tokens

    def note(self, saved: int, costly: int, communicates: bool, has_pairs: bool) -> None:
        self.has_pairs |= has_pairs
        before = (self.saved, self.costly) if self.is_new else (0, 0)
        self.saved, self.costly = map(max, before, (saved, costly))
        self.is_new, self.communicates = True, self.communicates or communicates


def note_compiled(layer: Layer, why: str) -> None:
    layer.note(LastCall(Path.COMPILED, why), "compiler", why)


def paths_in(module: nn.Module) -> dict[int, str]:
    return {id(submodule): path for path, submodule in module.named_modules()}


def note(
    graph: fx.Graph, layer: Layer, paths: dict[int, str], returned: Collection[fx.Node], frame: object, base: str = ""
) -> None:
    """Leave on Dynamo's graph all that `runner` will need. With no `frame`, it is a piece of the layer."""
    companions = None if frame is None else _FRAMES.setdefault(frame, [])
    if companions is not None:
        companions.append(layer.name)
    region = Region(layer, companions)
    for node in graph.nodes:
        path = next((paths[module] for module in compiler.calling_modules(node) if module in paths), base)
        node.meta.update({_REGION: region, _PATH: path, _RETURNED: node in returned})
        if node.op == "placeholder":
            node.meta[_WRITES] = compiler.writes_so_far(node)


def runner(graph: fx.GraphModule, recipe: str = "") -> Callable[..., Any]:
    """`recipe` is here for Dynamo to guard on, so that another policy is compiled anew."""
    region: Region | None = next((node.meta[_REGION] for node in graph.graph.nodes if _REGION in node.meta), None)

    def run(*inputs: Any) -> Any:
        if region is None:  # the layer ran no operator
            return graph(*inputs)
        if (operators := compiler.operator_graph()) is not None:
            return _Marking(graph, region, operators).trace(inputs)
        if torch_modes.being_traced() or not all(map(torch_tensors.has_data, storage.tensors_in(inputs))):
            return fx.Interpreter(graph).run(*inputs)  # a pass that only looks at shapes
        return _record(region, graph, inputs)

    return run


def _record(region: Region, graph: fx.GraphModule, inputs: Any) -> Any:
    """A backend such as "eager" has no partitioner, so the graph is recorded, as a layer with no submodules."""
    if region.stand_in is None:
        layer, stack = region.layer, region.layer.stack
        policy = Policy("selective" if layer.spec.keeps_values and layer.spec.listed is None else "full")
        if layer.spec.parts is not None or layer.spec.listed is not None or wants_group(layer):
            warn_of_nearest(layer, policy.name, "this backend has no partitioner", "Use inductor or aot_eager.")
        region.stand_in = Layer(layer.name, Stack(policy, stack.engine, stack.check, stack.notices, stack.split), None)
    if not needs_gradient(graph, inputs, {}):
        return graph(*inputs)
    # Dynamo returns every intermediate too, in case a side effect needs it. The engine would keep them as outputs.
    returned = [isinstance(node, fx.Node) and node.meta[_RETURNED] for node in compiler.outputs_of(graph)]
    outputs: list[Any] = []

    def forward(*inputs: Any) -> list[Any]:
        results = graph.forward(*inputs)
        if not is_recomputing():
            outputs.append(results)
        return list(itertools.compress(results, returned))

    run_layer(region.stand_in, graph, forward, inputs, {})
    return outputs.pop()


def wants_group(layer: Layer) -> bool:
    return layer.stack.group_size > 1 or layer.spec.grouped


def warn_of_nearest(layer: Layer, nearest: str, cause: str, remedy: str) -> None:
    layer.stack.notices.warn(
        "compiled", f"{layer.name}: under torch.compile {layer.stack.policy} runs as {nearest}, as {cause}. {remedy}"
    )


def warn_of_lone_layer(layer: Layer) -> None:
    if wants_group(layer):
        warn_of_nearest(
            layer,
            "full" if not layer.spec.planned else "if every layer kept its input",
            "the layers are compiled one by one, and each graph keeps its input",
            "Compile the whole model, with no graph break between the layers.",
        )


class _Marking(fx.Interpreter):
    """Runs a region while AOTAutograd traces it, and then marks the operators that it became."""

    def __init__(self, graph: fx.GraphModule, region: Region, operators: fx.Graph) -> None:
        super().__init__(graph)
        self.region, self.operators = region, operators
        self.namer = _Namer()
        self.paths: dict[fx.Node, str] = {}
        self.inputs: dict[fx.Node, tuple[Any, list[fx.Node]]] = {}  # by Dynamo's placeholder, as they came in
        self.returned: list[Tensor] = []

    def trace(self, inputs: Any) -> Any:
        autograd_nodes = torch_autograd.nodes_created()
        with self.namer if self.region.layer.spec.listed else contextlib.nullcontext():
            outputs = self.run(*inputs)
        saved = _nodes_of(list(compiler.saved_since(autograd_nodes, list(storage.tensors_in(outputs)))))
        self._mark(saved, _nodes_of(self.returned))
        return outputs

    def run_node(self, n: fx.Node) -> Any:
        before = len(self.operators.nodes)
        self.namer.path = n.meta.get(_PATH, "")
        result = super().run_node(n)
        made = list(itertools.islice(reversed(self.operators.nodes), len(self.operators.nodes) - before))
        self.paths.update(dict.fromkeys(reversed(made), self.namer.path))
        if n.op == "placeholder":
            self.inputs[n] = result, _nodes_of(result)
        if n.meta.get(_RETURNED):
            self.returned.append(result)
        return result

    def _mark(self, saved: list[fx.Node], returned: list[fx.Node]) -> None:
        layer = self.region.layer
        weights, overwritten = set(), set()
        for placeholder, (item, nodes) in self.inputs.items():
            if compiler.is_parameter(placeholder):
                weights.update(nodes)
            written_later = compiler.writes_so_far(placeholder) != placeholder.meta.get(_WRITES, 0)
            if written_later or compiler.was_written(item):
                overwritten.update(nodes)
        traced = TracedLayer(layer.name, self.paths, weights, overwritten)
        layer.stack.state_of(TracedSizes).note(*traced.sizes(saved))
        if layer.spec.listed is not None:
            traced.recompute_all_but(
                [node for name in layer.spec.listed for node in self.namer.named.get(name, ())], saved
            )
        elif layer.spec.parts is not None:
            traced.recompute_parts(layer.spec.parts)
        elif layer.spec.keeps_values:
            traced.recompute_cheap(saved)
        else:
            traced.recompute_all()
        traced.keep_outputs(returned, traced.join_group(math.inf if layer.spec.grouped else layer.stack.group_size))
        if traced.keeps_draws:
            warn_of_nearest(
                layer,
                "if the results of dropout and of fused attention were to be kept",
                "on a CPU the compiler cannot repeat a random operator in a graph that has DTensors",
                "Leave the layers uncompiled to drop them.",
            )
        if self.region.companions is not None:
            self._warn_of_differences(len(self.region.companions))

    def _warn_of_differences(self, companions: int) -> None:
        layer = self.region.layer
        if companions == 1:
            warn_of_lone_layer(layer)
        listed = layer.spec.listed
        if listed is not None and (unknown := sorted(listed - self.namer.named.keys())):
            path, label = unknown[0][:2]
            warn_of_nearest(
                layer,
                f"if {len(unknown)} of the {len(listed)} tensors that this layer should keep were not listed",
                f"the compiler traces other operators in their place (no {label} in {path or 'the layer itself'})",
                "They are recomputed, which costs time and no memory.",
            )


class _Namer(compiler.TracingMode):
    """Names results as the recorder would, before the compiler takes operators apart and turns writes into copies."""

    def __init__(self) -> None:
        super().__init__()
        self.path = ""
        self.named: dict[ValueName, list[fx.Node]] = {}
        self._counts: collections.Counter[tuple[str, OpInfo]] = collections.Counter()

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        info, kwargs = OP_INFO[op], kwargs or {}
        result = op(*args, **kwargs)
        if info.kind not in (Kind.VIEW, Kind.RESHAPE_IN_PLACE):
            written = [argument(place, args, kwargs) for place in written_places(info, args, kwargs)]
            self._name(info, list(storage.tensors_in([result, written])))
        if info.masks and result[0].device.type == "cpu":  # uncompiled, it scales a mask and multiplies by it
            self._name(OP_INFO[torch.ops.aten.div_.Scalar], result[1:])
            self._name(OP_INFO[torch.ops.aten.mul.Tensor], result[:1])
        return result

    def _name(self, info: OpInfo, results: Sequence[Tensor]) -> None:
        for position, tensor in enumerate(results):
            name = self.path, info.stored_label, self._counts[self.path, info], 0 if info.attention else position
            self.named.setdefault(name, []).extend(_nodes_of(tensor))
        self._counts[self.path, info] += 1


def _nodes_of(item: Any) -> list[fx.Node]:
    return [node for tensor in storage.tensors_in(item) for node in compiler.nodes_of(tensor)]
