"""torch's private API for running a step on tensors with no memory."""

from __future__ import annotations

import contextlib
import logging
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch

from ckpt.compat.torch_ops import Operator
from ckpt.compat.torch_tensors import Dataless

_C: Any = torch._C
_T = TypeVar("_T", bound=Dataless)
as_subclass: Callable[[type[_T], torch.Tensor], _T] = torch.Tensor._make_subclass
UnsupportedOperator = torch._subclasses.fake_tensor.UnsupportedOperatorException
current_node: Callable[[], Any] = _C._current_autograd_node
is_batched: Callable[[torch.Tensor], bool] = _C._functorch.is_batchedtensor


def make_dataless(kind: type[_T], dtype: torch.dtype, size: Any, stride: Any) -> _T:
    return torch.Tensor._make_wrapper_subclass(kind, size, stride, dtype=dtype, device=_CPU)


def mark_as_parameter(tensor: torch.Tensor) -> None:
    tensor._is_param = True


def own_python_kernel(op: Operator) -> Callable[..., Any] | None:
    """Of an operator that torch itself defines in Python. Running it shows what it allocates."""
    kernel = getattr(torch._library.custom_ops.OPDEFS.get(op.name()), "_init_fn", None)
    return kernel if getattr(kernel, "__module__", "").startswith("torch.nn.") else None


def fake_mode() -> Any:
    """For torch's own rules on the shapes and strides of a CPU kernel's results."""
    return torch._subclasses.FakeTensorMode(allow_fallback_kernels=False)


@contextlib.contextmanager
def quiet_fake_kernels() -> Iterator[None]:
    """They log each error with its traceback before they raise it, though the caller may expect it."""
    logger = logging.getLogger(torch._subclasses.fake_tensor.__name__)
    logger.addFilter(never := lambda record: False)
    try:
        yield
    finally:
        logger.removeFilter(never)


def without_fake_mode() -> Any:
    return torch._subclasses.fake_tensor.unset_fake_temporarily()


def run_backward(loss: torch.Tensor) -> None:
    """`loss.backward()`, but function modes stay on, so that a checkpoint's second forward meets them as well."""
    seed = torch.ones_like(loss, memory_format=torch.preserve_format)
    torch.autograd.graph._engine_run_backward((loss,), (seed,), False, False, (), True, True)


_CPU = torch.device("cpu")
