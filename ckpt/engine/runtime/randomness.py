"""Drawing the same random numbers twice, and leaving the generator as if they were drawn once."""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable, Iterable
from typing import Any

import torch

from ckpt.compat import backends, torch_modes
from ckpt.engine.graph.op_info import Place
from ckpt.errors import RecomputeError
from ckpt.undo import Undo

# Most calls can only draw from the default generator, which all threads share.
_SHARED_GENERATOR = threading.RLock()
_ATTEMPTS = 5


def default_generator(device: torch.device) -> torch.Generator | None:
    if device.type in ("cpu", "meta"):
        return torch.default_generator
    if device.type == "cuda" and device.index is not None and torch.cuda.is_initialized():
        return torch.cuda.default_generators[device.index]
    if device.type == "mps":
        return backends.mps_generator()
    module = torch.get_device_module(device)
    if not hasattr(module, "default_generators"):
        return None
    module.init()
    return module.default_generators[module.current_device() if device.index is None else device.index]  # type: ignore[no-any-return]


def is_capturing() -> bool:
    """While a CUDA graph is captured, generators cannot be cloned and the device cannot be read."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def generator_of(arguments: Iterable[Any], device: torch.device) -> torch.Generator | None:
    """The generator that a call with these arguments draws from."""
    return next((item for item in arguments if type(item) is torch.Generator), None) or default_generator(device)


class _Position:
    """What can be had of a generator while a CUDA graph is captured."""

    def __init__(self, generator: torch.Generator) -> None:
        self.state = generator.get_state()

    def get_state(self) -> torch.Tensor:
        return self.state


def _set_seed_and_offset(generator: torch.Generator, state: tuple[int, int]) -> None:
    if generator.initial_seed() != state[0]:
        generator.manual_seed(state[0])
    generator.set_offset(state[1])


# How to read, set and compare a generator's state. That of CUDA's is two numbers, which are quicker than a tensor.
_BY_STATE: Any = operator.methodcaller("get_state"), torch.Generator.set_state, torch_modes.same_state
_BY_OFFSET: Any = (
    lambda each: (each.initial_seed(), each.get_offset()),
    _set_seed_and_offset,
    operator.eq,
)


class Draw:
    """One call's use of a generator. The copies are generators, so they take no tensor memory.

    `place` is where an operator takes a generator. It then draws from a copy, which no other thread can move.
    """

    __slots__ = ("after", "before", "copy", "generator", "place")

    def __init__(self, generator: torch.Generator, place: Place | None = None) -> None:
        self.generator = generator
        self.copy: Callable[[torch.Generator], Any]
        self.place: Place | None
        self.copy, self.place = (_Position, None) if is_capturing() else (torch.Generator.clone_state, place)
        self.before = self.after = generator

    def start(self) -> None:
        self.before = self.copy(self.generator)

    def end(self) -> None:
        self.after = self.copy(self.generator)

    def is_in_graph(self) -> bool:
        """Whether it drew during a capture. That cannot be repeated: each graph starts from an offset of its own on
        every replay, and the backward may be captured in another graph.
        """
        return self.copy is _Position and not torch_modes.same_state(self.before.get_state(), self.after.get_state())

    def first(self, function: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> Any:
        with Undo() as undo:
            undo.hold(_SHARED_GENERATOR)
            self.start()
            if self.place is None:
                result = function(*args, **kwargs)
                self.end()
            else:
                self.after = self.before.clone_state()
                result = self._using(self.after, function, args, kwargs)
                self.generator.set_state(self.after.get_state())
        return result

    def again(self, function: Callable[..., Any], args: Any, kwargs: Any, site: str) -> Any:
        with torch_modes.outside_vmap():
            if self.place is not None:
                return self._using(self.before.clone_state(), function, args, kwargs)
            with Undo() as undo:
                undo.hold(_SHARED_GENERATOR)
                by_offset = self.copy is not _Position and self.generator.device.type == "cuda" and not is_capturing()
                read, write, same = _BY_OFFSET if by_offset else _BY_STATE
                start, end = read(self.before), read(self.after)
                if same(start, end):
                    return function(*args, **kwargs)
                undo.callback(write, self.generator, read(self.generator))
                for _ in range(_ATTEMPTS):
                    write(self.generator, start)
                    result = function(*args, **kwargs)
                    # If it has not moved, it was another thread that drew during the forward.
                    if same(reached := read(self.generator), end) or same(reached, start):
                        return result
        raise RecomputeError(
            f"{site} cannot draw the same random numbers again, because another thread used the default generator "
            "at the same moment. Give that thread a torch.Generator of its own."
        )

    def _using(self, generator: torch.Generator, function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
        if isinstance(self.place, int) and self.place < len(args):
            return function(*args[: self.place], generator, *args[self.place + 1 :], **kwargs)
        return function(*args, **{**kwargs, "generator": generator})
