"""diffusers' models, with no `layers=`, beside its own checkpointing."""

import copy
import importlib
import pickle

import pytest
import torch

import ckpt
from tests import toys
from tests.attach.test_switches import layer_calls

diffusers = pytest.importorskip("diffusers")
HEADS = {"num_attention_heads": 2, "attention_head_dim": 16}


def unet():
    blocks = {
        "down_block_types": ("CrossAttnDownBlock2D", "DownBlock2D"),
        "up_block_types": ("UpBlock2D", "CrossAttnUpBlock2D"),
    }
    model = diffusers.UNet2DConditionModel(**blocks, block_out_channels=(32, 64), cross_attention_dim=32)
    return model, (torch.randn(2, 4, 16, 16), torch.tensor([3, 7]), torch.randn(2, 8, 32))


def flux():
    sizes = {"in_channels": 4, "joint_attention_dim": 32, "pooled_projection_dim": 32, "axes_dims_rope": (4, 4, 8)}
    model = diffusers.FluxTransformer2DModel(num_layers=2, num_single_layers=3, **HEADS, **sizes)
    text, places = torch.randn(2, 16, 32), (torch.randn(256, 3), torch.randn(16, 3))
    return model, (torch.randn(2, 256, 4), text, torch.randn(2, 32), torch.rand(2), *places)


def wan():
    sizes = {"in_channels": 4, "out_channels": 4, "text_dim": 32, "freq_dim": 32, "ffn_dim": 128}
    model = diffusers.WanTransformer3DModel(num_layers=4, **HEADS, **sizes)
    return model, (torch.randn(2, 4, 4, 16, 16), torch.tensor([3, 7]), torch.randn(2, 12, 32))


def ltx():
    sizes = {"in_channels": 4, "out_channels": 4, "cross_attention_dim": 32, "caption_channels": 32}
    model = diffusers.LTXVideoTransformer3DModel(num_layers=4, **HEADS, **sizes)
    return model, (torch.randn(2, 256, 4), torch.randn(2, 12, 32), torch.tensor([3, 7]), torch.ones(2, 12), 4, 8, 8)


def sd3():
    sizes = {"in_channels": 4, "out_channels": 4, "joint_attention_dim": 32, "pooled_projection_dim": 32}
    model = diffusers.SD3Transformer2DModel(num_layers=4, caption_projection_dim=32, **HEADS, **sizes)
    return model, (torch.randn(2, 4, 32, 32), torch.randn(2, 12, 32), torch.randn(2, 32), torch.tensor([3, 7]))


def vae():
    blocks = {"down_block_types": ("DownEncoderBlock2D",) * 2, "up_block_types": ("UpDecoderBlock2D",) * 2}
    model = diffusers.AutoencoderKL(**blocks, block_out_channels=(32, 32), layers_per_block=2)
    return model, (torch.randn(2, 3, 32, 32),)


def video_vae(frames=9):
    """Its own checkpointing takes each stage, and again each block inside."""
    sizes = {"block_out_channels": (8, 16, 16, 32), "layers_per_block": 2, "latent_channels": 4, "norm_num_groups": 2}
    return diffusers.AutoencoderKLCogVideoX(**sizes), (torch.randn(1, 3, frames, 16, 16),)


def unconditional():
    blocks = {"down_block_types": ("DownBlock2D", "AttnDownBlock2D"), "up_block_types": ("AttnUpBlock2D", "UpBlock2D")}
    return diffusers.UNet2DModel(**blocks, block_out_channels=(32, 32)), (torch.randn(2, 3, 32, 32), 3)


def built(make):
    model, inputs = make()
    return model.train(), lambda model: toys.loss_of(model(*inputs)[0])


def gradients(model, step):
    model.zero_grad()
    step(model).backward()
    return [weight.grad for weight in model.parameters()]


@pytest.mark.parametrize("make", [unet, flux, wan, *map(toys.long, (ltx, sd3, vae, video_vae, unconditional))])
def test_full_peaks_no_higher_than_its_own_and_has_the_plain_gradients(make):
    model, step = built(make)
    stock, expected = copy.deepcopy(model), gradients(copy.deepcopy(model), step)
    stock.enable_gradient_checkpointing()
    ckpt.apply(model, "full").enable_gradient_checkpointing()
    assert toys.same(gradients(model, step), expected)
    ours, theirs = (ckpt.measure(each, step, accumulate=True) for each in (model, stock))
    states = theirs.parameters + theirs.gradients
    print(f"{make.__name__}: {(ours.peak - states) / (theirs.peak - states):.3f}")
    assert ours.peak - states <= 1.03 * (theirs.peak - states)
    assert toys.paths(model) == {"steady"}


def convolutions_run(model, step):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        step(model).backward()
    return sum(event.name == "aten::convolution" for event in profile.events())


def test_where_it_checkpoints_stages_and_their_blocks_full_keeps_one_input_for_a_stage():
    model, step = built(lambda: video_vae(frames=5))
    stock, expected = copy.deepcopy(model), gradients(copy.deepcopy(model), step)
    stock.enable_gradient_checkpointing()
    model = pickle.loads(pickle.dumps(ckpt.apply(model, "full")))
    for _ in range(3):
        assert toys.same(gradients(model, step), expected)
    kept = {layer.name: layer.kept for layer in ckpt.status(model).layers if "encoder.down_blocks.0." in layer.name}
    assert [*kept.values()] == [8 * 5 * 16 * 16 * 4, 0, 0]
    assert convolutions_run(model, step) <= convolutions_run(stock, step)


@pytest.mark.long
def test_with_nested_stages_a_plan_reaches_the_peak_of_full_and_auto_says_that_full_is_lower():
    with torch.device("meta"):
        model = diffusers.AutoencoderKLCogVideoX().train().bfloat16()
        clip = torch.empty(1, 3, 25, 256, 256, dtype=torch.bfloat16)

    def step(model):
        return toys.loss_of(model(clip)[0])

    full = ckpt.estimate(model, step, policy="full", target="h100", optimizer="none")
    budget = int(1.01 * max(full.peak, full.first_peak))
    assert ckpt.plan(model, step, budget, target="h100", optimizer="none").peak <= budget
    model, clip = video_vae()[0], torch.randn(1, 3, 9, 64, 64)
    with pytest.warns(ckpt.RecomputeWarning, match="Use the policy full"):
        gradients(ckpt.apply(model, "auto:12MiB"), step)


class AboveStock(AssertionError):
    """So that the expected failure hides no other."""


_ABOVE = pytest.mark.xfail(reason="code between a stage's blocks keeps their inputs", raises=AboveStock, strict=True)


@pytest.mark.gpu
@pytest.mark.real_size
@pytest.mark.long
@pytest.mark.parametrize(
    ("name", "frames", "config"),
    [
        *((name, 9, {}) for name in ("CogVideoX", "HunyuanVideo", "HunyuanVideo15", "LTXVideo", "LTX2Video")),
        ("CogVideoX", 25, {}),
        ("CogVideoX", 9, {"layers_per_block": 9}),  # so many like blocks that an estimate might skip some
        pytest.param("Mochi", 13, {}, marks=_ABOVE),
    ],
)
def test_a_video_vae_of_real_size_peaks_as_low_as_its_own_and_keeps_what_is_estimated(
    name, frames, config, record_property
):
    with torch.device("cuda"):
        model = getattr(diffusers, f"AutoencoderKL{name}")(**config).train().bfloat16()
        clip = torch.randn(1, 3, frames, 256, 256, dtype=torch.bfloat16)

    def step(model):
        return toys.loss_of(model(clip)[0])

    predicted = ckpt.estimate(model, step, policy="full", optimizer="none", accumulate=True)
    model.enable_gradient_checkpointing()
    theirs = ckpt.measure(model, step, accumulate=True)
    ours = ckpt.measure(ckpt.apply(model, "full"), step, accumulate=True)
    states = theirs.parameters + theirs.gradients
    record_property("ratio", ratio := (ours.peak - states) / (theirs.peak - states))
    assert predicted.activations == pytest.approx(ours.activations, rel=0.02)
    if ratio > 1.01:
        raise AboveStock(f"full peaks at {ratio:.3f} of diffusers' own checkpointing")


def test_its_switch_is_displaced_and_given_back():
    model, step = built(wan)
    ckpt.apply(model, "selective").enable_gradient_checkpointing()
    assert model.is_gradient_checkpointing
    assert layer_calls(model, step, "FeedForward") < 1.01
    assert layer_calls(ckpt.remove(model), step, "WanAttention") == 2


@pytest.mark.parametrize("is_first", [True, False])
@pytest.mark.parametrize("level", [{"offload_type": "leaf_level"}, {"num_blocks_per_group": 1}])
def test_under_its_offloading_hooks(level, is_first):
    model, step = built(wan)
    expected = gradients(copy.deepcopy(model), step)
    offload = importlib.import_module("diffusers.hooks").apply_group_offloading
    changes = [lambda: ckpt.apply(model, "full"), lambda: offload(model, torch.device("cpu"), **level)]
    for change in changes if is_first else changes[::-1]:
        change()
    for _ in range(3):
        assert toys.same(gradients(model, step), expected)
    assert all(layer.dropped for layer in ckpt.status(model).layers)
