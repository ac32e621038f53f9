"""Whole models that an earlier ckpt pickled still load, with their policy working.

The files tests/stored/model-*.pt were written with the code of commit 89ec661, on torch 2.13. Never make them again
with newer code: they stand for the files that users have. Each holds an nn.Sequential of four such layers:

    nn.Sequential(OrderedDict(
        norm=nn.LayerNorm(4, elementwise_affine=False),
        mlp=nn.Sequential(nn.Linear(4, 16, bias=False), nn.GELU(), nn.Dropout(0.1), nn.Linear(16, 4, bias=False)),
    ))

It was given a policy, took one step of SGD, had its gradients cleared, and went through `torch.save(model, path)`:

    named-parts     ckpt.apply(model, "selective:mlp")
    uniform-rerun   ckpt.apply(model, "uniform:2", engine="rerun", check="always")
    plan            ckpt.apply(model, plan), with a Plan written for the purpose: layers 0 and 1 are a group, layer 2
                    lists the result of its first linear, and layer 3 keeps what selective does
    wrapped         ckpt.wrap(model[1], "full")
    warned          ckpt.apply(model, "block:9"), which warned that there are only four layers
"""

import copy
from pathlib import Path

import pytest
import torch

import ckpt

ROWS = 256
# The bytes of a layer's input, and of a tensor inside its MLP.
NARROW, WIDE = ROWS * 4 * 4, ROWS * 16 * 4
# With no policy a layer keeps three wide tensors: GELU's input, dropout's mask, and the second linear's input.
STORED = {
    # name: (the policy, the layers under it, the wide tensors that it must save at least)
    "named-parts": ("selective:mlp", [0, 1, 2, 3], 12),
    "uniform-rerun": ("uniform:2", [0, 1, 2, 3], 12),
    "plan": ("plan:ddc15aa8008e", [0, 1, 2, 3], 10),
    "wrapped": ("full", [1], 3),
    "warned": ("block:9", [0, 1, 2, 3], 12),
}


def load(name):
    return torch.load(Path(__file__).parent / "stored" / f"model-{name}.pt", weights_only=False)


def step(model):
    return model(torch.randn(ROWS, 4)).square().mean()


def train(model):
    """Each step's loss and gradients, and the weights at the end."""
    torch.manual_seed(0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    seen = []
    for _ in range(4):
        loss = step(model)
        loss.backward()
        seen += [loss.detach(), *(weight.grad for weight in model.parameters())]
        optimizer.step()
        optimizer.zero_grad()
    return [*seen, *model.parameters()]


@pytest.mark.parametrize("name", STORED)
def test_a_stored_model_has_its_policy_and_saves_memory(name):
    policy, layers, saved = STORED[name]
    model = load(name)
    assert [index for index, layer in enumerate(model) if isinstance(layer, ckpt.Checkpointed)] == layers
    report, plain = ckpt.measure(model, step), ckpt.measure(ckpt.remove(load(name)), step)
    assert (report.policy, plain.policy) == (policy, "none")
    assert report.activations <= plain.activations - saved * WIDE


@pytest.mark.parametrize("name", STORED)
def test_a_stored_model_trains_as_it_does_with_no_policy(name):
    torch.testing.assert_close(train(load(name)), train(ckpt.remove(load(name))), rtol=0, atol=0)


def test_a_shallow_copy_of_a_stored_layer_runs_itself():
    layer, x = load("wrapped")[1], torch.randn(ROWS, 4, requires_grad=True)
    twin = copy.copy(layer)
    twin._modules = {"only": torch.nn.Tanh()}
    assert torch.equal(twin(x), x.tanh())


def test_stored_named_parts_recompute_only_those_parts():
    fresh = ckpt.apply(ckpt.remove(load("named-parts")), "selective:mlp")
    stored, whole = (ckpt.measure(load(name), step).activations for name in ("named-parts", "warned"))
    assert whole < stored == ckpt.measure(fresh, step).activations


def test_a_stored_model_remembers_its_engine_and_its_groups():
    report = ckpt.measure(load("uniform-rerun"), step)
    assert [layer.engine for layer in report.layers] == ["rerun"] * 4
    assert report.activations <= ckpt.measure(load("warned"), step).activations - 2 * NARROW


def test_a_stored_plan_remembers_what_each_layer_keeps():
    layers = ckpt.measure(load("plan"), step).policy.layers
    assert [(layer.keeps, layer.grouped) for layer in layers] == [
        ("input", False),
        ("input", True),
        ("listed", False),
        ("selective", False),
    ]
    assert layers[2].listed == (("mlp.0", "aten.mm.default", 0, 0),)


def test_a_stored_warning_is_reported_but_not_given_again():
    """The suite turns a RecomputeWarning into an error."""
    assert "count-above-depth" in [finding.code for finding in ckpt.measure(load("warned"), step).findings]
