"""The custom autograd Functions that may run in tiles: those of packages that we know, and those that are declared.

Nothing can show that arbitrary code treats each token alone. It may count its calls, or mix tokens only in its backward
or after a warm-up. So any other Function runs whole.

No mode hears of a Function before its forward has begun, and then it cannot be called off. So these get an `apply` that
asks the tiler first: a declared one for good, and a package's only while a tiled layer runs.
"""

from __future__ import annotations

import functools
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar, overload

import torch

from ckpt.compat import torch_modes
from ckpt.integrations.functions import TOKEN_WISE
from ckpt.undo import Undo

_Function = TypeVar("_Function", bound=type)
WHOLE: Any = object()  # in place of a result: the call cannot be put off
_LOCK = threading.RLock()
_USERS: dict[type, set[Undo]] = {}  # for each package's Function, the calls of layers that have it routed


@overload
def token_wise(function: _Function, /, *, inputs: int = 1) -> _Function: ...
@overload
def token_wise(*, inputs: int) -> Callable[[_Function], _Function]: ...
def token_wise(function: Any = None, /, *, inputs: int = 1) -> Any:
    """Declare that a `torch.autograd.Function` treats each token alone, so that `+tile` may run it in tiles.

    Its first `inputs` arguments, and its results, have one row for each token, in their last dimension. A row of a
    result, or of an input's gradient, must depend on no other row. A weight's gradient must be a sum over the rows.
    It must draw no random numbers, change none of its arguments, and keep no state from call to call.
    """
    if type(inputs) is not int or inputs < 1:
        raise ValueError(f"inputs= is how many of the first arguments have tokens: 1 or more, not {inputs!r}.")
    if function is None:
        return functools.partial(token_wise, inputs=inputs)
    if not (isinstance(function, type) and issubclass(function, torch.autograd.Function)):
        raise TypeError(f"token_wise takes the class of a torch.autograd.Function, not {function!r}.")
    _USERS.setdefault(function, set()).add(Undo())  # one that never ends
    _route(function, inputs)
    return function


def route_known(undo: Undo) -> None:
    """Until `undo` ends."""
    for (module, name), inputs in TOKEN_WISE.items():
        function = getattr(sys.modules.get(module), name, None)
        # With an `apply` of its own that is not ours, another library has wrapped it.
        if function is not None and (function in _USERS or "apply" not in vars(function)):
            undo.callback(_release, function, undo)
            with Undo() as locked:
                locked.hold(_LOCK)
                _USERS.setdefault(function, set()).add(undo)
                if "apply" not in vars(function):
                    _route(function, inputs)


def _release(function: Any, user: Undo) -> None:
    with Undo() as locked:
        locked.hold(_LOCK)
        if function in _USERS and _USERS[function] <= {user}:
            if "apply" in vars(function):
                del function.apply
            del _USERS[function]
        _USERS.get(function, set()).discard(user)


def _route(function: Any, inputs: int) -> None:
    own = vars(function).get("apply")

    def usual(kind: type) -> Any:
        return super(function, kind).apply if own is None else own.__get__(None, kind)

    def apply(kind: type, /, *args: Any, **kwargs: Any) -> Any:
        if kind is function and not torch.compiler.is_compiling() and torch_modes.count_function_modes():  # noqa: SIM102
            if (defer := getattr(torch_modes.function_modes()[-1], "defer_function", None)) is not None:  # noqa: SIM102
                if (result := defer(function, inputs, args, kwargs)) is not WHOLE:
                    return result
        return usual(kind)(*args, **kwargs)

    function.apply = classmethod(apply)
