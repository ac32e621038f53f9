"""torch's private API for tensors: version counters, storages and subclasses."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import torch

_C: Any = torch._C
_T = TypeVar("_T", bound=torch.Tensor)


def version_of(tensor: torch.Tensor) -> int:
    try:
        return tensor._version
    except RuntimeError:  # made in inference mode: it has no counter, and only that mode can write to it
        return 0


def set_versions(tensors: Iterable[torch.Tensor], versions: Iterable[int]) -> None:
    for tensor, version in zip(tensors, versions, strict=True):
        if not tensor.is_inference():
            _C._autograd._unsafe_set_version_counter((tensor,), (version,))


counter_of: Callable[[torch.Tensor], int] = operator.attrgetter("_version")  # quicker, but not for an inference tensor
base_of: Callable[[torch.Tensor], torch.Tensor | None] = operator.attrgetter("_base")
identity_of: Callable[[torch.Generator], int] = operator.attrgetter("_cdata")
is_zero: Callable[[torch.Tensor], bool] = torch.Tensor._is_zerotensor  # forward-mode AD's zeros, with no memory
has_storage: Callable[[torch.Tensor], bool] = _C._has_storage
set_conj: Callable[[torch.Tensor, bool], None] = _C._set_conj
set_neg: Callable[[torch.Tensor, bool], None] = _C._set_neg


@functools.cache
def holds_own_data(kind: type[torch.Tensor]) -> bool:
    """False for subclasses that wrap other tensors or redefine operators, such as DTensor."""
    simulated = kind is torch._subclasses.FakeTensor or issubclass(kind, Dataless)
    return simulated or kind.__torch_dispatch__ is _C._disabled_torch_dispatch_impl


def count_tensors_on(tensor: torch.Tensor) -> int:
    """How many tensors share this one's storage, itself included. The storage's Python object is one more user."""
    return _C._storage_Use_Count(tensor.untyped_storage()._cdata) - 1  # type: ignore[no-any-return]


def overrides_functions(kind: type[torch.Tensor]) -> bool:
    """False too for a subclass of ours that changes no result."""
    overrides = kind is not torch.Tensor and kind.__torch_function__ is not _C._disabled_torch_function_impl
    return overrides and not hasattr(kind, "only_watches")


def inner_tensors(tensor: torch.Tensor) -> list[torch.Tensor]:
    """The tensors that a wrapper such as DTensor holds on this rank, or else the tensor itself."""
    if not hasattr(tensor, "__tensor_flatten__"):
        return [tensor]
    parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
    return [inner for part in parts if isinstance(part, torch.Tensor) for inner in inner_tensors(part)]


class Dataless(torch.Tensor):
    """A CPU tensor whose storage has a size and no memory. Only a dispatch mode can answer for it."""

    __torch_function__ = _C._disabled_torch_function_impl

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        raise NotImplementedError


NO_TORCH_FUNCTION: Any = _C._disabled_torch_function_impl


def make_wrapper(kind: type[_T], shape: Any, stride: Any, dtype: torch.dtype, device: torch.device) -> _T:
    """A tensor of a subclass that has `__torch_dispatch__`, with no memory. C++ that asks for that gets an error."""
    wrapper = torch.Tensor._make_wrapper_subclass(kind, shape, stride, dtype=dtype, device=device)
    _C._set_throw_on_mutable_data_ptr(wrapper)
    return wrapper


def is_missing_data(error: BaseException) -> bool:
    return isinstance(error, RuntimeError) and "Cannot access data pointer" in str(error)


def swap_tensors(one: torch.Tensor, other: torch.Tensor) -> None:
    """`torch.utils.swap_tensors` refuses a tensor that autograd or a view holds. Those follow the insides here."""
    _C._swap_tensor_impl(one, other)
    one.__class__, other.__class__ = type(other), type(one)


def has_data(tensor: torch.Tensor) -> bool:
    return not (tensor.is_meta or isinstance(tensor, torch._subclasses.FakeTensor | Dataless))


tree_map_only = torch.utils._pytree.tree_map_only


def stream_reader(device: torch.device | None) -> Callable[[], int | None]:
    """A quick way to tell one current stream of a CUDA device from another. With no device it gives None."""
    return type(None) if device is None else functools.partial(_C._cuda_getCurrentRawStream, device.index)
