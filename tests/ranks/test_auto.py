"""Under `auto` each rank chooses for its own batch, and no choice adds a collective that another rank lacks."""

import dataclasses
import gc
import warnings

import pytest
import torch
import torch.distributed as dist

import ckpt
from tests import toys
from tests.ranks import layouts
from tests.ranks.layouts import SHAPE, Model


def train(layout, budgets):
    model = Model()
    if budgets is not None:
        ckpt.apply(model, f"auto:{budgets[dist.get_rank()]}")
    spread, found = layout(model), []
    for step in range(4):
        toys.seed(step)
        rows = SHAPE.batch if layout is layouts.tensor else 1 + (step + 2 * dist.get_rank()) % SHAPE.batch
        spread(torch.randn(rows, SHAPE.seq, SHAPE.hidden, device=layouts.device())).backward()
        found += layouts.gradients(model)
        model.zero_grad()
    return found, toys.paths(model)


def compare(layout, second_budget):
    """Rank 0 has room for everything."""
    plain, _ = train(layout, None)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*over the budget")
        chosen, paths = train(layout, ("1GiB", second_budget))
    assert all(map(torch.equal, plain, chosen))
    return paths


@pytest.mark.parametrize("layout", [layouts.tensor, layouts.ddp, layouts.fsdp, layouts.fsdp_nested])
def test_each_rank_chooses_for_itself_unless_its_recompute_communicates(two_ranks, layout):
    roomy, tight = two_ranks(compare, layout, "64KiB")
    communicates = layout in (layouts.fsdp_nested, layouts.tensor)
    assert ("none" in roomy, "none" in tight) == (not communicates, False)
    if communicates:
        assert list(two_ranks(compare, layout, "1GiB")) == [{"none"}] * 2


def train_a_deep_one(share):
    """The second rank's budget is that share of what no policy needs."""

    def train(policy):
        toys.seed()
        model = ckpt.apply(Model(dataclasses.replace(SHAPE, layers=8)), policy)
        spread, x = layouts.tensor(model), torch.randn(SHAPE.batch, SHAPE.seq, SHAPE.hidden, device=layouts.device())
        weights = sum(getattr(weight, "to_local", weight.detach)().nbytes for weight in model.parameters())
        there = torch.cuda.memory_allocated() if x.is_cuda else weights
        peaks = [there + toys.first_step(spread, lambda spread: spread(x), x.device)[1] for _ in range(3)]
        return there, max(peaks[1:]), [layer.path == "none" for layer in ckpt.status(model).layers]

    train("none")  # for cuBLAS's workspaces
    gc.collect()
    there, plain, _ = train("none")
    gc.collect()
    budget = int(there + (share if dist.get_rank() else 9) * (plain - there))
    _, peak, unrecorded = train(f"auto:{budget}")
    assert peak <= budget
    return unrecorded


def test_under_tensor_parallelism_all_recompute_what_the_fullest_must(two_ranks):
    first, second = two_ranks(train_a_deep_one, 0.8)
    assert first == second == sorted(first)
    assert 0 < sum(first) < 8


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
