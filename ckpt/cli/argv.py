"""Sorting pasted flags into those that a command takes, those that cannot affect memory, and those that might."""

from __future__ import annotations

import argparse
import re
from collections.abc import Collection, Sequence
from typing import NamedTuple

from ckpt.cli import ignored_flags
from ckpt.cli.file_flags import SETTABLE_BY_FILE, flags_in
from ckpt.cli.launch_script import Flag, Flags, listed_words
from ckpt.cli.megatron_flags import may_be_unexpanded
from ckpt.cli.shell.unknowns import FLAG
from ckpt.cli.synonyms import translate_synonyms
from ckpt.cli.training_command import flag_name
from ckpt.errors import suggest

_UNEXPANDED = re.compile(r"\$[\w({@]|`")


class ClassifiedArgv(NamedTuple):
    arguments: list[str]  # for the parser
    unmodelled: list[str]
    notes: list[str]


def classify(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> ClassifiedArgv:
    """An argument `@FILE`, or a file's name in first place, stands for the flags in that file."""
    actions = parser._option_string_actions
    files, flags = _split(arguments)
    result, typed, variables = ClassifiedArgv([], [], []), dict[str, list[str]](), dict[str, str]()
    asks_for_adapters = any(argument.partition("=")[0] == "--lora-rank" for argument in arguments)
    for name, words in _translated(flags, actions, asks_for_adapters):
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
                result.arguments.extend([name] * (words.pop(0).lower() == "true"))
            else:
                result.arguments.extend(_spelled(name, values))
        elif name and not name.startswith("--"):
            result.unmodelled.append(name)
            continue
        elif name:
            if not ignored_flags.is_ignored(name, words):
                if hint := suggest(name, actions, cutoff=0.9):
                    raise ValueError(f"Unknown flag {name}.{hint}")
                result.unmodelled.append(name)
            count = int(not ignored_flags.is_switch(name))
            words = [] if ignored_flags.takes_list(name) else list(filter(_UNEXPANDED.search, words[count:]))
        result.arguments.extend(word for word in words if not _UNEXPANDED.search(word))
        result.unmodelled.extend(filter(_UNEXPANDED.search, words))
    if variables and not files:
        raise ValueError("--set gives a value to a launch script's variable. Name the script as @FILE, or drop --set.")
    for file in reversed(files):  # a later file wins over an earlier one, and the command line over all
        found = flags_in(file, parser, typed, variables)
        typed = found.taken | typed
        result.arguments.extend(word for name, values in found.taken.items() for word in _spelled(name, values))
        result.unmodelled[:0], result.notes[:0] = found.unmodelled, found.notes
    return result._replace(unmodelled=list(dict.fromkeys(result.unmodelled)))


def _translated(
    flags: Sequence[tuple[str, list[str]]], known: Collection[str], asks_for_adapters: bool
) -> list[tuple[str, list[str]]]:
    """Another trainer's flags mean what they would in a file. Ours come last and win, since advice adds them.

    Of the two spellings of the rank, only ours `asks_for_adapters` whatever switch the trainer has for them.
    """
    own = {"", "--set", *known} - SETTABLE_BY_FILE | {"--micro-batch-size", "--seq-length"}
    own |= {"--lora-rank"} if asks_for_adapters else set()
    theirs: Flags = {}
    for name, words in flags:
        if name not in own:
            theirs.pop(name, None)  # a repeated flag takes its last place, which decides between opposite switches
            theirs[name] = Flag.of(*words)
    ours = [(name, list(map(str, flag.variants[0]))) for name, flag in translate_synonyms(theirs, ()).items()]
    return [*ours, *(flag for flag in flags if flag[0] in own), *[("--adapts", ["yes"])] * asks_for_adapters]


def _split(arguments: Sequence[str]) -> tuple[list[str], list[tuple[str, list[str]]]]:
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
    """So that no value can be taken for a flag."""
    return (
        [f"{name}={values[0]}"]
        if len(values) == 1
        else [name, *(f" {one}" if one[:1] == "-" else one for one in values)]
    )


def _variable(text: str) -> tuple[str, str]:
    name, equals, value = text.removeprefix("$").partition("=")
    if not equals or not re.fullmatch(r"[A-Za-z_]\w*|[1-9]\d?", name):
        raise ValueError(f"--set takes NAME=VALUE, or 1=VALUE for the script's first argument, not {text!r}.")
    return name, value
