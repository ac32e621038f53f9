"""The flags that describe a built-in model, under Megatron's names. Defining them imports no torch."""

from __future__ import annotations

import argparse
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch

    from ckpt.models.shape import Shape

# Activations far above the weights, as where checkpointing is of use, and small enough for a run to be short.
_DEFAULTS = {
    "cpu": {"num_layers": 8, "hidden_size": 128, "num_attention_heads": 8, "seq_length": 256, "micro_batch_size": 2},
    "cuda": {
        "num_layers": 6,
        "hidden_size": 2048,
        "num_attention_heads": 16,
        "seq_length": 2048,
        "micro_batch_size": 4,
    },
}


def positive(text: str) -> int:
    if not (text.isdecimal() and int(text) > 0):
        raise argparse.ArgumentTypeError(f"expected a whole number of at least 1, not {text!r}")
    return int(text)


def positive_or_zero(text: str) -> int:
    return 0 if text == "0" else positive(text)


def probability(text: str) -> float:
    try:
        if 0 <= (value := float(text)) < 1:
            return value
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"expected a number from 0 to below 1, not {text!r}")


def define(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("model")
    group.add_argument("--arch", type=str.lower, choices=("gpt", "llama"), default="gpt", help="default: gpt")
    for key, on_cpu in _DEFAULTS["cpu"].items():
        default = f"default: {on_cpu} on a CPU, {_DEFAULTS['cuda'][key]} on a GPU"
        group.add_argument("--" + key.replace("_", "-"), type=positive, metavar="N", help=default)
    group.add_argument("--num-query-groups", type=positive, metavar="N", help="default: one for each head")
    group.add_argument("--ffn-hidden-size", type=positive, metavar="N", help="default: 4h for gpt, 3.5h for llama")
    group.add_argument("--dropout", type=float, metavar="P", help="default: 0.1 for gpt, 0 for llama")
    group.add_argument(
        "--attention",
        type=str.lower,
        choices=("auto", "unfused", "fused", "flash-attn", "te"),
        default="auto",
        help="auto is fused, except on a CPU with dropout, which its fused kernel lacks",
    )
    precision = group.add_mutually_exclusive_group()
    for flag, dtype in (("--bf16", "bfloat16"), ("--fp16", "float16"), ("--fp32", "float32")):
        default = {"--bf16": "the default on a GPU", "--fp32": "the default on a CPU"}.get(flag, "")
        precision.add_argument(flag, dest="dtype", action="store_const", const=dtype, help=default)
    group.add_argument("--device", help="cpu, cuda or cuda:N; default: a GPU if there is one")


def device_from(args: argparse.Namespace) -> torch.device:
    import torch

    name = (args.device or ("cuda" if torch.cuda.is_available() else "cpu")).lower()
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    if name == "cuda" and gpus:
        name = f"cuda:{torch.cuda.current_device()}"
    if name not in ("cpu", *gpus):
        raise ValueError(f"There is no device {args.device!r} here. Use --device {' or '.join(['cpu', *gpus])}.")
    return torch.device(name)


def shape_from(args: argparse.Namespace, device: torch.device) -> Shape:
    import torch

    from ckpt.models import packaged_attention
    from ckpt.models.shape import Shape
    from ckpt.simulation.targets import is_software_gpu

    defaults = _DEFAULTS["cpu" if is_software_gpu(device) else device.type]  # whichever does the arithmetic
    size = {key: getattr(args, key) or default for key, default in defaults.items()}
    dropout = (0.1 if args.arch == "gpt" else 0.0) if args.dropout is None else args.dropout
    attention, dtype = args.attention, args.dtype and getattr(torch, args.dtype)
    if attention == "auto":
        attention = "unfused" if device.type == "cpu" and dropout else "fused"
    if dtype is None and device.type == "cuda":
        dtype = torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    if attention in packaged_attention.KINDS:
        packaged_attention.load(attention)
        if device.type != "cuda" or dtype is torch.float32:
            raise ValueError(f"--attention {attention} needs a GPU and --bf16 or --fp16. Here, use --attention fused.")
    return Shape(
        args.arch,
        layers=size["num_layers"],
        hidden=size["hidden_size"],
        heads=size["num_attention_heads"],
        seq=size["seq_length"],
        batch=size["micro_batch_size"],
        groups=args.num_query_groups or 0,
        ffn=args.ffn_hidden_size or 0,
        dtype=dtype or torch.float32,
        dropout=dropout,
        attention=attention,
    )


def describe(shape: Shape) -> str:
    return (
        f"{shape.arch}, {shape.layers} layers, hidden {shape.hidden}, {shape.heads} heads, batch {shape.batch} x "
        f"{shape.seq}, {str(shape.dtype).removeprefix('torch.')}, {shape.attention} attention"
    )
