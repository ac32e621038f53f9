"""The state of every generator that a layer's Python might draw from, at one moment."""

from __future__ import annotations

import contextlib
import functools
import random
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch

from ckpt.compat import torch_modes, torch_tensors
from ckpt.engine.graph.storage import SMALL_BUFFER
from ckpt.engine.runtime.randomness import Draw, default_generator
from ckpt.integrations import rng_trackers
from ckpt.undo import Undo

_Source = tuple[Callable[[], Any], Callable[[Any], None]]  # how to read a state, and how to set it


class Generators:
    """The states of the global generators and trackers, and of the generators and small arrays that are `held`."""

    def __init__(self, devices: Iterable[torch.device], held: Iterable[Any] = ()) -> None:
        self.copies: dict[int, tuple[torch.Generator, torch.Generator]] = {}
        sources: list[_Source] = [(random.getstate, random.setstate), (np.random.get_state, _set_numpy_state)]
        for item in (torch.default_generator, *map(default_generator, devices), *held):
            if isinstance(item, torch.Generator):
                self.include(item, item.clone_state())
            elif source := _source_of(item):
                sources.append(source)
        for table in rng_trackers.tables():
            sources.append((functools.partial(_read_tracker, table), functools.partial(_write_tracker, table)))
        self.states = [(get, put, get()) for get, put in sources]

    def include(self, generator: torch.Generator, state: torch.Generator) -> None:
        self.copies.setdefault(torch_tensors.identity_of(generator), (generator, state))

    def were_reset_before(self, draws: Iterable[Draw]) -> bool:
        """Whether some draw did not start where the last one ended, as under a tracker or after `manual_seed`."""
        reached = {identity: state for identity, (_, state) in self.copies.items()}
        for draw in draws:
            identity = torch_tensors.identity_of(draw.generator)
            if not _same(reached.get(identity, draw.before), draw.before):
                return True
            reached[identity] = draw.after
        return False

    def have_moved(self) -> bool:
        now = [*(generator for generator, _ in self.copies.values()), *(get() for get, _, _ in self.states)]
        return not _same(now, [*(state for _, state in self.copies.values()), *(then for _, _, then in self.states)])

    @contextlib.contextmanager
    def restored(self) -> Iterator[None]:
        with Undo() as undo:
            for generator, state in self.copies.values():
                undo.callback(generator.set_state, generator.get_state())
                generator.set_state(state.get_state())
            for get, put, then in self.states:
                undo.callback(put, get())
                put(then)
            yield


def _set_numpy_state(state: Any) -> None:
    """NumPy reads the key one number at a time, which is five times quicker from a list."""
    np.random.set_state((state[0], state[1].tolist(), *state[2:]) if isinstance(state, tuple) else state)


def _same(one: Any, other: Any) -> bool:
    if isinstance(one, torch.Generator):
        return _same(one.get_state(), other.get_state())
    if isinstance(one, torch.Tensor):
        return torch_modes.same_state(one, other)
    if isinstance(one, dict):
        return one.keys() == other.keys() and all(_same(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple):
        return len(one) == len(other) and all(map(_same, one, other))
    return one.tobytes() == other.tobytes() if isinstance(one, np.ndarray) else bool(one == other)


def _source_of(item: Any) -> _Source | None:
    if isinstance(item, random.Random) and not isinstance(item, random.SystemRandom):
        return item.getstate, item.setstate
    if isinstance(item, np.random.RandomState):
        return functools.partial(item.get_state, legacy=False), item.set_state
    if isinstance(item, np.random.Generator):
        return functools.partial(getattr, item.bit_generator, "state"), functools.partial(
            setattr, item.bit_generator, "state"
        )
    # Dynamo moves an array that it writes to onto a tensor of its own.
    owned = isinstance(item, np.ndarray) and (item.flags.owndata or isinstance(item.base, torch.Tensor))
    if owned and item.flags.writeable and item.nbytes <= SMALL_BUFFER:
        return item.copy, functools.partial(np.copyto, item)
    return None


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
