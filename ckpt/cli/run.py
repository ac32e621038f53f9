"""`ckpt run`: any command, with a policy in place of its stack's own checkpointing."""

from __future__ import annotations

import argparse
import sys

from ckpt.flags import POLICIES
from ckpt.policy import Policy

SUMMARY = "run a training command unedited; where it switches checkpointing on, it gets the policy"


def define(parser: argparse.ArgumentParser) -> None:
    parser.set_defaults(run=run)
    parser.epilog = "For example: ckpt run --recompute selective torchrun --nproc-per-node 2 train.py"
    parser.add_argument("--recompute", required=True, metavar="POLICY", help=POLICIES)
    parser.add_argument("words", nargs=argparse.REMAINDER, metavar="COMMAND", help="with its own arguments")


def run(args: argparse.Namespace) -> int:
    if Policy.parse(args.recompute).distribute:
        raise ValueError("+distribute needs a process group. Drop it, or call ckpt.apply(model, policy, group=...).")
    if sys.platform == "win32":
        raise ValueError(
            "ckpt run replaces its own process by the command, which Windows cannot do. Run it under WSL, or call "
            "ckpt.apply(model, policy) in the program."
        )
    from ckpt.launch import command  # POSIX only, and the other commands' help loads this module

    words = command.require_program(args.words, f"ckpt run --recompute {args.recompute} python train.py")
    command.exec_with_policy(words, args.recompute)
