"""Layers that run a branch on a side stream. A recompute then reads tensors on a stream that the forward did not."""

import pytest
import torch

import ckpt
from ckpt import software_gpu
from ckpt.plans import LayerPlan
from tests import toys, waits
from tests.toys import Layer, Net

pytestmark = pytest.mark.gpu


class Branches(Layer):
    """No gradient leaves the branch, so in the backward the main stream does not wait for it."""

    def __init__(self):
        super().__init__()
        self.side = torch.cuda.Stream()

    def forward(self, x):
        main, normed = torch.cuda.current_stream(), self.norm2(x).detach()
        self.side.wait_stream(main)
        with torch.cuda.stream(self.side):
            branch = self.down(self.act(self.up(normed)))
            branch.register_hook(lambda _: torch.cuda._sleep(20_000_000))
        normed.record_stream(self.side)
        main.wait_stream(self.side)
        branch.record_stream(main)
        return x + self.attend(x) + branch


def step(model):
    """Each layer's backward is followed by kernels on the main stream that take all the memory that is free."""

    def take_free_memory(_):
        return [toys.batch(device="cuda") for _ in range(40)].clear()

    hooks = [layer.norm1.weight.register_hook(take_free_memory) for layer in model.layers]
    toys.one_step(model)
    for hook in hooks:
        hook.remove()


def make():
    return Net(Branches, depth=4).cuda()


def nested_groups():
    """Only the first layer keeps its input. The others' are made during one stream's backward, and read in both."""
    x = toys.batch(device="cuda")
    plan = ckpt.plan(Net(depth=4).cuda(), lambda model: toys.loss_of(model(x)), "1GiB")
    layers = (LayerPlan(layer.name, "input", rebuilds=min(index, 1)) for index, layer in enumerate(plan.layers))
    return ckpt.Plan(layers=tuple(layers), model=plan.model, weights=plan.weights)


def policy_for(name):
    return nested_groups() if name == "nested" else name


@pytest.mark.parametrize("policy", ["selective", "full", "uniform:2", "nested", "full+offload"])
def test_a_branch_on_a_slow_side_stream_trains_the_same(policy, deterministic):
    toys.assert_same_training(make, step, policy_for(policy))


@pytest.mark.parametrize("policy", ["full", "uniform:2"])
def test_what_was_recomputed_on_a_layers_own_stream_is_freed_when_its_backward_ends(policy):
    def held_at_the_first_layer(depth):
        model, seen = ckpt.apply(Net(Branches, depth).cuda(), policy), []
        model.layers[0].norm1.weight.register_hook(lambda _: seen.append(torch.cuda.memory_allocated()))
        for _ in range(2):  # the second finds the gradients, and each stream's workspace for cuBLAS
            before = torch.cuda.memory_allocated()
            toys.one_step(model)
        return seen[-1] - before

    assert held_at_the_first_layer(8) == held_at_the_first_layer(4)


@pytest.mark.software_gpu
@pytest.mark.parametrize(
    ("policy", "wait"),
    [
        *((policy, "free-after-recompute") for policy in ("selective", "full", "uniform:2", "nested")),
        ("nested", "recompute-after-rebuilt-input"),
        ("full+offload", "use-after-reload"),
    ],
)
def test_no_wait_can_be_left_out(policy, wait):
    policy = policy_for(policy)
    with waits.without(wait) as skipped, pytest.raises(software_gpu.StreamRace):
        toys.trace(make, step, policy)
    assert skipped
