"""The logits while a loss may still come, and the tensors that were put off. See NOTE [The small loss].

A call that is not recognised runs as it would have: each `Pending` argument is computed first, with its usual history,
and the same Python object then is that ordinary tensor.

The logits stay watched for as long as anything reads them later: a program until its backward, a pending tensor until
it is computed. Plain autograd allows a write to them in that time, so each such reader is first given what it needs.

If a result was made from a pending tensor chunk by chunk, that tensor is *passed over*, as in NOTE [Passed over]. When
it is computed after all, its gradient must go through the program too.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import weakref
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeGuard, cast

import torch
from torch import Tensor

from ckpt.compat import compiler, thread_state, torch_autograd, torch_modes, torch_tensors
from ckpt.compat.autograd_graph import nodes_behind
from ckpt.engine.graph import storage
from ckpt.engine.graph.op_info import written_by
from ckpt.engine.small_loss import calls
from ckpt.engine.small_loss.calls import Wide
from ckpt.engine.small_loss.program import WHO, Call, Chunks, Program, Result, changed_in_place
from ckpt.engine.tiling import gradients, metadata
from ckpt.errors import RecomputeError

_WATCH, _PROMISE = "_ckpt_watch", "_ckpt_promise"
_QUERIES = {
    *(getattr(Tensor, name) for name in (*metadata.METHODS, "stride", "is_contiguous")),
    *(getattr(Tensor, name).__get__ for name in metadata.PROPERTIES),
}
# After these, something that is no torch call may write to the tensor.
_EXPOSING = (Tensor.data_ptr, Tensor.numpy, Tensor.__array__, Tensor.__dlpack__)
_WRITING = {f"__{name}__" for name in ("setitem", "set", "iadd", "isub", "imul", "idiv", "itruediv", "ipow", "imod")}
_TAKE_NO_ROOM = ("__get__", "register_hook", "untyped_storage", "detach", "view", "view_as", "argmax")
# These look at the object's class, or run other code, so they are given plain tensors.
_OF_THE_OBJECT = (Tensor.__reduce_ex__, Tensor.__deepcopy__, Tensor.__repr__, Tensor.__format__, Tensor.backward)


def can_watch(logits: object) -> TypeGuard[Tensor]:
    if not calls.is_ordinary(logits) or _is_watched(logits):
        return False
    return logits.ndim > 1 and logits.is_floating_point() and logits.numel() > 0


class Watch:
    """Of one call of the head: its logits, and the ordinary tensors as wide that are made from them."""

    met_compiler = False

    def __init__(
        self, logits: Tensor, chunks: Chunks | None, before_other: Callable[[Hashable], None] | None = None
    ) -> None:
        """`before_other` is told the kind of each call that is not recognised, and may make room for it.

        With no `chunks`, none is recognised.
        """
        self.before_other = before_other
        _WATCHES.add(self)
        compiler.before_compiling(_end_all)
        self.width, self.chunks = logits.shape[-1], chunks
        self.watched: list[weakref.ref[Tensor]] = []
        self.pending: list[weakref.ref[Tensor]] = []
        self.programs: weakref.WeakSet[Program] = weakref.WeakSet()
        self.add(logits)

    def add(self, tensor: Tensor) -> None:
        vars(tensor)[_WATCH] = self
        self.watched.append(weakref.ref(tensor))
        if type(tensor) is Tensor:  # a simulation shows the calls on its own tensors by a mode
            tensor.__class__ = Watched

    def end(self) -> None:
        """No backward is to come. The tensors are of the class Tensor again, but for those that a pending one reads."""
        promises = [_promise_of(tensor) for ref in self.pending if type(tensor := ref()) is Pending]
        with torch_modes.no_torch_function():
            for tensor in [tensor for ref in self.watched if (tensor := ref()) is not None]:
                if not any(promise.reads(tensor.untyped_storage()) for promise in promises):
                    _unwatch(tensor)
        self.watched = [ref for ref in self.watched if _is_watched(ref())]

    def before_write(self, held: torch.UntypedStorage) -> None:
        for ref in self.pending:
            if type(tensor := ref()) is Pending and _promise_of(tensor).reads(held):
                _make_real(tensor)
        for program in self.programs:
            if program.logits is not None and program.logits.untyped_storage() is held:
                program.move_to_copy()


_WATCHES: weakref.WeakSet[Watch] = weakref.WeakSet()


def _end_all(_: object) -> None:
    """The compiler fuses a loss by itself, and must be handed the ordinary tensors that it would have had."""
    for watch in list(_WATCHES):
        watch.met_compiler |= bool(watch.watched)
        with torch_modes.no_subclass_functions():
            for ref in watch.pending:
                if type(tensor := ref()) is Pending:
                    _make_real(tensor)
        watch.end()


class Watched(Tensor):
    """It has its own memory and history, and differs from a plain tensor only in that its calls are seen."""

    only_watches = True  # see `torch_tensors.overrides_functions`

    @classmethod
    @torch_modes.never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return on_call(func, types, args, kwargs or {})


class Pending(Watched):
    """It has no memory yet. TorchScript and C++ do not ask `__torch_function__`, and meet it in the dispatcher."""

    def __reduce_ex__(self, protocol: Any) -> Any:
        self.untyped_storage()  # which computes it, and so changes its class
        return self.__reduce_ex__(protocol)

    @classmethod
    @torch_modes.never_compiled
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        targets = storage.tensors_in(written_by(op, args, kwargs))
        if any(type(target) is Pending for target in targets):
            raise RecomputeError(
                f"{WHO}: TorchScript or an extension wrote to a tensor that was not computed yet. Call "
                "tensor.data_ptr() first, which computes it."
            )
        with torch_modes.no_torch_function():
            args, kwargs = torch_tensors.tree_map_only(Pending, _content_for_operator, (args, kwargs))
            return op(*args, **kwargs)


class _Promise:
    """What a `Pending` tensor is to be: `call(parent)`."""

    content: Tensor | None = None  # once an operator has read it

    def __init__(self, watch: Watch, wide: Wide, parent: Tensor, call: Callable[[Tensor], Tensor]) -> None:
        self.watch, self.wide, self.parent, self.call = watch, wide, parent, call
        self.version = 0 if type(parent) is Pending else torch_tensors.version_of(parent)
        self.number = torch_autograd.nodes_created()
        self.children: list[weakref.ref[Tensor]] = []
        self.own = Result(wide.step)  # a custom Function takes an argument's node with no call that could be seen

    def reads(self, held: torch.UntypedStorage) -> bool:
        return type(self.parent) is not Pending and self.parent.untyped_storage() is held

    def pass_over(self) -> None:
        """Its own node is in use, by a Function or an operator that is running."""
        if self.content is None:
            self.wide.pass_over()
            order = self.wide.program.order
            order.append(order.pop(order.index(self.own)))


def _promise_of(tensor: Any) -> _Promise:
    return vars(tensor)[_PROMISE]  # type: ignore[no-any-return]


def _is_watched(item: object) -> TypeGuard[Tensor]:
    return isinstance(item, Tensor) and _WATCH in vars(item)


def _unwatch(tensor: Any) -> None:
    if type(tensor) is Watched:
        cast(Any, tensor).__class__ = Tensor
    vars(tensor).pop(_WATCH, None)


def takes_part(args: Any, kwargs: Any) -> bool:
    """Whether a call has a watched or a pending argument."""
    if not any(watch.watched or watch.pending for watch in _WATCHES):
        return False
    return any(type(tensor) is Pending or _is_watched(tensor) for tensor in storage.tensors_in([args, kwargs]))


@torch_modes.never_compiled
def on_call(function: Any, types: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if function in _QUERIES:
        with torch_modes.no_torch_function():
            return function(*args, **kwargs)
    has_others = any(map(torch_tensors.overrides_functions, types))
    result = thread_state.guarded(_answer, function, args, kwargs, has_others or function in _OF_THE_OBJECT)
    return function(*args, **kwargs) if result is NotImplemented else result


def _answer(function: Any, args: Any, kwargs: dict[str, Any], stands_back: bool) -> Any:
    """NotImplemented if the call is to be made anew, now that none of its arguments is of our classes."""
    with torch_modes.no_subclass_functions():
        if not stands_back and (result := _recognised(function, args, kwargs)) is not None:
            return result
        tensors = storage.tensors_in([args, kwargs])
        request, asked = gradients.request_in(function, args, kwargs)
        for tensor in tensors:
            is_pending = type(tensor) is Pending
            watch = _promise_of(tensor).watch if is_pending else vars(tensor).get(_WATCH)
            if watch is not None and watch.before_other is not None and (is_pending or _may_take_room(function)):
                watch.before_other((function, is_pending))
            if is_pending:
                if not torch_autograd.outside_function():
                    _promise_of(tensor).pass_over()
                _make_real(tensor)
        if any(type(tensor) is gradients.PassedOver for tensor in asked):
            raise gradients.too_late(WHO, request)
        watched = [tensor for tensor in tensors if _is_watched(tensor)]
        for tensor in watched if stands_back or not watched else _changed_by(function, args, kwargs):
            if _is_watched(tensor):
                vars(tensor)[_WATCH].before_write(tensor.untyped_storage())
        if stands_back:
            for tensor in watched:
                _unwatch(tensor)
            return NotImplemented
        result = function(*args, **kwargs)
        if watched and _is_watched(watched[0]):
            _follow(watched[0], result)
        return result


def _may_take_room(function: Any) -> bool:
    return getattr(function, "__name__", "") not in _TAKE_NO_ROOM


def _changed_by(function: Any, args: Any, kwargs: dict[str, Any]) -> list[Tensor]:
    """A write that this misses, as through a view that C++ has made, moves the version counter, and raises."""
    name = getattr(function, "__name__", "")
    is_in_place = name in _WRITING if name.endswith("__") else name.endswith("_")
    first = args[:1] if is_in_place or kwargs.get("inplace") or function in _EXPOSING else ()
    return storage.tensors_in([first, kwargs.get("out")])


def _follow(source: Tensor, result: Any) -> None:
    """Watch what may become the loss's input, and any alias, through which the logits could be written to."""
    watch: Watch = vars(source)[_WATCH]
    for tensor in result if type(result) in (tuple, list) else (result,):
        if calls.is_ordinary(tensor) and type(tensor) is not gradients.PassedOver and not _is_watched(tensor):
            is_wide = tensor.ndim > 1 and tensor.shape[-1] == watch.width
            if (
                is_wide and tensor.requires_grad == source.requires_grad
            ) or tensor.untyped_storage() is source.untyped_storage():
                watch.add(tensor)


def _recognised(function: Any, args: Any, kwargs: dict[str, Any]) -> Tensor | None:
    """The call's result, if it is one that can be put off or can run in chunks."""
    if not args and function in calls.RULES and "input" in kwargs:
        args, kwargs = (kwargs["input"],), {name: item for name, item in kwargs.items() if name != "input"}
    first, rest = (args[0], args[1:]) if args else (None, ())
    rules = calls.RULES if type(first) is Pending else calls.FIRST_RULES
    if (rule := rules.get(function)) is None or not _may_put_off(first):
        return None
    for tensor in storage.tensors_in([rest, kwargs]):  # such as a teacher's softmax
        if type(tensor) is Pending:
            _make_real(tensor)
    if type(first) is Pending and _promise_of(first).content is None:
        watch, wide = _promise_of(first).watch, _promise_of(first).wide
        if wide.program.logits is None:  # its backward is over
            return None
    elif function in calls.FIRST_RULES and _is_watched(first) and first.is_floating_point() and calls.suits(first):
        watch = vars(first)[_WATCH]
        if first.shape[-1] != watch.width or watch.chunks is None:
            return None
        # A small part, such as the last token's row, is not worth holding all the logits for.
        is_part = 2 * first.nbytes <= first.untyped_storage().nbytes()
        if is_part and not (first.requires_grad and first.numel() >= watch.width * watch.chunks.rows):
            return None
        watch.programs.add((wide := Wide.of(first, watch.chunks)).program)
    else:
        return None
    try:
        _signature_of(rule).bind(wide, *rest, **kwargs)
    except TypeError:  # torch knows more arguments than the rule, or will name the wrong one
        return None
    found = rule(wide, *rest, **kwargs)
    if isinstance(found, Wide):
        return first if found is wide else _put_off(watch, found, first, lambda whole: function(whole, *rest, **kwargs))
    return found


_signature_of = functools.cache(inspect.signature)


def _may_put_off(tensor: Any) -> bool:
    """A checkpoint around the loss must find the same saved tensors when it runs that again."""
    with torch_modes.no_torch_function():
        keeps_history = isinstance(tensor, Tensor) and (torch.is_grad_enabled() or not tensor.requires_grad)
    return keeps_history and not (torch_autograd.outer_saved_hooks() or torch_modes.under_transform())


def _put_off(watch: Watch, wide: Wide, parent: Any, call: Callable[[Tensor], Tensor]) -> Tensor:
    step, program = wide.step, wide.program
    promise = _Promise(watch, wide, parent, Call(call, program.device))
    blank = functools.partial(torch_tensors.make_wrapper, Pending, step.shape, wide.stride, step.dtype, program.device)
    tensor = program.attach(promise.own, wide.tie, blank)
    vars(tensor)[_PROMISE] = promise
    (_promise_of(parent).children if type(parent) is Pending else watch.pending).append(weakref.ref(tensor))
    return tensor


def _content_for_operator(tensor: Tensor) -> Tensor:
    _promise_of(tensor).pass_over()
    return _content(_promise_of(tensor))


def _content(promise: _Promise) -> Tensor:
    if promise.content is None:
        parent = promise.parent
        with torch.no_grad():
            source = _content(_promise_of(parent)) if type(parent) is Pending else _intact_parent(promise).detach()
            promise.content = promise.call(source).detach()
    return promise.content


def _intact_parent(promise: _Promise) -> Tensor:
    if torch_tensors.version_of(promise.parent) != promise.version:
        raise changed_in_place("the logits were")
    return promise.parent


def _make_real(tensor: Tensor) -> None:
    """With all that it is made from, and all that is made from those, as any of them may be written to next."""
    while type(parent := _promise_of(tensor).parent) is Pending:
        tensor = parent
    with torch.inference_mode(False), torch.enable_grad(), _without_saved_hooks():
        _fulfil(tensor)


def _fulfil(tensor: Tensor) -> None:
    promise = _promise_of(tensor)
    wide, children = promise.wide, [child for ref in promise.children if type(child := ref()) is Pending]
    if is_passed_over := wide.step.is_passed_over and wide.program.logits is not None:
        # Its later uses must join the earlier ones, as in NOTE [One node for all uses].
        real = wide.program.attach(result := Result(wide.step), wide.tie, _content(promise).detach)
        if wide.step.call is None:  # autograd does not know that it shares its memory with another
            result.unwritten = storage.hollow(real.detach())
    else:
        since, real = torch_autograd.nodes_created(), promise.call(_intact_parent(promise))
        for node in nodes_behind([real], since):  # so that gradients are added up in the same order
            if node.next_functions:
                torch_autograd.set_number_of(node, promise.number)
        promise.content = real.detach()  # for TorchScript that has saved the stand-in
    torch_tensors.swap_tensors(tensor, real)
    vars(real)[_PROMISE] = vars(tensor).pop(_PROMISE)
    if is_passed_over and tensor.requires_grad:
        gradients.mark_passed_over(tensor, WHO)
    for child in children:
        _promise_of(child).version = torch_tensors.version_of(tensor)
        _fulfil(child)


@contextlib.contextmanager
def _without_saved_hooks() -> Iterator[None]:
    """There were none when the call was made."""
    taken = []
    try:
        while hooks := torch_autograd.outer_saved_hooks():
            taken.append(hooks)
            torch_autograd.pop_saved_hooks()
        yield
    finally:
        for hooks in reversed(taken):
            torch_autograd.push_saved_hooks(*hooks)
