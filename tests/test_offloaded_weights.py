"""Hooks that copy frozen weights in for each pass and evict them afterwards."""

import copy
import functools
import pickle

import accelerate
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import ckpt
from tests import toys
from tests.toys import WIDTH, Net

STEPS = 6
CPU = torch.device("cpu")


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(WIDTH, 1024), nn.Linear(1024, WIDTH)

    def forward(self, x):
        return x + self.down(F.gelu(self.up(x)))


class Offload:
    def __init__(self, module, evicted):
        self.evicted = evicted
        self.hosts = [(owner, name, p.data) for owner in module.modules() for name, p in owner._parameters.items()]

    def fetch(self, *_):
        for owner, name, host in self.hosts:
            self.put(owner, name, host.clone())

    def evict(self, *_):
        for owner, name, host in self.hosts:
            self.put(owner, name, {"host": host, "empty": torch.empty(0), "meta": host.to("meta")}[self.evicted])

    def put(self, owner, name, tensor):
        if self.evicted == "meta":
            setattr(owner, name, nn.Parameter(tensor, requires_grad=False))
        else:
            getattr(owner, name).data = tensor


def offloaded(hooked, evicted):
    model = Net(Wide, depth=4)
    model.layers.requires_grad_(False)
    for index, layer in enumerate(model.layers):
        for module in [layer.up, layer.down] if hooked == "linears" else [layer]:
            hooks = Offload(module, evicted)
            module.register_forward_pre_hook(hooks.fetch)
            if hooked == "next layer" and index < 3:
                model.layers[index + 1].register_forward_pre_hook(hooks.evict)
            else:
                module.register_forward_hook(hooks.evict)
            hooks.evict()
    return model


def step(model):
    return toys.loss_of(model(toys.batch(4)))


def kept_under_torchs_checkpoint(model):
    def stock_step(model):
        run = functools.partial(checkpoint, use_reentrant=False)
        return toys.loss_of(functools.reduce(lambda x, layer: run(layer, x), model.layers, model.embed(toys.batch(4))))

    return toys.first_step(model, stock_step, CPU)[0]


def kept_after_a_step(model):
    toys.one_step(model)
    return toys.first_step(model, step, CPU)[0]


@pytest.mark.parametrize("policy", ["selective", "full", "uniform:2"])
@pytest.mark.parametrize("evicted", ["host", "empty", "meta"])
@pytest.mark.parametrize("hooked", ["linears", "layer", "next layer"])
def test_training_is_exact_and_no_copy_is_kept(hooked, evicted, policy):
    make = functools.partial(offloaded, hooked, evicted)
    toys.assert_same_training(make, toys.one_step, policy, STEPS)
    model = ckpt.apply(make(), policy)
    hidden = 4 * toys.BATCH * 1024 * 4 if policy == "selective" else 0
    assert kept_after_a_step(model) <= kept_under_torchs_checkpoint(make()) + len(model.layers) * hidden
    assert toys.paths(model) == {"steady"}


@pytest.mark.parametrize("order", ["before", "after"])
def test_accelerates_offloading_may_come_before_or_after_the_policy(order):
    def make(policy):
        model = Net(Wide, depth=4)
        model.layers.requires_grad_(False)
        ckpt.apply(model, policy if order == "after" else "none")
        for layer in model.layers:
            weights = {name: weight.double() for name, weight in layer.state_dict().items()}  # so that it must copy
            accelerate.cpu_offload(layer, CPU, state_dict=weights, preload_module_classes=["Wide"])
        return ckpt.apply(model, policy) if order == "before" else model

    runs = [toys.trace(functools.partial(make, policy), toys.one_step, None, STEPS) for policy in ("none", "full")]
    toys.assert_identical(*runs)
    assert kept_after_a_step(make("full")) <= kept_under_torchs_checkpoint(make("none"))


def test_such_a_model_can_be_copied_and_freed_of_its_policy():
    model = offloaded("layer", "host")
    attributes = set(vars(model.layers[0]))
    kept = kept_after_a_step(ckpt.apply(model, "full"))
    for duplicate in (copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert kept_after_a_step(duplicate) == kept
    ckpt.remove(model)
    assert set(vars(model.layers[0])) == attributes
