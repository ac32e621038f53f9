"""Other trainers' flags that mean one of ours."""

from __future__ import annotations

import re
from collections.abc import Collection

from ckpt.cli import trainer_flags
from ckpt.cli.launch_script import PROGRAM, Flag, Flags

_NOT_A_GPT = re.compile(r"pretrain_(t5|bert|mamba|hybrid|retro|vlm|ict|vision)\w*\.py")
_SETTINGS = re.compile(r".*\.(ya?ml|json|toml)|[+\w.]+=.*", re.IGNORECASE)  # a recipe, or an override as Hydra takes it


def translate_synonyms(flags: Flags, typed: Collection[str]) -> Flags:
    """`typed` has the flags that win over these.

    What cannot be put in our words gets a name that is no flag's, under which it is listed as not modelled.
    """
    flags = _with_current_recompute_flags(flags)
    program = " or ".join(str(words[0]) for words in flags.pop(PROGRAM).variants[:9]) if PROGRAM in flags else ""
    if other := _NOT_A_GPT.search(program):
        flags[other[0]] = Flag.of()
    for word in flags[""].variants[0] if program and "" in flags else ():
        if isinstance(word, str) and _SETTINGS.fullmatch(word[-200:]):
            flags[f"the settings in {word[-200:]}"] = Flag.of()
    if "--deepspeed-config" in flags and not any(flags.get("--deepspeed", Flag(())).variants):
        flags.pop("--deepspeed", None)  # it is a switch then
    if "--hidden-size" not in {*flags, *typed}:
        trainer_flags.translate(flags, program, typed)
    elif "--num-key-value-heads" in flags:  # Megatron-DeepSpeed's
        flags.setdefault("--num-query-groups", flags.pop("--num-key-value-heads"))
        flags.setdefault("--group-query-attention", Flag.of())
    return flags


def _with_current_recompute_flags(flags: Flags) -> Flags:
    """Older Megatron, and its forks, say `--checkpoint-activations` for full recompute."""
    flags = dict(flags)
    old, group = flags.pop("--checkpoint-activations", None), flags.pop("--checkpoint-num-layers", None)
    if old is None or any(name.startswith("--recompute") for name in flags):
        return flags
    flags["--recompute-granularity"] = old._replace(variants=tuple(("full", *one) for one in old.variants), replaced=())
    if group is not None:
        flags["--recompute-method"] = old._replace(variants=(("uniform",),), replaced=())
        flags["--recompute-num-layers"] = group
    return flags
