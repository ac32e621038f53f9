"""Assignments: `=`, `+=`, arrays and their elements, and `export`, `declare` and `local`."""

from __future__ import annotations

import re

from ckpt.cli.shell.state import UNSET, Value, words_of
from ckpt.cli.shell.syntax import Node
from ckpt.cli.shell.unknowns import Unknown
from ckpt.cli.shell.words import Words, by_word


def name_in(assignment: Node) -> str:
    target = assignment.children[0]
    return (target.parts[0] if target.type == "subscript" else target).text


def reads_itself(assignment: Node) -> bool:
    """As `ARGS+=x` and `TP=$((TP * 2))` do."""
    target, sign = assignment.children[:2]
    value = assignment.source.between(sign.end, assignment.end)
    name = re.escape(name_in(assignment))
    found = re.search(rf"\$\{{{name}\b", value) or ("$((" in value and re.search(rf"\b{name}\b", value))
    return sign.type == "+=" or target.type == "subscript" or bool(found)


class Assignments:
    def __init__(self, words: Words) -> None:
        self.words, self.state, self.unknowns = words, words.state, words.unknowns
        self.locals: list[dict[str, Value]] = []  # for each function under way, the values to put back

    def assign(self, node: Node) -> None:
        name = name_in(node)
        self.state.assign(name, self.value_of(node), name in self.state.given and reads_itself(node))

    def value_of(self, node: Node) -> Value:
        """The value that the variable will have after this assignment."""
        if node.has_error:
            return self.unknowns.mark(Unknown(f"{node.excerpt} on {node.line}"))
        name, (target, sign, *nodes) = name_in(node), node.children
        appends = sign.type == "+="
        before = UNSET if self.state.get(name) is None else self.state.read(name)
        if nodes and nodes[0].type == "array":
            return self._array(nodes[0], before if appends else {} if isinstance(before, dict) else UNSET)
        text = self.words.text(nodes)
        if name in self.state.integers:
            return self.words.arithmetic.as_text(f"{name} + ({text})" if appends else text, node)
        if target.type == "subscript" or (before and not isinstance(before, str)):
            index = self.words.index(target) if target.type == "subscript" else "0"
            return self._with_element(before, index, text, appends, node)
        return "".join(words_of(before)) + text if appends else text

    def declare(self, node: Node) -> None:
        keyword, options = node.children[0].type, ""
        for word in by_word(node.parts):
            if word[0].type == "variable_assignment":
                name, text = name_in(word[0]), None
            elif (text := self.words.text(word)).startswith("-"):
                options += text
                continue
            else:
                name = text.partition("=")[0]
            if unknown := self.unknowns.within(name):  # as in export $(cat .env)
                self.state.unread[unknown.cause] = None
            if not name.isidentifier():
                continue
            if "i" in options:
                self.state.integers.add(name)
            before = self.state.read(name)
            if "A" in options:
                self.state.set(name, {})
            value = self.value_of(word[0]) if text is None else text.partition("=")[2] if "=" in text else None
            if self.locals and keyword in ("local", "declare", "typeset") and "g" not in options:
                self.locals[-1].setdefault(name, before)
                value = UNSET if value is None and "A" not in options else value
            if value is not None:
                if keyword != "export" and not set(options).isdisjoint("nlu"):
                    value = self.unknowns.mark(Unknown(f"{node.excerpt} on {node.line}"))
                self.state.assign(name, value, text is None and name in self.state.given and reads_itself(word[0]))

    def unset(self, node: Node) -> None:
        for word in self.words.fields(node.parts):
            name, _, index = word.removesuffix("]").partition("[")
            if name.isidentifier():
                value = self._with_element(self.state.read(name), index, "", False, node) if index else UNSET
                self.state.assign(name, value)

    def _array(self, node: Node, value: Value) -> Value:
        added: list[str] = []
        for word in by_word(node.parts):
            if word[0].text.startswith("[") and "]=" in (text := self.words.text(word)):
                index, _, text = text[1:].partition("]=")
                value = self._with_element((*words_of(value), *added) if added else value, index, text, False, node)
                added = []
            else:
                added += self.words.fields(word)
        return value if isinstance(value, dict) else (*words_of(value), *added)

    def _with_element(self, array: Value, index: str, text: str, appends: bool, at: Node) -> Value:
        self.state.spend(1, 10 * len(array))
        if isinstance(array, dict) and not self.unknowns.within(index):
            return {**array, index: array.get(index, "") * appends + text}
        if isinstance(number := self.words.arithmetic.evaluate(index, at), Unknown):
            return (self.unknowns.mark(number),)
        self.state.spend(abs(number) // 10)
        words = [*words_of(array)]
        words += [""] * (max(number + 1, -number) - len(words))
        words[number] = words[number] * appends + text
        return tuple(words)
