"""The flags of Transformers' Trainer, and of the programs that are built on it, as ours.

A flag that is not understood is left as it is, and so gets listed as not modelled.
"""

from __future__ import annotations

import contextlib
import re
from collections.abc import Collection

from ckpt.cli.script import Flag, Flags, certain_value
from ckpt.memory.optimizer_names import usual_name


def _each_means(ours: str, theirs: str) -> dict[str, str]:
    return dict.fromkeys(theirs.split(), ours)


RENAMED = (
    _each_means("--model", "--model-name-or-path --pretrain --base-model --model-path --model-id --model-name")
    | _each_means("--micro-batch-size", "--per-device-train-batch-size --micro-train-batch-size")
    | _each_means("--seq-length", "--max-seq-length --max-length --model-max-length --block-size --cutoff-len")
    | _each_means("--seq-length", "--max-len --max-seq-len --seq-len")
    | _each_means("--lora-rank", "--lora-r")
    | _each_means("--lora-targets", "--lora-target-modules --lora-modules --lora-target --target-modules")
    | _each_means("--load-in-4bit", "--use-4bit --use-4bit-quantization")
    | _each_means("--load-in-8bit", "--use-8bit --use-8bit-quantization")
    | _each_means("--bnb-4bit-use-double-quant", "--double-quant --use-nested-quant --use-bnb-nested-quant")
    | _each_means("--deepspeed", "--deepspeed-config-file")
)
_ONLY_TRAINER = "--model-name-or-path", "--per-device-train-batch-size"
_DEEPSPEED = "--deepspeed", "--deepspeed-config", "--zero-stage"
_LORA = "--lora-rank", "--lora-targets", "--lora-dropout"
_LORA_SWITCHES = "--use-peft", "--use-lora", "--use-peft-lora", "--lora-enable"
_LORA_CHOICES = "--finetuning-type", "--train-type", "--tuner-type", "--sft-type"
_ON, _OFF = ("", "true", "yes", "1"), ("false", "no", "0")
_DTYPES = {"bfloat16": "--bf16", "float16": "--fp16", "float32": "--fp32", "auto": "--stored-dtype"}
_CHECKPOINTS = dict.fromkeys(_ON, "--recompute full") | dict.fromkeys(_OFF, "")
_BITS = {"4": "--load-in-4bit", "8": "--load-in-8bit", "16": ""}
_FUSED = "--attention fused"
# For each of these flags, what each of its values means.
_MEANINGS = {
    **dict.fromkeys(("--gradient-checkpointing", "--activation-checkpointing"), _CHECKPOINTS),
    **dict.fromkeys(("--bits", "--quantization-bit", "--quant-bits"), _BITS),
    **dict.fromkeys(("--use-flash-attn", "--flash-attn"), dict.fromkeys(_ON, _FUSED) | dict.fromkeys(_OFF, "")),
    "--attn-implementation": {"eager": "--attention unfused", "sdpa": "", "flash_attention_2": _FUSED},
    "--deepspeed": {f"zero{stage}": f"--zero-stage {stage}" for stage in range(4)},  # ms-swift's presets
    "--mixed-precision": {"bf16": "--bf16", "fp16": "--fp16", "no": ""},
    "--bnb-4bit-compute-dtype": {"bfloat16": "", "float16": ""},
    "--stage": {"sft": "", "pt": ""},
    "--lora-task-type": {"causal_lm": ""},
}
# These programs run several sequences for each example, hold a second model, or have a head that is not built here.
_OTHER_OBJECTIVE = re.compile(r"\b(dpo|grpo|ppo|kto|orpo|cpo|rloo|gkd|rlhf|reward|rm|distill\w*|qa|swag|clip)\b")
_HEADS = {r"\b(glue|xnli|(run|text) classification)\b": "sequence-classification", r"\bner\b": "token-classification"}


def translate(flags: Flags, program: str, typed: Collection[str], notes: list[str]) -> None:
    """`program` has the training program's path and its subcommand, and `typed` the flags on the command line."""
    is_trl = bool(re.search(r"(^|/)trl[ /]", program)) or "--use-peft" in flags
    is_trainer = is_trl or any(name in flags for name in _ONLY_TRAINER)
    if is_trl and "--lora-rank" in flags:  # TRL has no such flag, so it was added to a pasted command
        flags["--use-peft"] = _flag()
    _rename(flags)
    for name, meanings in _MEANINGS.items():
        if (value := certain_value(flags.get(name))) is not None and value in meanings:
            del flags[name]
            if meanings is not _CHECKPOINTS or not any(flag.startswith("--recompute") for flag in flags):
                _add(flags, meanings[value])
    if is_trainer and ("--load-in-4bit" not in flags or certain_value(flags["--load-in-4bit"]) in _OFF):
        flags.pop("--bnb-4bit-use-double-quant", None)  # scripts leave it on, and it then does nothing
    _accumulation(flags)
    _optimizer(flags)
    _sharding(flags, typed)
    typed = {RENAMED.get(name, name) for name in typed}
    usually_adapts = bool(re.search(r"(llamafactory-cli|swift) ", program))
    defaults = _adapters(flags, is_trl, usually_adapts)
    if defaults and not (is_trl or usually_adapts or "--lora-rank" in {*flags, *typed}):
        flags["the rank of LoRA, which is set in the program (give --lora-rank)"] = _flag()
    if is_trl:
        defaults += " --seq-length 1024"
        flags.setdefault("--dtype", flags.pop("--torch-dtype", _flag("float32")))
        if "--bf16" not in flags and not _is_on(flags, "--fp16"):
            _add(flags, "--bf16")
        notes.append(
            "TRL loads float32 weights unless --dtype says otherwise, and computes in bfloat16. Its recent releases "
            "never hold all the logits: for those, add --chunk-loss."
        )
    if is_trainer:
        given = {*typed, *flags}
        _precision(flags, not given.isdisjoint(_DEEPSPEED), "--lora-rank" in given or "--lora-rank" in defaults)
        defaults += f" --micro-batch-size {1 if 'swift ' in program else 8} --optimizer fused-adamw"
        _objective(flags, program)
    given = {*typed, *flags}
    if taken := [pair for pair in re.findall(r"--\S+ \S+", defaults) if pair.split()[0] not in given]:
        _add(flags, " ".join(taken))
        notes.append(f"Where the script is silent, its trainer's usual settings are taken: {' '.join(taken)}.")


def _rename(flags: Flags) -> None:
    for theirs, ours in RENAMED.items():
        has_value = theirs in flags and (all(flags[theirs].variants) or "4bit" in ours or "8bit" in ours)
        if has_value and (ours not in flags or ours == "--model"):  # a second name for a model is only a label
            flags.setdefault(ours, flags.pop(theirs))


def _flag(*words: str) -> Flag:
    return Flag((words,))


def _add(flags: Flags, text: str) -> None:
    for name, *words in map(str.split, re.findall(r"--\S+(?: [^-]\S*)?", text)):
        flags.setdefault(name, _flag(*words))


def _is_on(flags: Flags, name: str) -> bool:
    return certain_value(flags.get(name)) in _ON


def _accumulation(flags: Flags) -> None:
    if (steps := certain_value(flags.get("--gradient-accumulation-steps"))) and steps.isdecimal():
        del flags["--gradient-accumulation-steps"]
        _add(flags, "--accumulate" * (steps != "1"))


def _optimizer(flags: Flags) -> None:
    if name := certain_value(flags.get("--optim")):
        with contextlib.suppress(ValueError):
            _add(flags, f"--optimizer {usual_name(name)}")
            del flags["--optim"]


def _sharding(flags: Flags, typed: Collection[str]) -> None:
    """Trainer's --fsdp names a strategy, and ours counts ranks."""
    if (strategy := certain_value(flags.get("--fsdp"))) is not None and not strategy.isdecimal():
        flags["Trainer's --fsdp (for FSDP2 over N ranks, add --fsdp N)"] = flags.pop("--fsdp")
    for name in [name for name in flags if "--fsdp" in typed and re.match("Trainer's|--fsdp-.*wrap", name)]:
        del flags[name]
    if "--deepspeed" in flags:
        flags.pop("--use-deepspeed", None)


def _adapters(flags: Flags, is_trl: bool, usually_adapts: bool) -> str:
    """Most programs have a switch for LoRA, without which its other flags do nothing. Returns their defaults."""
    adapts = False if is_trl else True if usually_adapts else None
    for name in (name for name in (*_LORA_SWITCHES, *_LORA_CHOICES) if name in flags):
        value = certain_value(flags[name])
        if value not in (*_ON, *_OFF, "lora", "full"):
            return ""
        del flags[name]
        adapts = value in (*_ON, "lora")
    if adapts is False or certain_value(flags.get("--lora-rank")) == "0":
        for name in _LORA:
            flags.pop(name, None)
        return ""
    if not adapts:
        return ""
    return "--lora-rank 16 --lora-targets default --lora-dropout 0.05" if is_trl else "--lora-rank 8"


def _precision(flags: Flags, under_deepspeed: bool, adapts: bool) -> None:
    """Trainer's --bf16 and --fp16 mean autocast, and leave the weights as they were loaded. DeepSpeed casts them."""
    values = {name: certain_value(flags[name]) for name in ("--bf16", "--fp16") if name in flags}
    if None in values.values():  # the user is asked
        return
    half = next((name for name, value in values.items() if value not in _OFF), None)
    loaded = next((name for name in ("--torch-dtype", "--dtype") if certain_value(flags.get(name)) in _DTYPES), None)
    weights = _DTYPES[str(certain_value(flags.pop(loaded)))] if loaded else "--stored-dtype"
    for name in values:
        del flags[name]
    if half and under_deepspeed:
        _add(flags, half)
    else:
        if half == "--fp16" and not loaded and not adapts:  # its loss scaler refuses float16 gradients
            weights = "--fp32"
        _add(flags, f"{weights} --autocast {half.removeprefix('--')}" if half else weights)


def _objective(flags: Flags, program: str) -> None:
    name = re.sub(r"\S*/", "", program)
    words = re.sub(r"[\W_]", " ", name)
    if _OTHER_OBJECTIVE.search(words):
        flags[f"the objective of {name} (the figures are for plain fine-tuning)"] = _flag()
    for pattern, head in _HEADS.items():
        _add(flags, f"--head {head}" if re.search(pattern, words) else "")
