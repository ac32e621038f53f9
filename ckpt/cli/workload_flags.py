"""The flags that `ckpt estimate` and `ckpt plan` share. It imports no torch, so help and refusals come at once."""

from __future__ import annotations

import argparse
import re

from ckpt.cli import deepspeed_flags, megatron_flags
from ckpt.cli.megatron_launch import launch_from
from ckpt.cli.shape_flags import positive, positive_or_zero, probability
from ckpt.memory.optimizer_names import usual_name
from ckpt.models import hub_config, limits
from ckpt.simulation.targets import find_target

_HALVES = {"bf16": "bfloat16", "fp16": "float16"}
_MOST_IMAGES, _LARGEST_SIDE, _HIGHEST_RANK = 1024, 2**14, 2**16
# Any other of Megatron's flags beside --model is listed as not modelled.
_MEGATRON_ALONE = (
    "--hidden-size", "--num-attention-heads", "--ffn-hidden-size", "--swiglu", "--tensor-model-parallel-size",
    "--pipeline-model-parallel-size",
)  # fmt: skip
# Only a Transformers model is built with these.
FOR_HUB = (
    "lora_rank", "load_in_4bit", "load_in_8bit", "autocast", "image_size", "images", "decoder_seq_length", "head",
)  # fmt: skip


def define(parser: argparse.ArgumentParser) -> None:
    parser.epilog = (
        "@FILE reads flags from a launch script, and --set NAME=VALUE gives one of its variables a value. Flags that "
        "cannot affect memory are passed over."
    )
    parser.set_defaults(takes_trainer_flags=True, owns_process=False)
    add = parser.add_argument
    add("--model", metavar="NAME", help="a hub name, a folder or a config.json; no weights are fetched")
    add(
        "--head",
        type=str.lower,
        choices=hub_config.HEADS,
        metavar="KIND",
        help=f"of --model: {', '.join(hub_config.HEADS)}",
    )
    add("--trust-remote-code", action="store_true", help="let --model run code of its own")
    add(
        "--target",
        default="h100",
        help="a card such as a100-80gb, a size such as 24GB, cpu, or a JSON file; default: h100",
    )
    add("--num-layers", "--encoder-num-layers", type=positive, metavar="N", help="with --model, overrides the config")
    add("--seq-length", "--encoder-seq-length", type=positive, metavar="N", help="with --model, default: up to 2048")
    add("--decoder-seq-length", type=positive, metavar="N", help="of an encoder-decoder model; default: --seq-length")
    add(
        "--image-size",
        type=positive,
        metavar="PIXELS",
        help="the side of a square image; default: the config's, or 448",
    )
    add("--images", type=positive_or_zero, metavar="N", help="in each sequence of a vision-language model; default: 1")
    add("--micro-batch-size", type=positive, metavar="N", help="default: 1")
    precision = parser.add_mutually_exclusive_group()
    for flag, dtype in (*_HALVES.items(), ("fp32", "float32")):
        precision.add_argument(f"--{flag}", dest="dtype", action="store_const", const=dtype, help=f"{dtype} weights")
    add(
        "--dtype", "--torch-dtype", dest="loaded_dtype", type=_dtype_name,
        choices=(*_HALVES.values(), "float32", "auto"),
        help="the weights' dtype, as Transformers' scripts give it; auto is the config's",
    )  # fmt: skip
    add(
        "--attention",
        type=str.lower,
        choices=("fused", "unfused"),
        help="default: the kernel that the target would run",
    )
    add("--optimizer", type=str.lower, help="none, adamw8bit, or from torch.optim; default: adamw, or Megatron's adam")
    add("--accumulate", action="store_true", help="gradients stay allocated between micro-batches")
    add("--fsdp", type=positive, default=1, metavar="N", help="shard with FSDP2 over N ranks")
    add("--zero-stage", type=int, choices=range(4), help="shard with DeepSpeed's ZeRO over --data-parallel-size ranks")
    add("--deepspeed", "--deepspeed-config", nargs="?", metavar="FILE", help="DeepSpeed's config, for ZeRO's settings")
    add("--chunk-loss", action="store_true", help="with --model, as after ckpt.chunk_loss(model)")
    add("--json", action="store_true", help="print JSON and nothing else")
    _define_fine_tuning(parser)
    megatron_flags.define(parser)


def _define_fine_tuning(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("fine-tuning, with --model")
    add = group.add_argument
    add("--lora-rank", "--lora-r", type=positive, metavar="R", help="freeze the weights, and train PEFT's adapters")
    add(
        "--lora-targets", "--lora-modules", "--lora-target-modules",
        nargs="+", metavar="NAME",
        help="the modules to adapt, as in q_proj,v_proj; `default` is PEFT's own choice; default: all-linear",
    )  # fmt: skip
    add("--lora-dropout", type=probability, metavar="P", help="default: 0")
    bits = group.add_mutually_exclusive_group()
    bits.add_argument("--load-in-4bit", action="store_true", help="frozen weights in bitsandbytes' NF4")
    bits.add_argument("--load-in-8bit", action="store_true", help="frozen weights in bitsandbytes' int8")
    add("--bnb-4bit-use-double-quant", "--use-bnb-nested-quant", action="store_true", help="quantize NF4's scales too")
    add(
        "--autocast", nargs="?", const="auto", type=_half, metavar="DTYPE",
        help="compute in bf16 or fp16; weights are float32 unless --bf16 or --fp16 is given",
    )  # fmt: skip


def check(args: argparse.Namespace) -> None:
    """Fills in what the flags imply, and refuses what can be refused before a model is built."""
    target = find_target(args.target)
    if args.model:
        _fill_in(args)
    megatrons = () if args.model else (*megatron_flags.MOMENTS, *megatron_flags.UNMODELLED_OPTIMIZERS)
    if args.optimizer is not None and args.optimizer not in megatrons:
        args.optimizer = usual_name(args.optimizer)
    limits.require_within("--fsdp", args.fsdp, limits.RANKS)
    limits.require_within("--num-layers", args.num_layers or 1, limits.LAYERS)
    limits.require_within("--lora-rank", args.lora_rank or 1, _HIGHEST_RANK)
    limits.require_within("--image-size", args.image_size or 1, _LARGEST_SIDE)
    limits.require_within("--images", args.images or 1, _MOST_IMAGES)
    limits.require_traceable(1, 1, args.micro_batch_size or 1, args.seq_length or 1)
    if args.model is None:
        if args.chunk_loss:
            raise ValueError("--chunk-loss is for a Transformers model, named with --model. Drop the flag.")
        if args.num_layers is None and args.hidden_size is None:
            raise ValueError(
                "Name a model with --model, or give its shape with --num-layers, --hidden-size, --num-attention-heads "
                "and --seq-length."
            )
        args.dtype = args.dtype or (args.loaded_dtype if args.loaded_dtype != "auto" else None)
        launch_from(args, args.micro_batch_size or 1, target, [])
        return
    if flags := [flag for flag in megatron_flags.given(args) if flag in _MEGATRON_ALONE]:
        raise ValueError(f"{flags[0]} describes a Megatron run, and cannot go with --model. Give one of the two.")
    if not args.lora_rank and args.spec.uses_lora is None and (args.lora_targets or args.lora_dropout is not None):
        raise ValueError("--lora-targets and --lora-dropout have no effect without a rank. Add --lora-rank 16.")
    if args.lora_rank is None and (args.load_in_4bit or args.load_in_8bit):
        raise ValueError(FROZEN)
    if args.bnb_4bit_use_double_quant and not args.load_in_4bit:
        raise ValueError("--bnb-4bit-use-double-quant has no effect without --load-in-4bit. Add that.")
    hub_config.read(args.model)


def _fill_in(args: argparse.Namespace) -> None:
    """Defaults for a Transformers model. DeepSpeed's config needs the number of ranks, and wins over Trainer's."""
    if args.nproc_per_node and args.nnodes is None:
        args.nnodes = 1
        args.spec.notes.append("The run is taken to have one node. Set --nnodes.")
    if args.deepspeed:
        deepspeed_flags.fill_in(args)
    args.spec.fill_in(args)
    if args.use_flash_attn:  # Megatron's flag, which other scripts have too
        args.use_flash_attn, args.attention = False, args.attention or "fused"


FROZEN = "Quantized weights cannot be trained, only adapters beside them. Add --lora-rank 16."


def lora_targets(args: argparse.Namespace) -> list[str]:
    """The names in --lora-targets, which may be separated by commas or spaces, or written as a Python list."""
    names = re.findall(r"[^\s,\[\]'\"]+", " ".join(args.lora_targets or ()))
    return ["all-linear"] if not names or names[0].lower() == "all" else names


def _dtype_name(text: str) -> str:
    name = text.lower().removeprefix("torch.")
    return (_HALVES | {"fp32": "float32"}).get(name, name)


def _half(text: str) -> str:
    name = _HALVES.get(text.lower(), text.lower())
    if name not in (*_HALVES.values(), "auto"):
        raise argparse.ArgumentTypeError(f"expected bf16 or fp16, not {text!r}")
    return name
