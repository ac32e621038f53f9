"""`ckpt.chunked_cross_entropy`, for a loss outside the model, trains as torch's cross-entropy does."""

import contextlib
import functools

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ckpt
from tests import toys
from tests.attach.test_chunk_loss_promises import SHAPE, VOCABULARY, WIDTH, assert_close_training, batch


class Tied(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(VOCABULARY, WIDTH)

    def forward(self, hidden):
        with torch.autocast("cpu", enabled=False):
            return 0.1 * (hidden.float() @ self.table.weight.T)


HEADS = {
    "linear": lambda: nn.Linear(WIDTH, VOCABULARY),
    "tied": Tied,
    "spectral norm": lambda: nn.utils.parametrizations.spectral_norm(nn.Linear(WIDTH, VOCABULARY)),
    "batch norm and dropout": lambda: nn.Sequential(
        nn.Linear(WIDTH, WIDTH, bias=False), nn.BatchNorm1d(SHAPE[1] - 1), nn.Dropout(), nn.Linear(WIDTH, VOCABULARY)
    ),
}


def whole_cross_entropy(hidden, head, labels, **options):
    return F.cross_entropy(head(hidden).float().flatten(0, -2), labels.flatten(), **options)


def own_loop(head, loss_of, context=contextlib.nullcontext, device="cpu", **options):
    def program(model):
        ids = torch.randint(8, SHAPE, device=device)
        with context():
            loss = loss_of(model[0](ids)[:, :-1], model[1], ids[:, 1:], **options)
        loss.backward()
        return loss

    return toys.trace(lambda: nn.Sequential(nn.Embedding(8, WIDTH), head()).to(device), program, None, steps=6)


@pytest.mark.parametrize("options", [{}, {"reduction": "sum", "ignore_index": 3}])
@pytest.mark.parametrize("head", HEADS)
def test_a_loop_of_ones_own_trains_as_with_torchs_cross_entropy(head, options, device):
    losses = whole_cross_entropy, ckpt.chunked_cross_entropy
    assert_close_training(*(own_loop(HEADS[head], loss, device=device, **options) for loss in losses), 1e-4)


def test_a_head_that_leaves_autocast_stays_in_float32():
    lowered = functools.partial(torch.autocast, "cpu", torch.bfloat16)
    assert_close_training(
        *(own_loop(Tied, loss, lowered) for loss in (whole_cross_entropy, ckpt.chunked_cross_entropy))
    )


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_also_evaluates(mode):
    arguments = torch.randn(*SHAPE, WIDTH), nn.Linear(WIDTH, VOCABULARY), batch()["labels"]
    with mode():
        torch.testing.assert_close(ckpt.chunked_cross_entropy(*arguments), whole_cross_entropy(*arguments))


@pytest.mark.parametrize("scale", [nn.Identity, nn.Tanh])
def test_it_never_holds_the_logits_and_estimates_know_it(scale):
    model = nn.Sequential(toys.Net(depth=1), nn.Sequential(nn.Linear(toys.WIDTH, 2000), scale()))
    x = toys.batch(128)
    labels = torch.randint(2000, x.shape[:-1])

    def report(run):
        return run(model, lambda model: ckpt.chunked_cross_entropy(model[0](x), model[1], labels))

    measured, floor = report(ckpt.measure), ckpt.measure(model, lambda model: model[0](x).sum())
    assert measured.peak - floor.peak < 0.75 * labels.numel() * 2000 * 4  # whole, there are three copies
    assert report(ckpt.estimate).peak == pytest.approx(measured.peak, rel=0.02)


def test_a_custom_function_on_deferred_logits_is_refused_and_the_remedy_works():
    class Double(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            return 2 * grad

    def head(prepare):
        linear = nn.Linear(WIDTH, VOCABULARY)
        linear.register_forward_hook(lambda module, args, output: Double.apply(prepare(output)))
        return linear

    with pytest.warns(ckpt.RecomputeWarning, match="needs them whole"):
        with pytest.raises(ckpt.RecomputeError, match=r"Pass it result\[\.\.\.\]"):
            own_loop(lambda: head(lambda result: result), ckpt.chunked_cross_entropy)
        mended = functools.partial(head, lambda result: result[...])
        assert_close_training(*(own_loop(mended, loss) for loss in (whole_cross_entropy, ckpt.chunked_cross_entropy)))


@pytest.mark.filterwarnings("ignore:.*(saves nothing|jit)")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no jit.script")
@pytest.mark.parametrize("scripted", ["function", "module"])
def test_torchscript_in_the_head_gets_real_numbers_in_an_evaluation(scripted):
    def squash(x: torch.Tensor):
        return x * torch.sigmoid(x)

    head = nn.Sequential(nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, VOCABULARY))
    if scripted == "module":
        head.insert(1, torch.jit.script(nn.SiLU()))
    else:
        compiled = torch.jit.script(squash)
        head[0].register_forward_hook(lambda module, args, output: compiled(output))
    hidden, labels = torch.randn(*SHAPE, WIDTH), batch()["labels"]
    with torch.set_grad_enabled(scripted == "module"):
        torch.testing.assert_close(
            *(loss(hidden, head, labels) for loss in (ckpt.chunked_cross_entropy, whole_cross_entropy))
        )


def test_a_bias_that_is_broadcast_trains_as_it_does_whole():
    def head():
        linear = nn.Linear(WIDTH, VOCABULARY)
        linear.bias = nn.Parameter(linear.bias[None])
        return linear

    assert_close_training(*(own_loop(head, loss) for loss in (whole_cross_entropy, ckpt.chunked_cross_entropy)))


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"head": torch.zeros(VOCABULARY, WIDTH)}, TypeError, "make an nn.Linear"),
        ({"labels": [1, 2]}, TypeError, "not Tensor, Linear, list"),
        ({"hidden": torch.zeros(SHAPE, dtype=torch.int64)}, ValueError, "floating-point"),
        ({"labels": torch.zeros(SHAPE)}, ValueError, r"labels\.long"),
        ({"labels": torch.zeros(2, 18, dtype=torch.int64)}, ValueError, r"labels of shape \[2, 19\], not \[2, 18\]"),
        ({"reduction": "none"}, ValueError, "'mean' or 'sum'"),
        ({"head": nn.Flatten()}, ValueError, r"logits for each of \[2, 19\]"),
        ({"head": nn.GRU(WIDTH, 4)}, ValueError, "not a tuple"),
        ({"labels": torch.full(SHAPE, VOCABULARY)}, (IndexError, RuntimeError), "out of (bounds|range)"),
    ],
)
def test_bad_input_is_refused(changes, error, message):
    arguments = {
        "hidden": torch.zeros(*SHAPE, WIDTH),
        "head": nn.Linear(WIDTH, VOCABULARY),
        "labels": batch()["labels"],
    }
    with pytest.raises(error, match=message):
        ckpt.chunked_cross_entropy(**arguments | changes)


def test_a_hook_may_ask_for_the_size_and_kind_of_the_logits_without_having_them_computed():
    """Whole logits would give a RecomputeWarning, which the suite turns into an error."""

    def ask(module, args, logits):
        answers.append((logits.nbytes, logits.nelement(), logits.element_size(), logits.is_meta, logits.get_device()))

    head, hidden, answers = nn.Linear(WIDTH, VOCABULARY), torch.randn(*SHAPE, WIDTH), []
    head.register_forward_hook(ask)
    head(hidden)
    ckpt.chunked_cross_entropy(hidden, head, torch.zeros(SHAPE, dtype=torch.long))
    assert answers[1:] == answers[:1]
