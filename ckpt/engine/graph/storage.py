"""Tensors seen as views of storages: describing a view, making it again, and copying what lies behind it."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

from ckpt.compat import torch_modes, torch_tensors

# dtype, size, stride, offset, and the lazy conjugate and negative bits
Layout = tuple[torch.dtype, tuple[int, ...], tuple[int, ...], int, bool, bool]

# Up to this size, copying a buffer or a weight in case a raw kernel writes to it costs little.
SMALL_BUFFER = 256 * 1024
_STRIDED = torch.strided
with torch_modes.outside_modes(), torch.inference_mode(False):  # the program may first use ckpt under either
    _NOTHING = {torch.device("cpu"): torch.empty(0, device="cpu")}


def is_plain(tensor: Tensor) -> bool:
    """Whether a storage and a layout say all there is to say of this tensor."""
    return (
        torch_tensors.holds_own_data(type(tensor))
        and tensor.layout is _STRIDED
        and not (tensor.is_nested or tensor.is_quantized or torch_tensors.is_zero(tensor))
    )


def owner_of(tensor: Tensor) -> Tensor:
    """The tensor that this is a view of, or itself."""
    base = torch_tensors.base_of(tensor)
    return tensor if base is None else base


def is_parameter(tensor: Tensor) -> bool:
    return type(owner := owner_of(tensor)) is not Tensor and isinstance(owner, torch.nn.Parameter)


def layout_of(tensor: Tensor) -> Layout:
    return tensor.dtype, tensor.shape, tensor.stride(), tensor.storage_offset(), tensor.is_conj(), tensor.is_neg()  # type: ignore[return-value]


def is_equivalent(one: Layout, other: Layout) -> bool:
    """The stride of a dimension of size 1 means nothing."""
    if one == other:
        return True
    strides = (a == b or size < 2 for size, a, b in zip(one[1], one[2], other[2], strict=True))
    return one[:2] == other[:2] and one[3:] == other[3:] and all(strides)


def empty_with(layout: Layout, device: Any) -> Tensor:
    dtype, size, stride, offset, _, _ = layout
    span = 0 if 0 in size else 1 + sum((length - 1) * step for length, step in zip(size, stride, strict=True))
    return torch.empty(offset + span, dtype=dtype, device=device).as_strided(size, stride, offset)


def view_of(tensor: Tensor, layout: Layout) -> Tensor:
    """Another view of the storage of `tensor`."""
    dtype, size, stride, offset, conj, neg = layout
    if tensor.dtype is dtype and not (conj or neg or tensor.is_neg() or (dtype.is_complex and tensor.is_conj())):
        return tensor.as_strided(size, stride, offset)
    view = tensor.new_empty(0, dtype=dtype).set_(tensor.untyped_storage(), offset, size, stride)
    torch_tensors.set_conj(view, conj)
    torch_tensors.set_neg(view, neg)
    return view


def bytes_in(held: torch.UntypedStorage) -> Tensor:
    with torch_modes.kernels_only():
        return torch.empty(0, dtype=torch.uint8, device=held.device).set_(held)


def whole(tensor: Tensor, dtype: torch.dtype = torch.uint8) -> Tensor:
    """The storage of `tensor` as one row. Bytes that do not fill a last element are left out."""
    return view_of(tensor, (dtype, (tensor.untyped_storage().nbytes() // dtype.itemsize,), (1,), 0, False, False))


def copy_storage(tensor: Tensor) -> Tensor:
    """The same view of a copy of the whole storage, so that every other layout fits it too, with the same alignment."""
    with torch_modes.kernels_only():
        fits = tensor.untyped_storage().nbytes() % tensor.dtype.itemsize == 0
        return view_of(whole(tensor, tensor.dtype if fits else torch.uint8).clone(), layout_of(tensor))


def hollow(alias: Tensor) -> Tensor:
    """Make a detached tensor let go of its storage. It still shares the original's version counter."""
    if type(alias) is not Tensor and not isinstance(alias, torch_tensors.Dataless):
        alias.data = alias.new_empty(0)
    elif not alias.is_inference():
        nothing = _NOTHING.get(alias.device)
        if nothing is None:
            nothing = _NOTHING[alias.device] = alias.new_empty(0)
        alias.data = nothing
    return alias


def same_bits(one: Tensor, other: Tensor) -> bool:
    """True for tensors with no data."""
    if not torch_tensors.has_data(one):
        return True
    first, second = (tensor.resolve_conj().contiguous().reshape(-1).view(torch.uint8) for tensor in (one, other))
    if first.is_cpu or first.shape != second.shape:
        return torch.equal(first, second)
    return not (first != second).any()  # the same, but it also holds on a device that reads zeros for everything


def tensors_in(item: Any) -> list[Tensor]:
    """The tensors in nested tuples, lists, dictionaries and dataclasses, in order."""
    found: list[Tensor] = []
    _collect((item,), found)
    return found


def _collect(items: Iterable[Any], found: list[Tensor]) -> None:
    for item in items:
        if isinstance(item, Tensor):
            found.append(item)
        elif isinstance(item, (tuple, list)):
            _collect(item, found)
        elif isinstance(item, dict):
            _collect(item.values(), found)
        elif item is not None and hasattr(type(item), "__dataclass_fields__"):
            _collect((getattr(item, field.name, None) for field in dataclasses.fields(item)), found)
