"""Other trainers' flags that mean one of ours."""

from __future__ import annotations

from collections.abc import Collection

from ckpt.cli.script import Flag, Flags

_OF_TRAINER = {
    "--model-name-or-path": "--model",
    "--per-device-train-batch-size": "--micro-batch-size",
    "--max-seq-length": "--seq-length",
    "--max-length": "--seq-length",
    "--model-max-length": "--seq-length",
    "--block-size": "--seq-length",
}
_CHECKPOINTING = "--gradient-checkpointing", "--activation-checkpointing"
_ONLY_TRAINER = "--model-name-or-path", "--per-device-train-batch-size"
_DEEPSPEED = "--deepspeed", "--deepspeed-config", "--zero-stage"
_WEIGHTS = {"bfloat16": "--bf16", "float16": "--fp16", "float32": "--fp32", "auto": "--stored-dtype"}
_SWITCHED_ON = Flag(((),))


def in_our_words(flags: Flags, recompute: frozenset[str], typed: Collection[str]) -> Flags:
    """`recompute` has our recompute flags, and `typed` the flags on the command line."""
    flags = _with_todays_recompute(flags, recompute)
    if "--hidden-size" in flags:
        return flags
    if any(name in flags for name in _ONLY_TRAINER):
        _translate_precision(flags, any(name in flags or name in typed for name in _DEEPSPEED))
    return _from_trainer(flags, recompute)


def _translate_precision(flags: Flags, under_deepspeed: bool) -> None:
    """Trainer's --bf16 and --fp16 mean autocast, and leave the weights as they were loaded. DeepSpeed casts them."""
    values = {name: _value(flags[name]) for name in ("--bf16", "--fp16") if name in flags}
    if None in values.values():  # the user is asked
        return
    half = next((name for name, value in values.items() if value not in ("false", "no", "0")), None)
    loaded = next((name for name in ("--torch-dtype", "--dtype") if _value(flags.get(name)) in _WEIGHTS), None)
    weights = _WEIGHTS[str(_value(flags.pop(loaded)))] if loaded else "--stored-dtype"
    if half and under_deepspeed:
        return
    for name in values:
        del flags[name]
    if half:
        flags.setdefault("--autocast", Flag(((half.removeprefix("--"),),)))
    if half or loaded:
        flags[weights] = _SWITCHED_ON


def _from_trainer(flags: Flags, recompute: frozenset[str]) -> Flags:
    """Transformers' Trainer, and the scripts around it."""
    for theirs, ours in _OF_TRAINER.items():
        if theirs in flags and all(flags[theirs].variants) and ours not in flags:
            flags[ours] = flags.pop(theirs)
    if (steps := _value(flags.get("--gradient-accumulation-steps"))) and steps.isdecimal():
        del flags["--gradient-accumulation-steps"]
        flags |= {"--accumulate": _SWITCHED_ON} if steps != "1" else {}
    for name in _CHECKPOINTING:
        if (switch := _value(flags.get(name))) in ("", "true", "false") and recompute.isdisjoint(flags):
            del flags[name]
            flags |= {"--recompute": Flag((("full",),))} if switch != "false" else {}
    if (sharding := _value(flags.get("--fsdp"))) is not None and not sharding.isdecimal():  # ours counts ranks
        flags["Trainer's --fsdp"] = flags.pop("--fsdp")  # to be listed as not modelled
    return {
        name: flag for name, flag in flags.items() if name not in ("--lora-rank", "--lora-r") or _value(flag) != "0"
    }


def _value(flag: Flag | None) -> str | None:
    """None unless it is certain."""
    if flag is None or not flag.always or len(flag.variants) != 1:
        return None
    word = (*flag.variants[0], "")[0]
    return word.lower() if isinstance(word, str) else None


def _with_todays_recompute(flags: Flags, recompute: frozenset[str]) -> Flags:
    """Older Megatron, and its forks, say `--checkpoint-activations` for full recompute."""
    flags = dict(flags)
    old, group = flags.pop("--checkpoint-activations", None), flags.pop("--checkpoint-num-layers", None)
    if old is None or not recompute.isdisjoint(flags):
        return flags
    flags["--recompute-granularity"] = old._replace(variants=tuple(("full", *one) for one in old.variants), replaced=())
    if group is not None:
        flags["--recompute-method"] = old._replace(variants=(("uniform",),), replaced=())
        flags["--recompute-num-layers"] = group
    return flags
