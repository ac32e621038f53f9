"""A file is replaced only by one of its own kind, so that a mistyped name cannot destroy a config or a script."""

from __future__ import annotations

import re
from pathlib import Path

_MOST_READ = 2**20


def require_replaceable(path: Path, kind: str, signature: bytes) -> None:
    """`signature` is a pattern that every file of this kind has. An empty file has nothing to lose."""
    if path.is_file():
        with path.open("rb") as file:
            start = file.read(_MOST_READ)
        if start.strip() and not re.search(signature, start):
            raise FileExistsError(
                f"{path} exists and is no {kind}, so it is left alone. Name another file, or delete it."
            )
