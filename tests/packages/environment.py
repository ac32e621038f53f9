"""Whether these tests run on the software GPU that `run` starts, on a real card, or not at all."""

import collections
import importlib
import os

import pytest
import torch

from ckpt import software_gpu

UNDER_RUN = os.environ.get("CKPT_PACKAGES_RUN") == "1"
DEVICE = torch.device("cuda")

launches = collections.Counter()  # of each kernel that is given values on the software GPU


def require(package):
    """Import a package, or skip the calling test module. Under `run` nothing is skipped."""
    if UNDER_RUN:
        return importlib.import_module(package)
    if software_gpu.is_running() or not torch.cuda.is_available():
        pytest.skip(f"{package} needs a real card, or the environment of tests/packages/run", allow_module_level=True)
    try:
        return importlib.import_module(package)
    except (ImportError, OSError, RuntimeError) as error:  # Transformer Engine raises all three
        pytest.skip(f"cannot import {package}: {error}", allow_module_level=True)
