"""The private API of torch's compiler, as the `torch_*.py` files hold the rest.

Dynamo takes seconds to import, so it is imported only inside functions that run once it is at work.
"""

from __future__ import annotations

import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, fx, nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import CheckpointPolicy

from ckpt.compat import torch_autograd, torch_modes, torch_ops, torch_tensors
from ckpt.compat.autograd_graph import nodes_behind

_FRAMES: Any = torch._C._dynamo.eval_frame
_F = TypeVar("_F", bound=Callable[..., Any])

Backend = Callable[..., Any]

# --- Dynamo, from outside

# None unless `torch.compile` is at work further up this thread's stack; False if it only runs what it has compiled.
frame_compiler: Callable[[], Any] = _FRAMES.get_eval_frame_callback


def before_compiling(callback: Callable[[Any], None]) -> None:
    """Have it called whenever Dynamo is about to look at a function's arguments. A second request adds nothing."""
    if (
        module := sys.modules.get("torch._dynamo.callback")
    ) and callback not in module.callback_handler.start_callbacks:
        module.callback_handler.register_start_callback(callback)


def only_inlined(function: _F) -> _F:
    """Dynamo may trace the function as part of a caller, but else runs it as plain Python. Its callees are compiled."""
    actions = _FRAMES._FrameAction
    _FRAMES.set_code_exec_strategy(function.__code__, _FRAMES._FrameExecStrategy(actions.SKIP, actions.DEFAULT))
    return function


@only_inlined
def is_at_work() -> bool:
    """Whether the caller is being traced, or runs as plain Python between two graphs."""
    return torch.compiler.is_compiling() or frame_compiler() is not None


def declines(function: Callable[..., Any]) -> bool:
    """Dynamo compiles nothing that is marked by `torch.compiler.disable`, nor under most dispatch modes."""
    watched = not all(mode.ignore_compile_internals() for mode in torch_modes.user_modes())
    return watched or bool(getattr(function, "_torchdynamo_disable", False))


def backend_of(compiler: Any) -> Backend:
    return torch._dynamo.eval_frame.innermost_backend(compiler)


def compiled_with(backend: Backend, function: _F) -> _F:
    """`torch.compile`, for a backend that has its options already."""
    return cast(_F, torch._dynamo.optimize(backend)(function))


# --- Dynamo, while it traces


@torch_modes.at_compile_time
def is_exporting() -> bool:
    """Traced by torch 2.11, `torch.compiler.is_exporting()` is true under `torch.compile` too."""
    return torch.compiler.is_exporting()


class Trace(NamedTuple):
    """What Dynamo has traced, seen from the end of a region."""

    graph: fx.Graph  # of the region
    frame: object  # the same for all the regions that are compiled together
    returned: set[fx.Node]
    subjects: tuple[Any, ...]


def trace_as_region(
    runner: Callable[..., Any], note: Callable[[Trace], None], subjects: tuple[Any, ...], call: Callable[[], Any]
) -> Any:
    """Trace `call()` into a graph of its own, which the backend runs as `runner(graph)(*inputs)`.

    `note` is called at compile time. It is shown the `subjects` with no guard on which objects they are, so that like
    layers share their compiled code. Python's side effects are allowed: Dynamo repeats them once, after the graph.
    """
    from torch._dynamo.comptime import comptime
    from torch._dynamo.utils import _disable_side_effect_safety_checks_for_current_subtracer as with_side_effects
    from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper

    def region() -> Any:
        return noted(note, subjects, with_side_effects(call))

    def noted(note: Callable[[Trace], None], subjects: tuple[Any, ...], result: Any) -> Any:
        comptime(_show_trace)
        return result

    return dynamo_bypassing_wrapper(runner, region)


def _show_trace(context: Any) -> None:
    translator = context._i_will_not_complain_if_bc_breaks_InstructionTranslator()
    variables, names = torch._dynamo.variables, translator.symbolic_locals
    returned: set[fx.Node] = set()
    visited: dict[int, Any] = {}

    def collect(variable: Any) -> None:
        if isinstance(variable, variables.TensorVariable):
            returned.add(variable.as_proxy().node)
        attributes = translator.output.side_effects.store_attr_mutations.get(variable, {})  # of an object made here
        variables.VariableTracker.visit(collect, list(attributes.values()), visited)

    variables.VariableTracker.visit(collect, names["result"], visited)
    subjects = tuple(item.value for item in names["subjects"].items)
    names["note"].get_function()(Trace(context.graph(), translator.output.root_tracer.graph, returned, subjects))


def calling_modules(node: fx.Node) -> Iterator[int]:
    """The `id` of each module that was running when Dynamo made the node, from the innermost outwards."""
    keys = (key.partition("@")[0] for key in reversed(node.meta.get("nn_module_stack", {})))
    return (int(key) for key in keys if key.isdecimal())


def is_parameter(placeholder: fx.Node) -> bool:
    return isinstance(placeholder.meta.get("example_value"), nn.Parameter)


def writes_so_far(placeholder: fx.Node) -> int:
    """How often the code that Dynamo has traced, in any part of the graph, writes to an input."""
    example = placeholder.meta.get("example_value")
    return torch_tensors.version_of(example) if isinstance(example, Tensor) else 0


def outputs_of(graph: fx.GraphModule) -> Sequence[Any]:
    outputs = graph.graph.output_node().args[0]
    return outputs if isinstance(outputs, tuple | list) else ()


def as_region(graph: fx.GraphModule, runner: Callable[..., Any]) -> fx.GraphModule:
    """A graph that does what Dynamo's does, as one region of the kind that `trace_as_region` makes."""
    from torch._higher_order_ops.wrap import dynamo_bypassing_wrapper

    outer = fx.Graph()
    inputs = [outer.node_copy(node) for node in graph.graph.find_nodes(op="placeholder")]
    for copy, original in zip(inputs, graph.graph.find_nodes(op="placeholder"), strict=True):
        vars(copy).update({name: item for name, item in vars(original).items() if name == "_dynamo_source"})
    returned = outputs_of(graph)
    call = outer.call_function(dynamo_bypassing_wrapper, ("runner", outer.get_attr("region"), *inputs))
    outputs = [outer.call_function(operator.getitem, (call, index)) for index in range(len(returned))]
    for output, original in zip(outputs, returned, strict=True):
        output.meta.update(original.meta if isinstance(original, fx.Node) else {})
    outer.output(tuple(outputs)).meta.update(graph.graph.output_node().meta)
    whole = fx.GraphModule({"region": graph}, outer)
    whole.meta.update(graph.meta)
    for name in ("compile_subgraph_reason", "_param_name_to_source", "_source_to_user_stacks"):
        if hasattr(graph, name):
            setattr(whole, name, getattr(graph, name))
    graph.meta["runner"] = runner
    return whole


# --- AOTAutograd, while it traces


class TracingMode(TorchDispatchMode):
    """Entered with `with`, around code that is being traced."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]

    @classmethod
    def ignore_compile_internals(cls) -> bool:
        return True  # FlexAttention compiles its score function on the way


def operator_graph() -> fx.Graph | None:
    """The graph of operators that is being written, which the partitioner will cut into a forward and a backward."""
    mode = torch._C._get_dispatch_mode(torch._C._TorchDispatchModeKey.PROXY)
    return None if mode is None else mode.tracer.graph


def will_be_partitioned(graph: fx.Graph) -> bool:
    """Not if none of its outputs needs a gradient."""
    return any(node.name.startswith("tangents") for node in graph.find_nodes(op="placeholder"))


def misplaces_generator_state(draw: fx.Node) -> bool:
    """To repeat a draw on a CPU, `functionalize_rng_ops` saves a state where a saved DeviceMesh belongs, and crashes.

    That is so up to torch 2.14. Inductor takes most draws apart, and repeats those from a seed.
    """
    inputs = (node.meta.get("val") for node in draw.graph.find_nodes(op="placeholder"))
    result = result_of(draw)
    return (
        decomposed_from(draw) in (None, draw.target)
        and (result if isinstance(result, Tensor) else result[0]).device.type == "cpu"
        and any(isinstance(item, torch._library.fake_class_registry.FakeScriptObject) for item in inputs)
    )


def shield_seeds(graph: fx.Graph) -> fx.Node | None:
    """Keep Inductor's seeds from being drawn again. Returns a draw that has to be kept to that end.

    One node draws all the seeds of a graph. From torch 2.14 it takes the first draw's mark, and if it is recomputed it
    gives other seeds than with no policy. The partitioner keeps a node that a later checkpoint reads, so each draw is
    numbered as a checkpoint of its own. That takes two draws.
    """
    if torch.__version__ < "2.14":
        return None
    seeded = (torch.ops.aten.rand, torch.ops.aten.randn, torch.ops.aten.randint)
    draws = [node for node in graph.nodes if getattr(node.target, "overloadpacket", None) in seeded]
    for number, draw in enumerate(draws):
        draw.meta.setdefault("ac_graph_id", number)
    return draws[0] if len(draws) == 1 else None


def nodes_of(tensor: Tensor) -> list[fx.Node]:
    """What stands for a tensor in that graph. A wrapper such as DTensor may have several."""
    from torch._subclasses.functional_tensor import FunctionalTensor
    from torch.fx.experimental.proxy_tensor import get_proxy_mode, get_proxy_slot

    mode = get_proxy_mode()
    assert mode is not None
    parts = (p.from_functional() if isinstance(p, FunctionalTensor) else p for p in torch_tensors.inner_tensors(tensor))
    slots = (get_proxy_slot(part, mode.tracer, None) for part in parts)
    return [slot.proxy.node for slot in slots if slot is not None]


def was_written(item: Any) -> bool:
    """So far in this trace, through any alias."""
    from torch._functorch._aot_autograd.functional_utils import has_data_mutation

    return isinstance(item, Tensor) and bool(has_data_mutation(item))


def saved_since(count: int, outputs: list[Tensor]) -> Iterator[Tensor]:
    """What the autograd nodes behind the outputs hold, of those made since `nodes_created()` was `count`."""
    for node in nodes_behind(outputs, since=count):
        yield from (saved for saved in torch_autograd.saved_by(node) if isinstance(saved, Tensor))


def result_of(node: fx.Node) -> Any:
    """A tensor with no data, a tuple of them, or a number."""
    return node.meta.get("val")


def bytes_of(tensor: Tensor) -> int:
    """With dynamic shapes, for the sizes of the call that is being compiled. A size that data decides counts as 1."""
    return _hint(tensor.numel()) * tensor.element_size()


def shape_of(tensor: Tensor) -> list[int]:
    """Likewise."""
    return [*map(_hint, tensor.shape)]


def _hint(size: Any) -> int:
    return int(size if isinstance(size, int) else size.node.hint or 1)


def operator_of(node: fx.Node) -> torch_ops.Operator | None:
    return node.target if isinstance(node.target, torch._ops.OperatorBase) else None


def decomposed_from(node: fx.Node) -> torch_ops.Operator | None:
    """Inductor takes operators such as softmax apart while they are traced."""
    copy = node.meta.get("original_aten")  # which equals no other operator
    return getattr(copy.overloadpacket, copy._overloadname) if isinstance(copy, torch._ops.OpOverload) else None


def pin_dtype(node: fx.Node) -> bool:
    """Free the node from the default dtype, which may differ in the backward. False if its operator has no way."""
    op, result = node.target, result_of(node)
    sources = [source for source in map(result_of, node.all_input_nodes) if isinstance(source, Tensor)]
    if not isinstance(op, torch._ops.OpOverload) or not isinstance(result, Tensor) or not _is_inexact(result):
        return True
    if any(map(_is_inexact, sources)):
        return True
    option = next((argument for argument in op._schema.arguments if argument.name == "dtype"), None)
    if option is None:
        return torch.Tag.pointwise not in op.tags  # such as a quotient of integers
    if option.kwarg_only:
        node.update_kwarg("dtype", result.dtype)
    return True


def _is_inexact(tensor: Tensor) -> bool:
    return tensor.is_floating_point() or tensor.is_complex()


def set_recomputed(node: fx.Node, recomputed: bool) -> None:
    """The mark that torch's checkpoint leaves for the partitioner. A result that is not needed is never saved."""
    node.meta["recompute"] = CheckpointPolicy.PREFER_RECOMPUTE if recomputed else CheckpointPolicy.MUST_SAVE
