"""Comparing a tiled run with a plain one."""

import functools

import pytest
import torch

import ckpt
from ckpt.engine.tiling import sizes
from tests import toys


@pytest.fixture
def small_tiles(monkeypatch):
    """The toy models' batches are otherwise left whole."""
    monkeypatch.setattr(sizes, "_LEAST_ON_CPU", 8)
    monkeypatch.setattr(sizes, "_LEAST_ON_ACCELERATOR", 8)


def is_close(one, other, tolerance, floor=0.0):
    if isinstance(one, list):
        return len(one) == len(other) and all(map(functools.partial(is_close, tolerance=tolerance), one, other))
    if not (isinstance(one, torch.Tensor) and isinstance(other, torch.Tensor) and one.is_floating_point()):
        return one == pytest.approx(other, rel=tolerance) if isinstance(one, float) else toys.same(one, other)
    alike = (one.dtype, one.shape) == (other.dtype, other.shape)
    return alike and float((one.double() - other.double()).norm()) <= tolerance * max(float(one.double().norm()), floor)


def assert_close(plain, tiled, tolerance=1e-4):
    """A gradient that is zero in theory, as a key's bias has, is rounding alone, so it is held to the others' size."""
    assert plain.keys() == tiled.keys()
    norms = [float(item.double().norm()) for name, item in plain.items() if name.endswith(".grad") and item is not None]
    floor = 1e-2 * max(norms, default=0)
    floors = {name: floor * name.endswith(".grad") for name in plain}
    assert [name for name in plain if not is_close(plain[name], tiled[name], tolerance, floors[name])] == []


def assert_same_to_rounding(make, program, policy, tolerance=1e-4, steps=3, **options):
    """Returns the model that ran under the policy."""
    made = []

    def remembering():
        made.append(make())
        return made[-1]

    plain = toys.trace(make, program, None, steps)
    assert_close(plain, toys.trace(remembering, program, policy, steps, **options), tolerance)
    return made[0]


def tiles_of(model):
    return [layer.tiles for layer in ckpt.status(model).layers]
