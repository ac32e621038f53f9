"""Every model class of Transformers and diffusers that checkpoints: our layers beside the library's own.

Run it with `-s -n0 --long` to see the counts and the exceptions.
"""

import collections
import contextlib
import inspect
import warnings

import pytest
import torch
import transformers
from torch import nn
from transformers.modeling_layers import GradientCheckpointingLayer

from ckpt.attach.find import find_stacks

diffusers = pytest.importorskip("diffusers")


def built(package, base, flag, build):
    """Each with its name, or None where its defaults give no model."""
    for name in sorted(dir(package)):
        kind = model = None
        with contextlib.suppress(Exception), warnings.catch_warnings(action="ignore"), torch.device("meta"):
            found = getattr(package, name)
            if inspect.isclass(found) and issubclass(found, base) and getattr(found, flag):
                kind = None if name.endswith("PreTrainedModel") else found
                model = kind and build(kind)
        if kind is not None:
            yield name, model


def compare(model, theirs):
    """`the same`, `more` with other blocks beside theirs, `finer` with blocks inside theirs, or else `fewer`."""
    ours = {layer for stack in find_stacks(model) for layer in stack}
    covered = {part for layer in ours for part in layer.modules()}
    if any(covered.isdisjoint(block.modules()) for block in theirs):
        return "fewer"
    if any(block in covered and block not in ours for block in theirs):
        return "coarser"
    return "the same" if ours == theirs else "more" if ours > theirs else "finer"


def tally(models, blocks_of):
    outcomes = collections.defaultdict(list)
    for name, model in models:
        theirs = None if model is None else blocks_of(model)
        outcomes["not built" if model is None else compare(model, theirs) if theirs else "declares none"].append(name)
    for outcome, names in outcomes.items():
        print(f"\n{outcome}: {len(names)}", *(names if outcome != "the same" else ()))
    return outcomes


@pytest.mark.long
def test_transformers():
    def blocks_of(model):
        marked = {module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)}
        return {block for block in marked if marked.isdisjoint(list(block.modules())[1:])}

    def build(kind):
        return kind(kind.config_class())

    outcomes = tally(
        built(transformers, transformers.PreTrainedModel, "supports_gradient_checkpointing", build), blocks_of
    )
    assert outcomes["fewer"] == outcomes["coarser"] == []
    assert len(outcomes["the same"]) > 1000


@pytest.mark.long
def test_diffusers():
    """Its own calls cannot be seen with no inputs. So this goes by the classes that it lists for other purposes."""

    def blocks_of(model):
        names = model._repeated_blocks or model._no_split_modules or ()
        lists = (module for module in model.modules() if isinstance(module, nn.ModuleList))
        listed = {block for each in lists for block in each if type(block).__name__ in names}
        return {block for block in listed if listed.isdisjoint(list(block.modules())[1:])}

    outcomes = tally(
        built(diffusers, diffusers.ModelMixin, "_supports_gradient_checkpointing", lambda kind: kind()), blocks_of
    )
    assert outcomes["fewer"] == []
    # Their own switch takes whole stages too, as `test_diffusers.py` shows by the peak.
    assert all(name.startswith("Autoencoder") for name in outcomes["coarser"])
    assert len(outcomes["the same"]) > 30
