"""Classifying each flag in a file: used, ignored, listed as not modelled, or refused because its value is unknown."""

from __future__ import annotations

import argparse
import dataclasses
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path

from ckpt.cli import ignored_flags, megatron_flags, trainer_flags
from ckpt.cli.launch_script import NO, YES, Flag, NoTrainingCommand, Script, Word, read_script
from ckpt.cli.run_spec import RunSpec
from ckpt.cli.shell.unknowns import ScriptError, Unknown
from ckpt.errors import PolicyError, suggest
from ckpt.flags import add_arguments, policy_from_args


def _names_from(define: Callable[[argparse.ArgumentParser], object]) -> frozenset[str]:
    define(parser := argparse.ArgumentParser(add_help=False))
    return frozenset(parser._option_string_actions)


_RECOMPUTE = _names_from(add_arguments)
# A file may only describe the run. Flags such as --target, --output and --trust-remote-code must be typed.
SETTABLE_BY_FILE = (_names_from(megatron_flags.define) - {"--pipeline-stage"}) | _RECOMPUTE | {
    "--model", "--num-layers", "--encoder-num-layers", "--seq-length", "--encoder-seq-length", "--decoder-seq-length",
    "--image-size", "--micro-batch-size", "--bf16", "--fp16", "--fp32", "--autocast", "--attention", "--optimizer",
    "--accumulate", "--fsdp", "--zero-stage", "--chunk-loss", "--load-in-4bit", "--load-in-8bit", "--lora-rank",
    "--lora-r", "--lora-modules", "--lora-targets", "--lora-target-modules", "--lora-dropout", "--images",
    "--bnb-4bit-use-double-quant", "--use-bnb-nested-quant", "--deepspeed", "--deepspeed-config", "--dtype",
    "--torch-dtype", "--head",
}  # fmt: skip
_OWN_OPTIONS = ("--output", "--plot", "--json", "--target", "--trust-remote-code", "--budget", "--policy", "--kept")
# Ways to say one thing: any of them on the command line replaces all of them in a file.
_ALTERNATIVES = (
    {"--vocab-size", "--padded-vocab-size", "--pad-vocab-size-to"},
    {"--position-embedding-type", "--use-rotary-position-embeddings", "--no-position-embedding"},
    {"--num-layers-per-virtual-pipeline-stage", "--num-virtual-stages-per-pipeline-rank"},
    {"--load-in-4bit", "--load-in-8bit"},
    {"--data-parallel-size", "--nproc-per-node"},
)
# On the command line these add to a file's recompute flags. Any other recompute flag replaces the file's.
_AMENDING = {"--recompute-method", "--recompute-num-layers", "--recompute-modules", "--distribute-saved-activations"}
_MAY_HOLD_FLAGS = re.compile(r"ARG|OPT|FLAG|PARAM|EXTRA", re.IGNORECASE)
_MOST_NAMED = 6
# What to say of a file that is given as a launch script and cannot be one, by its suffix.
_PROGRAM = (
    "is a Python program, and not a bash script or a list of flags. It is never run. Describe the run with --model "
    "and its flags, or call ckpt.estimate(model, step) inside the program."
)
_RECIPE = (
    "is a file of settings, and not a bash script or a list of flags. Give its settings as flags, as in --model NAME "
    "--seq-length 2048 --micro-batch-size 4 --lora-rank 16."
)
_JSON = "is JSON, and not a bash script. Give a model's config with --model, and DeepSpeed's with --deepspeed."
_NO_SCRIPTS = {".py": _PROGRAM, ".ipynb": _PROGRAM, ".yaml": _RECIPE, ".yml": _RECIPE, ".toml": _RECIPE, ".json": _JSON}

Typed = Mapping[str, Sequence[str]]  # the flags of the command line and of later files, with their values


@dataclasses.dataclass
class FileFlags:
    spec: RunSpec
    taken: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    unresolved: dict[str, Unknown] = dataclasses.field(default_factory=dict)  # by the flag that depends on it
    reads_arguments: bool = False  # the script passes its own arguments on as flags, as with "$@"


def flags_in(
    name: str, parser: argparse.ArgumentParser, typed: Typed, spec: RunSpec, variables: Mapping[str, str]
) -> FileFlags:
    """`typed` and `spec` win over the file. The result's spec has only this file's notes and unmodelled flags."""
    classifier = _FlagClassifier(name, parser, typed)
    try:
        script, cautious = _read_both_ways(name, variables)
    except ScriptError as error:
        usual = f"{error}. Give the flags themselves, or a model's config with --model."
        raise ValueError(f"{name} {_NO_SCRIPTS.get(Path(name).suffix.lower(), usual)}") from None
    result = classifier.classify(script, spec)
    if result.unresolved:
        raise ValueError(_unresolved_message(name, result.unresolved))
    found = result.spec
    found.notes += script.notes
    assumed = ["$@"] if result.reads_arguments else []
    if cautious is not None:
        other = classifier.classify(cautious, spec)
        assumed += [unknown.cause for unknown in other.unresolved.values()]
        assumed += [
            words[0]
            for flag, words in other.taken.items()
            if words != result.taken.get(flag) and words[:1] and words[0][:1] == "$"
        ]
        assumed += [flag for flag in other.spec.unmodelled if flag not in found.unmodelled and flag.startswith("$")]
    if assumed:
        found.notes.append(f"{name} is read with no value for {_listed(assumed)}. To give one, use --set NAME=VALUE.")
    return result


def _read_both_ways(name: str, variables: Mapping[str, str]) -> tuple[Script, Script | None]:
    """Read with defaults such as ${TP:-2}, and again without. The difference shows which defaults matter."""
    run_flags = SETTABLE_BY_FILE | {"--model-name-or-path"}
    try:
        script = read_script(name, run_flags, variables, takes_defaults=True)
    except NoTrainingCommand:  # as it may only print its usage when it has no arguments
        return read_script(name, run_flags, variables, takes_defaults=False), None
    try:
        return script, read_script(name, run_flags, variables, takes_defaults=False) if script.took_default else None
    except ScriptError:
        script.notes.append(f"{name} is read with its own defaults. To change one, use --set NAME=VALUE.")
        return script, None


class _FlagClassifier:
    def __init__(self, file: str, parser: argparse.ArgumentParser, typed: Typed) -> None:
        self.file, self.actions, self.typed = file, parser._option_string_actions, typed
        dests = {self.actions[name].dest for name in typed if name in self.actions}
        self.overridden = {name for name, action in self.actions.items() if action.dest in dests}
        self.overridden.update(*(names for names in _ALTERNATIVES if not names.isdisjoint(typed)))
        if (_RECOMPUTE - _AMENDING).intersection(typed):
            is_full = [word.lower() for word in typed.get("--recompute-granularity", ())] == ["full"]
            self.overridden |= _RECOMPUTE - ({"--recompute-method", "--recompute-num-layers"} if is_full else set())

    def classify(self, script: Script, above: RunSpec) -> FileFlags:
        spec = dataclasses.replace(above, unmodelled=[], notes=[])
        result, own, flags = FileFlags(spec), [], dict(script.flags)
        untranslated = trainer_flags.translate(flags, script.programs, self.typed, spec)
        for name, flag in flags.items():
            action = self.actions.get(name) if name in SETTABLE_BY_FILE else None
            self._note_unknown_words(name, flag, action, result)
            if action is not None:
                if name not in self.overridden:
                    self._take(name, flag, action, result)
            elif name in _OWN_OPTIONS:
                own.append(name)
            elif not name or name in _RECOMPUTE:  # `ckpt plan` has no recompute flags, since a plan replaces them
                continue
            elif not all(ignored_flags.is_ignored(name, one) for one in flag.variants):
                spec.unmodelled.append(name)
                if len(spec.unmodelled) < 100 and (hint := suggest(name[:100], SETTABLE_BY_FILE - {name}, cutoff=0.9)):
                    spec.notes.append(f"{self.file} has the unknown flag {name}.{hint}")
        spec.unmodelled += untranslated
        if own:
            spec.notes.append(f"Only the command line sets {_listed(own)}, so that in {self.file} is passed over.")
        if "--policy" in self.typed:
            self._drop_unusable_recompute_flags(result)
        return result

    def _take(self, name: str, flag: Flag, action: argparse.Action, result: FileFlags) -> None:
        readings = {_values(action, variant) for variant in flag.variants} | (set() if flag.always else {None})
        values = next(iter(readings))
        unknown_words = (word for word in values or () if not isinstance(word, str))
        unknown = flag.depends_on if len(readings) > 1 else next(unknown_words, None)
        if unknown and megatron_flags.may_be_unexpanded(name) and action.nargs != 0:
            result.taken[name] = [unknown.cause]
        elif unknown and action.metavar == "FILE" and name not in _RECOMPUTE:  # the script may write it as it runs
            result.spec.unmodelled.append(name)
        elif unknown:
            result.unresolved[name] = unknown
        elif values is not None:
            words = result.taken[name] = [word for word in values if isinstance(word, str)]
            if action.nargs not in (0, "?", "*") and not any(words):
                raise ValueError(f"{self.file} leaves {name} with no value. Give {name} on the command line.")
            for before in {_values(action, variant) for variant in flag.replaced[-1:]} - {values, None}:
                shown = " ".join(word if isinstance(word, str) else word.cause for word in before or ())
                result.spec.notes.append(f"{name} is given as {shown} and as {' '.join(words)}; the last holds.")

    def _note_unknown_words(self, name: str, flag: Flag, action: argparse.Action | None, result: FileFlags) -> None:
        """An unknown word that is no flag's value, such as $EXTRA_ARGS, may hold any flags. List it."""
        if action is not None:
            count, is_list = int(action.nargs != 0), action.nargs in ("+", "*")
        else:
            count, is_list = int(bool(name) and not ignored_flags.is_switch(name)), ignored_flags.takes_list(name)
        for words in (*flag.replaced, *flag.variants):
            for word in words[count:]:
                if isinstance(word, str) or word.options:
                    continue
                label = f"${word.holder}" if word.holder and not word.is_input else word.cause
                if word.optional:
                    result.reads_arguments |= word.variable.isdecimal() and not is_list
                elif not is_list or _MAY_HOLD_FLAGS.search(label):
                    result.spec.unmodelled.append(label)

    def _drop_unusable_recompute_flags(self, result: FileFlags) -> None:
        """With --policy, the file's recompute flags only add a row, so bad ones are dropped with a note."""
        settings = {name: " ".join(words) or True for name, words in result.taken.items() if name in _RECOMPUTE}
        reason = next(
            (f"they depend on {unknown.cause}." for name, unknown in result.unresolved.items() if name in _RECOMPUTE),
            "",
        )
        try:
            if not _RECOMPUTE.intersection(self.typed):
                policy_from_args(settings)
        except PolicyError as error:
            reason = reason or str(error)
        if reason:
            result.spec.notes.append(f"The recompute flags in {self.file} are passed over: {reason}")
            for name in _RECOMPUTE:
                result.taken.pop(name, None)
                result.unresolved.pop(name, None)


def _values(action: argparse.Action, words: tuple[Word, ...]) -> tuple[Word, ...] | None:
    """The words that are this flag's value. None for a switch that is off, as in Trainer's `--bf16 False`."""
    if action.nargs == 0:
        first = words[0] if words else ""
        if isinstance(first, str):
            return None if first.lower() in NO else ()
        is_yes_or_no = any(word.lower() in YES + NO for option in first.options for word in option[:1])
        return (first,) if is_yes_or_no else ()
    if action.nargs in ("+", "*"):
        return words[:1] + tuple(word for word in words[1:] if isinstance(word, str) or not word.optional)
    return words[:1]


def _unresolved_message(file: str, unresolved: Mapping[str, Unknown]) -> str:
    first = next(iter(unresolved.values()))
    flags = [name for name, unknown in unresolved.items() if unknown.cause == first.cause]
    holder = first.holder if first.holder != first.variable else ""
    through = f" (through ${holder})" if holder else ""
    variable = first.variable or holder
    remedy = f"give the variable a value, as in --set {variable}=VALUE" if variable else "settle it in the script"
    others = [unknown.cause for unknown in unresolved.values() if unknown.cause != first.cause]
    return (
        f"In {file}, {_listed(flags)} depend{'s' * (len(flags) == 1)} on {first.cause}{through}, which is not known. "
        f"Give {flags[0] if len(flags) == 1 else 'those that the run has'} on the command line, or {remedy}."
        + (f" Other flags depend on {_listed(others)}." if others else "")
    )


def _listed(names: Collection[str]) -> str:
    names = list(dict.fromkeys(names))
    if len(names) > _MOST_NAMED:
        names[_MOST_NAMED - 1 :] = [f"{len(names) - _MOST_NAMED + 1} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
