import pytest

from tests.packages import environment, standins

if environment.STOOD_IN:
    standins.install()


@pytest.fixture
def device():
    return environment.DEVICE


@pytest.fixture(autouse=True)
def repeatable_kernels(repeatable, monkeypatch):
    monkeypatch.setenv("NVTE_ALLOW_NONDETERMINISTIC_ALGO", "0")
