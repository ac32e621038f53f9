import importlib
import os
from pathlib import Path

import pytest

from tests.packages import environment

if environment.UNDER_RUN:
    # The packages would compile their pointwise helpers, which takes minutes.
    os.environ.setdefault("NVTE_TORCH_COMPILE", "0")
    os.environ.setdefault("TORCHDYNAMO_DISABLE", "1")
    importlib.import_module("tests.packages.flash_standins").install()
    importlib.import_module("tests.packages.te_values").install()  # Transformer Engine looks for flash-attn on import


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.gpu)


@pytest.fixture
def device():
    return environment.DEVICE


@pytest.fixture(autouse=True)
def repeatable_kernels(repeatable, monkeypatch):
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
