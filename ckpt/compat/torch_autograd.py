"""torch's private API for autograd: its nodes, saved tensors and the running backward."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import torch

from ckpt.compat.torch_modes import any_batched, count_modes, only_function_modes, pop_mode, push_mode
from ckpt.compat.torch_tensors import count_tensors_on, holds_own_data

_C: Any = torch._C
# The custom Functions in these serve hooks and sharding, and have no kernels of their own.
BOOKKEEPING_MODULES = (
    "torch.nn.modules._functions",
    "torch.distributed.fsdp",
    "torch.distributed.tensor._api",
    "torch.distributed.tensor._redistribute",
    "torch.distributed._functional_collectives",
)

# Forward-mode AD is switched off inside a custom Function's forward, and not by `no_grad`.
outside_function: Callable[[], bool] = _C._is_fwd_grad_enabled
nodes_created: Callable[[], int] = _C._autograd._get_sequence_nr
current_backward: Callable[[], int] = _C._current_graph_task_id  # -1 outside one
keeps_graph: Callable[[], bool] = _C._autograd._get_current_graph_task_keep_graph  # `retain_graph`, in a backward
set_grad_mode: Callable[[bool], None] = _C._set_grad_enabled
push_saved_hooks: Callable[[Any, Any], None] = _C._autograd._push_saved_tensors_default_hooks
pop_saved_hooks: Callable[[], None] = _C._autograd._pop_saved_tensors_default_hooks


def inside_function() -> bool:
    """Inference mode switches forward-mode AD off too, and is told apart here."""
    return not (outside_function() or torch.is_inference_mode_enabled())


def number_of(node: Any) -> int:
    """When autograd made this node, on the count of `nodes_created`."""
    return node._sequence_nr()  # type: ignore[no-any-return]


def set_number_of(node: Any, number: int) -> None:
    """Of the nodes that are ready, a backward runs the one with the highest number first."""
    node._set_sequence_nr(number)


def count_results(node: Any) -> int:
    """Of the operator or Function that it is the backward of."""
    return len(node._input_metadata)


def results_of_node(node: Any) -> list[tuple[Sequence[int], torch.dtype]]:
    """Of the operator that it is the backward of. They are known even after the node has run."""
    plain = (result for result in node._input_metadata if not result.is_nested_tensor)
    return [(result.shape, result.dtype) for result in plain if result.shape]


def grad_fn_of(tensor: torch.Tensor) -> Any:
    """Or None where reading it raises, as it does for a chunk of a tensor that was then changed in place."""
    try:
        return tensor.grad_fn
    except RuntimeError:
        return None


def node_number(tensor: torch.Tensor) -> int:
    """That of the tensor that this is a view of. -1 for a leaf."""
    node = (tensor if tensor._base is None else tensor._base).grad_fn
    return -1 if node is None else node._sequence_nr()


def function_of(context: object) -> type | None:
    """The custom Function that an autograd node belongs to."""
    return getattr(type(context), "_forward_cls", None)


def is_compiled(function: type) -> bool:
    return function.__module__.startswith("torch._functorch._aot_autograd")


def outer_saved_hooks() -> tuple[Callable[[torch.Tensor], Any], Callable[[Any], torch.Tensor]] | None:
    return _C._autograd._top_saved_tensors_default_hooks(False)  # type: ignore[no-any-return]


def run_backward(outputs: Iterable[Any], gradients: Iterable[Any], leaves: Iterable[Any]) -> None:
    """`torch.autograd.backward` without its checks of shapes, which take longer than a small kernel."""
    arguments = tuple(gradients), False, False, tuple(leaves)
    torch.autograd.graph._engine_run_backward(tuple(outputs), *arguments, allow_unreachable=True, accumulate_grad=True)


def saved_as_input(tensor: torch.Tensor, nodes: int) -> bool:
    """Given `nodes_created` when it was saved. Autograd holds an input as itself, and an output as its data."""
    return node_number(tensor) + 1 != nodes


def after_backward(callback: Callable[[], None]) -> None:
    """The running backward owns the callback, and lets go of it even if it fails."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def is_only_holder(gradients: tuple[torch.Tensor | None, ...]) -> bool:
    """For a custom Function's `backward(ctx, *gradients)`, first thing: whether nothing else can reach the first.

    Autograd adds gradients in place on the same evidence. A hook or another node that holds it raises a count.
    """
    is_plain = gradients[0] is not None and holds_own_data(type(gradients[0])) and not any_batched(gradients)
    return is_plain and _holders(gradients) == _holders_if_alone()


def _holders(gradients: Any) -> tuple[int, int, int]:
    return sys.getrefcount(gradients[0]), gradients[0]._use_count(), count_tensors_on(gradients[0])


@functools.cache
def _holders_if_alone() -> tuple[int, int, int]:
    """They differ among versions of torch and Python, so they are read off a small backward."""
    found = []

    class Counting(torch.autograd.Function):
        @staticmethod
        def forward(ctx: Any, tensor: torch.Tensor) -> Any:
            return (tensor.clone(),)

        @staticmethod
        def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
            found.append(_holders(gradients))
            return gradients[0]

    modes = [pop_mode() for _ in range(count_modes())]
    try:
        with only_function_modes(), torch.enable_grad():
            (-Counting.apply(torch.zeros((), device="cpu", requires_grad=True))[0]).backward()
    finally:
        for mode in reversed(modes):
            push_mode(mode)
    return found[0]


def saved_by(node: Any) -> Iterator[Any]:
    """What an autograd node holds for its backward: tensors, or what saved-tensor hooks made of them."""
    for name in _saved_names(node.__class__):
        found = getattr(node, name)
        for saved in found if isinstance(found, tuple) else (found,):
            if saved is not None and (data := saved.data) is not None:
                yield data


@functools.cache
def _saved_names(kind: type) -> tuple[str, ...]:
    return tuple(name for name in dir(kind) if name.startswith("_raw_saved_"))
