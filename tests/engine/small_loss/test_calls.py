"""Each way of writing a loss gives the bits of plain autograd, and those that are recognised take less memory."""

import copy
import io
import pickle
import warnings
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint
from transformers.trainer_pt_utils import LabelSmoother

import ckpt
from ckpt.engine.small_loss.program import Chunks
from ckpt.engine.small_loss.watcher import Watcher
from ckpt.memory.meter import Meter
from tests import toys
from tests.toys import long

HALF = torch.bfloat16


def flat(tensor):
    return tensor.reshape(-1, tensor.shape[-1])


def entropy(logits, labels, **options):
    return F.cross_entropy(flat(logits), labels.flatten(), **options)


def picked(log_probabilities, labels):
    return log_probabilities.gather(-1, labels.clamp(min=0).unsqueeze(-1)).squeeze(-1) * (labels >= 0)


def label_smoother(logits, labels):
    return LabelSmoother(0.1)({"logits": logits}, labels, shift_labels=True)


def distillation(logits, labels, **options):
    teacher = torch.linspace(-3, 3, logits.numel(), device=logits.device).view_as(logits).sin().softmax(-1)
    return F.kl_div(F.log_softmax(logits.float() / 2, dim=-1), teacher, **options)


def two_losses(logits, labels):
    wide = logits.float()
    return entropy(wide, labels) + 0.3 * picked((wide * 0.7).log_softmax(-1), labels).mean()


# Each with the most bytes that it may allocate for a logit in bfloat16. The plain ones take 6 to 22.
RECOGNISED = {
    "Transformers'": (lambda x, y: entropy(x.float(), y), 2.6),
    "summed": (lambda x, y: entropy(x.to(torch.float32), y, reduction="sum") / 7, 2.6),
    "for each token": (lambda x, y: entropy(x.float(), y, reduction="none").square().mean(), 2.6),
    "another ignored label": (lambda x, y: entropy(x.float(), y.clamp(min=0), ignore_index=0), 2.6),
    "no label at all": (lambda x, y: entropy(x.float(), torch.full_like(y, -100), reduction="sum"), 2.6),
    "with no cast": (lambda x, y: F.cross_entropy(input=flat(x), target=y.flatten()), 2.6),
    "shifted, then cast": (lambda x, y: entropy(x[:, :-1].float(), y[:, 1:]), 4.6),
    "shifted and copied": (lambda x, y: entropy(x[..., :-1, :].contiguous().float(), y[:, 1:]), 4.6),
    "cast, then shifted": (lambda x, y: entropy(x.float()[..., :-1, :].contiguous(), y[:, 1:]), 2.7),
    "smoothed": (lambda x, y: entropy(x.float(), y, label_smoothing=0.1), 6.6),
    "smoothed and summed": (lambda x, y: entropy(x.float(), y, label_smoothing=0.2, reduction="sum"), 6.6),
    "soft-capped": (lambda x, y: entropy((torch.tanh(x / 3) * 3).float(), y), 6.6),
    "nll_loss": (lambda x, y: F.nll_loss(flat(F.log_softmax(x, -1, dtype=torch.float32)), y.flatten()), 2.6),
    "DPO's": (lambda x, y: F.logsigmoid(picked(x.float().log_softmax(2), y).sum(-1).diff()).mean(), 2.6),
    "shifted after the softmax": (lambda x, y: picked(x.float().log_softmax(-1)[:, :-1], y[:, 1:]).mean(), 2.7),
    "each sequence cast": (lambda x, y: sum(entropy(a.float(), b) for a, b in zip(x, y, strict=True)), 4.6),
    "distillation": (lambda x, y: distillation(x, y, reduction="batchmean"), 10.6),  # 8 of them are the teacher's
    "two losses": (two_losses, 3),
}


class Reversed(torch.autograd.Function):
    """It makes no torch call that Python could see."""

    @staticmethod
    def forward(ctx, x):
        return x

    @staticmethod
    def backward(ctx, gradient):
        return -gradient


class Square(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.square().mean()

    @staticmethod
    def backward(ctx, gradient):
        return gradient * ctx.saved_tensors[0] / 9


def with_wide(*uses):
    """Their sum, on one cast of the logits."""

    def loss(logits, labels):
        wide = logits.float()
        return sum(use(wide, labels) for use in uses)

    return loss


def z_loss(x, y):
    return x.logsumexp(-1).square().mean() / 9


def late_use(logits, labels):
    wide, others = logits.float(), logits.mean() + logits.sin().mean()
    return others + wide.cos().mean()


def written_after_the_cast(logits, labels):
    wide = logits.float()
    logits.mul_(2)
    return entropy(wide, labels) + logits.mean()


def written_after_the_loss(write):
    def loss_of(logits, labels):
        probabilities, loss = logits.float().softmax(-1), entropy(logits.float(), labels)
        write(logits)
        return loss + probabilities.detach().square().sum()

    return loss_of


def printed_and_written(logits):
    repr(logits)
    logits.detach().mul_(2)


def written_through_numpy(logits):
    if logits.is_cpu and logits.dtype is not HALF:
        logits.detach().numpy()[..., 0] = 9


def written_through_a_view(logits, labels):
    wide = logits.float()
    rows = flat(wide)
    wide[..., 0] = 0
    return entropy(rows, labels)


def hooked(logits, labels):
    wide = logits.float()
    wide.register_hook(lambda gradient: 3 * gradient)
    return entropy(wide, labels)


def with_metrics(logits, labels):
    wide = logits.float()
    loss = entropy(wide, labels)
    with torch.inference_mode():
        right = (wide.argmax(-1) == labels).sum().item()
    return loss * (1 + right)


def infinite_where_unused(logits, labels):
    end = torch.zeros(logits.shape[1], 1, dtype=logits.dtype, device=logits.device)
    end[-1] = torch.inf
    return entropy((logits + end).float()[:, :-1], labels[:, 1:])


def weighted(logits, labels):
    return entropy(logits.float(), labels, weight=torch.linspace(1, 2, logits.shape[-1], device=logits.device))


OTHERS = {
    "Trainer's smoothing": label_smoother,
    "a sequence at a time": lambda x, y: sum(picked(a.log_softmax(-1), b).sum() for a, b in zip(x, y, strict=True)),
    "a z-loss after": with_wide(entropy, z_loss, lambda x, y: x.mean()),
    "a z-loss before": with_wide(z_loss, entropy, lambda x, y: x.mean()),
    "a z-loss on a view": with_wide(lambda x, y: with_wide(entropy, z_loss)(flat(x), y), lambda x, y: x.mean()),
    "logsumexp and gather": with_wide(lambda x, y: picked(x, y).mean(), z_loss),
    "a late first use": late_use,
    "a Function": with_wide(lambda x, y: Square.apply(x), entropy, z_loss),
    "a Function after the loss": with_wide(entropy, lambda x, y: Square.apply(x), z_loss),
    "a Function that returns its input": lambda x, y: entropy(Reversed.apply(x.float()), y),
    "a Function on the logits": lambda x, y: entropy(Reversed.apply(x).float(), y) + Square.apply(x),
    "an entropy": lambda x, y: (x.softmax(-1) * x.log_softmax(-1)).sum(-1).mean(),
    "class weights": weighted,
    "soft labels": lambda x, y: F.cross_entropy(flat(x.float()), flat(x.detach().float().roll(1).softmax(-1))),
    "classes in the middle": lambda x, y: F.cross_entropy(x.float().transpose(1, 2), y),
    "transposed": lambda x, y: entropy(x.transpose(0, 1).float(), y.T),
    "a part of the vocabulary": lambda x, y: entropy(x.float()[..., :50], y.clamp(max=49)),
    "a softmax over the tokens": lambda x, y: x.float().log_softmax(1)[:, 0].mean(),
    "each term of a divergence": lambda x, y: distillation(x, y, reduction="none").sum(-1).square().mean(),
    "written after the cast": written_after_the_cast,
    "written after the loss": written_after_the_loss(lambda x: x.detach().__setitem__((..., 0), 9)),
    "written through .data": written_after_the_loss(lambda x: x.data.mul_(2)),
    "given other .data": written_after_the_loss(lambda x: setattr(x, "data", x.data * 2)),
    "written through NumPy": written_after_the_loss(written_through_numpy),
    "printed and written": written_after_the_loss(printed_and_written),
    "written through a view": written_through_a_view,
    "a hook": hooked,
    "metrics": with_metrics,
    "infinite where unused": infinite_where_unused,
    "under a checkpoint": lambda x, y: checkpoint(entropy, x.float(), y, use_reentrant=False),
    "under a checkpoint with the cast": lambda x, y: checkpoint(with_wide(entropy), x, y, use_reentrant=False),
    "under a reentrant checkpoint": lambda x, y: checkpoint(entropy, x.float(), y, use_reentrant=True),
}
LOSSES = {name: loss for name, (loss, _) in RECOGNISED.items()} | OTHERS


class Head:
    def __init__(self, device="cpu", dtype=HALF, vocabulary=101, tokens=19):
        torch.manual_seed(0)
        self.hidden = torch.randn(3, tokens, 4, device=device).to(dtype).requires_grad_()
        self.weight = torch.randn(vocabulary, 4, device=device).to(dtype).requires_grad_()
        self.labels = torch.randint(vocabulary, (3, tokens), device=device)
        self.labels[1, :5] = -100

    def logits(self, small):
        logits = F.linear(self.hidden, self.weight)
        if small:
            Watcher().watch(logits, lambda rows: Chunks(16))
        return logits

    def results(self, loss_of, small, autocast=False, backward=torch.Tensor.backward):
        self.hidden.grad = self.weight.grad = None
        with torch.autocast(self.hidden.device.type, HALF, enabled=autocast):
            seen = []
            (logits := self.logits(small)).register_hook(lambda gradient: seen.append(gradient.clone()))
            loss = loss_of(logits, self.labels)
        del logits
        backward(loss)
        return [loss.detach(), self.hidden.grad, self.weight.grad, seen]

    def assert_same(self, loss_of, **options):
        assert toys.same(self.results(loss_of, True, **options), self.results(loss_of, False, **options))


@pytest.mark.parametrize("precision", ["bf16", "fp16", "fp32", "autocast"])
def test_the_loss_and_the_gradients_are_bit_identical(device, precision):
    dtype = {"bf16": HALF, "fp16": torch.float16}.get(precision, torch.float32)
    for vocabulary in (101, 64):
        head, wrong = Head(device, dtype, vocabulary), []
        for name, loss in LOSSES.items():
            if not toys.same(*(head.results(loss, small, precision == "autocast") for small in (True, False))):
                wrong.append(name)
        assert wrong == []


@pytest.mark.parametrize("name", [name if index % 4 == 0 else long(name) for index, name in enumerate(RECOGNISED)])
def test_a_recognised_loss_takes_a_few_bytes_for_each_logit(name):
    (loss_of, most), head = RECOGNISED[name], Head(vocabulary=1001, tokens=200)
    with (meter := Meter(torch.device("cpu"))) as mark:
        for small in (True, False):
            loss_of(head.logits(small), head.labels).backward()
            mark(str(small))
    small, plain = (reading.peak / (3 * 200 * 1001) for reading in meter.readings.values())
    assert small <= most < plain


def test_logits_that_the_program_holds_are_ordinary_and_are_not_overwritten():
    head = Head()
    expected, logits = head.logits(False), head.logits(True)
    entropy(logits.float(), head.labels).backward()
    assert (type(logits), vars(logits)) == (torch.Tensor, {})
    assert torch.equal(logits, expected)


@pytest.mark.parametrize("keep", [lambda x: x.detach(), lambda x: x[0], lambda x: x.float(), lambda x: x.data])
def test_nor_are_they_if_it_holds_only_something_that_is_made_from_them(keep):
    head = Head()
    kept = keep(logits := head.logits(True))
    loss = entropy(logits.float(), head.labels)
    del logits
    loss.backward()
    assert torch.equal(kept, keep(head.logits(False)))


def saved_and_loaded(tensor):
    torch.save(tensor, file := io.BytesIO())
    file.seek(0)
    return torch.load(file)


@pytest.mark.parametrize("make", [lambda x: x, lambda x: x.float()])
@pytest.mark.parametrize(
    "use", [saved_and_loaded, repr, lambda x: pickle.loads(pickle.dumps(x)), lambda x: copy.deepcopy(x.detach())]
)
def test_they_print_and_are_saved_as_ordinary_tensors(make, use):
    found, expected = (use(make(Head().logits(small))) for small in (True, False))
    assert type(found) is type(expected)
    assert toys.same(found, expected)


def test_a_graph_that_is_retained_gives_the_gradient_again():
    def twice(loss):
        loss.backward(retain_graph=True)
        loss.backward()
        with pytest.raises(RuntimeError, match="a second time"):
            loss.backward()

    Head().assert_same(two_losses, backward=twice)


def test_each_of_two_losses_has_a_backward_of_its_own():
    def loss_of(logits, labels):
        wide = logits.float()
        picked(wide.log_softmax(-1), labels).sum().backward(retain_graph=True)
        return entropy(wide, labels)

    Head().assert_same(loss_of)


def test_second_derivatives_and_batched_gradients_are_bit_identical():
    def found(small):
        loss = entropy(head.logits(small).float(), head.labels, reduction="none")
        batched = torch.autograd.grad(loss, head.weight, torch.eye(57)[:3], retain_graph=True, is_grads_batched=True)
        (gradient,) = torch.autograd.grad(loss.sum(), head.weight, create_graph=True)
        return [*batched, gradient, *torch.autograd.grad(gradient.square().sum(), head.hidden)]

    head = Head()
    assert toys.same(found(True), found(False))


def test_what_could_not_be_exact_raises():
    head = Head()
    loss = entropy(head.logits(True).float(), head.labels)
    (gradient,) = torch.autograd.grad(loss, head.weight, create_graph=True)
    with pytest.raises(ckpt.RecomputeError, match="both the loss and its gradient"):
        (loss + gradient.square().sum()).backward()

    loss = entropy(wide := head.logits(True).float(), head.labels)
    with pytest.raises(ckpt.RecomputeError, match="as soon as it is made"):
        wide.retain_grad()

    loss = entropy((logits := head.logits(True)).float(), head.labels)
    with torch._C.DisableTorchFunction():  # as an extension's write is
        logits.mul_(2)
    with pytest.raises(ckpt.RecomputeError, match="the logits were modified in place"):
        loss.backward()

    loss = entropy(head.logits(True).float(), head.labels)
    head.labels.fill_(1)
    with pytest.raises(ckpt.RecomputeError, match="the labels or the targets were modified in place"):
        loss.backward()


@pytest.mark.parametrize("cast", ["inside", "outside"])
def test_a_compiled_loss_gets_what_it_would_have(cast):
    torch.compiler.reset()
    compiled = torch.compile(lambda x, y: entropy(x.float(), y), backend="aot_eager")
    Head().assert_same(compiled if cast == "inside" else lambda x, y: compiled(x.float(), y))


@pytest.mark.skipif(not hasattr(torch.jit, "trace"), reason="this torch has no TorchScript")
def test_torchscript_gets_the_values_and_gives_the_gradient():
    with warnings.catch_warnings(action="ignore"):  # it is deprecated
        traced = torch.jit.trace(lambda x: x.sin().mean(), torch.ones(3, 19, 101))
    Head().assert_same(with_wide(lambda x, y: traced(x), entropy))


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_with_no_gradients_each_loss_is_bit_identical_too(mode):
    head, wrong = Head(), []
    for name in LOSSES.keys() - {"a hook", "under a reentrant checkpoint"}:
        with mode():
            found = [LOSSES[name](head.logits(small), head.labels) for small in (True, False)]
        wrong += [name] * (not toys.same(*found))
    assert wrong == []


def test_a_cast_that_the_loss_has_used_is_saved_and_compared_as_an_ordinary_tensor():
    head = Head(dtype=torch.float32)
    entropy(wide := head.logits(True).double(), head.labels)
    assert torch.equal(saved_and_loaded(wide), head.logits(False).double())
    torch.testing.assert_close((logits := head.logits(True)).double(), logits, check_dtype=False)


def test_the_cast_of_a_small_part_does_not_hold_all_the_logits(no_collector):
    logits = Head().logits(True)
    last, held = logits.detach()[:, -1].float(), weakref.ref(logits.untyped_storage())
    del logits
    assert (held(), last.shape) == (None, (3, 101))
