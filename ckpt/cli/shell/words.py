"""Expanding words: quotes, `$name`, `${name...}`, `$((...))`, `$(...)`, and splitting the results."""

from __future__ import annotations

import enum
import fnmatch
import glob
import re
from collections.abc import Callable, Iterable, Iterator, Sequence

from ckpt.cli.shell.arithmetic import Arithmetic
from ckpt.cli.shell.state import ARGUMENTS, STEPS_TO_PARSE, UNSET, State, Value, words_of
from ckpt.cli.shell.syntax import Node, parse
from ckpt.cli.shell.unknowns import Truth, Unknown, negated

MOST_ITEMS = 200  # of a loop or a range; what further ones do is unknown
_EXPANDING = frozenset(
    {"string", "raw_string", "ansi_c_string", "simple_expansion", "expansion", "arithmetic_expansion"}
    | {"command_substitution", "process_substitution", "brace_expression"}
)
_CASES: dict[str, Callable[[str], str]] = {
    "^^": str.upper,
    ",,": str.lower,
    "^": lambda text: text[:1].upper() + text[1:],
    ",": lambda text: text[:1].lower() + text[1:],
}


class _Kind(enum.Enum):
    PLAIN = enum.auto()  # as written, outside quotes
    QUOTED = enum.auto()
    SPLITS = enum.auto()  # a value outside quotes
    GAP = enum.auto()  # between an array's elements


_Piece = tuple[str, _Kind]


def by_word(nodes: Iterable[Node]) -> list[list[Node]]:
    """The grammar gives some words as several nodes that touch."""
    words: list[list[Node]] = []
    for node in nodes:
        if not words or words[-1][-1].end != node.start:
            words.append([])
        words[-1].append(node)
    return words


class Words:
    def __init__(self, state: State, output_of: Callable[[Node], str]) -> None:
        self.state, self.unknowns, self._output_of = state, state.unknowns, output_of
        self.arithmetic = Arithmetic(state)

    def fields(self, nodes: Iterable[Node]) -> list[str]:
        """Expand and split words, as bash does for a command's arguments."""
        separators = self.state.get("IFS")
        separators = separators if isinstance(separators, str) and not self.unknowns.within(separators) else " \t\n"
        to_break = dict.fromkeys(map(ord, separators), "\0")
        fields: list[str] = []
        for word in by_word(nodes):
            # \0 ends a field, and \1 keeps an empty one.
            marked = "".join(
                "\0" if kind is _Kind.GAP else text.translate(to_break) if kind is _Kind.SPLITS else text + "\1"
                for text, kind in self._pieces(word)
            )
            self.state.spend(marked.count("\0") // 4)
            fields += [field.replace("\1", "") for field in marked.split("\0") if field]
        return fields

    def text(self, nodes: Sequence[Node], escape: Callable[[str], str] = str) -> str:
        """Expand words with no splitting, as in an assignment. For a pattern, `escape` protects the quoted parts."""
        return "".join(escape(text) if kind is _Kind.QUOTED else text for text, kind in self._pieces(nodes))

    def here_document(self, body: Node) -> str:
        return "".join(text for text, _ in self._between(body.children, body, body.start, body.end, True))

    def inside(self, node: Node) -> str:
        """What a node has between its first and last tokens."""
        first, *inner, last = node.children
        return "".join(text for text, _ in self._between(inner, node, first.end, last.start, True))

    def assumed(self, text: str) -> str:
        """For a test: a variable that the script sets only elsewhere is taken to be unset."""
        unknown = self.unknowns.whole(text)
        if unknown and unknown.optional and self.state.takes_defaults and not unknown.variable.isdecimal():
            self.state.took_default = True
            return ""
        return text

    def is_empty(self, text: str) -> Truth:
        unknown = self.unknowns.within(text)
        return unknown.derived if unknown and not any(map(str.isascii, text)) else not text

    def matches(self, text: str, pattern: str, at: Node) -> Truth:
        if pattern == "*":
            return True
        if unknown := self.unknowns.within(text, pattern):
            return unknown.derived
        if re.search(r"[?*+@!]\(|\[:", pattern):
            return Unknown(f"the pattern on {at.line}")
        if not glob.has_magic(pattern):
            return text == pattern
        self.state.spend(len(pattern), len(text) * len(pattern))
        return fnmatch.fnmatchcase(text, pattern.replace("[^", "[!"))

    def index(self, subscript: Node) -> str:
        opening = next(at for at, child in enumerate(subscript.children) if child.type == "[")
        return self.text(subscript.children[opening + 1 : -1])

    def _pieces(self, nodes: Sequence[Node], quoted: bool = False) -> list[_Piece]:
        return self._between(nodes, nodes[0], nodes[0].start, nodes[-1].end, quoted) if nodes else []

    def _between(self, nodes: Sequence[Node], at: Node, start: int, end: int, quoted: bool) -> list[_Piece]:
        """Text is taken from the source, as the tree leaves out some spaces and gives others to the next node."""
        pieces = []
        for node in self._expanding(nodes):
            first = node.start
            while first < node.end and at.source.data[first] in b" \t\n\\":
                first += 1
            pieces += self._literal(at.source.between(start, first), at, quoted) + self._expand(node, quoted)
            start = node.end
        pieces += self._literal(at.source.between(start, end), at, quoted)
        self.state.spend(len(pieces) // 4, sum(len(text) for text, _ in pieces))
        return pieces

    def _expanding(self, nodes: Sequence[Node]) -> Iterator[Node]:
        self.state.spend(len(nodes))
        for node in nodes:
            yield from (node,) if node.type in _EXPANDING else self._expanding(node.parts)

    def _literal(self, text: str, at: Node, quoted: bool) -> list[_Piece]:
        pieces = []
        for index, part in enumerate(re.split(r'\\([$`"\\\n])' if quoted else r"(?s)\\(.)", text)):
            if index % 2 == 0 and re.search(r"\$[{(]|`", part):
                part = self._expand_anew(part, at)
            if part and not (index % 2 and part == "\n"):
                pieces.append((part, _Kind.QUOTED if quoted or index % 2 else _Kind.PLAIN))
        return pieces

    def _expand_anew(self, text: str, at: Node) -> str:
        """The grammar misses expansions in some places, as in `${FILE%$SUFFIX}`. It finds them between quotes."""
        self.state.spend(STEPS_TO_PARSE + len(text) // 8)
        root = parse(f'"{text}"', at.line)
        found = list(self._expanding(root.parts))
        if root.has_error or len(found) != 1 or at.source.data.startswith(root.source.data[:-1]):
            return self._unknown(at)
        return self.text(found)

    def _expand(self, node: Node, quoted: bool) -> list[_Piece]:
        value: Value
        if node.type == "simple_expansion" and node.text.strip()[1:2].isspace():
            value = node.text.lstrip()
        elif node.has_error:
            value = self._unknown(node)
        elif node.type == "string":
            start = node.source.data.index(b'"', node.start) + 1
            pieces = self._between(node.parts, node, start, node.end - 1, True)
            if len(node.parts) > 1:  # arguments that nobody has given do not cut "python train.py $@ --bf16" apart
                for at, (text, _) in enumerate(pieces):
                    if at and pieces[at - 1][1] is _Kind.GAP and self.state.is_unset_argument(text):
                        pieces[at - 1] = " ", _Kind.QUOTED
            return pieces or [("", _Kind.QUOTED)] * (not node.parts)
        elif node.type == "raw_string":
            return [(node.text[1:-1], _Kind.QUOTED)]
        elif node.type == "ansi_c_string":
            return [(node.text[2:-1].replace(r"\n", "\n").replace(r"\t", "\t"), _Kind.QUOTED)]
        elif node.type == "arithmetic_expansion":
            value = self.arithmetic.as_text(self.inside(node), node)
        elif node.type == "command_substitution":
            value = self._output_of(node).rstrip("\n")
        elif node.type == "brace_expression":
            value = self.numbers([part.text for part in node.parts], node)
        elif node.type == "process_substitution":
            value = self._unknown(node)
        else:
            return self._parameter(node, quoted)
        return self._spread(value, quoted)

    def numbers(self, ends: Sequence[str], at: Node) -> tuple[str, ...]:
        """From the first to the last, as `{1..8}` and `seq` give."""
        are_plain = len(ends) == 2 and all(re.fullmatch(r"0|[1-9]\d{0,17}", end) for end in ends)
        if are_plain and 0 < len(numbers := range(int(ends[0]), int(ends[1]) + 1)) <= MOST_ITEMS:
            return tuple(map(str, numbers))
        return (self._unknown(at, *ends),)

    def _spread(self, value: Value, quoted: bool) -> list[_Piece]:
        kind = _Kind.QUOTED if quoted else _Kind.SPLITS
        return [piece for word in words_of(value) for piece in ((" ", _Kind.GAP), (word, kind))][1:]

    def _unknown(self, at: Node, *inputs: str) -> str:
        unknown = self.unknowns.within(*inputs)
        return self.unknowns.mark(unknown.derived if unknown else Unknown(f"{at.excerpt} on {at.line}"))

    def _parameter(self, node: Node, quoted: bool) -> list[_Piece]:
        inner = node.children[1:-1] if node.type == "expansion" else node.children[1:]
        prefix = inner.pop(0).type if len(inner) > 1 and inner[0].type in ("#", "!") else ""
        if not inner:
            return self._spread(self._unknown(node), quoted)
        target, *rest = inner
        name = target.parts[0].text if target.type == "subscript" else target.text
        index = self.index(target) if target.type == "subscript" else name if name in ("@", "*") else "0"
        name = ARGUMENTS if name == "*" else name
        value = self._value(name, index, prefix, node)
        if rest and rest[0].type.lstrip(":") in ("-", "=", "+", "?"):
            if (chosen := self._default(name, value, rest[0].type, rest[1:], node, quoted)) is not None:
                return chosen
        elif rest:
            value = self._edited(name, value, rest, node)
        if index == "*" or (index != "@" and value == UNSET):
            value = " ".join(words_of(value))
        return self._spread(value, quoted)

    def _value(self, name: str, index: str, prefix: str, at: Node) -> Value:
        if name == "#" or (name == ARGUMENTS and prefix == "#"):
            passed = self.state.passed(self.state.words(ARGUMENTS))
            unset = [word for word in passed if self.state.is_unset_argument(word)]
            return self._unknown(at, *unset) if unset else str(len(passed))
        self.state.used.add(name)
        value = self.state.read(name)
        words = words_of(value)
        # An unknown element may be any number of words, and moves those after it.
        loose = [] if isinstance(value, dict) else [word for word in words if self.unknowns.whole(word)]
        if index in ("@", "*"):
            if prefix and loose:
                return self._unknown(at, *loose)
            keys = tuple(value if isinstance(value, dict) else map(str, range(len(words))))
            return str(len(words)) if prefix == "#" else keys if prefix == "!" else words
        if isinstance(value, dict):
            element = self._unknown(at, index) if self.unknowns.within(index) else value.get(index, UNSET)
        elif index == "0":
            element = words[0] if words else UNSET
        elif isinstance(number := self.arithmetic.evaluate(index, at), Unknown):
            element = self.unknowns.mark(number)
        elif loose and (number < 0 or words.index(loose[0]) < number):
            element = self._unknown(at, *loose)
        else:
            element = words[number] if -len(words) <= number < len(words) else UNSET
        text = element if isinstance(element, str) else ""
        if prefix and self.unknowns.within(text):
            return self._unknown(at, text)
        return str(len(text)) if prefix == "#" else self.state.text(text or "_") if prefix == "!" else element

    def _default(
        self, name: str, value: Value, sign: str, operand: Sequence[Node], at: Node, quoted: bool
    ) -> list[_Piece] | None:
        """What stands in the variable's place in `${name:-operand}` and its like, or None if its value does."""
        if sign.endswith("?"):
            return None
        text = " ".join(words_of(value))
        # It is the caller's to set, or is a copy of one that is, as after TP=$1.
        inputs = [self.unknowns.whole(word) for word in words_of(value)]
        from_outside = bool(inputs) and all(unknown and unknown.is_input for unknown in inputs)
        missing = self.is_empty(text) if sign[0] == ":" else value == UNSET
        if from_outside and inputs[0]:
            missing = self.state.takes_defaults or inputs[0].derived
            self.state.took_default = True
        replaced = negated(missing) if sign.endswith("+") else missing
        if replaced is False:
            return self._spread("", quoted) if sign.endswith("+") else None
        start = operand[0].start if operand else at.end - 1
        pieces = self._between(operand, at, start, at.end - 1, quoted)
        other = "".join(piece for piece, _ in pieces)
        if isinstance(replaced, Unknown):
            own = () if sign.endswith("+") else (self.unknowns.mark(replaced),) if from_outside else text.split()
            other = " ".join(self.unknowns.either(replaced, "", [other.split(), own]))
            pieces = self._spread(other, quoted)
        if sign.endswith("="):
            self.state.assign(name, other)
        pieces = [(piece, _Kind.SPLITS if kind is _Kind.PLAIN else kind) for piece, kind in pieces]
        return pieces or self._spread("", quoted)

    def _edited(self, name: str, value: Value, rest: Sequence[Node], at: Node) -> Value:
        sign, operands = rest[0].type, list[list[Node]]()
        for node in rest:
            if node.field == "operator":
                operands.append([])
            elif operands:
                operands[-1].append(node)
        if sign == ":":
            return self._slice(name, value, [self.arithmetic.evaluate(self.text(one), at) for one in operands], at)
        if len(operands) > 2:  # an escaped / is in the pattern
            return self._unknown(at)
        texts = [self.text(one, glob.escape if index == 0 else str) for index, one in enumerate(operands)] or [""]
        edited = tuple(self._edit(word, sign, texts[0], "".join(texts[1:]), at) for word in words_of(value))
        return edited[0] if isinstance(value, str) else edited

    def _slice(self, name: str, value: Value, bounds: Sequence[int | Unknown], at: Node) -> Value:
        numbers = [bound for bound in bounds if isinstance(bound, int)]
        if len(numbers) < len(bounds) or (name != ARGUMENTS and self.unknowns.within(*words_of(value))):
            return self._unknown(at, *words_of(value))
        items = value if isinstance(value, str) else ("",) * (name == ARGUMENTS) + words_of(value)
        return items[numbers[0] :][: numbers[1] if len(numbers) > 1 else None]

    def _edit(self, text: str, sign: str, pattern: str, replacement: str, at: Node) -> str:
        if self.unknowns.within(text, pattern):
            return self._unknown(at, text, pattern)
        if sign in _CASES and not pattern:
            return _CASES[sign](text)
        if sign in ("#", "##", "%", "%%"):
            self.state.spend(len(text), len(text) ** 2)
            cuts = range(len(text) + 1)
            for cut in cuts if sign in ("#", "%%") else reversed(cuts):
                gone, kept = (text[:cut], text[cut:]) if sign[0] == "#" else (text[cut:], text[:cut])
                if found := self.matches(gone, pattern, at):
                    return kept if found is True else self._unknown(at)
            return text
        if sign in ("/", "//") and pattern and not glob.has_magic(pattern):
            self.state.spend(1, text.count(pattern) * len(replacement))
            return text.replace(pattern, replacement, 1 if sign == "/" else -1)
        return self._unknown(at)
