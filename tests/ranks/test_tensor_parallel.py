"""The paper's parallel rows, inputs split across ranks, and collectives inside a layer."""

import functools

import pytest
import torch
import torch.distributed as dist
import torch.distributed._functional_collectives as functional
import torch.nn.functional as F
from torch import nn
from torch.distributed.tensor import DTensor, Shard

import ckpt
from ckpt.formulas import stack_bytes
from ckpt.models.shape import Shape
from tests import toys
from tests.ranks import layouts
from tests.ranks.layouts import INPUT, SHAPE, Model, train_exactly

PAPER = Shape("gpt", 2, 64, 4, 128, 2, dtype=torch.bfloat16, dropout=0.1)
SIZES = PAPER.layers, PAPER.seq, PAPER.batch, PAPER.hidden, PAPER.heads


def gathered(part):
    parts = [torch.empty_like(part) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, part.contiguous())
    return torch.cat(parts, 1)


def scattered(partial):
    total = partial.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total)
    return total.chunk(dist.get_world_size(), 1)[dist.get_rank()].clone(memory_format=torch.contiguous_format)


class GatherAndMultiply(torch.autograd.Function):
    """As the paper has it: only this rank's part of the input is saved, and the backward gathers it again."""

    @staticmethod
    def forward(ctx, part, weight):
        ctx.save_for_backward(part, weight)
        return F.linear(gathered(part), weight)

    @staticmethod
    def backward(ctx, gradient):
        part, weight = ctx.saved_tensors
        return scattered(gradient @ weight), gradient.flatten(0, 1).T @ gathered(part).flatten(0, 1)


class Scatter(torch.autograd.Function):
    forward = staticmethod(lambda ctx, partial: scattered(partial))
    backward = staticmethod(lambda ctx, gradient: gathered(gradient))


class SplitLinear(nn.Module):
    def __init__(self, linear, dim):
        super().__init__()
        self.dim = dim
        self.weight = nn.Parameter(linear.weight.chunk(dist.get_world_size(), dim)[dist.get_rank()].clone())

    def forward(self, x):
        return Scatter.apply(F.linear(x, self.weight)) if self.dim else GatherAndMultiply.apply(x, self.weight)


def megatron_sequence(model):
    for layer in model.layers:
        for parent, names in ((layer.attention, ("query", "key", "value", "output")), (layer.mlp, ("up", "down"))):
            for name in names:
                setattr(parent, name, SplitLinear(getattr(parent, name), dim=int(name == names[-1])))
    model.enter = lambda x: x.chunk(2, 1)[dist.get_rank()].clone(memory_format=torch.contiguous_format)
    return model


def paper_row(layout, policy):
    return layouts.plain(layout, PAPER).activations if policy == "none" else train_exactly(layout, policy, PAPER)[0]


@pytest.mark.parametrize("policy", ["none", "selective:core_attn", "full"])
@pytest.mark.parametrize("layout", [layouts.tensor, megatron_sequence, layouts.sequence])
def test_the_papers_parallel_rows(two_ranks, layout, policy):
    expected = stack_bytes(*SIZES, policy, t=2, sequence_parallel=layout is not layouts.tensor)
    if layout is layouts.sequence and policy != "full":  # torch saves both gathered norms whole
        expected += PAPER.layers * 2 * (2 - 2 / 2) * PAPER.seq * PAPER.batch * PAPER.hidden
    assert min(two_ranks(paper_row, layout, policy)) == pytest.approx(expected, rel=0.03)


def test_full_redoes_only_the_all_reduces_that_the_backward_needs(two_ranks):
    # The one after attention leads to the second norm. The one after the MLP leads only to the output.
    assert [added for _, added in two_ranks(train_exactly, layouts.tensor, "full")] == [SHAPE.layers] * 2


def test_selective_rerun_is_served_local_results(two_ranks):
    kept = min(kept for kept, _ in two_ranks(train_exactly, layouts.tensor, "selective", engine="rerun"))
    # The input, the two unreduced outputs, and this rank's half of q, k, v and the MLP's first matmul.
    assert kept == pytest.approx(SHAPE.layers * (3 + 7 / 2) * INPUT, rel=0.04)


def distributed_inputs(layout, policy, engine):
    return train_exactly(layout, f"{policy}+distribute", group=layouts.mesh(), engine=engine)[0]


@pytest.mark.parametrize(("policy", "inputs", "engine"), [("full", 4, "rerun"), ("uniform:2", 2, "replay")])
def test_each_rank_keeps_its_share_of_a_layers_input(two_ranks, policy, inputs, engine):
    kept = two_ranks(distributed_inputs, layouts.tensor, policy, engine)
    assert min(kept) == pytest.approx(inputs * INPUT / 2, rel=0.04)


def split_inputs_that_differ():
    model = ckpt.apply(layouts.sequence(Model()), "full+distribute", group=layouts.mesh())
    with pytest.raises(ckpt.RecomputeError, match="drop --distribute-saved-activations"):
        model(layouts.batch()).backward()


def test_inputs_that_differ_by_rank_are_not_split(two_ranks):
    two_ranks(split_inputs_that_differ)


class Exchange(nn.Module):
    """Trades halves of its input with the other rank, as expert parallelism does."""

    def forward(self, x):
        return functional.all_to_all_single_autograd(x.flatten(0, 1), None, None, dist.group.WORLD).view(x.shape)


def ddp_with_exchange(model):
    for layer in model.layers:
        layer.mlp = nn.Sequential(Exchange(), layer.mlp, Exchange())
    return model


def test_a_layer_with_its_own_collectives_is_rerun_by_full_and_never_by_selective(two_ranks):
    kept, added = zip(*two_ranks(train_exactly, ddp_with_exchange, "full"), strict=True)
    assert min(kept) == pytest.approx(SHAPE.layers * INPUT, rel=0.04)
    assert added == (2 * SHAPE.layers,) * 2
    assert [added for _, added in two_ranks(train_exactly, ddp_with_exchange, "selective")] == [0, 0]


def write_before_the_backward(engine):
    """The layer saves neither its input nor its weight, so plain autograd would not mind. A rebuild reads both."""

    class Shifted(nn.Module):
        def __init__(self):
            super().__init__()
            self.shift = nn.Parameter(ones())

        def forward(self, x):
            return (x + self.shift).sin()

    def ones():
        return DTensor.from_local(torch.ones(4, 4, device=layouts.device()), layouts.mesh(), [Shard(0)])

    layer = ckpt.wrap(Shifted(), "full", engine=engine)
    for _ in ("careful", "still careful"):
        layer(ones()).sum().backward()
    for written in ("input", "weight"):
        output = layer(x := ones())
        with torch.no_grad():
            (x if written == "input" else layer.shift).add_(1)
        with pytest.raises(ckpt.RecomputeError, match="modified in place"):
            output.sum().backward()


@pytest.mark.parametrize("engine", ["replay", "rerun"])
def test_a_write_through_a_dtensor_is_noticed(two_ranks, engine):
    two_ranks(write_before_the_backward, engine)


def verify_and_measure():
    model, x = ckpt.apply(layouts.sequence(Model()), "selective"), layouts.batch()
    before = [layouts.local_part(weight).clone() for weight in model.parameters()]
    ckpt.verify(model, lambda model: model(x))
    # On CUDA torch's optimizers would take all weights in one call, which refuses a mix of DTensors and plain ones.
    report = ckpt.measure(model, lambda model: model(x), optimizer=functools.partial(torch.optim.SGD, foreach=False))
    assert toys.same(before, [layouts.local_part(weight) for weight in model.parameters()])
    block = 512 if x.is_cuda else 1
    assert report.parameters == sum(-(-weight.nbytes // block) * block for weight in before)


def test_verify_and_measure_take_dtensors(two_ranks):
    two_ranks(verify_and_measure)
