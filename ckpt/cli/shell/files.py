"""A script's text, as its author means it whichever editor, mail program or web page it has been through."""

from __future__ import annotations

import json
import re
from pathlib import Path

from ckpt.cli.shell.unknowns import MARK, ScriptError, Unknown, Unknowns

_MOST_BYTES = 2**20
_LOOKALIKES = str.maketrans({"\xa0": " ", "\u202f": " ", "\u3000": " "} | dict.fromkeys("\u200b\ufeff\x1a\x01"))
_QUOTES = str.maketrans({"“": '"', "”": '"'})
# As in DATA=<Specify path>, which example scripts leave for the reader to fill in.
_PLACEHOLDER = re.compile(r"(?<=[= \t])<[A-Za-z](?:[\w ./-]{0,80}\w)?>")


def script_text(path: Path, unknowns: Unknowns) -> str:
    with path.open("rb") as file:
        data = file.read(_MOST_BYTES + 1)
    text = data.decode(json.detect_encoding(data), errors="replace")
    if "\0" in text:
        raise ScriptError("is not a text file: it has a NUL byte")
    if len(data) > _MOST_BYTES:
        raise ScriptError("is longer than the limit of 1 MiB")
    text = re.sub(r"\r+\n?", "\n", MARK.sub("?", text).translate(_LOOKALIKES))
    # Spaces at a line's end would undo a backslash before them. Markdown's fences come along with a paste.
    text = re.sub(r"(?<![ \t])[ \t]+$|^```\w*$", "", text, flags=re.MULTILINE)
    text = text.removesuffix("\\")  # the grammar takes none at the very end
    if '"' not in text:
        text = text.translate(_QUOTES)
    if "'" not in text:
        text = re.sub(r"‘([^‘’]*)’", r"'\1'", text)  # noqa: RUF001
    return _PLACEHOLDER.sub(lambda found: unknowns.mark(Unknown(found[0])), text)
