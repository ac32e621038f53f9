"""A script's variables, along every path that it may take. See NOTE [marks]."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

from ckpt.cli.shell.unknowns import MARK, ScriptError, Truth, Unknown, Unknowns

Value = str | tuple[str, ...] | dict[str, str]  # a string, an array or an associative array
Body = Callable[[], object]
UNSET: Value = ()
# What else differs from path to path is kept as a variable too. OUTPUT + path is a file that the script writes.
STATUS, ARGUMENTS, OUTPUT, FUNCTION = "?", "@", ">", "()"

# A step is about one node of the syntax tree, or this many characters copied.
_STEPS, _STEPS_PER_CHARACTER, _CHARACTERS_PER_STEP = 100_000, 1, 1000
_LONGEST_VALUE = 2**20
STEPS_TO_PARSE = 50
_MOST_ARGUMENTS = 40


class DeadEnd(Exception):
    """This path goes no further: it met exit, return, break or continue."""


@dataclasses.dataclass
class _Scope:
    label: str  # the jump that ends it, if any
    depth: int
    depends_on: Unknown | None
    ends: list[Mapping[str, Value]] = dataclasses.field(default_factory=list)  # what each path through it assigned


class State:
    def __init__(self, given: Mapping[str, str], takes_defaults: bool) -> None:
        self.unknowns = Unknowns()
        self.given = given = {name: MARK.sub("?", value) for name, value in given.items()}  # by the user
        self.takes_defaults = takes_defaults  # whether ${TP:-2} is 2, or unknown
        self.took_default = False
        self.own: set[str] = set()  # the names that the script assigns somewhere
        self.used: set[str] = set()  # and that it has expanded since
        self.asked_for: set[str] = set()  # every name that was looked up
        self.unread: dict[str, None] = {}  # sourced files and the like, which may set any variable
        self.integers: set[str] = set()
        self.steps = self.allowed = _STEPS
        self._scopes: list[_Scope] = []
        self._last_condition = Unknown("the path that the script takes")
        self._unset_arguments = {
            name: self.unknowns.mark(Unknown(f"${name}", name, is_input=True, optional=True))
            for name in map(str, range(1, _MOST_ARGUMENTS + 1))
        }
        arguments = tuple(given.get(name, mark) for name, mark in self._unset_arguments.items())
        self._variables: collections.ChainMap[str, Value] = collections.ChainMap(
            {**given, ARGUMENTS: arguments, STATUS: "0"}
        )

    def allow(self, characters: int) -> None:
        self.steps += _STEPS_PER_CHARACTER * characters
        self.allowed += _STEPS_PER_CHARACTER * characters

    def spend(self, steps: int = 1, characters: int = 0) -> None:
        """Charge work to a budget that is linear in the file's size, so that no script can keep the reader busy."""
        self.steps -= steps + characters // _CHARACTERS_PER_STEP
        if self.steps < 0:
            raise ScriptError("takes too much work to follow: a loop, a function or a value in it keeps growing")

    def get(self, name: str) -> Value | None:
        self.asked_for.add(name)
        return self._variables.get(name)

    def read(self, name: str) -> Value:
        """A variable's value. One that the script has not set comes from the environment, and so is unknown."""
        if (value := self.get(name)) is not None:
            self.spend(0 if isinstance(value, str) else len(value) // 10, len(value))
            return value
        if name.isdecimal():
            arguments = self.words(ARGUMENTS)
            return arguments[int(name) - 1] if len(name) < 4 and int(name) <= len(arguments) else UNSET
        return self.unknowns.mark(Unknown(f"${name}", name, is_input=True, optional=name in self.own))

    def words(self, name: str) -> tuple[str, ...]:
        return words_of(self.read(name))

    def text(self, name: str) -> str:
        return next(iter(self.words(name)), "")

    def unused(self) -> list[str]:
        return [name for name in self._variables if name in self.own and name not in self.used]

    def set(self, name: str, value: Value) -> None:
        self.spend(1 if len(value) <= _LONGEST_VALUE else self.allowed)
        self._variables[name] = value

    def assign(self, name: str, value: Value, extends: bool = False) -> None:
        """Set a variable, unless --set gives it. With `extends`, as in `ARGS+=x`, the script builds on that value."""
        if name in self.given and not extends:
            return
        if isinstance(value, str) and (unknown := self.unknowns.whole(value)):
            value = self.unknowns.mark(dataclasses.replace(unknown, holder=name))
        self.used.discard(name)
        self.set(name, value)

    def passed(self, arguments: Sequence[str]) -> Sequence[str]:
        """The arguments, without the trailing `$N` to which --set has given no value."""
        count = len(arguments)
        while count and self.is_unset_argument(arguments[count - 1]):
            count -= 1
        if count < len(arguments) and self.takes_defaults:
            self.took_default = True
            return arguments[:count]
        return arguments

    def is_unset_argument(self, word: str) -> bool:
        unknown = self.unknowns.whole(word)
        return unknown is not None and unknown.optional and unknown.variable in self._unset_arguments

    @property
    def succeeded(self) -> Truth:
        status = self.text(STATUS)
        return unknown.derived if (unknown := self.unknowns.within(status)) else status == "0"

    def set_status(self, truth: Truth) -> None:
        self.set(STATUS, self.unknowns.mark(truth.derived) if isinstance(truth, Unknown) else "0" if truth else "1")

    @property
    def depends_on(self) -> Unknown | None:
        """The unknown condition that decides whether the script reaches this point, if there is one."""
        return next((scope.depends_on for scope in reversed(self._scopes) if scope.depends_on), None)

    def pending(self, label: str) -> Unknown | None:
        """The unknown condition under which a jump such as `break` has left the innermost scope with this label."""
        return next(scope.depends_on for scope in reversed(self._scopes) if scope.label == label)

    def fork(self, depends_on: Unknown | None, *bodies: Body, label: str = "") -> None:
        """Run each body from the present state, and merge their variables. One that differs becomes an unknown."""
        layers = self._variables.maps
        self._scopes.append(scope := _Scope(label, len(layers), depends_on))
        self._last_condition = depends_on or self._last_condition
        for body in bodies:
            layers.insert(0, {})
            with contextlib.suppress(DeadEnd):
                body()
                scope.ends.append(layers[0])
            del layers[0]
        self._scopes.pop()
        if not scope.ends:
            raise DeadEnd
        for name in dict.fromkeys(name for end in scope.ends for name in end):
            self.spend(len(scope.ends))
            values = [end[name] if name in end else self._untouched(name) for end in scope.ends]
            self.set(name, self._merged(scope.depends_on or self._last_condition, name, values))

    def jump(self, label: str, levels: int = 1) -> None:
        """End this path, and hand its state to the scope that the jump leads out of."""
        if scopes := [scope for scope in self._scopes if scope.label == label][-levels:]:
            scope, layers = scopes[0], self._variables.maps
            scope.ends.append(dict(collections.ChainMap(*layers[: len(layers) - scope.depth])))
            scope.depends_on = scope.depends_on or self.depends_on
            self.spend(len(scope.ends[-1]))
            raise DeadEnd

    def subshell(self, body: Body) -> None:
        """Run the body, and discard what it assigns, except its exit status and its output."""
        self._variables.maps.insert(0, {})
        with contextlib.suppress(DeadEnd):
            self.fork(None, body, label="exit")
        assigned = self._variables.maps.pop(0)
        self._variables.update({name: assigned[name] for name in assigned if name[0] in (STATUS, OUTPUT)})

    @contextlib.contextmanager
    def temporarily(self, values: Mapping[str, Value]) -> Iterator[None]:
        before = {name: self._untouched(name) for name in values}
        self._variables.update(values)
        try:
            yield
        finally:
            self._variables.update(before)

    def _untouched(self, name: str) -> Value:
        return self.read(name) if self.get(name) is not None or name.isidentifier() else UNSET

    def _merged(self, depends_on: Unknown, name: str, values: list[Value]) -> Value:
        if values.count(values[0]) == len(values):
            return values[0]
        holder = name if name.isidentifier() else ""
        if name == ARGUMENTS:  # one path has shifted them
            return (self.unknowns.mark(depends_on),) * max(map(len, values))
        if tables := [value for value in values if isinstance(value, dict)]:
            self.spend(len(tables) * sum(map(len, tables)))
            keys = dict.fromkeys(key for table in tables for key in table)
            return {key: str(self._merged(depends_on, name, [table.get(key, "") for table in tables])) for key in keys}
        is_array = any(value and isinstance(value, tuple) for value in values)
        options = [value.split() if isinstance(value, str) and not is_array else words_of(value) for value in values]
        self.spend(sum(map(len, options)) // 4)
        words = self.unknowns.either(depends_on, holder, options)
        return tuple(words) if is_array else " ".join(words)


def words_of(value: Value) -> tuple[str, ...]:
    return (value,) if isinstance(value, str) else tuple(value.values()) if isinstance(value, dict) else value
