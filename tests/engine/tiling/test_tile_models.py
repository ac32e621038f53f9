"""`+tile` on public architectures and on the catalogue of situations: the same training, to rounding."""

import pytest
import torch
from torch import nn

from tests import tiles, toys, zoo
from tests.situations import SITUATIONS
from tests.tiles import small_tiles  # noqa: F401 (a fixture)

pytestmark = pytest.mark.usefixtures("small_tiles")
# Plain autograd differentiates what was put there through `.data` later, and tiles what the forward read.
SPOIL_A_SAVE = "DataAssignedAfterASave", "WritesThroughDataToWhatTheLastLayerSaved"


def without_kinks(model):
    """At ReLU's kink a last bit switches a whole gradient."""
    for module in model.modules():
        if isinstance(module, nn.TransformerEncoderLayer):
            module.activation = nn.functional.gelu
    return model


@pytest.mark.parametrize("policy", ["full+tile+offload", toys.long("selective+tile"), toys.long("uniform:2+tile")])
@pytest.mark.parametrize("name", toys.sampled([*zoo.MAIN, *zoo.OTHERS], 2))
def test_public_architectures(name, policy, device):
    steps = []

    def make():
        model, step = zoo.build(name, device)
        steps.append(step)
        return without_kinks(model)

    model = tiles.assert_same_to_rounding(make, lambda model: steps[-1](model).backward(), policy, steps=2)
    assert min(tiles.tiles_of(model)) > 1


@pytest.mark.parametrize("name", ["llama", "gpt2", "gemma2"])
def test_unfused_attention_and_autocast(name):
    steps = []

    def make():
        model, step = zoo.build(name, attn_implementation="eager")
        steps.append(step)
        return without_kinks(model)

    def program(model):
        with torch.autocast("cpu", torch.bfloat16):
            loss = steps[-1](model)
        loss.backward()

    model = tiles.assert_same_to_rounding(make, program, "full+tile", tolerance=0.05, steps=2)
    assert min(tiles.tiles_of(model)) > 1


@pytest.mark.parametrize(
    ("policy", "engine"),
    [("full+tile+offload", "auto"), toys.long("selective+tile", "auto"), toys.long("uniform:2+tile", "rerun")],
)
@pytest.mark.parametrize("name", [name for name in SITUATIONS if name not in SPOIL_A_SAVE])
def test_situations(name, policy, engine):
    tolerance = 0.05 if "autocast" in name.lower() else 1e-4
    steps = 1 if name == "ComplexNumbers" else 3  # its training diverges, and rounding grows with it
    tiles.assert_same_to_rounding(*SITUATIONS[name], policy, tolerance, steps, engine=engine)


def test_a_later_write_through_data_leaves_the_gradient_of_the_forward_as_it_ran():
    make, program = SITUATIONS["WritesThroughDataToWhatTheLastLayerSaved"]

    def unspoilt():
        model = make()
        for layer in model.layers:
            layer.register_forward_hook(lambda module, args, output: output.clone())
        return model

    tiles.assert_close(toys.trace(unspoilt, program, None), toys.trace(make, program, "full+tile"))
