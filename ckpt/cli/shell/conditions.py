"""The conditions of `test`, `[ ]` and `[[ ]]`. What is on disk is unknown: the script will run somewhere else."""

from __future__ import annotations

import glob
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from ckpt.cli.shell.state import UNSET
from ckpt.cli.shell.syntax import Node
from ckpt.cli.shell.unknowns import Truth, Unknown, all_of, any_of, negated
from ckpt.cli.shell.words import Words, by_word

_NUMERIC = {f"-{name}": getattr(operator, name) for name in ("eq", "ne", "lt", "le", "gt", "ge")}
_BINARY = {*_NUMERIC, "=", "==", "!=", "=~", "<", ">", "-nt", "-ot", "-ef"}
_GROUPS = ("binary_expression", "unary_expression", "parenthesized_expression", "ternary_expression", "ERROR")


class _Operand(NamedTuple):
    text: str
    pattern: str  # for the right of = and =~


def of_brackets(words: Words, node: Node) -> Truth:
    """The grammar groups the operators wrongly, so only its tokens are used."""
    tokens = _tokens(node.children[1:-1])
    if node.children[0].type == "[":
        return of_arguments(words, words.fields(tokens), node)
    operands: list[_Operand] = []
    for word in _by_operand(list(tokens)):
        escape: Callable[[str], str] = re.escape if operands and operands[-1].text == "=~" else glob.escape
        operands.append(_Operand(words.text(word), words.text(word, escape)))
    return _Condition(words, operands, node, extended=True).evaluate()


def of_arguments(words: Words, arguments: Sequence[str], at: Node) -> Truth:
    return _Condition(words, [_Operand(word, glob.escape(word)) for word in arguments], at, extended=False).evaluate()


def _tokens(nodes: Sequence[Node]) -> Iterator[Node]:
    for node in nodes:
        yield from _tokens(node.children) if node.type in _GROUPS else (node,)


def _by_operand(tokens: list[Node]) -> Iterator[list[Node]]:
    start = 0
    for index, token in enumerate(tokens):
        if token.type in ("(", ")", "&&", "||"):
            yield from (*by_word(tokens[start:index]), [token])
            start = index + 1
    yield from by_word(tokens[start:])


class _Condition:
    def __init__(self, words: Words, operands: Sequence[_Operand], at: Node, extended: bool) -> None:
        self.words, self.at, self.extended = words, at, extended
        self.rest = list(reversed(operands))
        self.unknown = Unknown(f"the test on {at.line}")

    def evaluate(self) -> Truth:
        """Bash takes a test that is malformed, as `[ $EMPTY = yes ]` is, for false."""
        unknown = self.words.unknowns.within(*(operand.text for operand in reversed(self.rest)))
        try:
            truth = self._any()
        except IndexError:
            return unknown.derived if unknown else False
        return (unknown.derived if unknown else False) if self.rest else truth

    def _take(self, *texts: str) -> bool:
        return bool(self.rest and self.rest[-1].text in texts and self.rest.pop())

    def _any(self) -> Truth:
        truths = [self._all()]
        while self._take("||", "-o"):
            truths.append(self._all())
        return any_of(truths)

    def _all(self) -> Truth:
        truths = [self._one()]
        while self._take("&&", "-a"):
            truths.append(self._one())
        return all_of(truths)

    def _one(self) -> Truth:
        if len(self.rest) > 2 and self.rest[-2].text in _BINARY:
            return self._compare(self.words.assumed(self.rest.pop().text), self.rest.pop().text, self.rest.pop())
        if len(self.rest) > 1 and self._take("!"):
            return negated(self._one())
        if self._take("("):
            truth = self._any()
            self._take(")")
            return truth
        first = self.rest.pop().text
        if not (self.rest and re.fullmatch("-[a-zA-Z]", first)):
            return negated(self.words.is_empty(self.words.assumed(first)))
        text = self.rest.pop().text
        if first == "-v":
            value = self.words.state.read(text)
            return value != UNSET and (value == "" or negated(self.words.is_empty(self.words.assumed(str(value)))))
        if first not in ("-z", "-n"):
            return bool(text) and self.unknown
        empty = self.words.is_empty(self.words.assumed(text))
        return empty if first == "-z" else negated(empty)

    def _compare(self, left: str, sign: str, right: _Operand) -> Truth:
        if sign in ("=", "==", "!="):
            same = self.words.matches(left, self.words.assumed(right.pattern), self.at)
            return negated(same) if sign == "!=" else same
        if unknown := self.words.unknowns.within(left, right.text):
            return unknown.derived
        if sign in _NUMERIC:
            texts = [left, right.text]
            if not self.extended:  # where a number is decimal, and nothing else is one
                if not all(re.fullmatch(r"\s*[-+]?[0-9]{1,18}\s*", text) for text in texts):
                    return False
                texts = [str(int(text)) for text in texts]
            numbers = [self.words.arithmetic.evaluate(text, self.at) for text in texts]
            return next((one for one in numbers if isinstance(one, Unknown)), None) or bool(_NUMERIC[sign](*numbers))
        if sign == "=~":
            return self._search(left, right.pattern)
        return left < right.text if sign == "<" else left > right.text if sign == ">" else self.unknown

    def _search(self, text: str, pattern: str) -> Truth:
        """Only for patterns that cannot backtrack for long, and that mean the same in Python."""
        repeats, choices = (sum(map(pattern.count, signs)) for signs in ("*+", "?|"))
        work = (len(text) + 1) ** min(repeats + 1, 9) * 2 ** min(choices, 40)
        if work > 10**6 or len(pattern) > 200 or re.search(r"\)[*+]|\{|\[[:\[]|\(\?|\\\w", pattern):
            return self.unknown
        self.words.state.spend(len(pattern), work // 10)
        try:
            found = re.search(pattern, text)
        except re.error:
            return False
        self.words.state.set("BASH_REMATCH", (found[0], *found.groups("")) if found else UNSET)
        return found is not None
