"""Parsing the command line, and turning bad input into one line and exit status 2."""

from __future__ import annotations

import argparse
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from ckpt.cli import bench


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        self.exit(2, f"{self.prog}: {message} (see {self.prog} --help)\n")


def main(argv: Sequence[str] | None = None) -> int:
    parser = _Parser(prog="ckpt", description="Activation checkpointing for PyTorch.")
    commands = parser.add_subparsers(dest="command", required=True)
    bench.define(commands.add_parser("bench", help=bench.SUMMARY, description=bench.SUMMARY, allow_abbrev=False))
    args = parser.parse_args(argv)
    # The profiler that reads the CPU's allocator would log each start and stop.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    try:
        return int(args.run(args))
    except (ValueError, OSError) as error:
        print(f"ckpt {args.command}: {' '.join(str(error).split())}", file=sys.stderr)
        return 2
    except KeyboardInterrupt:
        return 130
