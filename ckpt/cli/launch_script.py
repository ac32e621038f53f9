"""Finding the flags in a file: those of a launch script's training command, or all of a plain list of flags."""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from ckpt.cli.ignored_flags import takes_value
from ckpt.cli.shell.commands import FUSED_ATTENTION, Command
from ckpt.cli.shell.files import script_text
from ckpt.cli.shell.interpreter import Interpreter
from ckpt.cli.shell.state import words_of
from ckpt.cli.shell.unknowns import FLAG, MARK, ScriptError, Unknown
from ckpt.cli.training_command import TrainingCommand, flag_name, training_commands

_RANKS = {"--nproc-per-node": "--nproc-per-node", "--nnodes": "--nnodes"}
_RANKS |= {"--num-gpus": "--nproc-per-node", "--num-nodes": "--nnodes"}  # deepspeed's
_RANKS["--num-processes"] = "--data-parallel-size"  # accelerate's
# With these, `accelerate launch` decides the precision and the sharding.
_LAUNCHER_SETS_MEMORY = re.compile(r"fsdp|deepspeed|zero|megatron|offload|mixed-precision|fp8|^--config-file$")
_SLURM_NODES = re.compile(r"^#SBATCH\b.{0,200}?\s(?:--nodes[= ]|-N ?)(\d+)(?!\S)", re.MULTILINE)
_SLURM_TASKS = re.compile(r"--ntasks(-per-node)?[= ](?!1\b)")
_COMMENT = re.compile(r"`#[^`\n]*`|(?<!\S)#.*")
_OPENS_WITH_FLAG = re.compile(rf"""(?:\s*+\w++ += *\[)?(?:[\s"'“‘\[(]|- )*+{FLAG.pattern}""")  # noqa: RUF001
_LISTED_WORD = re.compile(r"""(?:"[^"\n]*"|'[^'\n]*'|\$\([^()\n]*\)|[^\s\\])+""")
_SEVERAL = re.compile(rf"\s*+{FLAG.pattern}[^\s=]++\s|\s++{FLAG.pattern}|{FLAG.pattern}\S++\s++--")
_QUOTES = str.maketrans("“”‘’", "\"\"''")  # noqa: RUF001

Word = str | Unknown


class Flag(NamedTuple):
    variants: tuple[tuple[Word, ...], ...]  # the words after it, on each path through the script that has it
    depends_on: Unknown | None = None  # the condition that decides between the paths
    always: bool = True  # whether every path has it
    replaced: tuple[tuple[Word, ...], ...] = ()  # its words where it was given before

    @staticmethod
    def of(*words: Word) -> Flag:
        """A flag that has these words whichever branches the script takes."""
        return Flag((words,))


Flags = dict[str, Flag]  # by name; under "" are the words that follow no flag
YES, NO = ("true", "yes", "1"), ("false", "no", "0")  # the words that may follow a switch


class NoTrainingCommand(ScriptError):
    pass


class Script(NamedTuple):
    flags: Flags
    programs: list[str]  # the path and the subcommand of each command that may be the one that trains
    notes: list[str]
    took_default: bool


def listed_words(text: str) -> list[str]:
    """Split flags that were copied from a script or a Python list, dropping its quotes, brackets and commas."""
    text = re.sub(
        r"""\b\w++\+?=(?=[("'\[]*--|[(\[]\s)|(?<=["']),(?=["'])""", " ", _COMMENT.sub("", text.translate(_QUOTES))
    )
    words = []
    for word in _LISTED_WORD.findall(text):
        word = re.sub(r"^[\[(]+(?=--)", "", re.sub("[\"']", "", word)).rstrip(",;")
        # Brackets that pair up belong to a value, as in --moe-layer-freq ([0]*3+[1]*58).
        opened = sum(map(word.count, "([")) - sum(map(word.count, ")]"))
        word = word.lstrip("([") if opened > 0 else word.rstrip(")]") if opened < 0 else word
        words += word.split() if _SEVERAL.match(word) else [word]
    return [word for word in words if word not in ("", "-")]


def read_script(name: str, run_flags: Collection[str], given: Mapping[str, str], takes_defaults: bool) -> Script:
    """`run_flags` has the flags that describe a run, and `given` the values that the user gives variables."""
    path = Path(name).expanduser()
    if not path.exists() or path.is_dir():
        raise ValueError(f"There is no file {name!r} to read flags from. For a model's name or config, use --model.")
    try:
        return _Reader(name, Interpreter(path, given, takes_defaults)).read(path, run_flags)
    except RecursionError:
        raise ScriptError("is nested too deeply to follow") from None


class _Reader:
    def __init__(self, name: str, shell: Interpreter) -> None:
        self.name, self.shell, self.state, self.unknowns = name, shell, shell.state, shell.state.unknowns
        self.notes: list[str] = []
        self.programs: dict[str, None] = {}
        self.has_tasks = False  # whether the script asks Slurm for several tasks
        self._of_choice = functools.cache(self._of_choice_anew)

    def read(self, path: Path, run_flags: Collection[str]) -> Script:
        text = script_text(path, self.unknowns)
        self.state.allow(len(text))
        if _OPENS_WITH_FLAG.match(_COMMENT.sub("", text)) and not re.search(r"[$`]", _COMMENT.sub("", text)):
            return Script(self._flags(listed_words(text)), [], [], False)
        self.has_tasks = bool(_SLURM_TASKS.search(text))
        if nodes := _SLURM_NODES.search(text):
            for variable in ("SLURM_NNODES", "SLURM_JOB_NUM_NODES"):
                self.state.assign(variable, nodes[1])
        self.shell.follow(text)
        commands = list({command.words: command for command in reversed(self.shell.commands.recorded)}.values())[::-1]
        self.state.spend(sum(len(command.words) for command in commands) // 2)
        strays = list(_stray_flags(self.shell.commands.recorded))
        if calls := training_commands(commands, self.unknowns, set(run_flags) - set(_RANKS)):
            flags = self._of_calls(calls, strays)
        else:
            flags = self._of_fragment(commands, strays)
        for name in self.state.given if not self.state.unread else ():
            if not name.isdecimal() and name not in self.state.asked_for:
                self.notes.append(f"{self.name} does not use ${name}, so --set {name} changes nothing.")
        if unread := ", ".join(list(self.state.unread)[:5]):
            self.notes.append(
                f"{self.name} takes settings from {unread}, which is not read. It is taken to change no flag."
            )
        return Script(flags, list(self.programs), self.notes, self.state.took_default)

    def _of_calls(self, calls: Sequence[TrainingCommand], strays: Sequence[Command]) -> Flags:
        first = calls[0].command
        if first.after_exit:
            self.notes.append(f"As it stands {self.name} exits on {first.after_exit}. It is read as if it went on.")
        if strays:
            self.notes.append(
                f"In {self.name}, {strays[0].node.line} starts with a flag, which bash would not pass on: the line "
                "before it is empty, is a comment, or lacks its backslash. Such flags are counted here."
            )
        more = [word for stray in strays for word in stray.words]
        lines = " and ".join(list(dict.fromkeys(call.command.node.line for call in calls))[:3])
        conditions = (call.command.depends_on for call in calls)
        depends_on = next((unknown for unknown in conditions if unknown and unknown.variable), None)
        depends_on = depends_on or Unknown(f"which of the {len(calls)} training commands, on {lines}, is meant")
        return self._either(depends_on, [self._of_call(call, more) for call in calls])

    def _of_call(self, call: TrainingCommand, more: Sequence[str]) -> Flags:
        if call.command.node.has_error:
            raise call.command.node.refusal()
        flags: Flags = {}
        for name, flag in self._flags(call.launcher).items():
            if name in _RANKS:
                flags[_RANKS[name]] = flag._replace(replaced=(), variants=tuple(one[:1] for one in flag.variants))
            elif _LAUNCHER_SETS_MEMORY.search(name):
                flags[name] = flag
        if "--data-parallel-size" not in flags and (count := call.implied_processes(self.has_tasks)):
            flags.setdefault("--nproc-per-node", Flag.of(count))
        nodes = call.implied_nodes
        if nodes and "--nproc-per-node" in flags and not any(map(self.unknowns.whole, call.launcher)):
            flags.setdefault("--nnodes", Flag.of(nodes))
        flags |= self._flags([*call.arguments, *more])
        self.programs[self.unknowns.show(call.program[-200:])] = None
        if "--hidden-size" in flags and all(call.command.environment.get(name) == "0" for name in FUSED_ATTENTION):
            flags.setdefault("--attention-backend", Flag.of("unfused"))
        return flags

    def _of_fragment(self, commands: Sequence[Command], strays: Sequence[Command]) -> Flags:
        """For a file with no training command: lines that start with a flag, and unused variables that hold flags."""
        if broken := next((command for command in commands if command.node.has_error), None):
            raise broken.node.refusal()
        words = [word for stray in strays for word in stray.words]
        for name in self.state.unused():
            held = " ".join(words_of(self.state.read(name))).split()
            if held and self.unknowns.holds_flags(held[0]):
                words += held
        if not words:
            raise NoTrainingCommand("has no training command with flags in it")
        return self._flags(words)

    def _flags(self, words: Iterable[str]) -> Flags:
        flags: Flags = {}
        name, values = "", list[Word]()
        for word in (*self._split(words), None):
            self.state.spend()
            if word is not None and not self.unknowns.holds_flags(word):
                values.append(self._word(word))
                continue
            choice = self.unknowns.whole(word) if word else None
            # As in --lr $X, where X is "1" or "2 --bf16".
            if choice and any(option and not self.unknowns.holds_flags(option[0]) for option in choice.options):
                values.append(dataclasses.replace(choice, options=(("",),)))
            _add(flags, name, Flag.of(*values))
            name, values = flag_name(word or ""), []
            if choice:
                for inner, flag in self._of_choice(word).items():
                    self.state.spend(len(flag.variants) + len(flags.get(inner, flag).variants))
                    _add(flags, inner, flag)
            elif word and (value := word.partition("=")[2]):
                values.append(self._word(value))
            if unknown := self.unknowns.within(name):  # as in --${PRECISION}
                name, values = "", [dataclasses.replace(unknown.derived, holder=unknown.holder)]
        return flags

    def _split(self, words: Iterable[str]) -> Iterator[str]:
        """A word may hold several flags, unless it is the value of one such as --wandb-notes."""
        before = ""
        for word in words:
            if word.startswith("--") and (choice := self.unknowns.whole(word[2:])) and choice.options:  # --$PRECISION
                options = tuple(("--" + "".join(option[:1]), *option[1:]) for option in choice.options)
                yield self.unknowns.mark(dataclasses.replace(choice, options=options))
            elif not FLAG.match(word.lstrip()) and self.unknowns.holds_flags(word):
                yield from filter(None, re.split(f"({MARK.pattern})|\\s", word))
            elif not _SEVERAL.match(word):
                yield word
            elif takes_value(flag_name(before)) and "=" not in before:
                yield "text"
            else:
                yield from self._split(word.split())
            before = word

    def _word(self, word: str) -> Word:
        if (unknown := self.unknowns.within(word)) is None:
            return word.strip().strip("\"'“”‘’").rstrip(",")  # noqa: RUF001
        if MARK.sub("", word).strip():  # as $DIR/data, which is one value whatever DIR is
            return dataclasses.replace(unknown, options=(("",),), optional=False)
        # Its options hold no flags. Those that are unknown in their turn may.
        inner = (self.unknowns.whole(one) for one in sorted(self.unknowns.possible_words(MARK.findall(word))))
        loose = [one for one in inner if one and not one.options]
        if needed := next((one for one in loose if not one.optional), None):
            return dataclasses.replace(needed, holder=unknown.holder)
        return unknown

    def _of_choice_anew(self, mark: str) -> Flags:
        choice = self.unknowns.whole(mark)
        assert choice is not None
        return self._either(dataclasses.replace(choice, options=()), [self._flags(one) for one in choice.options])

    def _either(self, depends_on: Unknown, paths: Sequence[Flags]) -> Flags:
        merged: Flags = {}
        for name in dict.fromkeys(name for path in paths for name in path):
            found = [path[name] for path in paths if name in path]
            variants = tuple(dict.fromkeys(variant for flag in found for variant in flag.variants))
            self.state.spend(len(paths) + len(variants))
            is_same = len(found) == len(paths) and found.count(found[0]) == len(found)
            always = len(found) == len(paths) and all(flag.always for flag in found)
            merged[name] = found[0] if is_same else Flag(variants, depends_on, always)
        return merged


def _add(flags: Flags, name: str, flag: Flag) -> None:
    """Record a flag. As in argparse, a repeated flag replaces the earlier one."""
    if (before := flags.get(name)) is None:
        flags[name] = flag
    elif flag.always and name:
        flags[name] = flag._replace(replaced=tuple(dict.fromkeys(before.replaced + before.variants))[-20:])
    else:
        variants = tuple(dict.fromkeys(before.variants + flag.variants))
        flags[name] = Flag(variants, flag.depends_on or before.depends_on, before.always, before.replaced)


def _stray_flags(commands: Sequence[Command]) -> Iterator[Command]:
    """Lines that start with a flag, and a flag's value on the line after it."""
    awaits_value = False
    for command in commands:
        starts_with_flag = bool(FLAG.match(command.words[0].lstrip()))
        if starts_with_flag or (awaits_value and len(command.words) == 1):
            yield command
        awaits_value = starts_with_flag and bool(FLAG.match(command.words[-1]))
