"""The state around a call that is in neither the layer nor its arguments: generators, autocast, FP8 and backends."""

from __future__ import annotations

import contextlib
import functools
import random
import sys
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import torch

from ckpt import _torch
from ckpt.engine.randomness import default_generator
from ckpt.engine.settings import Settings
from ckpt.kernels import megatron, transformer_engine


class Generators:
    """The states of torch's, Python's and NumPy's generators, and of Megatron's and Transformer Engine's trackers."""

    def __init__(self, devices: Iterable[torch.device], others: Iterable[torch.Generator] = ()) -> None:
        self.copies: dict[int, tuple[torch.Generator, torch.Generator]] = {}
        for generator in (torch.default_generator, *map(default_generator, devices), *others):
            if generator is not None:
                self.include(generator, generator.clone_state())
        sources: list[tuple[Callable[[], Any], Callable[[Any], None]]] = [(random.getstate, random.setstate)]
        if numpy := sys.modules.get("numpy.random"):
            sources.append((numpy.get_state, numpy.set_state))
        for table in (megatron.tracker_states, transformer_engine.tracker_states):
            if table():
                sources.append((functools.partial(_read_tracker, table), functools.partial(_write_tracker, table)))
        self.states = [(get, put, get()) for get, put in sources]

    def include(self, generator: torch.Generator, state: torch.Generator) -> None:
        self.copies.setdefault(_torch.identity_of(generator), (generator, state))

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            for generator, state in self.copies.values():
                undo.callback(generator.set_state, generator.get_state())
                generator.set_state(state.get_state())
            for get, put, then in self.states:
                undo.callback(put, get())
                put(then)
            yield


def _read_tracker(table: Callable[[], dict[str, Any]]) -> dict[str, Any]:
    """An entry is a tensor, which a draw replaces, or for CUDA graphs a generator, which a draw advances."""
    return {
        name: entry.clone_state() if isinstance(entry, torch.Generator) else entry for name, entry in table().items()
    }


def _write_tracker(table: Callable[[], dict[str, Any]], states: dict[str, Any]) -> None:
    entries = table()
    for name, state in states.items():
        if isinstance(state, torch.Generator) and name in entries:
            entries[name].set_state(state.get_state())
        else:
            entries[name] = state


class Ambient:
    def __init__(
        self, devices: set[torch.device], generators: Iterable[torch.Generator], fp8: transformer_engine.Fp8State
    ) -> None:
        self.fp8 = fp8
        self.generators = Generators(devices, generators)
        kinds = (
            kind for kind in {"cpu", *(device.type for device in devices)} if torch.amp.is_autocast_available(kind)
        )
        self.autocast = [(kind, torch.is_autocast_enabled(kind), torch.get_autocast_dtype(kind)) for kind in kinds]
        self.attention = Settings(_torch.ATTENTION_SETTINGS)
        self.function_modes = _torch.function_modes()

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            stack.enter_context(self.generators.restored())
            stack.enter_context(self.fp8.restored())
            stack.enter_context(self.attention.restored())
            for kind, enabled, dtype in self.autocast:
                if enabled or torch.is_autocast_enabled(kind):
                    # With the cache on, casts made here would outlive the rerun in an enclosing autocast block.
                    stack.enter_context(torch.autocast(kind, dtype, enabled, cache_enabled=False))
            for mode in self.function_modes:
                _torch.push_function_mode(mode)
                stack.callback(_torch.pop_function_mode)
            yield
