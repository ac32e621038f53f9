"""What a training command says about its run that no flag of ckpt's can, such as which trainer it starts."""

from __future__ import annotations

import argparse
from dataclasses import dataclass, field
from typing import Any, Literal

Program = Literal["trl", "swift", "llama-factory"]  # each is built on Transformers' Trainer

_TRAINER_DEFAULTS: dict[str, Any] = {"micro_batch_size": 8, "optimizer": "fused-adamw"}
_PROGRAM_DEFAULTS: dict[Program | None, dict[str, Any]] = {
    None: {},
    "trl": {"seq_length": 1024, "lora_rank": 16, "lora_targets": ["default"], "lora_dropout": 0.05},
    "swift": {"micro_batch_size": 1, "lora_rank": 8},
    "llama-factory": {"lora_rank": 8},
}
_LEAST_USUAL_RANK = 8


@dataclass
class RunSpec:
    """`argv.classify` makes it from the command line and its files, and the commands find it in `args.spec`."""

    uses_trainer: bool = False  # Transformers' Trainer, by itself or inside `program`
    program: Program | None = None
    uses_lora: bool | None = None  # by a switch such as --use_peft; with None, a rank turns LoRA on
    unmodelled: list[str] = field(default_factory=list)  # what could affect memory, and is not in the estimate
    notes: list[str] = field(default_factory=list)  # what was assumed, for the report

    def fill_in(self, args: argparse.Namespace) -> None:
        """Give the trainer's defaults to the flags that are unset. Call it after every file has been read."""
        defaults = _TRAINER_DEFAULTS | _PROGRAM_DEFAULTS[self.program] if self.uses_trainer else {}
        taken = {name: value for name, value in defaults.items() if getattr(args, name) is None}
        vars(args).update(taken)
        if self.uses_lora is None and self.program:
            self.uses_lora = self.program != "trl"
        if self.uses_lora is False:  # LoRA's other flags then do nothing
            args.lora_rank = None
        elif self.uses_lora and args.lora_rank is None:
            args.lora_rank = _LEAST_USUAL_RANK
            self.unmodelled.append("the rank of LoRA, which is set in the program (give --lora-rank)")
        if self.uses_trainer and not args.load_in_4bit:
            args.bnb_4bit_use_double_quant = False
        if shown := [
            f"--{name.replace('_', '-')} {value[0] if isinstance(value, list) else value}"
            for name, value in taken.items()
            if args.lora_rank or not name.startswith("lora")
        ]:
            self.notes.append(f"Where the run's flags are silent, its trainer's defaults are taken: {' '.join(shown)}.")
        if self.program == "trl":
            self.notes.append("TRL loads float32 weights unless --dtype says otherwise, and computes in bfloat16.")

    def precision(self, args: argparse.Namespace) -> tuple[str | None, str | None]:
        """The weights' dtype, with None for the config's, and autocast's dtype.

        ckpt's --bf16 and --fp16 set the weights' dtype. Trainer's mean autocast, unless DeepSpeed casts the weights.
        """
        loaded, is_trl = args.loaded_dtype, self.program == "trl"
        if not self.uses_trainer:
            weights = args.dtype or loaded or (args.autocast and "float32")
            return (None if weights == "auto" else weights), args.autocast
        half = None if args.dtype == "float32" else args.dtype or ("bfloat16" if is_trl else None)
        if half and (args.deepspeed or args.zero_stage):
            return half, args.autocast
        autocast = args.autocast or half
        # GradScaler refuses float16 gradients, and LLaMA-Factory casts whatever it trains to float32.
        is_widened = (autocast == "float16" and not loaded) or (self.program == "llama-factory" and args.fsdp == 1)
        if (is_widened and not args.lora_rank) or (not loaded and (is_trl or args.dtype == "float32")):
            return "float32", autocast
        return (None if loaded == "auto" else loaded), autocast
