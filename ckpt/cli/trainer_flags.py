"""Translating other trainers' flags: those of Transformers' Trainer, the programs built on it, and old Megatron.

A flag with an equivalent in ckpt is replaced by it, so `--cutoff_len 96` becomes `--seq-length 96`. What has none, such
as `--use_peft`, goes into a `RunSpec`. A flag that is not understood stays, and so is later listed as not modelled.
"""

from __future__ import annotations

import contextlib
import itertools
import re
from collections.abc import Collection, Iterator, Mapping, Sequence

from ckpt.cli.launch_script import NO, YES, Flag, Flags, Word
from ckpt.cli.run_spec import Program, RunSpec
from ckpt.memory.optimizer_names import usual_name

Equivalent = tuple[str, ...]  # a flag of ckpt's and its value; empty where the setting changes nothing


def _switch(on: Equivalent, off: Equivalent = ()) -> dict[str, Equivalent]:
    return dict.fromkeys(("", *YES), on) | dict.fromkeys(NO, off)


_SYNONYMS = {
    "--model": "--model-name-or-path --pretrain --base-model --model-path --model-id --model-name",
    "--micro-batch-size": "--per-device-train-batch-size --micro-train-batch-size",
    "--seq-length": "--max-seq-length --max-length --model-max-length --block-size --cutoff-len --max-len "
    "--max-seq-len --seq-len",
    "--lora-targets": "--lora-target --target-modules",
    "--deepspeed": "--deepspeed-config-file",
    "--data-parallel-size": "--num-processes",
}
_FUSED = "--attention", "fused"
# For each of these flags, the equivalent of each of its values.
_EQUIVALENTS: dict[str, dict[str, Equivalent]] = {
    "--gradient-checkpointing --activation-checkpointing": _switch(("--recompute", "full"), ("--recompute", "none")),
    "--use-4bit --use-4bit-quantization": _switch(("--load-in-4bit",)),
    "--use-8bit --use-8bit-quantization": _switch(("--load-in-8bit",)),
    "--double-quant --use-nested-quant": _switch(("--bnb-4bit-use-double-quant",)),
    "--bits --quantization-bit --quant-bits": {"4": ("--load-in-4bit",), "8": ("--load-in-8bit",), "16": ()},
    "--quant-method --quantization-method": {"bnb": (), "bitsandbytes": ()},
    "--bnb-4bit-compute-dtype": {"bfloat16": (), "float16": ()},
    "--flash-attn": _switch(_FUSED) | {"fa2": _FUSED, "auto": (), "sdpa": ()},
    "--attn-implementation --attn-impl": {
        "eager": ("--attention", "unfused"), "sdpa": (), "flash_attention_2": _FUSED, "flash_attn": _FUSED
    },
    "--deepspeed": {  # ms-swift's presets
        f"{prefix}zero{stage}": ("--zero-stage", stage) for stage in "0123" for prefix in ("", "default-")
    },
    "--mixed-precision": {"bf16": ("--bf16",), "fp16": ("--fp16",), "no": ()},
    "--stage": {"sft": (), "pt": ()},
    "--lora-task-type": {"causal_lm": ()},
}  # fmt: skip
# For each of these flags, whether each of its values turns LoRA on.
_USES_LORA = {
    "--use-peft --use-lora --use-peft-lora --lora-enable": {word: word not in NO for word in ("", *YES, *NO)},
    "--finetuning-type --train-type --tuner-type --sft-type": {"lora": True, "full": False},
}
# Each program's name or module, and flags that it alone has.
_PROGRAMS: dict[Program, tuple[str, set[str]]] = {
    "trl": (r"(^|/)trl |\btrl[/.]scripts[/.]", {"--use-peft"}),
    "swift": (r"(^|/)swift( |/cli/)", {"--train-type"}),
    "llama-factory": (r"llamafactory", {"--stage", "--template"}),
}
_ONLY_TRAINER = "--model-name-or-path", "--per-device-train-batch-size"
# These programs run several sequences for each example, hold a second model, or have a head that is not built here.
_OTHER_OBJECTIVE = re.compile(r"\b(dpo|grpo|ppo|kto|orpo|cpo|rloo|gkd|rlhf|reward|rm|distill\w*|qa|swag|clip)\b")
_HEADS = {r"\b(glue|xnli|(run|text) classification)\b": "sequence-classification", r"\bner\b": "token-classification"}
_NOT_A_GPT = re.compile(r"pretrain_(t5|bert|mamba|hybrid|retro|vlm|ict|vision)\w*\.py")
_SETTINGS = re.compile(r".*\.(ya?ml|json|toml)|[+\w.]+=.*", re.IGNORECASE)  # a recipe, or an override as Hydra takes it


def translate(flags: Flags, programs: Sequence[str], typed: Collection[str], spec: RunSpec) -> list[str]:
    """Rewrite `flags` in place, set the fields that `spec` leaves open, and return what is not modelled.

    `programs` has each training command's path and subcommand, and `typed` the flags that win over these.
    """
    _old_megatron_recompute(flags)
    program = " or ".join(programs[:9])
    unmodelled = [other[0]] if (other := _NOT_A_GPT.search(program)) else []
    for word in flags[""].variants[0] if program and "" in flags else ():
        if isinstance(word, str) and _SETTINGS.fullmatch(word[-200:]):
            unmodelled.append(f"the settings in {word[-200:]}")
    if "--deepspeed-config" in flags and not any(flags.get("--deepspeed", Flag(())).variants):
        flags.pop("--deepspeed", None)  # it is a switch then
    if "--hidden-size" not in {*flags, *typed}:
        unmodelled += _objective(flags, program)
        _trainer(flags, program, typed, spec)
        unmodelled += _sharding(flags, typed)
    elif "--num-key-value-heads" in flags:  # Megatron-DeepSpeed's
        flags.setdefault("--num-query-groups", flags.pop("--num-key-value-heads"))
        flags.setdefault("--group-query-attention", Flag.of())
    return unmodelled


def _old_megatron_recompute(flags: Flags) -> None:
    """Older Megatron, and its forks, say `--checkpoint-activations` for full recompute."""
    old, group = flags.pop("--checkpoint-activations", None), flags.pop("--checkpoint-num-layers", None)
    if old is None or any(name.startswith("--recompute") for name in flags):
        return
    flags["--recompute-granularity"] = old._replace(variants=tuple(("full", *one) for one in old.variants), replaced=())
    if group is not None:
        flags["--recompute-method"] = old._replace(variants=(("uniform",),), replaced=())
        flags["--recompute-num-layers"] = group


def _trainer(flags: Flags, path: str, typed: Collection[str], spec: RunSpec) -> None:
    found = (name for name, (pattern, own) in _PROGRAMS.items() if re.search(pattern, path) or own.issubset(flags))
    program = next(found, None)
    spec.program = spec.program or program
    spec.uses_trainer |= program is not None or any(name in flags for name in _ONLY_TRAINER)
    for ours, names in _SYNONYMS.items():
        for theirs in names.split():  # a second name for a model is only a label, and is dropped
            if theirs in flags and all(flags[theirs].variants) and (ours not in flags or ours == "--model"):
                flags.setdefault(ours, flags.pop(theirs))
    for names, equivalents in _EQUIVALENTS.items():
        for name in names.split():
            _replace(flags, name, equivalents, typed)
    steps = _value(flags.get("--gradient-accumulation-steps")) or ""
    several: dict[str, Equivalent] = {steps: ("--accumulate",)} if steps.isdecimal() else {}
    _replace(flags, "--gradient-accumulation-steps", several | {"1": ("--accumulate", "false")}, typed)
    with contextlib.suppress(ValueError):
        optimizer = _value(flags.get("--optim")) or "adamw"
        _replace(flags, "--optim", {optimizer: ("--optimizer", usual_name(optimizer))}, typed)
    switches = list(_lora_switches(flags, is_settled=spec.uses_lora is not None))
    if spec.uses_lora is None and switches:
        spec.uses_lora = switches[0]
    if program == "trl" and "--fp16" not in flags:
        _replace(flags, "--bf16", {"false": ("--fp32",)}, ())  # TRL has it on unless it is turned off


def _lora_switches(flags: Flags, is_settled: bool) -> Iterator[bool]:
    for names, values in _USES_LORA.items():
        for name in names.split():
            if (value := _pop_value(flags, name, values, is_settled)) is not None:
                yield values[value]
    yield from (False for name in ("--lora-rank", "--lora-r") if _pop_value(flags, name, ["0"], False))


def _replace(flags: Flags, name: str, equivalents: Mapping[str, Equivalent], typed: Collection[str]) -> None:
    value = _pop_value(flags, name, equivalents, any(one[0] in typed for one in equivalents.values() if one))
    if value is not None and equivalents[value]:
        ours, *words = equivalents[value]
        if ours != "--recompute" or not any(other.startswith(ours) for other in flags):
            flags.setdefault(ours, Flag.of(*words))


def _pop_value(flags: Flags, name: str, values: Collection[str], is_settled: bool) -> str | None:
    """Remove a flag and return its value, if that is among `values`. With `is_settled`, an unknown one is dropped."""
    value = _value(flags.get(name), is_switch="" in values)
    if value is None and is_settled:
        flags.pop(name, None)
    if value is None or value not in values:
        return None
    _add_loose_words(flags, flags.pop(name).variants[0][value != "" :])
    return value


def _add_loose_words(flags: Flags, words: Sequence[Word]) -> None:
    """These followed a flag that has been removed. An unknown one may still hold other flags."""
    if words:
        flags[""] = Flag(tuple((*one, *words) for one in flags.get("", Flag.of()).variants))


def _value(flag: Flag | None, is_switch: bool = False) -> str | None:
    """Its first word in lower case, or "" if it has none. None if it is absent, or depends on what is unknown."""
    if flag is None or not flag.always or len(flag.variants) != 1:
        return None
    word = (*flag.variants[0], "")[0]
    if isinstance(word, str):
        return word.lower()
    has_value = any(option[:1] not in ((), ("",)) for option in word.options) or not (word.options or word.optional)
    return "" if is_switch and not has_value else None  # as in --use_peft "$@"


def _sharding(flags: Flags, typed: Collection[str]) -> Iterator[str]:
    """Trainer's --fsdp names a strategy, and ckpt's counts ranks. Yields what is not modelled."""
    if re.search("shard|wrap|offload|true", _value(flags.get("--fsdp")) or ""):
        flag = flags.pop("--fsdp")
        if "--fsdp" not in typed:
            words = itertools.chain(*flag.replaced, *flag.variants)
            _add_loose_words(flags, [word for word in words if not isinstance(word, str)])
            yield "Trainer's --fsdp (for FSDP2 over N ranks, give --fsdp N)"
    for name, flag in list(flags.items()):
        is_empty = name in ("--fsdp", "--deepspeed") and flag.variants == (("",),)
        if is_empty or ("--fsdp" in typed and re.match("--fsdp-.*wrap", name)):
            del flags[name]
    if "--deepspeed" in flags or "--zero-stage" in flags:
        flags.pop("--use-deepspeed", None)


def _objective(flags: Flags, program: str) -> Iterator[str]:
    """Sets --head from the program's name. Yields what is not modelled."""
    name = re.sub(r"\S*/", "", program)
    words = re.sub(r"[\W_]", " ", name)
    if _OTHER_OBJECTIVE.search(words):
        yield f"the objective of {name} (the figures are for plain fine-tuning)"
    for head in (head for pattern, head in _HEADS.items() if re.search(pattern, words)):
        flags.setdefault("--head", Flag.of(head))
