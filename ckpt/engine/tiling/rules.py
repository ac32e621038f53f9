"""Which of torch's functions treat each token alone, by rule, given a call's real sizes and arguments.

A rule says what becomes of each dimension of each tensor that the call is given. For `x.sum(1)` on three dimensions it
is `[0, None, 1]`: the first stays first, the second is mixed, and the third becomes the second. A call can run in tiles
along any dimension that is not mixed. A function with no rule runs whole.

Trying a call out on a few tokens is no proof: there `x[:, :8]` looks like the identity.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from ckpt.engine.graph.storage import tensors_in

Dims = list[int | None]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


# These lack the tag `pointwise`, or have no operator of their own name.
_POINTWISE = _names(
    "to type float double half bfloat16 clone copy masked_fill gelu silu mish softplus softsign elu celu selu relu6 "
    "leaky_relu hardtanh hardswish hardsigmoid hardshrink softshrink tanhshrink threshold log_sigmoid complex polar "
    "multiply divide subtract radd rsub rmul rdiv rtruediv truediv rpow iadd isub imul idiv itruediv ipow "
    "and or xor invert"
)
# Each mixes only along its argument `dim`: that argument's position, and its default.
_ALONG_DIM: dict[str, tuple[int, int | None]] = {
    **dict.fromkeys(_names("softmax log_softmax cumsum cumprod"), (1, None)),
    **dict.fromkeys(_names("cat concat concatenate"), (1, 0)),
    "glu": (1, -1),
    "normalize": (2, 1),
    "repeat_interleave": (2, None),
}
# The positions of `dim` and of `keepdim`.
_REDUCTIONS = {
    **dict.fromkeys(_names("sum mean prod amax amin max min logsumexp"), (1, 2)),
    **dict.fromkeys(_names("var std var_mean std_mean"), (1, 3)),
    **dict.fromkeys(_names("norm linalg_norm linalg_vector_norm"), (2, 3)),
}
_MATMULS = _names("matmul linalg_matmul mm bmm addmm baddbmm")
PRODUCTS = _MATMULS | _names("linear einsum")
VIEWS = _names(
    "transpose swapaxes swapdims permute movedim moveaxis t T mT unsqueeze squeeze split chunk unbind narrow select "
    "detach __getitem__"
)
_TOKEN_STRIDE = 2**40  # more than all other dimensions of a tensor span together


def dims_of(name: str, args: Sequence[Any], kwargs: dict[str, Any], tensors: Sequence[Tensor]) -> list[Dims] | None:
    """For each of `tensors`, which are those in the arguments, in their order. None if there is no rule."""
    if not args:
        return None
    rank = max(tensor.dim() for tensor in tensors)
    if name in PRODUCTS:
        return _of_product(name, args, tensors)
    if name in ("max", "min") and len(tensors) == 2:
        return _broadcast(tensors, rank)
    if name in _REDUCTIONS:
        at, keepdim_at = _REDUCTIONS[name]
        keeps = args[keepdim_at] if keepdim_at < len(args) else kwargs.get("keepdim", kwargs.get("keepdims"))
        if len(tensors) > 1 or (mixed := _given_dims(args, kwargs, rank, at, None)) is None:
            return None
        left = [dim for dim in range(rank) if keeps or dim not in mixed]
        return [[None if dim in mixed else left.index(dim) for dim in range(rank)]]
    if name in _ALONG_DIM:
        mixed = _given_dims(args, kwargs, rank, *_ALONG_DIM[name])
        if mixed is None or len(tensors_in(args[0])) < len(tensors) or any(t.dim() < rank for t in tensors):
            return None
        return [[None if dim in mixed else dim for dim in range(rank)]] * len(tensors)
    if name == "stack":
        new = _given_dims(args, kwargs, rank + 1, 1, 0)
        return None if new is None else [[dim + (dim >= new[0]) for dim in range(t.dim())] for t in tensors]
    if name in ("layer_norm", "rms_norm"):
        shape = args[1] if len(args) > 1 else kwargs.get("normalized_shape")
        return by_rows(tensors, mixed=len(shape)) if isinstance(shape, tuple | list) else None
    if name in ("view_as_complex", "view_as_real"):
        return by_rows(tensors, mixed=name == "view_as_complex")
    return _broadcast(tensors, rank) if _is_pointwise(name) and (name != "where" or len(args) > 1) else None


def by_rows(tensors: Sequence[Tensor], inputs: int = 1, mixed: int = 1) -> list[Dims]:
    """The first `inputs` tensors are mixed along their last `mixed` dimensions. The others are weights."""
    kept = [tensor.dim() - mixed if place < inputs else 0 for place, tensor in enumerate(tensors)]
    return [[dim if dim < count else None for dim in range(t.dim())] for t, count in zip(tensors, kept, strict=True)]


def dim_in_views(view: Callable[[Tensor], Any], shape: Sequence[int], dim: int) -> int | None:
    """Where `view` puts the dimension `dim`. None unless each of its results has all of it, from its start.

    It is applied to a meta tensor in which only that dimension has a huge stride.
    """
    stride = list(torch.empty([1 if at == dim else size for at, size in enumerate(shape)], device="meta").stride())
    stride[dim] = _TOKEN_STRIDE
    given, found = torch.empty_strided(shape, stride, dtype=torch.uint8, device="meta"), set[int | None]()
    for result in tensors_in(view(given)):
        sizes = enumerate(zip(result.shape, result.stride(), strict=True))
        places = [at for at, pair in sizes if pair == (shape[dim], _TOKEN_STRIDE)]
        is_view = result.untyped_storage() is given.untyped_storage()
        found.add(places[0] if is_view and len(places) == 1 else None)
    return found.pop() if len(found) == 1 else None


@functools.cache
def _is_pointwise(name: str) -> bool:
    if name.strip("_") in _POINTWISE:
        return True
    packet = getattr(torch.ops.aten, name.strip("_"), None)
    overloads = packet.overloads() if hasattr(packet, "overloads") else ()  # type: ignore[union-attr]
    tags = {tag for overload in overloads for tag in getattr(packet, overload).tags}
    return torch.Tag.pointwise in tags and torch.Tag.nondeterministic_seeded not in tags


def _broadcast(tensors: Sequence[Tensor], rank: int) -> list[Dims]:
    return [[*range(rank - tensor.dim(), rank)] for tensor in tensors]


def _given_dims(
    args: Sequence[Any], kwargs: dict[str, Any], rank: int, position: int, default: int | None
) -> list[int] | None:
    """The argument `dim`, which torch also takes as `axis`. None if it names no dimension, which means all of them."""
    given = args[position] if position < len(args) else kwargs.get("dim", kwargs.get("axis", default))
    dims = given if isinstance(given, tuple | list) else [given]
    valid = [dim % rank for dim in dims if type(dim) is int and -rank <= dim < rank]
    return valid if valid and len(valid) == len(dims) else None


def _of_product(name: str, args: Sequence[Any], tensors: Sequence[Tensor]) -> list[Dims] | None:
    """Of two tensors with two dimensions or more each, and perhaps a bias."""
    if name == "einsum":
        return _of_einsum(args[0], tensors)
    first = int("add" in name)
    factors = args[first : first + 2]
    if len(factors) < 2 or not all(isinstance(factor, Tensor) and factor.dim() > 1 for factor in factors):
        return None
    rank = max(factor.dim() for factor in factors)
    dims = _broadcast(tensors, rank)
    dims[first][-1] = None
    if name == "linear":
        dims[1] = [None] * factors[1].dim()
    else:
        dims[first + 1][-2] = None
    return dims


def _of_einsum(equation: Any, tensors: Sequence[Tensor]) -> list[Dims] | None:
    if not isinstance(equation, str) or "->" not in equation or len(tensors) != 2:
        return None
    given, made = equation.replace(" ", "").split("->", 1)
    terms = given.split(",")
    if len(terms) != 2 or any(tensor.dim() < 2 for tensor in tensors):
        return None
    # An ellipsis becomes digits, which count its dimensions from the right.
    counts = [t.dim() - len(term) + 3 if "..." in term else 0 for term, t in zip(terms, tensors, strict=True)]
    digits = ["9876543210"[10 - count :] for count in (*counts, max(counts))]
    *terms, made = (term.replace("...", each) for term, each in zip((*terms, made), digits, strict=True))
    if any(len({*term}) != len(term) or len(term) != t.dim() for term, t in zip(terms, tensors, strict=True)):
        return None
    return [[made.index(letter) if letter in made else None for letter in term] for term in terms]
