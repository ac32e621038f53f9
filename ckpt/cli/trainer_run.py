"""What Transformers' Trainer, or a program that is built on it, does with a run's flags. It imports no torch."""

from __future__ import annotations

import argparse
from typing import Any

from ckpt.cli.megatron_launch import note_unmodelled

_DEFAULTS: dict[str | None, dict[str, Any]] = {
    None: {"micro_batch_size": 8, "optimizer": "fused-adamw"},
    "trl": {"seq_length": 1024, "adapts": "no", "lora_rank": 16, "lora_targets": ["default"], "lora_dropout": 0.05},
    "swift": {"micro_batch_size": 1, "adapts": "yes", "lora_rank": 8},
    "llama-factory": {"adapts": "yes", "lora_rank": 8},
}
_HALVES = "bfloat16", "float16"
_LEAST_USUAL_RANK = 8


def define(parser: argparse.ArgumentParser) -> None:
    """`trainer_flags.py` gives these."""
    parser.add_argument("--in-trainer", action="store_true", help=argparse.SUPPRESS)
    parser.add_argument("--in-program", choices=[*filter(None, _DEFAULTS)], help=argparse.SUPPRESS)
    parser.add_argument("--adapts", choices=("yes", "no"), help=argparse.SUPPRESS)


def fill_in(args: argparse.Namespace) -> None:
    defaults = _DEFAULTS[None] | _DEFAULTS[args.in_program] if args.in_trainer else {}
    taken = {name: value for name, value in defaults.items() if getattr(args, name) is None}
    vars(args).update(taken)
    if args.adapts == "no":  # LoRA's other flags then do nothing
        args.lora_rank = None
    elif args.adapts == "yes" and args.lora_rank is None:
        args.lora_rank = _LEAST_USUAL_RANK
        note_unmodelled(args, "the rank of LoRA, which is set in the program (give --lora-rank)")
    if args.in_trainer and not args.load_in_4bit:
        args.bnb_4bit_use_double_quant = False
    if shown := [
        f"--{name.replace('_', '-')} {value[0] if isinstance(value, list) else value}"
        for name, value in taken.items()
        if name != "adapts" and (args.lora_rank or not name.startswith("lora"))
    ]:
        args.notes.append(f"Where the run's flags are silent, its trainer's defaults are taken: {' '.join(shown)}.")
    if args.in_program == "trl":
        args.notes.append(
            "TRL loads float32 weights unless --dtype says otherwise, and computes in bfloat16. Its recent releases "
            "never hold all the logits: for those, add --chunk-loss."
        )


def precision(args: argparse.Namespace) -> tuple[str | None, str | None]:
    """The weights' dtype, with None for the config's, and autocast's.

    Our --bf16 and --fp16 are the weights' dtype. Trainer's mean autocast, except under DeepSpeed, which casts them.
    """
    loaded, is_trl = args.loaded_dtype, args.in_program == "trl"
    if not args.in_trainer:
        weights = args.dtype or loaded or (args.autocast and "float32")
        return (None if weights == "auto" else weights), args.autocast
    half = args.dtype if args.dtype in _HALVES else "bfloat16" if is_trl and not args.dtype else None
    if half and (args.deepspeed or args.zero_stage):
        return half, args.autocast
    autocast = args.autocast or half
    # The loss scaler refuses float16 gradients, and LLaMA-Factory widens whatever it trains.
    is_widened = (autocast == "float16" and not loaded) or (args.in_program == "llama-factory" and args.fsdp == 1)
    if (is_widened and not args.lora_rank) or (not loaded and (is_trl or args.dtype == "float32")):
        return "float32", autocast
    return (None if loaded == "auto" else loaded), autocast
