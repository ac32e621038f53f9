"""Bash's arithmetic, on 64-bit integers. Like bash, it takes text in which `$` has already been expanded.

tree-sitter's trees are of no use here: they group `-7 / 2`, `2 ** 3 ** 2` and nested `?:` otherwise than bash does.
"""

from __future__ import annotations

import operator
import re
from collections.abc import Callable

from ckpt.cli.shell.state import State
from ckpt.cli.shell.syntax import Node
from ckpt.cli.shell.unknowns import Unknown

_RANGE = 2**64
_NUMBER = re.compile(r"(?:(\d{1,2})#|(0[xX])|(0))?(\w{1,64})", re.ASCII)
_TOKEN = re.compile(
    r"[\w#]+|(?:<<|>>|[-+*/%&|^<>=!])=|\*\*|<<|>>|&&|\|\||(?<=\w)(?:\+\+|--)(?!\w)|(?:\+\+|--)(?=[A-Za-z_])|\S"
)
_ASSIGNED = re.compile(r"\b(\w++)\s*+(?:(?:[-+*/%&|^]|<<|>>)?=(?!=)|\+\+|--)|(?:\+\+|--)(\w+)")
_LEVELS = ", ? || && | ^ & ==_!= <_<=_>_>= <<_>> +_- *_/_% **"  # from the loosest to the tightest
_PRECEDENCE = {sign: level for level, signs in enumerate(_LEVELS.split()) for sign in signs.split("_")}


def _quotient(left: int, right: int) -> int:
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


def _power(left: int, right: int) -> int:
    if right < 0:
        raise ArithmeticError
    return pow(left, right, _RANGE)


_BINARY: dict[str, Callable[[int, int], int]] = {
    "+": operator.add, "-": operator.sub, "*": operator.mul, "/": _quotient, "**": _power,
    "%": lambda left, right: left - right * _quotient(left, right),
    "<<": lambda left, right: left << right % 64, ">>": lambda left, right: left >> right % 64,
    "&": operator.and_, "|": operator.or_, "^": operator.xor, ",": lambda _, right: right,
    "<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge, "==": operator.eq, "!=": operator.ne,
}  # fmt: skip
_UNARY: dict[str, Callable[[int], int]] = {"-": operator.neg, "+": int, "~": operator.invert, "!": operator.not_}


class _NotKnown(Exception):
    def __init__(self, unknown: Unknown) -> None:
        self.unknown = unknown


class Arithmetic:
    def __init__(self, state: State) -> None:
        self.state = state

    def evaluate(self, text: str, at: Node) -> int | Unknown:
        try:
            return _value_of(text, self.state)
        except _NotKnown as stop:
            unknown = stop.unknown.derived
        except ArithmeticError:
            unknown = Unknown(f"the arithmetic on {at.line}")
        for before, after in _ASSIGNED.findall(text):
            if (name := before or after).isidentifier():
                self.state.assign(name, self.state.unknowns.mark(unknown))
        return unknown

    def as_text(self, text: str, at: Node) -> str:
        result = self.evaluate(text, at)
        return self.state.unknowns.mark(result) if isinstance(result, Unknown) else str(result)


def _value_of(text: str, state: State) -> int:
    state.spend(1 + len(text) // 2)
    if unknown := state.unknowns.within(text):
        raise _NotKnown(unknown)
    expression = _Expression(_TOKEN.findall(text.replace('"', "")), state)
    value = expression.from_level(0, True) if expression.rest else 0
    if expression.rest:
        raise ArithmeticError
    return value


class _Expression:
    """Precedence climbing. An operand that `&&`, `||` or `?:` passes over is read, but is not `evaluated`."""

    def __init__(self, tokens: list[str], state: State) -> None:
        self.rest, self.state = tokens[::-1], state

    def from_level(self, lowest: int, evaluated: bool) -> int:
        left = self._operand(evaluated)
        while (level := _PRECEDENCE.get(self._next, -1)) >= lowest:
            sign = self._take()
            if sign == "?":
                first = self.from_level(0, evaluated and bool(left))
                self._take(":")
                second = self.from_level(level, evaluated and not left)
                left = first if left else second
            elif sign in ("&&", "||"):
                is_settled = bool(left) == (sign == "||")
                right = self.from_level(level + 1, evaluated and not is_settled)
                left = int(bool(left if is_settled else right))
            else:
                right = self.from_level(level + (sign != "**"), evaluated)
                left = _wrapped(_BINARY[sign](left, right)) if evaluated else 0
        return left

    @property
    def _next(self) -> str:
        return self.rest[-1] if self.rest else ""

    def _take(self, expected: str = "") -> str:
        if not self.rest or expected not in ("", self._next):
            raise ArithmeticError
        return self.rest.pop()

    def _operand(self, evaluated: bool) -> int:
        token = self._take()
        if token == "(":
            value = self.from_level(0, evaluated)
            self._take(")")
            return value
        if token in _UNARY:
            return _wrapped(_UNARY[token](self._operand(evaluated)))
        if token in ("++", "--"):
            return self._assign(self._take(), token[0], 1, evaluated)
        if not token.isidentifier():
            return _number(token)
        if self._next in ("++", "--"):
            before = _value_of(self.state.text(token), self.state) if evaluated else 0
            self._assign(token, self._take()[0], 1, evaluated)
            return before
        if self._next.endswith("=") and self._next not in _BINARY:
            return self._assign(token, self._take()[:-1], self.from_level(_PRECEDENCE["?"], evaluated), evaluated)
        words, index = self.state.words(token), 0
        if self._next == "[":
            self._take()
            index = self.from_level(0, evaluated)
            self._take("]")
        if evaluated and (unknown := self.state.unknowns.within(*words)):
            raise _NotKnown(unknown)
        return _value_of(words[index], self.state) if evaluated and -len(words) <= index < len(words) else 0

    def _assign(self, name: str, sign: str, value: int, evaluated: bool) -> int:
        if evaluated:
            value = _wrapped(_BINARY[sign](_value_of(self.state.text(name), self.state), value)) if sign else value
            self.state.assign(name, str(value), extends=bool(sign))
        return value


def _number(token: str) -> int:
    if not token[0].isdigit() or not (found := _NUMBER.fullmatch(token)):
        raise ArithmeticError
    try:
        return _wrapped(int(found[4], int(found[1] or (16 if found[2] else 8 if found[3] else 10))))
    except ValueError:
        raise ArithmeticError from None


def _wrapped(value: int) -> int:
    return (value + _RANGE // 2) % _RANGE - _RANGE // 2
