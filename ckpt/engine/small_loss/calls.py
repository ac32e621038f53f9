"""The torch calls on logits that can run a chunk of rows at a time with no change to any bit.

That rules out more than it seems. CUDA adds up a row in an order that depends on the number of rows, so `sum` runs
whole and only its backward in chunks, and `logsumexp` is left alone. A CPU's `tanh` may round otherwise at the end of
a buffer, so soft-capping runs whole too, before the part that is put off.

Each function here has the arguments of the call that it stands for. It returns None for any that it does not know.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor

from ckpt.compat import torch_modes, torch_tensors
from ckpt.engine.graph import storage
from ckpt.engine.small_loss.program import Call, Chunks, Program, Result, Step, steps_to

_ALIGNMENT = 16  # bytes; CUDA's softmax adds up a row in an order that depends on where it begins
_REDUCTIONS = ("mean", "sum", "none")


class _Layout(NamedTuple):
    shape: torch.Size
    stride: tuple[int, ...]
    dtype: torch.dtype


@dataclasses.dataclass(frozen=True)
class Wide:
    """The logits, or a tensor as wide that is to be made from them."""

    program: Program
    tie: Tensor
    step: Step
    stride: tuple[int, ...]

    @staticmethod
    def of(logits: Tensor, chunks: Chunks) -> Wide:
        program = Program(logits, chunks)
        return Wide(program, program.start(), program.first, logits.stride())

    @property
    def is_logits(self) -> bool:
        return self.step.parent is None

    @property
    def rows(self) -> int:
        return math.prod(self.step.shape[:-1])

    def is_last(self, dim: object) -> bool:
        return type(dim) is int and dim in (-1, len(self.step.shape) - 1)

    def then(self, function: Callable[[Tensor], Tensor]) -> Wide:
        """For a function that treats each row alone. It is tried on no rows, for its dtype."""
        step, call = self.step, Call(function, self.program.device)
        dtype = call(torch.empty((0, 1), dtype=step.dtype, device=self.program.device)).dtype
        dense = tuple(math.prod(step.shape[at + 1 :]) for at in range(len(step.shape)))
        return self._add(Step(step.shape, dtype, step, call, step.rows), dense)

    def moved(self, like: _Layout, rows: Tensor | None) -> Wide:
        return self._add(Step(like.shape, self.step.dtype, self.step, None, rows), like.stride)

    def _add(self, step: Step, stride: tuple[int, ...]) -> Wide:
        self.program.order.append(step)
        return Wide(self.program, self.tie, step, stride)

    def layout_after(self, move: Callable[[Tensor], Tensor]) -> _Layout | None:
        """None if it returns the tensor itself."""
        with torch_modes.outside_modes():
            like = move(
                blank := torch.empty_strided(self.step.shape, self.stride, dtype=self.step.dtype, device="meta")
            )
            return None if like is blank else _Layout(like.shape, like.stride(), like.dtype)

    def pass_over(self) -> None:
        for step in steps_to(self.step):
            step.is_passed_over = True

    def reduce(
        self, function: Callable[..., Tensor], *operands: Tensor, make: Callable[[], Tensor] | None = None
    ) -> Tensor:
        """`function(rows, *operands)`, with a row for each of this one's. `make` is another way to the same values."""
        program = self.program
        spread = [program.spread(self.step, operand) for operand in operands]
        result = Result(self.step, Call(function, program.device), spread)
        self.pass_over()
        return program.attach(result, self.tie, make or functools.partial(program.compute, result))

    def content(self) -> Tensor:
        """As a matrix."""
        return self.program.compute(Result(self.step))


def is_ordinary(item: object) -> TypeGuard[Tensor]:
    """A subclass, such as DTensor, has its own ways. A simulated tensor stands for an ordinary one."""
    is_usual = type(item) is Tensor or isinstance(item, torch_tensors.Dataless) or hasattr(type(item), "only_watches")
    return is_usual and isinstance(item, Tensor) and storage.is_plain(item)


def suits(logits: Tensor) -> bool:
    """Whether its rows lie in order, so that a cast of it is contiguous. Slices of sequences do."""
    if logits.ndim < 2 or not logits.numel():
        return False
    strides, shape = logits.stride(), logits.shape
    in_order = all(strides[at] >= strides[at + 1] * shape[at + 1] for at in range(logits.ndim - 1))
    return logits.is_contiguous() or (logits.ndim <= 3 and strides[-1] == 1 and in_order)


# --- Calls whose results are put off


def _cast(function: Any, x: Wide, /, *args: Any, **kwargs: Any) -> Wide | None:
    """To a wider dtype."""
    devices = [item.device if isinstance(item, Tensor) else item for item in (*args, *kwargs.values())]
    if any(not isinstance(item, torch.dtype) and item != x.program.device for item in devices):
        return None
    dtype = function(torch.empty(0, dtype=x.step.dtype, device=x.program.device), *args, **kwargs).dtype
    if dtype is x.step.dtype:
        return None if x.is_logits else x
    is_wider = dtype in (torch.float32, torch.float64) and dtype.itemsize > x.step.dtype.itemsize
    return x.then(lambda rows: rows.to(dtype)) if is_wider else None


def _scale(function: Any, x: Wide, /, *numbers: Any) -> Wide | None:
    """On the logits themselves it runs at once: its result takes their place, and needs no more memory."""
    if x.is_logits or any(type(number) not in (int, float) for number in numbers):
        return None
    return x.then(lambda rows: function(rows, *numbers))


def _reshape(function: Any, x: Wide, /, *args: Any, **kwargs: Any) -> Wide | None:
    if x.is_logits or "memory_format" in kwargs or any(isinstance(item, Tensor) for item in args):
        return None
    if (like := x.layout_after(lambda blank: function(blank, *args, **kwargs))) is None:
        return x
    keeps_rows = len(like.shape) > 1 and like.shape[-1] == x.step.shape[-1] and like.dtype is x.step.dtype
    return x.moved(like, x.step.rows) if keeps_rows else None


def _slice(x: Wide, index: Any) -> Wide | None:
    parts = index if type(index) is tuple else (index,)
    bounds = [
        each for part in parts for each in ((part.start, part.stop, part.step) if type(part) is slice else [part])
    ]
    if x.is_logits or any(type(each) is not int and each is not None and each is not ... for each in bounds):
        return None
    like, shape = x.layout_after(lambda blank: blank[index]), x.step.shape
    if like is None or len(like.shape) < 2 or 0 in like.shape or (like.shape[-1], like.stride[-1]) != (shape[-1], 1):
        return None
    rows = torch.arange(x.rows, device=x.program.device) if x.step.rows is None else x.step.rows
    picked = rows.view(*shape[:-1], 1).expand(shape)[index]
    return x.moved(like, picked[..., 0].flatten()) if picked.stride(-1) == 0 else None


def _softmax(function: Any, x: Wide, /, dim: Any = None, *args: Any, **kwargs: Any) -> Wide | None:
    # Chunks go by the rows of the logits. After a slice, the whole tensor's rows would begin at other addresses.
    is_shifted = x.step.rows is not None and x.step.shape[-1] * x.step.dtype.itemsize % _ALIGNMENT
    if not x.is_last(dim) or "out" in kwargs or (is_shifted and x.program.device_type != "cpu"):
        return None
    result = x.then(lambda rows: function(rows, -1, *args, **kwargs))
    # As on one sequence of a batch: autograd would keep a result of its size, where the program keeps all the logits.
    return None if x.is_logits and x.program.share <= 0.5 and result.step.dtype is x.step.dtype else result


# --- Calls that run, chunk by chunk


def _gather(x: Wide, dim: Any, index: Any, *, sparse_grad: bool = False) -> Tensor | None:
    """Of one column. The backward of more would add in no fixed order where two of them are the same."""
    if x.is_logits or sparse_grad or not (x.is_last(dim) and _is_index(index, (*x.step.shape[:-1], 1), x)):
        return None
    return _shaped(x.reduce(lambda rows, at: rows.gather(-1, at), index.reshape(-1, 1)), index.shape)


def _sum(x: Wide, dim: Any = None, keepdim: bool = False, *, dtype: torch.dtype | None = None) -> Tensor | None:
    if x.is_logits or not x.is_last(dim) or x.layout_after(Tensor.contiguous) is not None:
        return None

    def of_rows(rows: Tensor) -> Tensor:
        return rows.sum(-1, dtype=dtype)

    sums = x.reduce(of_rows, make=lambda: of_rows(x.content()))
    return _shaped(sums, x.step.shape[:-1] + (1,) * keepdim)


def _nll_loss(
    x: Wide,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
) -> Tensor | None:
    if x.is_logits or not _is_usual(x, target, weight, size_average, reduce, reduction):
        return None
    losses = x.reduce(functools.partial(F.nll_loss, ignore_index=ignore_index, reduction="none"), target)
    # One column, of which torch's own kernel picks and adds the same numbers in the same order.
    columns = torch.zeros_like(target).masked_fill_(target == ignore_index, -100)
    return F.nll_loss(-losses[:, None], columns, reduction=reduction)


def _cross_entropy(
    x: Wide,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor | None:
    """The operators that torch's own is made of."""
    if not (_is_usual(x, target, weight, size_average, reduce, reduction) and 0 <= label_smoothing <= 1):
        return None
    dtype = x.step.dtype
    if x.program.device_type == "cpu" and torch.is_autocast_enabled("cpu"):  # CUDA's widens only after the softmax
        dtype = torch.promote_types(dtype, torch.float32)
    if (log_probabilities := _softmax(torch.log_softmax, x, -1, dtype)) is None:
        return None
    loss = _nll_loss(log_probabilities, target, ignore_index=ignore_index, reduction=reduction)
    if not label_smoothing or loss is None or (sums := _sum(log_probabilities, -1)) is None:
        return loss
    smooth = (-sums).masked_fill_(is_ignored := target == ignore_index, 0.0)
    smooth = smooth if reduction == "none" else smooth.sum()
    smooth = smooth / (~is_ignored).sum() if reduction == "mean" else smooth
    return (1 - label_smoothing) * loss + smooth * (label_smoothing / x.step.shape[-1])


def _kl_div(
    x: Wide,
    target: Any,
    size_average: Any = None,
    reduce: Any = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor | None:
    """From a teacher with no gradient. The terms are made whole, to be added in the same order, and are not kept."""
    is_known = size_average is None and reduce is None and reduction in ("batchmean", "sum", "none")
    if x.is_logits or not is_known or x.step.rows is not None or not is_ordinary(target):
        return None
    if target.requires_grad or target.shape != x.step.shape or not target.is_contiguous():
        return None
    term = functools.partial(F.kl_div, reduction="none", log_target=log_target)
    terms = x.reduce(term, target.view(x.rows, -1))
    if reduction == "none":
        return _shaped(terms, target.shape)
    return terms.sum() if reduction == "sum" else terms.sum() / target.shape[0]


def _shaped(rows: Tensor, shape: Any) -> Tensor:
    return rows if rows.shape == shape else rows.view(shape)


def _is_usual(x: Wide, target: Any, weight: Any, size_average: Any, reduce: Any, reduction: str) -> bool:
    is_plain = weight is None and size_average is None and reduce is None and reduction in _REDUCTIONS
    return is_plain and len(x.step.shape) == 2 and _is_index(target, x.step.shape[:1], x)


def _is_index(item: Any, shape: Any, x: Wide) -> bool:
    return is_ordinary(item) and (item.dtype, item.shape, item.device) == (torch.int64, shape, x.program.device)


def _each(rule: Callable[..., Any], *functions: Any) -> dict[Any, Callable[..., Any]]:
    return {function: functools.partial(rule, function) for function in functions}


_SOFTMAXES = (F.log_softmax, F.softmax, torch.log_softmax, torch.softmax, Tensor.log_softmax, Tensor.softmax)
# The calls that begin a program, on the logits themselves.
FIRST_RULES: dict[Any, Callable[..., Wide | Tensor | None]] = {
    **_each(_cast, Tensor.float, Tensor.double, Tensor.to),
    **_each(_softmax, *_SOFTMAXES),
    F.cross_entropy: _cross_entropy,
}
RULES: dict[Any, Callable[..., Wide | Tensor | None]] = {
    **FIRST_RULES,
    **_each(_scale, Tensor.mul, Tensor.div, Tensor.neg, Tensor.__mul__, Tensor.__rmul__, Tensor.__truediv__),
    **_each(_reshape, Tensor.view, Tensor.reshape, Tensor.flatten, torch.flatten, Tensor.contiguous),
    Tensor.__getitem__: _slice,
    Tensor.gather: _gather,
    torch.gather: _gather,
    Tensor.sum: _sum,
    F.nll_loss: _nll_loss,
    F.kl_div: _kl_div,
}
