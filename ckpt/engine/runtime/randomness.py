"""Drawing the same random numbers twice, and leaving the generator as if they were drawn once (rule 5)."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import Any

import torch

from ckpt.engine.graph.op_info import OpInfo, argument
from ckpt.errors import RecomputeError

Call = Callable[[Any, dict[str, Any]], Any]

# Some operators can only draw from the default generator, which all threads share.
_SHARED_GENERATOR = threading.RLock()
_ATTEMPTS = 5


def default_generator(device: torch.device) -> torch.Generator | None:
    if device.type in ("cpu", "meta"):
        return torch.default_generator
    module = torch.get_device_module(device)
    if not hasattr(module, "default_generators"):
        return None
    module.init()
    return module.default_generators[module.current_device() if device.index is None else device.index]  # type: ignore[no-any-return]


def is_capturing() -> bool:
    """While a CUDA graph is captured, generators cannot be copied and the device cannot be read."""
    return torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing()


def generator_of(info: OpInfo, args: Any, kwargs: dict[str, Any]) -> torch.Generator | None:
    """The generator that this call draws from, if it can be copied."""
    if is_capturing():
        return None
    if info.generator is not None and (given := argument(info.generator, args, kwargs)) is not None:
        return given  # type: ignore[no-any-return]
    tensors = (item.device for item in (*args, *kwargs.values()) if isinstance(item, torch.Tensor))
    return default_generator(kwargs.get("device") or next(tensors, torch.device("cpu")))


class Draw:
    """One operator's use of a generator. The copies are generators, so they take no tensor memory."""

    __slots__ = ("after", "before", "generator", "info")

    def __init__(self, info: OpInfo, generator: torch.Generator) -> None:
        self.info = info
        self.generator = generator
        self.before = self.after = generator

    def first(self, call: Call, args: Any, kwargs: dict[str, Any]) -> Any:
        if self.info.generator is None:
            return self.around(lambda: call(args, kwargs))
        with _SHARED_GENERATOR:
            # Drawing from a copy leaves no gap in which another thread could move the generator.
            self.before = self.generator.clone_state()
            self.after = self.before.clone_state()
            result = call(*self._using(self.after, args, kwargs))
            self.generator.set_state(self.after.get_state())
        return result

    def around(self, call: Callable[[], Any]) -> Any:
        """Note the generator on both sides of a call in which the operator draws from it."""
        with _SHARED_GENERATOR:
            self.before = self.generator.clone_state()
            result = call()
            self.after = self.generator.clone_state()
        return result

    def again(self, call: Call, args: Any, kwargs: dict[str, Any], layer: str) -> Any:
        if self.info.generator is not None:
            return call(*self._using(self.before.clone_state(), args, kwargs))
        start, end = self.before.get_state(), self.after.get_state()
        if torch.equal(start, end):  # attention with no dropout
            return call(args, kwargs)
        with _SHARED_GENERATOR:
            now = self.generator.get_state()
            try:
                for _ in range(_ATTEMPTS):
                    self.generator.set_state(start)
                    result = call(args, kwargs)
                    if torch.equal(self.generator.get_state(), end):
                        return result
            finally:
                self.generator.set_state(now)
        raise RecomputeError(
            f"{layer}: {self.info.name} cannot draw the same random numbers again, because another thread used the "
            "default generator at the same moment. Give that thread a torch.Generator of its own."
        )

    def _using(self, generator: torch.Generator, args: Any, kwargs: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        place = self.info.generator
        if isinstance(place, int) and place < len(args):
            return (*args[:place], generator, *args[place + 1 :]), kwargs
        return args, {**kwargs, "generator": generator}
