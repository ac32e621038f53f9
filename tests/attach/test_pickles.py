"""A pickle names one function of ckpt, so that every class is free to move. Files are in test_stored_models.py."""

import copy
import pickle
import pickletools
from pathlib import Path

import pytest
import torch

import ckpt
from ckpt.attach import forward, pickles
from tests import stored_classes
from tests.attach.test_stored_models import FOLDER, lm_step
from tests.stored_classes import CausalLM

ONE_FUNCTION = {"ckpt.attach.pickles restore"}
COPIES = [copy.deepcopy, lambda item: pickle.loads(pickle.dumps(item))]


def our_names_in(item):
    """Protocol 2, which `torch.save` uses, spells out each name. A bound method would show as `getattr`."""
    names = {name for code, name, _ in pickletools.genops(pickle.dumps(item, 2)) if code.name == "GLOBAL"}
    return {name for name in names if name.startswith("ckpt") or name.endswith(" getattr")}


@pytest.mark.parametrize(
    "policy", ["selective", "selective:mlp", "full+offload", "uniform:2", "block:3", "full+tile", "auto:1MiB+offload"]
)
def test_a_model_that_has_trained_names_one_function_and_so_does_its_layer(policy):
    model = ckpt.chunk_loss(ckpt.apply(CausalLM(), policy))
    model._set_gradient_checkpointing()
    lm_step(model.eval()).backward()
    assert our_names_in(model) == our_names_in(model.layers[0]) == ONE_FUNCTION


@pytest.mark.parametrize("file", sorted(FOLDER.rglob("*.pt")), ids=lambda file: str(Path(*file.parts[-2:])))
def test_a_stored_model_names_one_function_when_it_is_saved_again(file):
    assert our_names_in(torch.load(file, weights_only=False)) == (set() if file.stem == "none" else ONE_FUNCTION)


@pytest.mark.parametrize("duplicate", COPIES)
@pytest.mark.parametrize("file", ["plan-v1.json", "0abadc5/plan-offload.json", "0abadc5/plan-tile.json"])
def test_a_plan_keeps_every_field(file, duplicate):
    plan = ckpt.Plan.load(FOLDER / file)
    assert our_names_in(plan) == ONE_FUNCTION
    assert vars(duplicate(plan)) == vars(plan)


@pytest.mark.parametrize("duplicate", COPIES)
def test_a_copy_shares_within_itself_what_the_model_does_and_nothing_with_the_model(duplicate):
    towers = [torch.nn.Sequential(stored_classes.layer(), stored_classes.layer()) for _ in range(2)]
    model = ckpt.apply(torch.nn.ModuleList(towers), "auto:1MiB+offload", host_budget=4096)
    twin = duplicate(model)
    old, new = ({layer.stack for layer in forward.layers_in(each)} for each in (model, twin))
    assert (len(old), len(new), len(old | new)) == (2, 2, 4)
    for name in ("controller", "host", "notices"):
        assert [len({getattr(stack, name) for stack in stacks}) for stacks in (new, old | new)] == [1, 2]
    stack = new.pop()
    assert (stack.host.budget, stack.controller.limit) == (4096, 2**20)
    assert twin in stack.controller.modules


def test_a_newer_format_is_refused_with_the_remedy(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(pickles, "VERSION", pickles.VERSION + 1)
        stored = pickle.dumps(ckpt.apply(CausalLM(), "full"))
    with pytest.raises(ckpt.PolicyError, match="Upgrade ckpt"):
        pickle.loads(stored)
