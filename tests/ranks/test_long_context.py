"""`+offload` and `+tile` on two ranks whose batches differ in length, so that one tiles and the other may not."""

import dataclasses
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import ckpt
from ckpt.engine.tiling import sizes
from tests import tiles, toys
from tests.ranks import layouts

SHAPE = dataclasses.replace(layouts.SHAPE, seq=256, dropout=0.0)
LENGTHS = [(256, 160), (24, 200), (192, 16)]  # of each step, by rank


def train(layout, policy):
    model = layouts.Model(SHAPE)
    mask = model.mask
    del model.mask  # DDP would send rank 0's to the other
    model = ckpt.apply(layout(model), policy)
    toys.seed(1 + dist.get_rank())
    found, used, before = {}, [], layouts.collectives()
    for step, lengths in enumerate(LENGTHS):
        length, inner = lengths[dist.get_rank()], getattr(model, "module", model)
        inner.mask = None if mask is None else mask[..., :length, :length]
        model(torch.randn(SHAPE.batch, length, SHAPE.hidden, device=layouts.device())).backward()
        found |= {f"{step}: {index}.grad": gradient for index, gradient in enumerate(layouts.gradients(model))}
        used += [(layer.offloaded > 0, layer.tiles > 1) for layer in ckpt.status(model).layers[1:2]]
        model.zero_grad()
    return found, used, layouts.collectives() - before


@mock.patch.object(sizes, "_LEAST_ON_ACCELERATOR", sizes._LEAST_ON_CPU)
def compare(layout, policy):
    (expected, _, collectives), (found, used, under_policy) = train(layout, "none"), train(layout, policy)
    if "tile" in policy and layout is layouts.fsdp_mixed:
        # A CPU sums a norm's gradients in bf16, which loses much over a whole batch. So both are held to float32's.
        exact = train(layouts.fsdp, "none")[0]
        for name, right in exact.items():
            assert (found[name] - right).norm() <= (expected[name] - right).norm() + 0.02 * right.norm() + 1e-5, name
    elif "tile" in policy:
        tiles.assert_close(expected, found)
    else:
        toys.assert_identical(expected, found)
    assert under_policy == collectives or "uniform" in policy
    return used


@pytest.mark.parametrize("policy", ["full+offload", "full+tile+offload", toys.long("selective+tile+offload")])
@pytest.mark.parametrize("layout", [layouts.ddp, layouts.fsdp, layouts.fsdp_mixed, toys.long(layouts.fsdp_frozen)])
def test_ranks_of_different_lengths(two_ranks, layout, policy):
    first, second = two_ranks(compare, layout, policy)
    may_tile = "tile" in policy
    assert first == [(True, may_tile), (True, False), (True, may_tile)]
    assert second == [(True, may_tile), (True, may_tile), (True, False)]


def test_groups_that_span_sharded_layers(two_ranks):
    two_ranks(compare, layouts.fsdp, "uniform:2+tile+offload")


def split_and_offloaded():
    group = layouts.mesh().get_group()
    return [
        layouts.train_exactly(layouts.tensor, f"full+distribute{more}", group=group)[0] for more in ("", "+offload")
    ]


def test_a_ranks_share_of_an_input_is_what_moves(two_ranks):
    for split, offloaded in two_ranks(split_and_offloaded):
        assert split - offloaded == pytest.approx(3 * layouts.INPUT / 2, rel=0.05)


def with_inner_units():
    with pytest.warns(ckpt.RecomputeWarning, match="finds nothing to tile, as the layer has DTensors, or gathers"):
        layouts.train_exactly(layouts.fsdp_nested, "full+tile", SHAPE)


def test_a_layer_that_gathers_weights_inside_itself_is_left_whole(two_ranks):
    two_ranks(with_inner_units)


def tensor_parallel():
    found = []
    for policy in ("none", "full+tile+offload"):
        run = layouts.train(layouts.tensor, policy, SHAPE)
        found.append({f"{index}.grad": gradient for index, gradient in enumerate(run.gradients)})
    tiles.assert_close(*found)


def test_dtensor_weights_run_whole_between_tiled_calls(two_ranks):
    two_ranks(tensor_parallel)
