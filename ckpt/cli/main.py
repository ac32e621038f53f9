"""Parsing the command line, and turning bad input into one line and exit status 2."""

from __future__ import annotations

import argparse
import gc
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from ckpt.cli import bench, estimate, pasted, plan
from ckpt.cli.console import printable


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {printable(message)} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="ckpt", description="Activation checkpointing for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)
    for name, command in (("bench", bench), ("estimate", estimate), ("plan", plan)):
        command.define(commands.add_parser(name, help=command.SUMMARY, description=command.SUMMARY, allow_abbrev=False))
    arguments = list(sys.argv[1:] if argv is None else argv)
    # The profiler that reads the CPU's allocator would log each start and stop.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    try:
        chosen = commands.choices.get(arguments[0]) if arguments else None
        if chosen is not None and chosen.get_default("takes_pasted_flags") and "-h" not in arguments:
            arguments[1:], unmodelled, notes = pasted.sort_flags(chosen, arguments[1:])
            chosen.set_defaults(unmodelled=unmodelled, notes=notes)
        args = parser.parse_args(arguments)
        return int(args.run(args))
    except BrokenPipeError:  # the reader, such as `head`, has had enough
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 141
    except (ValueError, OSError) as error:
        print(f"ckpt {arguments[0]}: {printable(str(error))}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130


def run_process() -> NoReturn:
    """The collector's passes over torch's and Transformers' modules would take a fifth of an estimate's time."""
    gc.set_threshold(1_000_000)
    status = main()
    gc.freeze()
    sys.exit(status)
