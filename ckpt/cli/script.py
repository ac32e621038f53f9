"""Flags as people paste them from a launch script, or leave them in one. Nothing here is run by a shell."""

from __future__ import annotations

import codecs
import collections
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

_MAX_FILE = 2**20
_EXPANSION = r"\$\(\(.*?\)\)|\$\([^)\n]*\)|\$\{[^}\n]*\}|\$\w+|`[^`\n]*`"
_WORD = re.compile(rf"(?:{_EXPANSION}|[^\s\"'()\[\];\\“”‘’])+|\n")  # noqa: RUF001
_ASSIGNMENT = re.compile(r"^[ \t]*(?:export[ \t]+)?(\w+)\+?=(.*)$", re.MULTILINE)
_LITERAL = re.compile(r"""(["']?)([\w.+-]+)\1;?""")
_HOLDS_FLAGS = re.compile(r"""--\w|^[("']$""")  # or opens a list of them on the lines below
_DASHES = re.compile(r"^(?:--|[–—−]{1,2})(?=[A-Za-z])")  # noqa: RUF001
BREAK = "\n"


class Flag(NamedTuple):
    name: str  # with its two dashes; empty for what comes before the first flag
    words: list[str]  # up to the next flag, with a BREAK wherever a file's line ends
    in_file: bool


def read_flags(arguments: Sequence[str]) -> list[Flag]:
    """An argument `@FILE`, or a file's name in first place, stands for the flags in that file."""
    flags = [Flag("", [], False)]
    for position, argument in enumerate(arguments):
        from_file = argument.startswith("@") or (position == 0 and not _DASHES.match(argument) and "\n" not in argument)
        if from_file:
            words = _words_in(_text_of(argument.removeprefix("@")))
            flags.append(Flag("", [], True))
        elif _DASHES.match(argument.strip(" \t\\\r\n")) and re.search(r"\s--\w", argument):  # several, in one quote
            words = [word for word in _words_in(argument) if word != BREAK]
        else:
            words = [word] if (word := argument.strip(" \t\\\r\n")) else []
        for word in words:
            if _DASHES.match(word):
                name, equals, value = _DASHES.sub("--", word).partition("=")
                flags.append(Flag(name.lower().replace("_", "-"), [value] if equals and value else [], from_file))
            else:
                flags[-1].words.append(word)
        if from_file:
            flags.append(Flag("", [], False))
    return flags


def is_unexpanded(word: str) -> bool:
    return re.search(_EXPANSION, word) is not None


def _text_of(name: str) -> str:
    path = Path(name).expanduser()
    if not path.exists() or path.is_dir():
        raise ValueError(f"There is no file {name!r} to read flags from. For a model's name or config, use --model.")
    with path.open("rb") as file:
        data = file.read(_MAX_FILE + 1)
    wide = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = data.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    if len(data) > _MAX_FILE or "\0" in text or not re.search(r"(--|[–—])\w", text):  # noqa: RUF001
        raise ValueError(f"{name} is not a text file with flags in it. For a model's config, use --model.")
    return text


def _words_in(text: str) -> list[str]:
    text = re.sub(r"\r\n?", "\n", text)
    text = re.sub(r"`#[^`\n]*`|(?<!\S)#.*", "", text)
    text = _expand(re.sub(r"\\[ \t]*\n", " ", text))
    return [word.rstrip(",") or word for word in _WORD.findall(re.sub(r"\b\w+\+?=(?=--)", "", text))]


def _expand(text: str) -> str:
    """A variable that the file sets once, to one word, has that value. One that holds flags is read where it is set."""
    assigned = collections.defaultdict(set)
    for name, value in _ASSIGNMENT.findall(text):
        assigned[name].add(value.strip())

    def value_of(match: re.Match[str]) -> str:
        values = assigned.get(match[1] or match[2], ())
        if values and all(_HOLDS_FLAGS.search(value) for value in values):
            return ""
        literal = _LITERAL.fullmatch(next(iter(values))) if len(values) == 1 else None
        return literal[2] if literal else match[0]

    return re.sub(r"\$\{(\w+)(?:\[[@*]\])?\}|\$(\w+)", value_of, text)
