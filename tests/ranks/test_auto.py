"""Under `auto` each rank chooses for its own batch, and no choice adds a collective that another rank lacks."""

import gc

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
