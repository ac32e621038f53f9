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


class Normed(Wide):
    """Autograd saves a norm's weight as itself, and a linear's as a view."""

    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        nn.init.normal_(self.norm.weight)

    def forward(self, x):
        return super().forward(self.norm(x))


PLACEHOLDERS = {"zeros": torch.zeros_like, "empty": lambda host: host.new_empty(0), "cast": torch.Tensor.bfloat16}


def with_placeholders(hooked, placeholder, reloads=True):
    model = Net(Normed, depth=4)
    model.layers.requires_grad_(False)
    for layer in model.layers:
        hooks = Offload(module := layer if hooked == "layer" else layer.norm, "host")

        def evict(*_, hooks=hooks):
            for owner, name, host in hooks.hosts:
                hooks.put(owner, name, PLACEHOLDERS[placeholder](host))

        module.register_forward_pre_hook(hooks.fetch)
        if placeholder:
            module.register_forward_hook(evict)
        if reloads:
            module.register_full_backward_pre_hook(hooks.fetch)
    return model


@pytest.mark.parametrize(("policy", "engine"), [("selective", "auto"), ("full", "auto"), ("full", "rerun")])
@pytest.mark.parametrize("placeholder", PLACEHOLDERS)
@pytest.mark.parametrize("hooked", ["norm", "layer"])
def test_a_weight_that_a_hook_reloads_for_the_backward_is_not_mistaken_for_its_placeholder(
    hooked, placeholder, policy, engine
):
    make = functools.partial(with_placeholders, hooked, placeholder)
    toys.assert_same_training(make, toys.one_step, policy, STEPS, engine=engine)


@pytest.mark.parametrize("engine", ["auto", "rerun"])
def test_an_emptied_weight_needs_no_reload_as_under_torchs_checkpoint(engine):
    plain = toys.trace(lambda: with_placeholders("norm", None), toys.one_step, None, STEPS)
    emptied = toys.trace(lambda: with_placeholders("norm", "empty", False), toys.one_step, "full", STEPS, engine=engine)
    toys.assert_identical(plain, emptied)


def test_prefetched_weights_are_held_and_that_is_said():
    def make():
        model = Net(Wide, depth=4)
        model.layers.requires_grad_(False)
        hooks = [Offload(layer, "host") for layer in model.layers]
        model.embed.register_forward_pre_hook(hooks[0].fetch)
        for layer, own, following in zip(model.layers, hooks, [*hooks[1:], None], strict=True):
            layer.register_forward_pre_hook(following.fetch if following else lambda *_: None)
            layer.register_forward_hook(own.evict)
        return model

    model = ckpt.apply(make(), "full")
    with pytest.warns(ckpt.RecomputeWarning, match="with no prefetching"):
        toys.assert_same_training(make, toys.one_step, "full", STEPS)
        toys.one_step(model)
    assert "brought in ahead" in str(ckpt.status(model))
