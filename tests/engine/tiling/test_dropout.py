"""Dropout under `+tile` draws what the untiled run draws."""

import pytest
import torch
import torch.nn.functional as F

import ckpt
from tests import tiles, toys
from tests.engine.tiling.test_tile import net_with, peak_above_states
from tests.tiles import small_tiles  # noqa: F401 (a fixture)
from tests.toys import Layer, Net

pytestmark = pytest.mark.usefixtures("small_tiles")
DROPS = {
    "plain": lambda h: F.dropout(F.gelu(h), 0.3),
    "in place": lambda h: F.dropout(h * 2, 0.3, inplace=True).sin(),
    "transposed": lambda h: F.dropout(h.transpose(0, 1), 0.3).transpose(0, 1).sin(),
    "of a slice": lambda h: torch.cat([F.dropout(h[..., :33], 0.3), h[..., 33:]], -1),
    "expanded": lambda h: h * F.dropout(h[..., :1].expand_as(h), 0.3),
    "flattened": lambda h: torch.dropout(h.flatten(0, 1), 0.3, True).view_as(h),
    "in 16 bits": lambda h: h * (F.dropout(h.bfloat16().abs() + 1, 0.3) > 0),
    "before another draw": lambda h: F.dropout(h, 0.3) + torch.rand_like(h),
    "of whole channels": lambda h: F.dropout1d(h.sin(), 0.3),
}


@pytest.mark.parametrize("name", DROPS)
def test_the_gradients_and_the_generators_are_those_of_a_plain_run(name, device):
    model = tiles.assert_same_to_rounding(lambda: net_with(DROPS[name])().to(device), toys.one_step, "full+tile")
    assert min(tiles.tiles_of(model)) > 1


def test_attention_with_dropout_too(device):
    class Dropping(Layer):
        def attend(self, x, mask=None):
            q, k, v = self.qkv(x).unflatten(-1, (3, 4, -1)).movedim(-3, 0).transpose(-2, -3)
            return self.proj(F.scaled_dot_product_attention(q, k, v, dropout_p=0.25).transpose(-2, -3).flatten(-2))

    tiles.assert_same_to_rounding(lambda: Net(Dropping).to(device), toys.one_step, "full+tile")


def test_a_pass_with_no_gradients_sees_the_same_masks_as_in_gradcache(device):
    model, x = ckpt.apply(Net().to(device), "full+tile"), toys.batch(device=device)
    with torch.no_grad(), torch.random.fork_rng([device] * (device.type == "cuda")):
        first = model(x)
    torch.testing.assert_close(model(x), first)
    assert min(tiles.tiles_of(model)) > 1


def test_it_still_runs_in_tiles():
    make = net_with(DROPS["plain"])
    assert peak_above_states(make, "full+tile") < 0.75 * peak_above_states(make, "full")
