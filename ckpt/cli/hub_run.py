"""The model and the step that `--model` and the fine-tuning flags describe."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import logging
import os
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

import ckpt
from ckpt.cli import workload_flags
from ckpt.models import finetune
from ckpt.models.hub import HubModel
from ckpt.models.hub_inputs import Inputs, InputSizes
from ckpt.simulation.targets import Target


class HubRun:
    def __init__(self, args: argparse.Namespace, target: Target, under_zero: bool) -> None:
        # These libraries' warnings are about loading weights, and none are loaded here.
        os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
        for library in ("transformers", "bitsandbytes"):
            logging.getLogger(library).setLevel(logging.ERROR)
        if args.owns_process:
            _import_transformers_lean()
        weights, autocast = args.spec.precision(args)
        self.args, self.target, self.autocast = args, target, _autocast_dtype(autocast, weights, target)
        dtype = getattr(torch, weights) if weights else None
        hub = self.hub = HubModel(
            args.model, dtype, args.num_layers, args.attention == "unfused", args.trust_remote_code, args.head
        )
        if args.attention == "fused" and not getattr(hub.base, "_supports_sdpa", True):
            raise ValueError(f"{type(hub.base).__name__} has no fused attention in Transformers. Drop --attention.")
        self.inputs = Inputs(hub, InputSizes(args.seq_length, args.decoder_seq_length, args.image_size, args.images))
        bits = 4 if args.load_in_4bit else 8 if args.load_in_8bit else None
        self.quantized = finetune.quantize(hub, bits, args.bnb_4bit_use_double_quant, self.compute_dtype)
        if args.lora_rank is not None:  # DeepSpeed casts the whole model to one dtype
            finetune.adapt(hub, args.lora_rank, workload_flags.lora_targets(args), args.lora_dropout or 0, under_zero)
        elif self.quantized:
            raise ValueError(f"{hub.name} has a quantization_config. {workload_flags.FROZEN}")
        self.notes, self.unmodelled = hub.assumptions + self.inputs.assumptions, hub.unmodelled + self.inputs.unmodelled
        if args.chunk_loss:
            ckpt.chunk_loss(hub.model)
        elif args.spec.program == "trl":
            with contextlib.suppress(ckpt.PolicyError):  # it is no causal LM
                ckpt.chunk_loss(hub.model)
                self.notes.append("TRL's fused head never holds all the logits, so it is counted as a chunked loss.")
        if args.spec.uses_trainer and not (weights or args.loaded_dtype) and hub.dtype.itemsize == 2:
            self.notes.append(
                "The weights have the config's dtype. If the script loads them in float32, add --dtype float32."
            )
        is_narrowed = args.dtype and hub.dtype.itemsize == 2 and hub.stated_dtype in (None, torch.float32)
        if is_narrowed and not (self.autocast or under_zero or args.spec.uses_trainer):
            self.notes.append(
                "The weights are in 16 bits. Trainer's --bf16 or --fp16 on float32 weights is --autocast."
            )
        if args.seq_length is None and not self.inputs.classifies_images and not args.decoder_seq_length:
            self.notes.append("The length of a sequence is a default. Set that of your longest with --seq-length.")

    @property
    def compute_dtype(self) -> torch.dtype:
        return self.autocast or self.hub.dtype

    def hold_buckets(self, under_ddp: bool) -> None:
        """Stand in for DDP's gradient buckets with a buffer, since both stay allocated for the whole run."""
        nbytes = sum(weight.nbytes for weight in self.hub.model.parameters() if weight.requires_grad)
        buckets = torch.empty(nbytes, dtype=torch.uint8, device="meta") if under_ddp else None
        self.hub.model.register_buffer("ddp_buckets", buckets, persistent=False)

    def step(self, batch: int, seq: int) -> Callable[[nn.Module], Tensor]:
        inputs, device = self.inputs.batch(batch, seq), "cuda" if self.target.is_cuda else "cpu"

        def under_autocast(model: nn.Module) -> Tensor:
            with torch.autocast(device, self.autocast):
                return model(**inputs).loss  # type: ignore[no-any-return]

        return under_autocast if self.autocast else lambda model: model(**inputs).loss

    def describe(self, batch: int, seq: int) -> list[str]:
        hub, args = self.hub, self.args
        precision = f"{hub.dtype} weights under {self.autocast} autocast" if self.autocast else str(hub.dtype)
        parts = [f"{hub.name} as {type(hub.base).__name__}", self.inputs.describe(batch, seq)]
        parts += [precision.replace("torch.", ""), *filter(None, [self.quantized])]
        if args.lora_rank is not None:
            dropout = f" with dropout {args.lora_dropout}" if args.lora_dropout else ""
            parts.append(f"LoRA of rank {args.lora_rank} on {','.join(workload_flags.lora_targets(args))}{dropout}")
        return parts


def _import_transformers_lean() -> None:
    """Hide scipy and sklearn. Transformers imports them for code that is not used here, which takes a second."""
    unused: dict[str, Any] = {name: None for name in ("scipy", "sklearn") if name not in sys.modules}
    sys.modules.update(unused)  # None makes a package look absent
    try:
        with contextlib.suppress(ImportError):  # building the model says what is missing
            importlib.import_module("transformers.modeling_utils")
    finally:
        for name in unused:
            del sys.modules[name]


def _autocast_dtype(name: str | None, weights: str | None, target: Target) -> torch.dtype | None:
    if name != "auto":
        return None if name is None else getattr(torch, name)
    return torch.float16 if weights == "float16" or (target.capability or 8) < 8 else torch.bfloat16
