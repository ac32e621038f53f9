"""Spreading independent traces over the processor's cores.

Each runs in a fork of this process, which has the model and the imports already. A fresh process would take longer to
import torch than a trace takes, and threads would share one interpreter.
"""

from __future__ import annotations

import gc
import multiprocessing
import os
import signal
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection
from typing import TypeVar

import torch

_Result = TypeVar("_Result")
_AT_ONCE = 8


def run_all(tasks: Sequence[Callable[[], _Result]], may_fork: bool) -> list[_Result]:
    """A task that fails in a fork runs again here, so its error is raised as if nothing had been forked."""
    # Only Linux has this function, and only there are torch's libraries safe to fork.
    cores = len(os.sched_getaffinity(0)) if may_fork and hasattr(os, "sched_getaffinity") else 1
    if cores == 1 or len(tasks) == 1:
        return [task() for task in tasks]
    gc.freeze()  # a collection in a fork would touch every object, and so copy every page
    results = []
    for first in range(0, len(tasks), _AT_ONCE):
        for task, reader in [(task, _start(task)) for task in tasks[first : first + _AT_ONCE]]:
            with reader:
                try:
                    results.append(reader.recv())
                except (EOFError, OSError):
                    results.append(task())
    return results


def _start(task: Callable[[], object]) -> Connection:
    reader, writer = multiprocessing.Pipe(duplex=False)

    def in_fork() -> None:
        try:
            reader.close()  # so that sending fails if the parent is gone
            signal.signal(signal.SIGINT, signal.SIG_DFL)
            torch.set_num_threads(1)  # a fork lacks the parent's threads, and would wait for them
            writer.send(task())
        finally:
            os._exit(0)

    with writer:
        multiprocessing.get_context("fork").Process(target=in_fork, daemon=True).start()
    return reader
