"""Whether these tests run on stand-in kernels, on real ones, or not at all."""

import importlib
import os

import pytest
import torch

STOOD_IN = os.environ.get("CKPT_STAND_INS") == "1"
DEVICE = torch.device("cpu" if STOOD_IN else "cuda")

counts_launches = pytest.mark.skipif(not STOOD_IN, reason="looks inside the stand-in kernels")


def require(package):
    """Import a package, or skip the calling test module. Under `run` nothing is skipped."""
    if STOOD_IN:
        return importlib.import_module(package)
    if not torch.cuda.is_available():
        pytest.skip(f"{package} needs a GPU, or the stand-in kernels of tests/packages/run", allow_module_level=True)
    try:
        return importlib.import_module(package)
    except (ImportError, OSError, RuntimeError) as error:  # Transformer Engine raises all three
        pytest.skip(f"cannot import {package}: {error}", allow_module_level=True)
