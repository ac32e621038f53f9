"""Running code of ours in every Python process that a command starts, with no edit to the command.

`variables_to_load(file)` puts startup/sitecustomize.py on PYTHONPATH. Python runs that as it starts, and it calls
`start(this module)` of each such file. Those files, and this one, are loaded by path and import the standard library
alone, since the command's Python may have no ckpt, and most processes never need it.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from types import ModuleType

TYPE_CHECKING = False  # importing `typing` would add to the start of every process
if TYPE_CHECKING:
    from collections.abc import Callable
    from importlib.machinery import ModuleSpec
    from typing import Any

FILES = "CKPT_STARTUP_FILES"


def variables_to_load(file: str) -> dict[str, str]:
    folder = os.path.join(os.path.dirname(__file__), "startup")
    return {"PYTHONPATH": put_first(folder, "PYTHONPATH"), FILES: put_first(file, FILES)}


def put_first(entry: str, variable: str) -> str:
    """The list of paths in an environment variable, with `entry` at its head."""
    others = os.environ[variable].split(os.pathsep) if os.environ.get(variable) else []
    return os.pathsep.join([entry, *(other for other in others if other != entry)])


def after_import(is_wanted: Callable[[str], bool], then: Callable[[ModuleType], None]) -> None:
    """Calls `then` with each module whose name is wanted, as soon as its code has run."""
    sys.meta_path.insert(0, _Finder(is_wanted, then))


class _Finder:
    def __init__(self, is_wanted: Callable[[str], bool], then: Callable[[ModuleType], None]) -> None:
        self.is_wanted, self.then = is_wanted, then

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if not self.is_wanted(name):
            return None
        finders = (finder for finder in sys.meta_path[sys.meta_path.index(self) + 1 :] if hasattr(finder, "find_spec"))
        spec = next(filter(None, (finder.find_spec(name, path, target) for finder in finders)), None)
        if spec is not None and spec.loader is not None:
            spec.loader = _Loader(spec.loader, self.then)  # type: ignore[assignment]
        return spec


class _Loader:
    """Loads a module as its own loader would, and then calls `then`."""

    def __init__(self, loader: Any, then: Callable[[ModuleType], None]) -> None:
        self.loader, self.then = loader, then

    def __getattr__(self, name: str) -> Any:
        return getattr(self.loader, name)

    def exec_module(self, module: Any) -> None:
        module.__loader__ = module.__spec__.loader = self.loader
        self.loader.exec_module(module)
        self.then(module)


def load_ckpt() -> None:
    """Import the copy of ckpt that started the command, since the command's own Python may have none installed."""
    found = importlib.util.find_spec("ckpt")
    if found and found.origin and not os.path.isdir(os.path.join(os.path.dirname(found.origin), "launch")):
        raise ImportError(f"ckpt run: {found.origin} takes the name of the package ckpt. Rename it.")
    if "ckpt" not in sys.modules:
        file = os.path.join(os.path.dirname(os.path.dirname(__file__)), "__init__.py")
        spec: Any = importlib.util.spec_from_file_location("ckpt", file)
        sys.modules["ckpt"] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(sys.modules["ckpt"])
