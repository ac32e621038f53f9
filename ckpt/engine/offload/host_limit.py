"""How much host memory one rank may take for `+offload` if it is not told."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

import psutil

_DEFAULT_SHARE = 0.75  # of the machine's memory, for all its ranks together
# The number of ranks on this machine, as torchrun, DeepSpeed, verl on Ray, Open MPI, Intel MPI, MVAPICH and Slurm give
# it. Slurm's comes last, since one of its tasks may start any of the others.
_LOCAL_RANKS = (
    "LOCAL_WORLD_SIZE", "LOCAL_SIZE", "RAY_LOCAL_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS",
    "MV2_COMM_WORLD_LOCAL_SIZE", "SLURM_STEP_TASKS_PER_NODE",
)  # fmt: skip
_OWN_GROUPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")


def default_budget() -> int:
    """A share of the machine's memory, or of the job's, divided among the ranks on the machine."""
    return int(_DEFAULT_SHARE * min([psutil.virtual_memory().total, *_limits_of_groups()])) // _local_ranks()


def _local_ranks() -> int:
    for name in _LOCAL_RANKS:
        # Slurm writes "4(x2),3" for three machines. A launcher that starts one process may leave a 1 behind.
        if (count := max(map(int, re.findall(r"(?:^|,)(\d+)", os.environ.get(name, ""))), default=0)) > 1:
            return count
    return 1


def _limits_of_groups() -> Iterator[int]:
    """Of this process's control group and those above it, in both versions of Linux's interface."""
    with contextlib.suppress(OSError):
        for _, controllers, group in (line.split(":", 2) for line in _OWN_GROUPS.read_text().splitlines()):
            if not controllers or "memory" in controllers.split(","):
                root, name = (_GROUPS / "memory", "memory.limit_in_bytes") if controllers else (_GROUPS, "memory.max")
                path = PurePosixPath(group.lstrip("/"))
                for folder in (path, *path.parents):
                    with contextlib.suppress(OSError, ValueError):  # it is not there, or reads "max"
                        yield int((root / folder / name).read_text())
