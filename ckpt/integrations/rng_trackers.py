"""Generator trackers, which swap the device's generator state around a dropout. Packages are looked up, never imported.

DeepSpeed and others have copied Megatron's with its names, so any package's is found by those.
"""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ckpt.integrations import transformer_engine

_GLOBAL = "_CUDA_RNG_STATE_TRACKER"

Table = Callable[[], dict[str, Any]]  # gives a tracker's live states by name


def tables() -> list[Table]:
    """Of the trackers that hold a state."""
    modules = _modules_with_tracker(len(sys.modules), id(next(reversed(sys.modules.values()))))
    found: list[Table] = [functools.partial(_states_in, module) for module in modules]
    return [table for table in [*found, transformer_engine.tracker_states] if table()]


def _states_in(module: ModuleType) -> dict[str, Any]:
    return getattr(vars(module).get(_GLOBAL), "states_", {})


@functools.lru_cache(maxsize=1)
def _modules_with_tracker(count: int, newest: int) -> list[ModuleType]:
    """The search takes a millisecond, so it is made again only when the modules' count or the newest one changes."""
    return [module for module in list(sys.modules.values()) if type(module) is ModuleType and _GLOBAL in vars(module)]
