from pathlib import Path

import pytest

from tests.packages import environment, standins

if environment.STOOD_IN:
    standins.install()


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """With real kernels these are GPU tests."""
    for item in items:
        if not environment.STOOD_IN and item.path.is_relative_to(Path(__file__).parent):
            item.add_marker(pytest.mark.gpu)


@pytest.fixture
def device():
    return environment.DEVICE


@pytest.fixture(autouse=True)
def repeatable_kernels(repeatable, monkeypatch):
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
