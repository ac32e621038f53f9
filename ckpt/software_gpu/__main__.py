"""`python -m ckpt.software_gpu COMMAND...` runs the command, and every process that it starts, on the software GPU."""

from __future__ import annotations

import argparse
import sys

from ckpt.cli.shape_flags import positive
from ckpt.simulation.targets import TARGETS, find_target
from ckpt.software_gpu import build, environment, library


def main() -> int:
    parser = argparse.ArgumentParser(
        prog="python -m ckpt.software_gpu",
        description="Run a command on a CUDA device that needs no GPU. It writes files just as it would on a card.",
        allow_abbrev=False,
    )
    cards = ", ".join(name for name, target in TARGETS.items() if target.is_cuda)
    parser.add_argument("--target", default="a100", metavar="CARD", help=f"{cards}, a size or JSON; default: a100")
    parser.add_argument("--gpus", type=positive, default=1, metavar="N", help="default: 1")
    parser.add_argument(
        "--values",
        choices=library.VALUES,
        default="all",
        help="which tensors the CPU computes: all (the default), those up to 1 MiB (for models of real size), or none",
    )
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="with its own arguments")
    args = parser.parse_args()
    try:
        build.require_linux()
        from ckpt.launch import command  # POSIX only

        words = command.require_program(args.words, f"{parser.prog} python train.py")
        command.replace_process(words, environment.for_card(find_target(args.target), args.gpus, args.values))
    except (ValueError, OSError) as error:
        print(f"ckpt: {error}", file=sys.stderr)
        return 2


if __name__ == "__main__":
    sys.exit(main())
