"""Values that only running the script would tell, such as `$1` or `$(nproc)`.

NOTE [marks]: Each such value is one character from Unicode's private planes, a mark, that stands in otherwise ordinary
text. So it survives being joined, split, and parsed again by `eval` or `bash -c`. After

    ARGS="--bf16"; if [ -f big ]; then ARGS="$ARGS --swiglu"; fi

ARGS is "--bf16 " and a mark whose options are ("--swiglu",) and (). Following each path on its own instead would double
the work with every condition.
"""

from __future__ import annotations

import dataclasses
import itertools
import re
from collections.abc import Iterable, Sequence

_FIRST, _LAST = 0xF0000, 0x10FFFF
MARK = re.compile(f"[{chr(_FIRST)}-{chr(_LAST)}]")
# Editors turn -- into a long dash.
FLAG = re.compile(rf"(?:--|[–—−]{{1,2}})(?=[A-Za-z]|{MARK.pattern})")  # noqa: RUF001


class ScriptError(ValueError):
    """The script cannot be followed. The message goes on from the file's name."""


@dataclasses.dataclass(frozen=True)
class Unknown:
    cause: str  # as "$1" or "the test on line 4"
    variable: str = ""  # whose value would settle it
    holder: str = ""  # the script's own variable that it was put in
    options: tuple[tuple[str, ...], ...] = ()  # the words that it may be, if those are known
    is_input: bool = False  # it is the variable itself, as the script's caller may or may not set it
    optional: bool = False  # an argument, or a variable that only other branches set: as a rule it is empty

    @property
    def derived(self) -> Unknown:
        """The unknown result of a computation on this value: it has the same cause, and no options."""
        return Unknown(self.cause, self.variable)


Truth = bool | Unknown


class Unknowns:
    def __init__(self) -> None:
        self._by_mark: dict[str, Unknown] = {}
        self._marks: dict[Unknown, str] = {}
        self._with_flags: set[str] = set()

    def mark(self, unknown: Unknown) -> str:
        if (mark := self._marks.get(unknown)) is None:
            if _FIRST + len(self._marks) > _LAST:
                raise ScriptError("has too many unknown values to follow")
            mark = self._marks[unknown] = chr(_FIRST + len(self._marks))
            self._by_mark[mark] = unknown
            if any(map(self.holds_flags, itertools.chain(*unknown.options))):
                self._with_flags.add(mark)
        return mark

    def whole(self, text: str) -> Unknown | None:
        """The unknown that the text stands for, if the text is one mark and nothing else."""
        return self._by_mark.get(text)

    def within(self, *texts: str) -> Unknown | None:
        found = MARK.search("".join(texts))
        return self._by_mark[found[0]] if found else None

    def holds_flags(self, word: str) -> bool:
        return bool(FLAG.match(word.lstrip())) or not self._with_flags.isdisjoint(MARK.findall(word))

    def possible_words(self, words: Iterable[str]) -> set[str]:
        """These words, and every word that a mark in them may stand for."""
        found, waiting = set[str](), list(words)
        while waiting:
            if (word := waiting.pop()) not in found:
                found.add(word)
                waiting += itertools.chain(*(one for mark in MARK.findall(word) for one in self._by_mark[mark].options))
        return found

    def show(self, text: str) -> str:
        return MARK.sub(lambda found: self._by_mark[found[0]].cause, text)

    def either(self, depends_on: Unknown, holder: str, options: Iterable[Sequence[str]]) -> list[str]:
        """The words that all the options start and end with, around a mark for the rest. A flag keeps its values."""
        groups = [_by_flag(option) for option in dict.fromkeys(map(tuple, options))]
        if len(groups) == 1:
            return list(itertools.chain(*groups[0]))
        head = _shared(groups)
        tail = _shared([group[head:][::-1] for group in groups])
        rests = tuple(tuple(itertools.chain(*group[head : len(group) - tail])) for group in groups)
        mark = self.mark(Unknown(depends_on.cause, depends_on.variable, holder, rests))
        return [*itertools.chain(*groups[0][:head]), mark, *itertools.chain(*groups[0][len(groups[0]) - tail :])]


def _by_flag(words: Sequence[str]) -> list[list[str]]:
    groups: list[list[str]] = []
    for word in words:
        if not groups or FLAG.match(word):
            groups.append([])
        groups[-1].append(word)
    return groups


def _shared(groups: Sequence[Sequence[list[str]]]) -> int:
    columns = zip(*groups, strict=False)
    return sum(1 for _ in itertools.takewhile(lambda column: column.count(column[0]) == len(column), columns))


def negated(truth: Truth) -> Truth:
    return truth if isinstance(truth, Unknown) else not truth


def any_of(truths: Iterable[Truth]) -> Truth:
    """One that is true settles it, whatever is unknown about the others."""
    result: Truth = False
    for truth in truths:
        if truth is True:
            return True
        result = result or truth
    return result


def all_of(truths: Iterable[Truth]) -> Truth:
    return negated(any_of(map(negated, truths)))
