"""What a simple command does to a script: builtins, functions and nested shells. Any other command is only recorded."""

from __future__ import annotations

import functools
import itertools
import os.path
import re
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from ckpt.cli.shell import conditions
from ckpt.cli.shell.assignments import Assignments
from ckpt.cli.shell.files import script_text
from ckpt.cli.shell.state import ARGUMENTS, FUNCTION, OUTPUT, STATUS, Body, DeadEnd
from ckpt.cli.shell.syntax import Node
from ckpt.cli.shell.unknowns import MARK, Unknown

_PREFIXES = ("time", "nohup", "exec", "builtin")
_SHELL = re.compile(r"(.*/)?(ba|z|da)?sh")
# These take a command as one string, or a script on their input.
_REMOTE = ("ssh", "pdsh", "sbatch", "qsub", "bsub", "tmux", "screen", "su")
# As in `cd "$DIR" && TP=4`, scripts do not test these.
_SUCCEED = frozenset(
    {":", "true", "mkdir", "rm", "cp", "mv", "ln", "touch", "chmod", "sleep", "wait", "ulimit", "umask", "trap"}
    | {"module", "conda", "shopt", "clear"}
)
_ENVIRONMENTS = re.compile(r"(activate|rc|profile|conda|setvars|set_env|mamba)(\.sh)?$|^/etc/")

FUSED_ATTENTION = "NVTE_FLASH_ATTN", "NVTE_FUSED_ATTN"  # Transformer Engine's switches
_WATCHED = (*FUSED_ATTENTION, "CUDA_VISIBLE_DEVICES", "NPROC_PER_NODE", "NNODES")
_SETS_WATCHED = re.compile(rf"\b({'|'.join(_WATCHED)})=(\w*(?:,\d+)*)")


class Command(NamedTuple):
    words: tuple[str, ...]
    node: Node
    depends_on: Unknown | None  # the condition that decides whether the script runs it
    after_exit: str  # the line on which the script has already stopped, if it has
    environment: dict[str, str]  # those of `_WATCHED` that are set as it starts


class Commands:
    def __init__(
        self, assignments: Assignments, path: Path, run: Callable[[Node], None], run_text: Callable[[str, str], None]
    ) -> None:
        self.assignments, self.words, self.state = assignments, assignments.words, assignments.state
        self.unknowns, self._path, self._run, self._run_text = self.state.unknowns, path, run, run_text
        self.recorded: list[Command] = []
        self.functions: list[Node] = []
        self._folders = Path.cwd(), path.resolve().parent.parent
        self._calls: list[str] = []  # the functions under way
        self._sourced: set[Path] = set()
        self._captures: list[Node | None] = []
        self._exit = ""
        for name, value in {"0": str(path), "BASH_SOURCE": str(path), "PWD": "."}.items():
            self.state.set(name, MARK.sub("?", value))

    def call(self, words: Sequence[str], node: Node, stdin: str | None = None) -> None:
        self.state.spend(1 + len(words) // 4)
        while words and words[0] in _PREFIXES:
            words = words[1:]
        if not words:
            self.state.set_status(True)
        elif (at := self._undecided(words)) is not None and (choice := self.unknowns.whole(words[at])):
            calls = ([*words[:at], *option, *words[at + 1 :]] for option in choice.options)
            self.state.fork(choice.derived, *(functools.partial(self.call, one, node, stdin) for one in calls))
        elif function := self.state.get(words[0] + FUNCTION):
            self._function(str(function), words[1:])
        elif not self._builtin(words[0], words[1:], node, stdin):
            self._external(words, node, stdin)

    def capture(self, body: Body, substitution: Node | None = None) -> str:
        """What the body prints."""
        self._captures.append(substitution)
        try:
            with self.state.temporarily({OUTPUT: ""}):
                body()
                return self.state.text(OUTPUT)
        finally:
            self._captures.pop()

    def print_unknown(self, node: Node, *inputs: str) -> None:
        if self._captures:
            unknown, node = self.unknowns.within(*inputs), self._captures[-1] or node
            self._print(self.unknowns.mark(unknown.derived if unknown else Unknown(f"{node.excerpt} on {node.line}")))

    def _print(self, text: str) -> None:
        if self._captures:
            self.state.set(OUTPUT, self.state.text(OUTPUT) + text)

    def _undecided(self, words: Sequence[str]) -> int | None:
        """The place of a word that decides which program runs, and has several known options."""
        for at, word in enumerate(words):
            if word.endswith(".py"):
                break
            options = unknown.options if (unknown := self.unknowns.whole(word)) else ()
            if options and (at == 0 or any(one.endswith(".py") for option in options for one in option)):
                return at
        return None

    def _function(self, number: str, arguments: Sequence[str]) -> None:
        if choice := self.unknowns.whole(number):  # branches define it in different ways
            numbers = (one for option in choice.options for one in option)
            self.state.fork(choice.derived, *(functools.partial(self._function, one, arguments) for one in numbers))
            return
        if self._calls.count(number) > 2 and (depends_on := self.state.depends_on):  # it calls itself to try again
            self.state.set_status(depends_on)
            return
        self._calls.append(number)
        self.assignments.locals.append(hidden := {ARGUMENTS: self.state.read(ARGUMENTS)})
        self.state.set(ARGUMENTS, tuple(arguments))
        try:
            self.state.fork(None, lambda: self._run(self.functions[int(number)]), label="return")
        finally:
            self._calls.pop()
            self.assignments.locals.pop()
            for name, value in hidden.items():
                self.state.set(name, value)

    def _builtin(self, name: str, arguments: Sequence[str], node: Node, stdin: str | None) -> bool:
        state, first = self.state, arguments[0] if arguments else ""
        count = int(first) if re.fullmatch("[1-9][0-9]?", first) else 1
        if name in ("test", "["):
            state.set_status(conditions.of_arguments(self.words, arguments[: -1 if name == "[" else None], node))
        elif name in ("break", "continue"):
            state.jump(name, count)
        elif name in ("return", "exit"):
            state.set(STATUS, first or state.text(STATUS))
            state.jump(name)
            if name == "exit" and state.depends_on:
                raise DeadEnd
            # Reading goes on, as a script that prints its usage and exits still tells what it would run.
            self._exit = self._exit or node.line
        elif name == "eval":
            unknown = self.unknowns.whole(first.partition("=")[0])
            if unknown and not unknown.options and len(arguments) == 1 and not re.search("conda|mamba", unknown.cause):
                state.unread[unknown.cause] = None
            self._nested(" ".join(arguments), node)
        elif name in ("source", "."):
            self._source(first, arguments[1:])
        elif name == "let":
            for text in arguments:
                result = self.words.arithmetic.evaluate(text, node)
                state.set_status(result if isinstance(result, Unknown) else result != 0)
        elif name in ("read", "mapfile", "readarray", "getopts"):
            self._read(name, arguments, node, stdin)
        elif name == "false":
            state.set_status(False)
        elif name in _SUCCEED or self._changes(name, arguments, count) or self._prints(name, arguments, node, stdin):
            state.set_status(True)
        else:
            return False
        return True

    def _changes(self, name: str, arguments: Sequence[str], count: int) -> bool:
        if name == "shift":
            self.state.set(ARGUMENTS, self.state.words(ARGUMENTS)[count:])
        elif name == "set" and "--" in arguments:
            self.state.set(ARGUMENTS, tuple(arguments[arguments.index("--") + 1 :]))
        elif name == "set" and arguments and not arguments[0].startswith(("-", "+")):
            self.state.set(ARGUMENTS, tuple(arguments))
        elif name in ("cd", "pushd") and arguments:
            self.state.set("PWD", os.path.join(self.state.text("PWD"), arguments[-1]))
        return name in ("shift", "set", "cd", "pushd", "popd")

    def _prints(self, name: str, arguments: Sequence[str], node: Node, stdin: str | None) -> bool:
        operands = [word for word in arguments if not re.fullmatch("-[a-zA-Z]*-?", word)]
        if name == "echo":
            options = arguments[0] if arguments and re.fullmatch("-[neE]+", arguments[0]) else ""
            self._print(" ".join(arguments[bool(options) :]) + "\n" * ("n" not in options))
        elif name == "printf" and list(arguments[:1]) == ["-v"] and len(arguments) > 2:
            self.state.assign(arguments[1], self.capture(lambda: self._prints(name, arguments[2:], node, None)))
        elif name == "printf":
            if len(arguments) > 1 and (form := re.fullmatch(r"%[sdq]( |\\n)?", arguments[0])):
                self._print("".join(word + (form[1] or "").replace("\\n", "\n") for word in arguments[1:]))
            else:
                self.print_unknown(node)
        elif name == "cat" and not arguments and stdin is not None:
            self._print(stdin)
        elif name == "pwd":
            self._print(self.state.text("PWD") + "\n")
        elif name == "expr" and all(re.fullmatch(r"-?(0|[1-9]\d*)|[-+*/%()]", word) for word in arguments):
            self._print(self.words.arithmetic.as_text(" ".join(arguments), node) + "\n")
        elif name == "seq":
            self._print("\n".join(self.words.numbers(["1"] * (len(arguments) == 1) + [*arguments], node)))
        elif name in ("dirname", "basename", "realpath", "readlink", "expr"):
            if len(operands) != 1 or self.unknowns.within(*operands):
                self.print_unknown(node, *operands)
            else:
                folder, file = os.path.split(operands[0].rstrip("/"))
                self._print({"dirname": folder or ".", "basename": file}.get(name, operands[0]) + "\n")
        else:
            return False
        return True

    def _read(self, name: str, arguments: Sequence[str], node: Node, stdin: str | None) -> None:
        if name == "getopts" and not self.state.passed(self.state.words(ARGUMENTS)):
            self.state.set_status(False)
            return
        unknown = Unknown(f"the words that {name} reads on {node.line}")
        names = [word for word in arguments if word.isidentifier()] + ["OPTARG"] * (name == "getopts")
        whole = stdin if len(names) == 1 and "" in arguments else None  # read -d '' ARGS <<EOF
        for variable in names:
            self.state.assign(variable, self.unknowns.mark(unknown) if whole is None else whole.strip())
        self.state.set_status(unknown)

    def _source(self, name: str, arguments: Sequence[str]) -> None:
        self.state.set_status(True)
        if _ENVIRONMENTS.search(name[-100:]):
            return
        text = self.state.get(OUTPUT + name.removeprefix("./"))
        places = (Path(self.state.text("PWD"), name), self._path.parent / name)
        if text is None and (path := next(filter(self._is_the_projects, places), None)):
            text = script_text(path, self.unknowns)
            self.state.allow(len(text) * (path.resolve() not in self._sourced))
            self._sourced.add(path.resolve())
        if text is None:
            self.state.unread[self.unknowns.show(name[-100:])] = None
            return
        with self.state.temporarily({"BASH_SOURCE": name} | ({ARGUMENTS: tuple(arguments)} if arguments else {})):
            self.state.fork(None, lambda: self._run_text(str(text), f"line {{}} of {name}"), label="return")

    def _is_the_projects(self, path: Path) -> bool:
        """Whether a sourced file is in the project. One elsewhere belongs to the training machine, and is not read."""
        return os.path.isfile(path) and any(map(path.resolve().is_relative_to, self._folders))

    def _nested(self, text: str, node: Node) -> None:
        """A mark whose options have pipes or redirects in them has to be parsed as each of those."""
        for mark in dict.fromkeys(MARK.findall(text)):
            choice = self.unknowns.whole(mark)
            if choice and re.search(r"(^| )[\d&]?[|;&<>]|\$", " ".join(itertools.chain(*choice.options))):
                texts = (text.replace(mark, " ".join(option)) for option in choice.options)
                self.state.spend(1, text.count(mark) * sum(map(len, itertools.chain(*choice.options))))
                self.state.fork(choice.derived, *(functools.partial(self._nested, one, node) for one in texts))
                return
        self._run_text(text, node.line)

    def _external(self, words: Sequence[str], node: Node, stdin: str | None) -> None:
        if scripts := self._scripts_in(words, stdin):
            settings = (word.partition("=") for word in words if re.match(r"[A-Za-z_]\w*=", word))
            with self.state.temporarily({name: value for name, _, value in settings if name.isidentifier()}):
                for text, arguments in scripts:
                    with self.state.temporarily({ARGUMENTS: tuple(arguments)}):
                        self.state.subshell(functools.partial(self._nested, text, node))
            return
        environment = {name: value for name in _WATCHED if isinstance(value := self.state.get(name), str)}
        # As `env`, `docker -e` and `srun --export` take them.
        environment.update(pair for word in words for pair in _SETS_WATCHED.findall(word))
        self.recorded.append(Command(tuple(words), node, self.state.depends_on, self._exit, environment))
        self.print_unknown(node)
        self.state.set_status(Unknown(f"whether {node.excerpt} succeeds on {node.line}"))

    def _scripts_in(self, words: Sequence[str], stdin: str | None) -> list[tuple[str, Sequence[str]]]:
        """The text that a command hands to another shell, with that shell's arguments."""
        shell = None
        for at, word in enumerate(words):
            if word.endswith(".py") and " " not in word:
                return []
            if shell is not None and re.fullmatch("-[a-z]*c[a-z]*", word[:9]) and at + 1 < len(words):
                return [(words[at + 1], words[at + 3 :])]
            is_run = at == 0 or shell is not None or words[0] in _REMOTE
            if is_run and isinstance(written := self.state.get(OUTPUT + word.removeprefix("./")), str) and word:
                return [(written, words[at + 1 :])]
            shell = at if _SHELL.fullmatch(word[-100:]) else shell
        if stdin is not None and (shell is not None or words[0] in _REMOTE):
            return [(stdin, ())]
        texts = (word.removeprefix("--wrap=") for word in words[1:] if words[0] in _REMOTE)
        return [(text, ()) for text in texts if " " in text and any(map(self.unknowns.holds_flags, text.split()))]
