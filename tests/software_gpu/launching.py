"""Running Python on a software GPU of the test's own choice."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

from ckpt.software_gpu import Unavailable, build


def _why_unavailable():
    try:
        build.library_folder()
    except Unavailable as error:
        return str(error)
    return ""


needs_the_build = pytest.mark.skipif(bool(why := _why_unavailable()), reason=why)


def on_software_gpu(*arguments, target="a100", values="all", **environment):
    """Returns what it printed."""
    python = sys.executable
    command = [python, "-m", "ckpt.software_gpu", "--target", target, "--values", values, python, *arguments]
    root = Path(__file__).parents[2]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True, env=os.environ | environment, cwd=root)
    assert done.returncode == 0, done.stdout
    return done.stdout
