"""The values of simulated tensors, worked out only when the program asks for one.

Masks, positions and token ids decide branches, and can be computed exactly from the step's inputs. What depends on
weights cannot. There, floats are taken to be spread evenly between 0 and 1, and a top-k or an argmax to choose each
index in turn, so that experts get equal shares and every count that follows agrees with every other. A plan is also
traced on other values (see `variations.py`).
"""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from ckpt.engine.graph import storage
from ckpt.engine.graph.op_info import OpInfo
from ckpt.simulation import variations
from ckpt.simulation.simulated_tensor import SimulatedTensor, lease_of
from ckpt.simulation.variations import Padding, Routing, Variation

# No tensor above this size is really computed.
LIMIT = 256 * 2**20
ROUTING = "Routing depends on the weights, so tokens are taken to be spread evenly over the experts."
BRANCH = "The step reads values that depend on weights or chance. They are taken to be finite, and between 0 and 1."
INPUTS = (
    "The step reads an input or a buffer that has no data. Its integers are taken to be 1, so a mask hides nothing."
)
_CHOOSERS = frozenset(f"aten::{name}" for name in ("topk", "sort", "argmax", "argmin", "max", "min", "multinomial"))
_EQUALS = {"aten::eq": True, "aten::ne": False}
_GOLDEN = 0.6180339887498949  # its multiples fill the unit interval evenly


class Content:
    """What a storage holds between two writes."""

    def __init__(self, nbytes: int, assumption: str = "") -> None:
        self.nbytes = nbytes
        self.assumptions = {assumption} if assumption else set()
        self.data: Tensor | None = None  # bytes; it stays None if there is no way to compute them
        self.pending = False
        self.fallback = 0

    def sources(self) -> list[Content]:
        return []

    def compute(self) -> None:
        pass


class Given(Content):
    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.untyped_storage().nbytes())
        self.tensor, self.pending = tensor, True

    def compute(self) -> None:
        self.data = storage.whole(self.tensor).cpu()


class Ones(Content):
    def __init__(self, nbytes: int) -> None:
        super().__init__(nbytes, INPUTS)
        self.fallback = 1


class _Argument:
    """A tensor argument. It does not keep the simulated tensor allocated."""

    def __init__(self, simulated: Tensor) -> None:
        self.content = lease_of(simulated).content
        self.geometry = storage.layout_of(simulated)

    def open(self, assumptions: set[str]) -> Tensor:
        dtype, size = self.geometry[:2]
        content = self.content
        if content is not None:
            assumptions |= content.assumptions
            if content.data is not None:
                return storage.view_of(content.data, self.geometry)
        if content is None or not content.assumptions:
            assumptions.add(BRANCH)
        count = torch.Size(size).numel()
        if not dtype.is_floating_point or 8 * count > LIMIT // 4:
            filler = 0.5 if dtype.is_floating_point else getattr(content, "fallback", 0)
            return torch.full((), filler, dtype=dtype, device="cpu").expand(size)
        spread = torch.arange(count, dtype=torch.float64, device="cpu").mul_(_GOLDEN).add_(0.5).frac_()
        return spread.to(dtype).view(size)


class Batch(Content):
    """An input that may differ from step to step, with the padding that a variation gives it."""

    def __init__(self, simulated: Tensor, variation: Variation) -> None:
        super().__init__(simulated.untyped_storage().nbytes())
        self.given, self.variation, self.pending = _Argument(simulated), variation, True
        self.holds_ids = False  # where they equal a number, as in `ids == pad_id`, there is padding

    def sources(self) -> list[Content]:
        return [] if self.given.content is None else [self.given.content]

    def compute(self) -> None:
        (source,), (padding, _, masks_only) = self.sources(), self.variation
        self.data, self.fallback, self.assumptions = source.data, source.fallback, source.assumptions
        if padding is Padding.AS_GIVEN or self.nbytes > LIMIT:
            return
        values = self.given.open(set())
        if variations.is_mask(values):
            self._replace(variations.pad_mask(values, padding))
        elif not masks_only and variations.is_positions(values):  # they start again where sequences are packed
            self._replace(values * ~variations.where_padded(values, padding))
        else:
            self.holds_ids = not masks_only and not values.is_floating_point()

    def _replace(self, values: Tensor) -> None:
        self.data = (
            torch.zeros(self.nbytes, dtype=torch.uint8, device="cpu") if self.data is None else self.data.clone()
        )
        view = storage.view_of(self.data, self.given.geometry)
        once = tuple(slice(-1, None) if step == 0 else slice(None) for step in view.stride())  # it may be expanded
        view[once] = values[once]


class Computed(Content):
    """One result of an operator, or with `written` what the operator leaves in that argument."""

    def __init__(
        self, info: OpInfo, call: Any, result: Tensor, position: int, written: int | str | None, routing: Routing
    ) -> None:
        super().__init__(result.untyped_storage().nbytes())
        self.routing = routing
        self.info, self.call, self.position, self.written = info, call, position, written
        self.geometry = storage.layout_of(result)
        self.pending = True
        self.fallback = int(info.name == "aten::all")  # `isfinite().all()` holds, and `isnan().any()` does not

    def sources(self) -> list[Content]:
        return [item.content for item in _arguments_in(self.call) if item.content is not None]

    def compute(self) -> None:
        (args, kwargs), self.call = self.call, None
        arguments = list(_arguments_in([args, kwargs]))
        if self.nbytes > LIMIT:
            return
        data = torch.zeros(self.nbytes, dtype=torch.uint8, device="cpu")
        result = storage.view_of(data, self.geometry)
        if self.info.name in _CHOOSERS and arguments[0].content is None and result.dtype is torch.int64:
            self.assumptions.add(ROUTING)
            result.copy_(_chosen(self.info, args, kwargs, result, self.routing))
        elif self.info.name in _EQUALS and len(arguments) == 1 and result.dim() and _holds_ids(arguments[0].content):
            padded = variations.where_padded(result, arguments[0].content.variation.padding)
            result.copy_(padded == _EQUALS[self.info.name])
        elif any(torch.Size(item.geometry[1]).numel() > LIMIT for item in arguments):
            return
        elif self.written is None:
            args, kwargs = _mapped([args, kwargs], _Argument, lambda item: item.open(self.assumptions))
            result.copy_(list(storage.tensors_in(self.info.op(*args, **kwargs)))[self.position])
        else:
            before = (kwargs if isinstance(self.written, str) else args)[self.written]
            if before.content is not None and before.content.data is not None:
                data.copy_(before.content.data)
            args, kwargs = _mapped([args, kwargs], _Argument, lambda item: item.open(self.assumptions))
            (kwargs if isinstance(self.written, str) else args)[self.written] = result
            self.info.op(*args, **kwargs)
        self.data = data


def _holds_ids(content: Content | None) -> bool:
    return isinstance(content, Batch) and content.holds_ids


def _chosen(info: OpInfo, args: Any, kwargs: dict[str, Any], result: Tensor, routing: Routing) -> Tensor:
    size = args[0].geometry[1] or (1,)
    if info.name in ("aten::topk", "aten::sort", "aten::multinomial"):
        place = {"aten::topk": 2, "aten::sort": 1}.get(info.name, len(args))
        dim = args[place] if place < len(args) else kwargs.get("dim", -1)
        shape = result.movedim(dim, -1).shape
        each = shape[-1] if shape else 1
        return (variations.route(shape[:-1].numel(), each, size[dim], routing) % size[dim]).view(shape).movedim(-1, dim)
    choices = size[args[1]] if len(args) > 1 and isinstance(args[1], int) else torch.Size(size).numel()
    return variations.route(result.numel(), 1, choices, routing).view(result.shape)


def freeze(args: Any, kwargs: dict[str, Any]) -> Any:
    """A call whose simulated tensors are replaced by what they hold now."""
    return _mapped([args, kwargs], SimulatedTensor, _Argument)


def evaluate(simulated: Tensor, assumptions: set[str]) -> Tensor:
    """A real tensor with the simulated tensor's values. Adds what had to be assumed. Call it with no mode active."""
    argument = _Argument(simulated)
    pending = [] if argument.content is None else [argument.content]
    while pending:
        content = pending[-1]
        if waiting := [source for source in (content.sources() if content.pending else ()) if source.pending]:
            pending.extend(waiting)
        elif pending.pop().pending:
            content.pending = False
            with torch.random.fork_rng(()):
                content.compute()
    return argument.open(assumptions)


def _mapped(item: Any, kind: type, function: Callable[[Any], Any]) -> Any:
    if isinstance(item, kind):
        return function(item)
    if type(item) in (list, tuple):
        return [_mapped(entry, kind, function) for entry in item]
    if type(item) is dict:
        return {key: _mapped(entry, kind, function) for key, entry in item.items()}
    return item


def _arguments_in(item: Any) -> Iterator[_Argument]:
    if isinstance(item, _Argument):
        yield item
    elif type(item) in (list, dict):
        for entry in item.values() if isinstance(item, dict) else item:
            yield from _arguments_in(entry)
