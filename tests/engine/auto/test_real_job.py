"""Six steps of a Llama in bfloat16 with LoRA, on padded batches of changing length, in each way that `auto` can run."""

import pytest
import torch
from accelerate import dispatch_model

import ckpt
from tests import toys
from tests.budgets import Run, layers_of
from tests.compiled import Backend
from tests.tiles import small_tiles  # noqa: F401 (a fixture)

pytestmark = [pytest.mark.gpu, pytest.mark.filterwarnings("ignore:.*over the budget")]
RUN = Run(layers=2, precision="bf16", lora=True, config={"vocab_size": 2001})
LENGTHS = 24, 41, 17, 35, 50, 29


def train(policy, prepare=lambda model: model, lengths=LENGTHS):
    """All that can be seen of the training, and the status after each step."""
    toys.seed()
    statuses, batches = [], [RUN.batch(tokens=tokens, padding=3) for tokens in lengths]

    def program(model):
        batch = batches[len(statuses)]
        (loss := model(**{name: tensor.cuda() for name, tensor in batch.items()}).loss).backward()
        statuses.append(ckpt.status(model))
        return loss

    return toys.trace(lambda: prepare(RUN.build().cuda()), program, policy, len(lengths)), statuses


@pytest.mark.long
def test_with_room_for_everything(deterministic):
    found, statuses = train("auto")
    toys.assert_identical(train(None)[0], found)
    assert [status.layers[0].path == "none" for status in statuses] == [False] + [True] * 5


@pytest.mark.long
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two cards")
def test_on_two_cards(deterministic):
    def spread(model):
        places = {"model.embed_tokens": 0, "model.rotary_emb": 0, "model.layers.0": 0, "model.layers.1": 1}
        dispatch_model(model.get_base_model(), places | {"model.norm": 1, "lm_head": 1})
        return model

    found, statuses = train("auto:1KiB", spread)
    toys.assert_identical(train(None, spread)[0], found)
    assert statuses[-1].small_losses == 6
    assert all(layer.dropped for layer in statuses[-1].layers)


@pytest.mark.long
def test_compiled_in_three_variants(deterministic):
    def compiled(model):
        torch.compiler.reset()
        for layer in layers_of(model):
            layer.compile(backend=Backend(), fullgraph=True)
        return model

    (found, statuses), (plain, _) = train("auto", compiled), train(None, compiled)
    if torch.__version__ < "2.14":  # the compiler draws a seed for attention that it repeats, even with no dropout
        found, plain = ({k: v for k, v in seen.items() if not k.endswith(": generator")} for seen in (found, plain))
    toys.assert_identical(plain, found)
    assert [status.layers[0].why.split()[-1] for status in statuses[::2]] == ["full", "selective", "recomputed"]


@pytest.mark.long
@pytest.mark.usefixtures("small_tiles")
def test_in_tiles_with_the_chunked_loss(deterministic):
    (plain, _), (found, statuses) = train(None), train("auto:1KiB+tile")
    for name in (name for name in plain if name.endswith(("result", ".grad")) and plain[name] is not None):
        assert (found[name] - plain[name]).norm() <= 0.05 * plain[name].norm(), name
    assert all(layer.tiles > 1 for layer in statuses[-1].layers)
    assert not statuses[-1].small_losses
