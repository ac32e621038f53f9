"""Under `auto` each rank chooses for its own batch, and no choice adds a collective that another rank lacks."""

import gc
import warnings

import pytest
import torch
import torch.distributed as dist

import ckpt
from tests import toys
from tests.ranks import layouts
from tests.ranks.layouts import SHAPE, Model


def train(layout, policy):
    """Rank 0 has room for everything, and rank 1 for little."""
    model = Model()
    if policy is not None:
        ckpt.apply(model, policy[dist.get_rank()])
    spread, found = layout(model), []
    for step in range(6):
        toys.seed(step)
        rows = SHAPE.batch if layout is layouts.tensor else 1 + (step + 2 * dist.get_rank()) % SHAPE.batch
        spread(torch.randn(rows, SHAPE.seq, SHAPE.hidden, device=layouts.device())).backward()
        found += layouts.gradients(model)
        model.zero_grad()
    return found, toys.paths(model)


def compare(layout):
    plain, _ = train(layout, None)
    gc.collect()
    there = torch.cuda.memory_allocated() if layouts.device().type == "cuda" else 0  # such as cuBLAS's workspaces
    chosen, paths = train(layout, ("auto:1GiB", f"auto:{there + 4 * 2**20}"))
    assert all(map(torch.equal, plain, chosen))
    return paths


@pytest.mark.filterwarnings("ignore:.*over the budget")
@pytest.mark.parametrize("layout", [layouts.ddp, layouts.fsdp, layouts.fsdp_nested, layouts.tensor])
def test_ranks_that_choose_differently_get_the_plain_gradients(two_ranks, layout):
    roomy, tight = two_ranks(compare, layout)
    communicates = layout in (layouts.fsdp_nested, layouts.tensor)
    assert (roomy == {"none"}, tight == {"none"}) == (not communicates, False)


class Unseen(torch.autograd.Function):
    """DeepEP's dispatch is given a group, and its kernels use that with no operator of torch's."""

    runs = 0

    @staticmethod
    def forward(ctx, x, group):
        Unseen.runs += 1
        return x.sin()

    @staticmethod
    def backward(ctx, gradient):
        return gradient, None


def runs_of_unseen():
    layer = type("Dispatching", (toys.Layer,), {"act": lambda self, h: Unseen.apply(h, dist.group.WORLD)})
    model = ckpt.apply(toys.Net(layer).to(layouts.device()), ("auto:1GiB", "auto:1KiB")[dist.get_rank()])
    Unseen.runs = 0
    with warnings.catch_warnings(action="ignore"):
        for _ in range(4):
            toys.one_step(model)
    return Unseen.runs


def test_ranks_run_a_function_that_is_given_their_group_equally_often(two_ranks):
    assert list(two_ranks(runs_of_unseen)) == [4 * 3 * 2] * 2  # steps, layers, and both passes
