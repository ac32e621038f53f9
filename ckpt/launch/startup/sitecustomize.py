"""Python imports a module of this name as it starts. See ../process_start.py."""

import importlib.util
import os
import sys
from types import ModuleType


def _load(file: str) -> ModuleType:
    """By its file, so that the rest of ckpt is not imported."""
    spec = importlib.util.spec_from_file_location("_ckpt_startup", file)
    assert spec is not None and spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _start() -> None:
    folder = os.path.dirname(os.path.abspath(__file__))
    sys.path[:] = [entry for entry in sys.path if os.path.abspath(entry) != folder]
    process_start = _load(os.path.join(os.path.dirname(folder), "process_start.py"))
    for file in filter(None, os.environ.get(process_start.FILES, "").split(os.pathsep)):
        _load(file).start(process_start)
    this = sys.modules.pop("sitecustomize")
    try:
        if importlib.util.find_spec("sitecustomize"):  # the one that this one hides
            importlib.import_module("sitecustomize")
    finally:
        sys.modules.setdefault("sitecustomize", this)


_start()
