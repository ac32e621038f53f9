"""Parsing bash with tree-sitter, and the places where its grammar needs help."""

from __future__ import annotations

import bisect
import functools
import itertools
import re
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ckpt.cli.shell.unknowns import MARK, ScriptError

if TYPE_CHECKING:
    import tree_sitter

# Recovering from errors takes the parser quadratic time, so it is stopped at many times what a sound script needs.
_SECONDS, _SECONDS_PER_BYTE = 0.5, 5e-6
# It cannot be stopped while it takes apart a pipeline that has no end.
_MOST_PIPES = 2500
_OPENERS = ("if", "case", "for", "while", "{", "(", '"', "`", "$(", "$((", "${", "[", "[[", "<<")
_CHUNK, _MOST_PASSES = 4096, 6
_ONE_LINE = (
    "command",
    "variable_assignments",
    "declaration_command",
    "unset_command",
    "file_redirect",
    "redirected_statement",
)

# The grammar loses the second $ of $A/$B/c and the second backtick of `# a comment`, ends a word at a backslash that
# continues the line, and reads $10 as ${10}. Escapes are matched so that they are passed over.
_MISREAD = re.compile(
    r"""(?P<drop>`#[^`\n]*`|(?<=[\w="'}])\\\n(?=[\w"'$]))|\\.|\$\$|\$(?P<name>[A-Za-z_]\w*|\d)""", re.ASCII
)
# In ${GLOBAL:-$((MICRO * 8))} it sees a command, unless the arithmetic is quoted.
_DEFAULT_SUM = re.compile(r'(\$\{\w++:?[-=+])(\$\(\([^\n"]{0,200}?\)\))\}')

# It wants a semicolon in `for x do`.
_BARE_FOR = re.compile(r"\b(for[ \t]++\w++)(?=[ \t]++do\b)")


class Source:
    def __init__(self, data: bytes, place: str) -> None:
        self.data, self.place = data, place

    @functools.cached_property
    def line_ends(self) -> list[int]:
        return [found.start() for found in re.finditer(b"\n", self.data)]

    def between(self, start: int, end: int) -> str:
        return self.data[start:end].decode(errors="replace")


class Node:
    def __init__(self, raw: tree_sitter.Node, source: Source, field: str | None = None) -> None:
        self._raw, self.source, self.field = raw, source, field
        self.type, self.start, self.end = raw.type, raw.start_byte, raw.end_byte
        self.named, self.has_error = raw.is_named, raw.has_error

    @functools.cached_property
    def children(self) -> list[Node]:
        cursor, children = self._raw.walk(), []
        more = cursor.goto_first_child()
        while more and cursor.node is not None:
            children.append(Node(cursor.node, self.source, cursor.field_name))
            more = cursor.goto_next_sibling()
        return children

    @functools.cached_property
    def parts(self) -> list[Node]:
        """The children, less punctuation, keywords and comments."""
        return [child for child in self.children if child.named and child.type != "comment"]

    def fields(self, name: str) -> list[Node]:
        return [child for child in self.children if child.field == name]

    @property
    def text(self) -> str:
        return self.source.between(self.start, self.end)

    @property
    def excerpt(self) -> str:
        text = " ".join(self.source.between(self.start, min(self.end, self.start + 40)).split())
        return MARK.sub("...", text) + "..." * (self.end > self.start + 40)

    @property
    def line(self) -> str:
        """As "line 4". The place of a sourced file or of an evaluated string has {} for the number, or nothing."""
        return self.source.place.replace("{}", str(bisect.bisect_left(self.source.line_ends, self.start) + 1), 1)

    def walk(self) -> Iterator[Node]:
        waiting = [self]
        while waiting:
            yield (node := waiting.pop())
            if node.type not in ("command", "string", "array"):  # the statements in these are substitutions'
                waiting.extend(reversed(node.parts))

    def refusal(self) -> ScriptError:
        node = self
        while inner := next((child for child in node.children if child.has_error and child.children), None):
            if node.type == "ERROR" and any(child.type in _OPENERS for child in node.children):
                break
            node = inner
        node = next((child for child in node.children if child.type in _OPENERS), node)
        start = self.source.data.rfind(b"\n", 0, node.start) + 1
        near = MARK.sub("...", self.source.between(start, start + 60).partition("\n")[0].strip())
        return ScriptError(f"cannot be read as bash near {node.line} ({near}): look for an unclosed quote or block")


def parse(text: str, place: str = "line {}") -> Node:
    if text.count("|") - 2 * text.count("||") > _MOST_PIPES:
        raise ScriptError(f"has more than {_MOST_PIPES} pipes")
    text = _BARE_FOR.sub(r"\1;", _DEFAULT_SUM.sub(r'\1"\2"}', _MISREAD.sub(_plainer, text)))
    data = (text + "\n").encode(errors="replace")
    for _ in range(_MOST_PASSES):
        root = _parse_once(Source(data, place))
        if not (ends := sorted(_missed_line_ends(root))):
            return root
        data = b";".join(data[start:end] for start, end in itertools.pairwise([0, *ends, len(data)]))
    raise root.refusal()


def _parse_once(source: Source) -> Node:
    import tree_sitter
    import tree_sitter_bash

    deadline = time.thread_time() + _SECONDS + _SECONDS_PER_BYTE * len(source.data)
    try:
        tree = tree_sitter.Parser(tree_sitter.Language(tree_sitter_bash.language())).parse(
            lambda start, _: source.data[start : start + _CHUNK],
            progress_callback=lambda *_: time.thread_time() > deadline,
        )
    except ValueError:
        raise ScriptError("cannot be read as bash") from None
    return Node(tree.root_node, source)


def _missed_line_ends(root: Node) -> Iterator[int]:
    """After `A=1 B=2` or `a | b | c`, the grammar may take the next line for more of the same command."""
    for node in root.walk():
        if node.type in _ONE_LINE and not node.has_error:
            words = [child for child in node.children if child.type != "comment"]
            for left, right in itertools.pairwise(words):
                gap = root.source.data[left.end : right.start]
                if left.named and b"\n" in gap and (b"#" in gap or b"\n" in gap.replace(b"\\\n", b"")):
                    yield left.end
                    if left.field == "redirect" and words[0].type == "variable_assignment":  # A=1 2> /dev/null
                        yield max(one.end for one in words if one.type == words[0].type and one.end < left.end)
                    if left.type != "variable_assignment" or right.type != "variable_assignment":
                        break  # what follows was not parsed as what it is


def _plainer(found: re.Match[str]) -> str:
    return "" if found["drop"] else f"${{{found['name']}}}" if found["name"] else found[0]
