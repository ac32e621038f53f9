"""Logits that are not computed yet, so that they can be computed a chunk of tokens at a time.

NOTE [The head runs once]
Calling the head on each chunk would run its hooks eight times, draw other dropout masks, and let a batch norm see only
a chunk. So the head runs once, on all tokens, and only its matmuls are put off, with the arithmetic that follows them.
For a linear with a LoRA adapter, this is left as a formula:

    linear(hidden, W) + linear(narrow, B) * scaling        # narrow = linear(dropout(hidden), A) has been computed

A formula holds the tensors themselves, so nothing that happens to the modules afterwards can change it. Any use of
deferred logits that does not treat each token alone computes all of them, which is exact and saves nothing.
"""

from __future__ import annotations

import contextlib
import math
import threading
from collections.abc import Callable, Iterator
from typing import Any, TypeGuard

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.overrides import TorchFunctionMode

from ckpt.compat import torch_modes, torch_tensors
from ckpt.compat.backends import autocast_dtype
from ckpt.engine.capture.routes import GET_DATA, name_of
from ckpt.engine.graph.storage import tensors_in
from ckpt.engine.tiling import gradients, metadata
from ckpt.errors import RecomputeError

_ARITHMETIC = ("add", "sub", "mul", "div", "tanh", "clamp")
_IN_PLACE = (
    *(getattr(Tensor, f"{name}_") for name in _ARITHMETIC),
    *(getattr(Tensor, f"__i{name}__") for name in ("add", "sub", "mul", "truediv", "div")),
)
_ELEMENTWISE = (
    *_IN_PLACE,
    *(getattr(torch, name) for name in _ARITHMETIC),
    *(getattr(Tensor, name) for name in _ARITHMETIC),
    *(getattr(Tensor, f"__{name}__") for name in ("add", "radd", "sub", "mul", "rmul", "truediv")),
    *(Tensor.to, Tensor.float, Tensor.contiguous, Tensor.clone),
)
_MATMULS = (torch.matmul, Tensor.matmul, Tensor.__matmul__)
_METHODS = tuple(getattr(Tensor, name) for name in metadata.METHODS)
_GETTERS = {getattr(Tensor, name).__get__: name for name in metadata.PROPERTIES}


class _Last(threading.local):
    needed_by = ""  # the call that last had logits computed whole in this thread, for a warning


LAST = _Last()


class Rows:
    """An operand with a row for each token. A chunk takes its own rows of it, and all of any other operand."""

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor


class Formula:
    """A call that was put off. Its operands are formulas, `Rows`, weights and numbers."""

    def __init__(self, function: Callable[..., Tensor], operands: list[Any], options: dict[str, Any]) -> None:
        self.function, self.operands, self.options = function, operands, options
        tensors = [item.tensor if isinstance(item, Rows) else item for item in operands]
        self.tensors = [item for item in tensors if isinstance(item, Tensor)]
        self.states = [_state_of(tensor) for tensor in self.tensors]
        self.device_type = self.tensors[0].device.type if self.tensors else "cpu"
        self.autocast = autocast_dtype(self.device_type)

    def compute(self, rows_of: Callable[[Rows], Tensor]) -> Tensor:
        operands = [
            item.compute(rows_of) if isinstance(item, Formula) else rows_of(item) if isinstance(item, Rows) else item
            for item in self.operands
        ]
        if autocast_dtype(self.device_type) == self.autocast:
            return self.function(*operands, **self.options)
        with torch.autocast(self.device_type, self.autocast, enabled=self.autocast is not None):
            return self.function(*operands, **self.options)

    def reads(self, tensor: Tensor) -> bool:
        if any(state[1] is _state_of(tensor)[1] for state in self.states):
            return True
        return any(item.reads(tensor) for item in self.operands if isinstance(item, Formula))

    def weights(self) -> list[Tensor]:
        found = [item for item in self.operands if isinstance(item, Tensor)]
        return found + [weight for item in self.operands if isinstance(item, Formula) for weight in item.weights()]

    def rows(self) -> list[Rows]:
        found = []
        for item in self.operands:
            found += item.rows() if isinstance(item, Formula) else [item] if isinstance(item, Rows) else []
        return found

    def require_unchanged(self) -> None:
        for tensor, state in zip(self.tensors, self.states, strict=True):
            if _state_of(tensor) != state:
                raise RecomputeError(
                    f"The chunked loss: a tensor of shape {list(tensor.shape)} that the head read was changed or freed "
                    "before its logits were computed. Make the change after the loss, and have a hook that keeps the "
                    "logits keep logits.detach(). Or compute the loss whole: for a model, call ckpt.remove."
                )
        for item in self.operands:
            if isinstance(item, Formula):
                item.require_unchanged()


class DeferredLogits(Tensor):
    """Stands for a formula's result. It is a tensor, since hooks and adapters ask, but it has no content of its own."""

    formula: Formula
    blank: Tensor  # with the result's shape, dtype and device
    with_gradients: bool
    is_passed_over: bool  # see NOTE [Passed over]
    computed: Tensor | None  # once this is set, it is the truth: something may have written to it

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if torch.compiler.is_compiling() and not torch.compiler.is_dynamo_compiling():
            with torch_modes.no_torch_function():  # after a graph break, Dynamo looks at the stand-in itself
                return func(*args, **kwargs)
        request, asked = gradients.request_in(func, args, kwargs)
        for tensor in asked:
            if isinstance(tensor, DeferredLogits) and tensor.is_passed_over:
                raise gradients.too_late("The chunked loss", request)
        if func in _METHODS:
            return func(args[0].blank, *args[1:], **kwargs)
        if func in _GETTERS and args[0].computed is None:
            name = _GETTERS[func]
            return args[0].with_gradients if name == "requires_grad" else getattr(args[0].blank, name)
        if func in _ELEMENTWISE and (result := _elementwise(func, args, kwargs)) is not None:
            return result
        if not torch.compiler.is_compiling() and any(map(is_deferred, tensors_in([args, kwargs]))):
            LAST.needed_by = f"calls {name_of(func)} on the logits"
        result = func(*computed(args), **{key: computed(item) for key, item in kwargs.items()})
        is_guarded = args and isinstance(args[0], DeferredLogits) and args[0].is_passed_over
        return args[0] if is_guarded and result is args[0].computed else result

    def whole(self) -> Tensor:
        if self.computed is None:
            self.formula.require_unchanged()
            with torch.set_grad_enabled(self.with_gradients):  # a hook may be looking under no_grad
                self.computed = self.formula.compute(lambda rows: rows.tensor)
        return self.computed


class _WithoutGradients(DeferredLogits):
    """TorchScript and extensions do not ask a subclass first. With gradients, `_refuse_gradient` tells of that."""

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return func(*computed(args), **{key: computed(item) for key, item in (kwargs or {}).items()})


class LogitsFirst(TorchFunctionMode):
    """torch asks modes before subclasses, and one further out, as in an estimate, would take a stand-in at its word."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if DeferredLogits in types or _WithoutGradients in types:
            return DeferredLogits.__torch_function__(func, types, args, kwargs)
        return func(*args, **(kwargs or {}))


class DeferringMatmuls(LogitsFirst):
    """Puts off each product with a weight matrix, but not those inside a custom Function, where gradients are off."""

    def __init__(self) -> None:
        super().__init__()
        self.with_gradients = torch.is_grad_enabled()
        self.made: list[DeferredLogits] = []
        if not torch.compiler.is_compiling():
            LAST.needed_by = ""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if not torch.compiler.is_compiling() and func == GET_DATA and not isinstance(args[0], DeferredLogits):
            for logits in filter(is_deferred, self.made):  # a write may follow that moves no version counter
                if logits.formula.reads(args[0]):
                    LAST.needed_by = "takes the .data of a tensor that the logits are made from"
                    logits.whole()
        if (func is F.linear or func in _MATMULS) and torch.is_grad_enabled() == self.with_gradients:
            names = ("input", "weight", "bias") if func is F.linear else ("input", "other")
            given = dict(zip(names, args, strict=False)) | kwargs
            operands = computed([given.get(name) for name in names if name in given or name != "bias"])
            if any(name not in names for name in given) or any(item is None for item in operands[:2]):
                return func(*computed(args), **kwargs)
            if operands[0].dim() < 2 or operands[1].dim() != 2:
                return func(*operands)
            result = deferred(func, operands[1].shape[0 if func is F.linear else 1], *operands)
        else:
            result = super().__torch_function__(func, types, args, kwargs)
        if not torch.compiler.is_compiling() and is_deferred(result):
            self.made.append(result)
        return result


def deferred(function: Callable[..., Tensor], width: int, hidden: Tensor, *weights: Any) -> DeferredLogits:
    """Stands for `function(hidden, *weights)`, a projection of each token to `width` numbers."""
    hidden = computed(hidden)
    lowered = None if hidden.dtype is torch.float64 else autocast_dtype(hidden.device.type)
    formula = Formula(function, [Rows(hidden), *map(_as_it_is_now, weights)], {})
    return _stand_in(formula, (*hidden.shape[:-1], width), lowered or hidden.dtype, hidden.device)


def is_deferred(item: Any) -> TypeGuard[DeferredLogits]:
    return isinstance(item, DeferredLogits) and item.computed is None


def computed(item: Any) -> Any:
    if type(item) in (list, tuple):
        return type(item)([computed(entry) for entry in item])
    return item.whole() if isinstance(item, DeferredLogits) else item


def _elementwise(function: Any, args: Any, options: dict[str, Any]) -> DeferredLogits | None:
    """The same call put off, or None if a chunk could not do it alone."""
    first = next((item for item in args if is_deferred(item)), None)
    in_place = function in _IN_PLACE
    if first is None or first.with_gradients != torch.is_grad_enabled() or (in_place and args[0] is not first):
        return None
    if any(isinstance(item, Tensor) for item in options.values()):
        return None
    shape = first.blank.shape
    operands, samples = [], []
    for item in args:
        operand = sample = item = item if is_deferred(item) else computed(item)
        if isinstance(item, Tensor):
            sample = item.blank if isinstance(item, DeferredLogits) else item
            if sample.shape == shape:
                operand = item.formula if isinstance(item, DeferredLogits) else Rows(item)
            elif isinstance(item, DeferredLogits) or tuple(item.shape) not in ((), (1,), shape[-1:], (1, shape[-1])):
                return None
            else:
                operand = _as_it_is_now(item)
            sample = torch.empty((0,) if sample.dim() else (), dtype=sample.dtype, device=sample.device)
        operands.append(operand)
        samples.append(sample)
    result = function(*samples, **options)  # on empty tensors, for its dtype and device
    if in_place:
        first.formula = Formula(function, operands, options)
    elif result is samples[0]:  # a cast had nothing to do
        return first
    for item in args:
        if is_deferred(item):
            item.is_passed_over = not (in_place and item is first)
    return first if in_place else _stand_in(Formula(function, operands, options), shape, result.dtype, result.device)


def _as_it_is_now(item: Any) -> Any:
    """A bias or a scale is copied. Plain autograd may not save it, and then allows any later write to it."""
    return item.clone() if isinstance(item, Tensor) and item.dim() < 2 else item


def _stand_in(formula: Formula, shape: Any, dtype: torch.dtype, device: torch.device) -> DeferredLogits:
    if torch.compiler.is_compiling():
        blank = torch.full((), math.nan, dtype=dtype, device=device).expand(shape)
        logits = blank.as_subclass(DeferredLogits)
    else:
        with _unseen():
            blank = torch.full((), math.nan if dtype.is_floating_point else 0, dtype=dtype, device=device).expand(shape)
            leaf = blank.detach().requires_grad_(dtype.is_floating_point)
            if leaf.requires_grad:
                leaf.register_hook(_refuse_gradient)
            logits = leaf.as_subclass(DeferredLogits if torch.is_grad_enabled() else _WithoutGradients)
    logits.formula, logits.blank, logits.computed = formula, blank, None
    logits.with_gradients, logits.is_passed_over = torch.is_grad_enabled(), False
    return logits


@contextlib.contextmanager
def _unseen() -> Iterator[None]:
    """A stand-in is no part of the step, so no mode that counts operators or memory should meet it."""
    with torch_modes.no_torch_function(), torch_modes.no_dispatch():
        yield


def _refuse_gradient(gradient: Tensor) -> None:
    """`Function.apply` does not ask a tensor subclass first, so it takes the stand-in for the logits themselves."""
    raise RecomputeError(
        "The chunked loss: a custom autograd.Function or TorchScript was applied to the result of a matmul in the "
        "head, which was not computed yet, so its gradient would be lost. Pass it result[...], which computes it whole."
    )


def _state_of(tensor: Tensor) -> Any:
    """What shows a write, a new `.data` or a freed storage. The compiler keeps reads and writes in order by itself."""
    if torch.compiler.is_compiling():
        return None
    held = torch_tensors.inner_tensors(tensor)[0].untyped_storage()
    return torch_tensors.version_of(tensor), held, held.nbytes()
