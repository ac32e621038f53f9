"""Calls that were put off, and the tensors that they will make. Nothing here holds a tensor."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Container, Iterable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

from ckpt.compat import torch_modes
from ckpt.engine.graph.arguments import TENSOR, fill
from ckpt.engine.runtime.settings import Settings

_SUMS = torch.add, Tensor.add, Tensor.add_, Tensor.__add__, Tensor.__iadd__
_CASTS = Tensor.to, Tensor.float


class Axis(NamedTuple):
    """Where the tokens are in a tensor. Its dimension `dim` is `outer` x `length` x `inner` long.

    For `[batch, sequence, width]` flattened to `[batch * sequence, width]`, `dim` is 0 and `outer` is the batch.
    """

    dim: int
    length: int
    tiles: int  # the most that it may be cut into
    outer: int = 1
    inner: int = 1

    def size(self, tokens: int) -> int:
        return self.outer * tokens * self.inner

    def span(self, tile: int, tiles: int) -> range:
        return range(tile * self.length // tiles, (tile + 1) * self.length // tiles)

    def resized(self, shape: Sequence[int], tokens: int) -> tuple[int, ...]:
        return *shape[: self.dim], self.size(tokens), *shape[self.dim + 1 :]

    def cut(self, tensor: Tensor, span: range) -> Tensor:
        if self.outer == 1:
            tile = tensor.narrow(self.dim, span.start * self.inner, len(span) * self.inner)
        else:
            tile = self.apart(tensor).narrow(self.dim + 1, span.start, len(span)).flatten(self.dim, self.dim + 2)
        return tile.contiguous() if tensor.is_contiguous() else tile

    def paste(self, tile: Tensor, into: Tensor, span: range) -> None:
        if self.outer == 1:
            into.narrow(self.dim, span.start * self.inner, len(span) * self.inner).copy_(tile)
        else:
            self.apart(into).narrow(self.dim + 1, span.start, len(span)).copy_(self.apart(tile))

    def join(self, tiles: Sequence[Tensor]) -> Tensor:
        return torch.cat([*map(self.apart, tiles)], self.dim + 1).flatten(self.dim, self.dim + 2)

    def apart(self, tensor: Tensor) -> Tensor:
        return tensor.unflatten(self.dim, (self.outer, -1, self.inner))  # type: ignore[no-any-return]

    def after_reshape(self, old: Sequence[int], new: Sequence[int]) -> Axis | None:
        """None if the tokens end up spread over two dimensions."""
        before = math.prod(old[: self.dim]) * self.outer
        for dim, size in enumerate(new):
            outer, rest = divmod(before, math.prod(new[:dim]))
            if outer and not rest and size % (outer * self.length) == 0:
                return self._replace(dim=dim, outer=outer, inner=size // (outer * self.length))
        return None


class Form(NamedTuple):
    """All of a tensor but its content."""

    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    requires_grad: bool

    @staticmethod
    def of(tensor: Tensor) -> Form:
        return Form(tuple(tensor.shape), tensor.stride(), tensor.dtype, tensor.device, tensor.requires_grad)

    @property
    def order(self) -> tuple[int, ...]:
        """Its dimensions, from the one with the longest stride."""
        return _order(self.stride)

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    @property
    def is_dense(self) -> bool:
        """Whether it has no gaps and no overlaps. The stride of a dimension of size one means nothing."""
        dims = zip(self.shape, self.stride, self.dense(self.shape).stride, strict=True)
        return all(size == 1 or step == dense for size, step, dense in dims)

    def dense(self, shape: tuple[int, ...]) -> Form:
        """Of that shape, with its dimensions in the same order and no gaps."""
        return Form(shape, _dense_stride(shape, self.stride), *self[2:])

    def ones(self) -> Tensor:
        """For content that does not matter. Integers cannot be divided by zeros."""
        return self.empty().fill_(1)

    def empty(self) -> Tensor:
        return torch.empty_strided(self.shape, self.dense(self.shape).stride, dtype=self.dtype, device=self.device)


@functools.lru_cache(1024)
def _order(stride: tuple[int, ...]) -> tuple[int, ...]:
    if 0 in stride:  # an expanded dimension goes where torch puts it in a copy
        small = [step and 2 ** sorted(stride).index(step) for step in stride]
        with torch_modes.outside_modes():
            stride = torch.empty_like(torch.empty_strided([2] * len(stride), small, device="cpu")).stride()
    return tuple(sorted(range(len(stride)), key=lambda dim: -stride[dim]))


@functools.lru_cache(1024)
def _dense_stride(shape: tuple[int, ...], like: tuple[int, ...]) -> tuple[int, ...]:
    stride, step = [0] * len(shape), 1
    for dim in reversed(_order(like)):
        stride[dim], step = step, step * shape[dim]
    return tuple(stride)


@dataclass(frozen=True)
class Needs:
    """What a step's own backward reads."""

    operands: frozenset[int] = frozenset()
    results: bool = False


@dataclass(eq=False)
class Step:
    """One call. It runs on any number of tokens."""

    function: Callable[..., Any]
    items: Sequence[Any]  # its arguments, after `arguments.scan`; those with `names` come last
    names: Sequence[str]
    operands: Sequence[Term]
    settings: Sequence[Settings]
    grad_mode: bool
    needs: Needs = Needs()
    is_view: bool = False
    is_matmul: bool = False
    in_place: bool = False  # it is given a copy of its first operand to write to
    is_custom: bool = False  # an autograd Function, whose kernels may write to anything that they are given
    takes_span: bool = False  # it is told which tokens the tile has
    order: int = field(default_factory=itertools.count().__next__)

    def run(self, tensors: list[Tensor], span: range = range(0)) -> Sequence[Tensor]:
        if self.in_place:
            tensors[0] = tensors[0].clone()
        result = self.call(tensors, span=span) if self.takes_span else self.call(tensors)
        return (result,) if isinstance(result, Tensor) else result

    @functools.cached_property
    def _others(self) -> Sequence[Any] | None:
        """The arguments after the tensors, if those come first and nothing is given by name."""
        count = sum(item is TENSOR for item in self.items)
        is_plain = count == len(self.operands) and all(item is TENSOR for item in self.items[:count])
        return self.items[count:] if is_plain and count and not self.names else None

    def call(self, tensors: list[Tensor], **more: Any) -> Any:
        if self.operands and self._others is not None:
            return self.function(*tensors, *self._others, **more)
        args = fill(self.items, iter(tensors))
        kwargs = {name: args.pop() for name in reversed(self.names)}
        return self.function(*args, **kwargs, **more)


class Term:
    """A result of a step, or a tensor that was there before. One with no axis goes whole to each tile."""

    def __init__(self, form: Form, axis: Axis | None, step: Step | None = None, position: int = 0) -> None:
        self.form, self.axis, self.step, self.position = form, axis, step, position
        self._base = step.operands[0].base if step is not None and step.is_view else None
        self.matmuls: frozenset[Step] = frozenset()  # those that it comes from
        if step is not None:
            self.matmuls = self.matmuls.union(*(term.matmuls for term in step.operands), [step] * step.is_matmul)

    @property
    def is_sum(self) -> bool:
        """Of two tensors, perhaps cast since."""
        if self.step is None or len(self.step.operands) != 1:
            return self.step is not None and self.step.function in _SUMS
        return self.step.function in _CASTS and self.step.operands[0].is_sum

    @property
    def base(self) -> Term:
        """The term whose memory it shows."""
        return self._base or self


def terms_behind(terms: Iterable[Term], real: Container[Term]) -> dict[Term, None]:
    """These and all that they are made from, up to the `real` ones."""
    found: dict[Term, None] = {}
    pending = list(terms)
    while pending:
        if (term := pending.pop()) not in found:
            found[term] = None
            pending += () if term.step is None or term in real else term.step.operands
    return found
