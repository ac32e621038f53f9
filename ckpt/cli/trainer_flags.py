"""The flags of Transformers' Trainer, and of the programs that are built on it, as ours.

A flag that is not understood is left as it is, and so gets listed as not modelled. What follows from the run as a
whole, such as its defaults, has to wait until every file is read: see `trainer_run.py`.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection, Mapping

from ckpt.cli.launch_script import NO, YES, Flag, Flags
from ckpt.memory.optimizer_names import usual_name


def _each_means(ours: str, theirs: str) -> dict[str, str]:
    return dict.fromkeys(theirs.split(), ours)


def _switch(on: str, off: str = "") -> dict[str, str]:
    return dict.fromkeys(("", *YES), on) | dict.fromkeys(NO, off)


_RENAMED = (
    _each_means("--model", "--model-name-or-path --pretrain --base-model --model-path --model-id --model-name")
    | _each_means("--micro-batch-size", "--per-device-train-batch-size --micro-train-batch-size")
    | _each_means("--seq-length", "--max-seq-length --max-length --model-max-length --block-size --cutoff-len")
    | _each_means("--seq-length", "--max-len --max-seq-len --seq-len")
    | _each_means("--lora-targets", "--lora-target --target-modules")
    | _each_means("--deepspeed", "--deepspeed-config-file")
    | _each_means("--data-parallel-size", "--num-processes")
)
_FUSED = "--attention fused"
# For each of these flags, what each of its values means.
_MEANINGS = {
    name: meanings
    for names, meanings in {
        "--gradient-checkpointing --activation-checkpointing": _switch("--recompute full", "--recompute none"),
        "--use-peft --use-lora --use-peft-lora --lora-enable": _switch("--adapts yes", "--adapts no"),
        "--finetuning-type --train-type --tuner-type --sft-type": {"lora": "--adapts yes", "full": "--adapts no"},
        "--use-4bit --use-4bit-quantization": _switch("--load-in-4bit"),
        "--use-8bit --use-8bit-quantization": _switch("--load-in-8bit"),
        "--double-quant --use-nested-quant": _switch("--bnb-4bit-use-double-quant"),
        "--bits --quantization-bit --quant-bits": {"4": "--load-in-4bit", "8": "--load-in-8bit", "16": ""},
        "--quant-method --quantization-method": {"bnb": "", "bitsandbytes": ""},
        "--bnb-4bit-compute-dtype": {"bfloat16": "", "float16": ""},
        "--flash-attn": _switch(_FUSED) | {"fa2": _FUSED, "auto": "", "sdpa": ""},
        "--attn-implementation --attn-impl": {
            "eager": "--attention unfused", "sdpa": "", "flash_attention_2": _FUSED, "flash_attn": _FUSED
        },
        "--deepspeed": {  # ms-swift's presets
            f"{prefix}zero{stage}": f"--zero-stage {stage}" for stage in range(4) for prefix in ("", "default-")
        },
        "--mixed-precision": {"bf16": "--bf16", "fp16": "--fp16", "no": ""},
        "--stage": {"sft": "", "pt": ""},
        "--lora-task-type": {"causal_lm": ""},
    }.items()
    for name in names.split()
}  # fmt: skip
# Each program's name or module, and flags that it alone has.
_PROGRAMS = {
    "trl": (r"(^|/)trl |\btrl[/.]scripts[/.]", {"--use-peft"}),
    "swift": (r"(^|/)swift( |/cli/)", {"--train-type"}),
    "llama-factory": (r"llamafactory", {"--stage", "--template"}),
}
_ONLY_TRAINER = "--model-name-or-path", "--per-device-train-batch-size"
# These programs run several sequences for each example, hold a second model, or have a head that is not built here.
_OTHER_OBJECTIVE = re.compile(r"\b(dpo|grpo|ppo|kto|orpo|cpo|rloo|gkd|rlhf|reward|rm|distill\w*|qa|swag|clip)\b")
_HEADS = {r"\b(glue|xnli|(run|text) classification)\b": "sequence-classification", r"\bner\b": "token-classification"}


def translate(flags: Flags, program: str, typed: Collection[str]) -> None:
    """`program` has the training program's path and its subcommand, and `typed` the flags that win over these."""
    for name, (pattern, own) in _PROGRAMS.items():
        if re.search(pattern, program) or own.issubset(flags):
            _add(flags, f"--in-trainer --in-program {name}")
    _add(flags, "--in-trainer" * any(name in flags for name in _ONLY_TRAINER))
    _objective(flags, program)
    _rename(flags)
    for name, meanings in _MEANINGS.items():
        _replace(flags, name, meanings, typed)
    steps = _value(flags.get("--gradient-accumulation-steps")) or ""
    meanings = {steps: "--accumulate"} if steps.isdecimal() else {}
    _replace(flags, "--gradient-accumulation-steps", meanings | {"1": "--accumulate false"}, typed)
    with contextlib.suppress(ValueError):
        optimizer = _value(flags.get("--optim")) or "adamw"
        _replace(flags, "--optim", {optimizer: f"--optimizer {usual_name(optimizer)}"}, typed)
    for name in ("--lora-rank", "--lora-r"):
        _replace(flags, name, {"0": "--adapts no"}, ())
    if _value(flags.get("--in-program")) == "trl" and "--fp16" not in flags:
        _replace(flags, "--bf16", {"false": "--fp32"}, ())  # TRL has it on unless it is turned off
    _sharding(flags, typed)


def _rename(flags: Flags) -> None:
    for theirs, ours in _RENAMED.items():
        # A second name for a model is only a label.
        if theirs in flags and all(flags[theirs].variants) and (ours not in flags or ours == "--model"):
            flags.setdefault(ours, flags.pop(theirs))


def _replace(flags: Flags, name: str, meanings: Mapping[str, str], typed: Collection[str]) -> None:
    """A flag whose value is not known goes too, if the command line settles what it could mean."""
    if name not in flags:
        return
    value = _value(flags[name], is_switch="" in meanings)
    if value is None and any(meaning.partition(" ")[0] in typed for meaning in meanings.values()):
        del flags[name]
    elif value is not None and value in meanings:
        (words,) = flags.pop(name).variants
        if rest := words[value != "" :]:  # they follow no flag now, and may hold others
            flags[""] = Flag(tuple(one + rest for one in flags.get("", Flag.of()).variants))
        if not (meanings[value].startswith("--recompute") and any(one.startswith("--recompute") for one in flags)):
            _add(flags, meanings[value])


def _value(flag: Flag | None, is_switch: bool = False) -> str | None:
    """Its first word in lower case, or "" if it has none. None if it is absent, or depends on what is unknown."""
    if flag is None or not flag.always or len(flag.variants) != 1:
        return None
    word = (*flag.variants[0], "")[0]
    if isinstance(word, str):
        return word.lower()
    may_be_a_value = any(option[:1] not in ((), ("",)) for option in word.options) or not (
        word.options or word.optional
    )
    return "" if is_switch and not may_be_a_value else None  # as in --use_peft "$@"


def _add(flags: Flags, text: str) -> None:
    for name, *words in map(str.split, re.findall(r"--\S+(?: [^-]\S*)?", text)):
        flags.setdefault(name, Flag.of(*words))


def _sharding(flags: Flags, typed: Collection[str]) -> None:
    """Trainer's --fsdp names a strategy, and ours counts ranks."""
    strategy = _value(flags.get("--fsdp"))
    if strategy is not None and re.search("shard|wrap|offload|true", strategy):
        flags["Trainer's --fsdp (for FSDP2 over N ranks, give --fsdp N)"] = flags.pop("--fsdp")
    for name in [name for name in flags if "--fsdp" in typed and re.match("Trainer's|--fsdp-.*wrap", name)]:
        del flags[name]
    for name in ("--fsdp", "--deepspeed"):
        if name in flags and flags[name].variants == (("",),):
            del flags[name]
    if "--deepspeed" in flags or "--zero-stage" in flags:
        flags.pop("--use-deepspeed", None)


def _objective(flags: Flags, program: str) -> None:
    name = re.sub(r"\S*/", "", program)
    words = re.sub(r"[\W_]", " ", name)
    if _OTHER_OBJECTIVE.search(words):
        flags[f"the objective of {name} (the figures are for plain fine-tuning)"] = Flag.of()
    for pattern, head in _HEADS.items():
        _add(flags, f"--head {head}" if re.search(pattern, words) else "")
