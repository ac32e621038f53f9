"""Dropout under `+tile` draws what the untiled run draws."""

import itertools
import math
import operator

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

import ckpt
from ckpt.compat import torch_ops
from ckpt.engine.tiling import cuda_masks, mask_bits, sizes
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
    "of some sequences": lambda h: torch.cat([h[:1], F.dropout(h.sin()[1:], 0.3)]),
    "of rows of eight": lambda h: F.dropout(h.unflatten(-1, (-1, 8)).transpose(0, 2), 0.3).transpose(0, 2).flatten(-2),
    "with a dimension of one": lambda h: F.dropout(h.unsqueeze(-1).transpose(-1, -2), 0.3).squeeze(-2),
    "of an odd width": lambda h: F.pad(F.dropout(h[..., :35].sin(), 0.3), (0, h.shape[-1] - 35)),
    "of whole channels": lambda h: F.dropout1d(h.sin(), 0.3),
}


@pytest.mark.parametrize("name", DROPS)
def test_the_gradients_and_the_generators_are_those_of_a_plain_run(name, device):
    model = tiles.assert_same_to_rounding(lambda: net_with(DROPS[name])().to(device), toys.one_step, "full+tile")
    assert min(tiles.tiles_of(model)) > 1


def test_every_row_of_eight_is_packed_into_a_byte_of_its_own_and_comes_back(device):
    rows = torch.tensor([*itertools.product([False, True], repeat=8)], device=device)
    bits = mask_bits.pack(operator.call, rows.clone())
    assert (bits.nbytes, len(bits.unique())) == (256, 256)
    assert torch.equal(mask_bits.unpack(bits[:, None]), rows)


@pytest.mark.parametrize(
    ("policy", "arrange"),
    [("full+tile", lambda h: h), ("selective+tile", lambda h: h), ("full+tile", lambda h: h[..., None].mT)],
    ids=["full", "selective", "with a dimension of one"],
)
def test_a_mask_is_held_at_a_bit_for_each_element(policy, arrange):
    def peak(masks):
        make = net_with(lambda h: sum(F.dropout(arrange(h), 0.1) for _ in range(masks)).flatten(2))
        return peak_above_states(make, policy, tokens=512)

    elements = 2 * 512 * 4 * toys.WIDTH
    assert (peak(12) - peak(2)) / (10 * elements) < 0.25


@pytest.mark.gpu
def test_the_kernel_is_given_a_slice_at_its_own_address():
    """A card's threads take fewer elements at a time from an odd one, and so draw another mask."""

    class Noting(TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op is torch.ops.aten.native_dropout.default and args[1] == 0.3:
                offsets.append(args[0].storage_offset())
            return op(*args, **kwargs or {})

    def act(h):
        return F.pad(F.dropout(h[..., :33].sin()[1:], 0.3), (0, h.shape[-1] - 33, 0, 0, 1, 0)) + h

    model, offsets = ckpt.apply(net_with(act)().cuda(), "full+tile"), []
    with Noting():
        model(toys.batch(25, "cuda"))
    assert offsets == [25 * 33] * 3
    assert min(tiles.tiles_of(model)) > 1


@pytest.mark.gpu
def test_in_place_in_float64_for_which_cuda_draws_other_numbers():
    make = net_with(lambda h: F.dropout(h.double(), 0.3, inplace=True).sin().float())
    model = tiles.assert_same_to_rounding(lambda: make().cuda(), toys.one_step, "full+tile")
    assert min(tiles.tiles_of(model)) > 1


class Wide(nn.Module):
    """Its mask is 500 times as wide as its input. Its weights are 1 or -1, so that its sums are small and exact."""

    def __init__(self, width, arrange):
        super().__init__()
        self.arrange = arrange
        self.register_buffer("up", torch.eye(1, 8).repeat(width, 1))
        self.register_buffer("down", torch.eye(8, 1) * (-1) ** torch.arange(width))

    def forward(self, x):
        return F.linear(self.arrange(F.dropout(self.arrange(F.linear(x, self.up)), 0.5)), self.down)


def wide_step(policy, dtype=torch.bfloat16, shape=(2, 4104), width=4096, arrange=lambda h: h):
    """What is seen of the second step, and its peak in bytes for each element of the mask."""
    layers = nn.Sequential(Wide(width, arrange)).to("cuda", dtype)
    ckpt.apply(layers, policy, layers=[*layers])
    x = torch.ones(*shape, 8, dtype=dtype, device="cuda", requires_grad=True)
    torch.manual_seed(0)
    layers(x).sum().backward()
    with (meter := toys.Meter(x.device)) as mark:
        (y := layers(x)).sum().backward()
        mark("step")
    seen = [y.detach(), x.grad, torch.cuda.get_rng_state()]
    return seen, meter.readings["step"].peak / (width * math.prod(shape))


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("options", "most"),
    [
        ({}, 1.3),  # an eighth, and cuBLAS's workspace, which newer releases of torch take anew for each matmul
        toys.long({"dtype": torch.float32}, 1.3),
        toys.long({"arrange": lambda h: h.transpose(0, 1)}, 1.3),
        toys.long({"width": 4099}, 2.2),  # it cannot be packed, and its pieces are joined
        toys.long({"dtype": torch.float64}, 17.2),  # one call, with its input and its output
    ],
    ids=["bfloat16", "float32", "transposed", "odd width", "float64"],
)
def test_a_large_mask_is_drawn_in_pieces_and_is_that_of_one_call(options, most):
    found, peak = wide_step("full+tile", **options)
    assert toys.same(found, wide_step("none", **options)[0])
    assert peak < most


@pytest.mark.gpu
def test_six_padded_steps_with_lora_in_bfloat16_match_with_masks_in_pieces(monkeypatch):
    def make():
        shape = {"hidden_size": 32, "intermediate_size": 2048, "num_hidden_layers": 2, "num_attention_heads": 2}
        config = hf.LlamaConfig(**shape, vocab_size=64, use_cache=False)
        adapters = peft.LoraConfig(target_modules=["down_proj"], lora_dropout=0.3, init_lora_weights=False)
        return peft.get_peft_model(hf.AutoModel.from_config(config, dtype=torch.bfloat16), adapters).cuda().train()

    def program(model):
        length = int(torch.randint(135, 160, ()))
        ids, mask = torch.randint(64, (8, length)), torch.arange(length) < length - torch.arange(8)[:, None]
        toys.loss_of(model(input_ids=ids.cuda(), attention_mask=mask.long().cuda()).last_hidden_state).backward()

    def noting(*args):
        counts.append(len(sizes_of_pieces := pieces_of(*args)))
        return sizes_of_pieces

    counts, pieces_of = [], cuda_masks.pieces_of
    monkeypatch.setattr(cuda_masks, "pieces_of", noting)
    monkeypatch.setattr(sizes, "_LEAST_ON_ACCELERATOR", 256)
    tiles.assert_same_to_rounding(make, program, "full+tile", tolerance=0.05, steps=6)
    assert len(counts) >= 6
    assert min(counts) > 1


@pytest.mark.gpu
@pytest.mark.real_size
@pytest.mark.parametrize(
    ("dtype", "in_place", "most"),
    [(torch.float32, False, 1.0), (torch.float32, True, 1.5), toys.long(torch.float64, False, 17.5)],
    ids=["in pieces", "in place", "float64"],
)
def test_an_estimate_draws_a_mask_as_the_card_does(dtype, in_place, most):
    def layer():
        return nn.Sequential(nn.Linear(8, 1024, False), nn.Dropout(0.5, in_place), nn.Linear(1024, 8, False))

    def step(model):
        return model(x).sum()

    model = nn.Sequential(layer(), layer()).to("cuda", dtype)
    x = torch.ones(1, 33_800, 8, dtype=dtype, device="cuda", requires_grad=True)
    predicted = ckpt.estimate(model, step, policy="full+tile", layers=[*model]).peak
    measured = ckpt.measure(ckpt.apply(model, "full+tile", layers=[*model]), step).peak
    assert predicted == pytest.approx(measured, rel=0.03)
    workspace = 32 * 2**20  # newer releases of torch take cuBLAS's anew for each matmul
    # In bytes for each element. One call in float32 would take 9, or 5 in place.
    assert measured < most * 33_800 * 1024 + workspace


@pytest.mark.gpu
@pytest.mark.long
def test_it_is_drawn_whole_if_its_size_is_odd():
    assert toys.same(*(wide_step(policy, shape=(3, 2731), width=4099)[0] for policy in ("full+tile", "none")))


@pytest.mark.gpu
@pytest.mark.long
def test_it_is_drawn_whole_if_a_trial_shows_that_the_pieces_would_differ(monkeypatch):
    def unlike_in_pieces(blank, p, generator):
        return blank, torch.arange(len(blank), device=blank.device) == 0

    monkeypatch.setattr(torch_ops, "fused_dropout", unlike_in_pieces)
    monkeypatch.setattr(cuda_masks, "_cuts_alike", cuda_masks._cuts_alike.__wrapped__)
    assert wide_step("full+tile")[1] > 4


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
