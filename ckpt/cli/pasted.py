"""Sorting pasted flags into those that a command takes, those that cannot affect memory, and those that might."""

from __future__ import annotations

import argparse
import re
from collections.abc import Sequence
from typing import NamedTuple

from ckpt.cli.megatron_flags import may_be_unexpanded
from ckpt.cli.script import BREAK, Flag, is_unexpanded, read_flags
from ckpt.errors import suggest

# Schedules, data, logging, checkpoints and launchers, by the words in their names.
_HARMLESS = re.compile(
    r"(^|-)(lr|warmup|decay|seed|init|eps|epsilon|betas?\d?|momentum|clip|iters?|samples|interval|exit|log|logging"
    r"|tensorboard|wandb|logger|timing|timeout|profile|save|load|ckpt|checkpoint|finetune|eval|split|path|dir|file"
    r"|tokenizer|dataloader|dataset|workers|master|rdzv|rank|restarts?|standalone|hysteresis|straggler|ft|tag)(-|$)"
    r"|loss-scale|^(mock-|no-)?data(-impl|-sharding)?$|^rotary-(base|percent)$|rope-scaling|^distributed-backend$"
    r"|^(eod-mask-loss|reset-position-ids|no-mmap-bin-files|use-mcore-models|use-cpu-initialization|openai-gelu)$"
    r"|^(apply-layernorm-1p|calculate-per-token-loss|accumulate-allreduce-grads-in-fp32|rampup-batch-size)$"
    r"|^(overlap-(grad-reduce|param-gather)|manual-gc|no-check-for-nan-in-loss-and-grad|no-async-tensor.*)$"
)
_NOT_HARMLESS = re.compile(r"lora-rank|pipeline|fp[48]|moe|expert|activation|offload|layer|config")
_MEGATRON_PARTS = ("core_attn", "layernorm", "mlp", "moe", "moe_act", "shared_experts", "mla_up_proj")


class Sorted(NamedTuple):
    arguments: list[str]  # for the parser
    unmodelled: list[str]
    notes: list[str]


def sort_flags(parser: argparse.ArgumentParser, arguments: Sequence[str]) -> Sorted:
    actions = parser._option_string_actions
    result = Sorted([], [], [])
    in_files: dict[str, list[str]] = {}
    for flag in read_flags(arguments):
        action, rest = actions.get(flag.name), flag.words
        if action is not None:
            values, rest = _values_for(action, flag)
            if (unexpanded := next(filter(is_unexpanded, values), None)) and not may_be_unexpanded(flag.name):
                raise ValueError(f"{flag.name} has the unexpanded {unexpanded} for its value. Write the value out.")
            if flag.in_file and (before := in_files.setdefault(flag.name, values)) != values:
                result.notes.append(
                    f"{flag.name} is given as {' '.join(before)} and as {' '.join(values)}; the last holds."
                )
            result.arguments.extend([f"{flag.name}={values[0]}"] if len(values) == 1 else [flag.name, *values])
        elif flag.name:
            if not _is_harmless(flag):
                if hint := suggest(flag.name, actions, cutoff=0.9):
                    raise ValueError(f"Unknown flag {flag.name}.{hint}")
                result.unmodelled.append(flag.name)
            rest = rest[rest.index(BREAK) :] if BREAK in rest else []
        # Standing alone, a variable may hold any flags.
        result.unmodelled.extend(word for word in rest if re.fullmatch(r"\$\{?\w*(ARG|OPT|FLAG)\S*", word, re.I))
        if not flag.in_file:
            result.arguments.extend(word for word in rest if not is_unexpanded(word))
            result.unmodelled.extend(filter(is_unexpanded, rest))
    return result._replace(unmodelled=list(dict.fromkeys(result.unmodelled)))


def _values_for(action: argparse.Action, flag: Flag) -> tuple[list[str], list[str]]:
    """A flag's values, and the words after them."""
    if action.nargs == 0:
        return [], flag.words
    words = list(flag.words)
    while words[:1] == [BREAK]:
        del words[0]
    if action.nargs != "+":
        return words[:1], words[1:]
    end = words.index(BREAK) if BREAK in words else len(words)
    return words[:end] + [word for word in words[end:] if word in _MEGATRON_PARTS], words[end:]


def _is_harmless(flag: Flag) -> bool:
    name = flag.name.removeprefix("--")
    if name.endswith("-parallel-size") and flag.words[:1] == ["1"]:
        return True
    return bool(_HARMLESS.search(name)) and not _NOT_HARMLESS.search(name.replace("layernorm", ""))
