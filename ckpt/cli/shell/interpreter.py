"""Following a script's statements in order. Where a condition is unknown, both ways are followed: see NOTE [marks]."""

from __future__ import annotations

import contextlib
import functools
import glob
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path

from ckpt.cli.shell import conditions
from ckpt.cli.shell.assignments import Assignments, name_in, reads_itself
from ckpt.cli.shell.commands import Commands
from ckpt.cli.shell.state import ARGUMENTS, FUNCTION, OUTPUT, STEPS_TO_PARSE, Body, DeadEnd, State
from ckpt.cli.shell.syntax import Node, parse
from ckpt.cli.shell.unknowns import Truth, Unknown, any_of, negated
from ckpt.cli.shell.words import MOST_ITEMS, Words, by_word

# An error in one of these, on one line, costs no more than its own value.
_SIMPLE = ("command", "variable_assignment", "declaration_command", "test_command")


class Interpreter:
    def __init__(self, path: Path, given: Mapping[str, str], takes_defaults: bool) -> None:
        self.state = State(given, takes_defaults)
        self.words = Words(self.state, self._substitute)
        self.assignments = Assignments(self.words)
        self.commands = Commands(self.assignments, path, self.run, self.run_text)
        self._handlers: dict[str, Callable[[Node], object]] = {
            "command": self._command,
            "redirected_statement": self._redirected,
            "variable_assignment": self._assignment,
            "declaration_command": self._declaration,
            "unset_command": self.assignments.unset,
            "test_command": self._test,
            "compound_statement": self._group,
            "negated_command": self._negated,
            "list": self._list,
            "pipeline": self._pipeline,
            "subshell": lambda node: self.state.subshell(lambda: self._all(node.parts)),
            "if_statement": self._if,
            "case_statement": self._case,
            "for_statement": self._for,
            "c_style_for_statement": self._counted_for,
            "while_statement": self._while,
            "function_definition": self._define,
        }

    def follow(self, text: str) -> None:
        with contextlib.suppress(DeadEnd):
            self.run_text(text, "line {}")

    def run_text(self, text: str, place: str) -> None:
        self.state.spend(STEPS_TO_PARSE + len(text) // 8)
        root = parse(text, place)
        for node in root.walk():
            if node.type == "variable_assignment" and not node.has_error:
                self.state.spend(0, node.end - node.start)
                if not reads_itself(node) or "--" in node.text:
                    self.state.own.add(name_in(node))
        self.run(root)

    def run(self, node: Node) -> None:
        self.state.spend()
        if node.has_error:
            _require_contained_error(node)
        if handler := self._handlers.get(node.type):
            handler(node)
        else:
            self._all(node.parts)

    def _all(self, nodes: Iterable[Node]) -> None:
        for node in nodes:
            self.run(node)

    def _succeeds(self, nodes: Iterable[Node]) -> Truth:
        self._all(nodes)
        return self.state.succeeded

    def _substitute(self, node: Node) -> str:
        return self.commands.capture(lambda: self.state.subshell(lambda: self._all(node.parts)), node)

    def _assignment(self, node: Node) -> None:
        if "$(" not in (text := node.text) and "`" not in text:
            self.state.set_status(True)
        self.assignments.assign(node)

    def _declaration(self, node: Node) -> None:
        self.assignments.declare(node)
        self.state.set_status(True)

    def _command(self, node: Node, more: Sequence[Node] = (), stdin: str | None = None) -> None:
        settings = [part for part in node.parts if part.type == "variable_assignment"]
        stdin = self._input(node.parts, stdin)
        words = [child for child in node.children if child.field in ("name", "argument") or child.type == "ERROR"]
        arguments = self.words.fields([*words, *more])
        if not arguments:  # as in A=1 $EMPTY
            self._all(settings)
            return
        with self.state.temporarily({name_in(part): self.assignments.value_of(part) for part in settings}):
            self.commands.call(arguments, node, stdin)

    def _input(self, redirects: Iterable[Node], stdin: str | None) -> str | None:
        for redirect in redirects:
            if redirect.type == "herestring_redirect":
                stdin = self.words.text(redirect.parts)
            elif redirect.type == "heredoc_redirect":
                parts = {part.type: part for part in redirect.parts}
                if body := parts.get("heredoc_body"):
                    is_quoted = "heredoc_start" in parts and not parts["heredoc_start"].text[0].isalnum()
                    stdin = body.text if is_quoted else self.words.here_document(body)
        return stdin

    def _redirected(self, node: Node) -> None:
        """The grammar gives a redirect the arguments that follow it, and the whole of `a && b` for b's."""
        redirects = [part for part in node.parts if part.field != "body"]
        redirects += [part for redirect in redirects for part in redirect.parts if part.type == "file_redirect"]
        more = [
            part
            for redirect in redirects
            for word in (*by_word(redirect.fields("destination"))[1:], redirect.fields("argument"))
            for part in word
        ]

        def run(body: Node) -> None:
            if body.type in ("list", "pipeline"):
                (self._list if body.type == "list" else self._pipeline)(body, run)
                return
            if body.has_error:
                _require_contained_error(body)
            stdin, action = self._input(redirects, None), functools.partial(self.run, body)
            if body.type == "command":
                action = functools.partial(self._command, body, more, stdin)
            self._write(redirects, action)

        for body in node.fields("body"):
            run(body)
        if not node.fields("body"):
            self.commands.print_unknown(node)

    def _write(self, redirects: Iterable[Node], action: Body) -> None:
        """A file that the script writes may be a job that it goes on to submit. Nothing reaches the disk."""
        for redirect in redirects:
            sign, paths = redirect.children[0].type, by_word(redirect.fields("destination"))
            if sign in (">", ">>", "&>", "&>>", ">&") and paths:
                name = OUTPUT + self.words.text(paths[0]).removeprefix("./")
                text = self.commands.capture(action)
                self.state.set(name, str(self.state.get(name) or "") + text if ">>" in sign else text)
                return
        action()

    def _test(self, node: Node) -> None:
        if node.children[0].type == "((":
            self._group(node)
        else:
            self.state.set_status(conditions.of_brackets(self.words, node))

    def _group(self, node: Node) -> None:
        if node.children[0].type == "((":
            self.state.set_status(self._is_nonzero(self.words.inside(node), node))
        else:
            self._all(node.parts)

    def _is_nonzero(self, text: str, at: Node) -> Truth:
        result = self.words.arithmetic.evaluate(text, at)
        return result if isinstance(result, Unknown) else result != 0

    def _negated(self, node: Node) -> None:
        self.state.set_status(negated(self._succeeds(node.parts)))

    def _list(self, node: Node, run_last: Callable[[Node], None] | None = None) -> None:
        links = []
        while node.type == "list":  # `a && b || c` is (a && b) || c
            links.append((any(child.type == "&&" for child in node.children), node.parts[-1]))
            node = node.parts[0]
        self.run(node)
        for is_and, right in reversed(links):
            goes_on = self.state.succeeded if is_and else negated(self.state.succeeded)
            run = run_last if run_last and right is links[0][1] else self.run
            stop = functools.partial(self.state.set_status, not is_and)
            self._choose([(goes_on, functools.partial(run, right)), (True, stop)])

    def _pipeline(self, node: Node, run_last: Callable[[Node], None] | None = None) -> None:
        for part in node.parts[:-1]:
            self.commands.capture(functools.partial(self.state.subshell, functools.partial(self.run, part)))
        self.state.subshell(lambda: (run_last or self.run)(node.parts[-1]))

    def _choose(self, arms: Iterable[tuple[Truth, Body]]) -> None:
        """Follow the first arm whose condition holds, and those before it whose conditions may."""
        depends_on, bodies = None, list[Body]()
        for truth, body in arms:
            if truth is not False:
                bodies.append(body)
            if truth is True:
                break
            depends_on = depends_on or truth or None
        else:
            bodies.append(lambda: self.state.set_status(True))
        if depends_on:
            self.state.fork(depends_on, *bodies)
        else:
            bodies[0]()

    def _if(self, node: Node) -> None:
        def arm(clause: Node) -> tuple[Truth, Body]:
            then = next((child.start for child in clause.children if child.type == "then"), clause.start)
            parts = [part for part in clause.parts if not part.type.endswith("_clause")]
            body = functools.partial(self._all, [part for part in parts if part.start > then])
            return clause.type == "else_clause" or self._succeeds(part for part in parts if part.start < then), body

        self._choose(map(arm, [node, *(part for part in node.parts if part.type.endswith("_clause"))]))

    def _case(self, node: Node) -> None:
        subject = self.words.assumed(self.words.text(node.fields("value")))
        items = [part for part in node.parts if part.type == "case_item"]

        def matches(item: Node) -> Truth:
            patterns = (self.words.text(word, glob.escape) for word in by_word(item.fields("value")))
            return any_of(self.words.matches(subject, pattern, item) for pattern in patterns)

        def choose(first: int) -> None:
            self._choose((matches(items[at]), functools.partial(enter, at)) for at in range(first, len(items)))

        def enter(at: int) -> None:
            self._all(part for part in items[at].parts if part.field != "value")
            if (ending := items[at].children[-1].type) in (";&", ";;&") and at + 1 < len(items):
                (enter if ending == ";&" else choose)(at + 1)

        choose(0)

    def _for(self, node: Node) -> None:
        name = node.fields("variable")[0].text
        listed = any(child.type == "in" for child in node.children)
        items = iter(
            self.state.passed(self.words.fields(node.fields("value")) if listed else self.state.words(ARGUMENTS))
        )

        def advance(depends_on: Unknown | None) -> Truth:
            item = self.state.unknowns.mark(depends_on) if depends_on else next(items, None)
            if item is not None:
                self.state.assign(name, item)
            # An unknown item may be any number of words.
            return unknown.derived if item and (unknown := self.state.unknowns.whole(item)) else item is not None

        self._loop(node, advance)

    def _counted_for(self, node: Node) -> None:
        def clause(name: str) -> Truth:
            parts = node.fields(name)
            return not parts or self._is_nonzero(self.words.text(parts), node)

        clause("initializer")
        self._loop(node, lambda _: clause("condition"), lambda: clause("update"))

    def _while(self, node: Node) -> None:
        def holds(_: Unknown | None) -> Truth:
            truth = self._succeeds(part for part in node.parts if part.field == "condition")
            return negated(truth) if node.children[0].type == "until" else truth

        self._loop(node, holds)

    def _loop(self, node: Node, goes_on: Callable[[Unknown | None], Truth], update: Body = lambda: None) -> None:
        def once() -> None:
            self.state.fork(None, lambda: self._all(node.fields("body")), label="continue")
            update()

        def repeat() -> None:
            depends_on = Unknown(f"the loop on {node.line}")
            for _ in range(MOST_ITEMS + 1):
                if (truth := goes_on(None)) is False:
                    return
                if isinstance(truth, Unknown) or self.state.pending("break"):
                    depends_on = truth if isinstance(truth, Unknown) else self.state.pending("break") or depends_on
                    break
                if self.state.steps < self.state.allowed // 2:
                    break
                once()

            def one_more() -> None:
                goes_on(depends_on)
                once()

            # The rounds that are left make unknown what they assign, and then what is computed from that.
            for _ in range(2):
                self.state.fork(depends_on, one_more, lambda: None)

        self.state.fork(None, repeat, label="break")

    def _define(self, node: Node) -> None:
        self.commands.functions.append(node.fields("body")[0])
        self.state.set(node.fields("name")[0].text + FUNCTION, str(len(self.commands.functions) - 1))


def _require_contained_error(node: Node) -> None:
    """After any other error, the tree's statements may not be the script's."""
    if node.type in _SIMPLE or (node.children and node.children[0].type == "(("):
        if "\n" in node.text.replace("\\\n", ""):
            raise node.refusal()
    elif node.type == "ERROR" or any(child.has_error and not child.named for child in node.children):
        raise node.refusal()
