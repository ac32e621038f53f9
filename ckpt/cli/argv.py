"""Splitting the command line into ckpt's flags, a trainer's that cannot affect memory, and a trainer's that might."""

from __future__ import annotations

import argparse
import re
from collections.abc import Collection, Sequence

from ckpt.cli import ignored_flags, trainer_flags
from ckpt.cli.file_flags import SETTABLE_BY_FILE, flags_in
from ckpt.cli.launch_script import Flag, Flags, listed_words
from ckpt.cli.megatron_flags import may_be_unexpanded
from ckpt.cli.run_spec import RunSpec
from ckpt.cli.shell.unknowns import FLAG
from ckpt.cli.training_command import flag_name
from ckpt.errors import suggest

_UNEXPANDED = re.compile(r"\$[\w({@]|`")
_FlagList = list[tuple[str, list[str]]]  # each flag with the words after it


def classify(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> tuple[list[str], RunSpec]:
    """The arguments for `parser`, and the rest. `@FILE`, or a file's name in first place, stands for its flags."""
    actions = parser._option_string_actions
    files, flags = _split(arguments)
    parsed, typed, variables = list[str](), dict[str, list[str]](), dict[str, str]()
    # ckpt's own spelling of the rank turns LoRA on, whatever a trainer's switch says. --lora_rank does not.
    spec = RunSpec(uses_lora=any(argument.partition("=")[0] == "--lora-rank" for argument in arguments) or None)
    flags, untranslated = _translated(flags, actions, spec)
    for name, words in flags:
        if name == "--set":
            variables.update(map(_variable, words or [""]))
            continue
        if action := actions.get(name):
            count = len(words) if action.nargs in ("+", "*") else int(action.nargs != 0)
            values, words = words[:count], words[count:]
            if (unexpanded := next(filter(_UNEXPANDED.search, values), None)) and not may_be_unexpanded(name):
                raise ValueError(f"{name} has the unexpanded {unexpanded} for its value. Write the value out.")
            typed[name] = values
            if action.nargs == 0 and [word.lower() for word in words[:1]] in (["true"], ["false"]):
                parsed.extend([name] * (words.pop(0).lower() == "true"))
            else:
                parsed.extend(_spelled(name, values))
        elif name:
            if not ignored_flags.is_ignored(name, words):
                if hint := suggest(name, actions, cutoff=0.9):
                    raise ValueError(f"Unknown flag {name}.{hint}")
                spec.unmodelled.append(name)
            count = int(not ignored_flags.is_switch(name))
            words = [] if ignored_flags.takes_list(name) else list(filter(_UNEXPANDED.search, words[count:]))
        parsed.extend(word for word in words if not _UNEXPANDED.search(word))
        spec.unmodelled.extend(filter(_UNEXPANDED.search, words))
    spec.unmodelled += untranslated
    if variables and not files:
        raise ValueError("--set gives a value to a launch script's variable. Name the script as @FILE, or drop --set.")
    for file in reversed(files):  # a later file wins over an earlier one, and the command line over all
        found = flags_in(file, parser, typed, spec, variables)
        typed = found.taken | typed
        parsed.extend(word for name, values in found.taken.items() for word in _spelled(name, values))
        found.spec.unmodelled += spec.unmodelled
        found.spec.notes += spec.notes
        spec = found.spec
    spec.unmodelled = list(dict.fromkeys(spec.unmodelled))
    return parsed, spec


def _translated(flags: _FlagList, known: Collection[str], spec: RunSpec) -> tuple[_FlagList, list[str]]:
    """Like `trainer_flags.translate`. ckpt's own flags come last and win, since its advice is to append them."""
    own = {"", "--set", *known} - SETTABLE_BY_FILE | {"--micro-batch-size", "--seq-length"}
    own |= {"--lora-rank"} if spec.uses_lora else set()
    theirs: Flags = {}
    for name, words in flags:
        if name not in own:
            theirs.pop(name, None)  # a repeated flag takes its last place, which decides between opposite switches
            theirs[name] = Flag.of(*words)
    unmodelled = trainer_flags.translate(theirs, (), (), spec)
    ours = [(name, list(map(str, flag.variants[0]))) for name, flag in theirs.items()]
    return [*ours, *(flag for flag in flags if flag[0] in own)], unmodelled


def _split(arguments: Sequence[str]) -> tuple[list[str], _FlagList]:
    """The files, and each flag with the words up to the next. Words that follow no flag have no name."""
    files, flags = [], [("", list[str]())]
    for position, argument in enumerate(arguments):
        word = argument.strip(" \t\\\r\n\xa0")
        if argument.startswith("@") or (position == 0 and word and not FLAG.match(word) and "\n" not in argument):
            files.append(argument.removeprefix("@"))
            flags.append(("", []))
            continue
        is_several = FLAG.match(word) and re.search(r"\s--\w", word)  # in one pair of quotes
        for one in listed_words(word) if is_several else filter(None, [word]):
            if name := flag_name(one):
                flags.append((name, [value] if (value := one.partition("=")[2]) else []))
            else:
                flags[-1][1].append(one)
    return files, flags


def _spelled(name: str, values: Sequence[str]) -> list[str]:
    """Write `--name=value`, or pad a value that starts with a dash, so that argparse cannot take it for a flag."""
    if len(values) == 1:
        return [f"{name}={values[0]}"]
    return [name, *(f" {one}" if one[:1] == "-" else one for one in values)]


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.removeprefix("$").partition("=")
    if not equals or not re.fullmatch(r"[A-Za-z_]\w*|[1-9]\d?", name):
        raise ValueError(f"--set takes NAME=VALUE, or 1=VALUE for the script's first argument, not {text!r}.")
    return name, value
