"""`measure`, `verify` and the formulas."""

import json
import threading

import pytest
import torch
from torch import nn

import ckpt
from ckpt import formulas
from tests import situations, toys
from tests.toys import Net, batch, loss_of

ROW = 4096  # bytes; a multiple of CUDA's block size
WEIGHT, ACTIVATION = ROW, 64 * ROW


class Scale(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.ones(ROW // 4))

    def forward(self, x):
        return (x * self.weight).exp()


def test_measure_gives_the_bytes_of_a_step_that_can_be_counted_by_hand(device):
    model, x = Scale().to(device), torch.zeros(64, ROW // 4, device=device)
    report = ckpt.measure(model, lambda model: model(x).sum())
    scalars = pytest.approx(0, abs=3 * 512)
    assert (report.policy, report.parameters, report.gradients, report.optimizer) == ("none", WEIGHT, WEIGHT, 0)
    assert report.activations - ACTIVATION == scalars
    # The backward of the product holds its gradient, that times x, and the weight's gradient.
    assert report.others == x.nbytes
    assert report.peak - (x.nbytes + WEIGHT + 2 * ACTIVATION + WEIGHT) == scalars

    accumulating = ckpt.measure(model, lambda model: model(x).sum(), accumulate=True)
    assert accumulating.peak - report.peak == WEIGHT
    for optimizer in ("AdamW", torch.optim.AdamW):
        stepping = ckpt.measure(model, lambda model: model(x).sum(), optimizer=optimizer)
        assert stepping.optimizer - 2 * WEIGHT == scalars
        assert stepping.peak - report.peak == stepping.optimizer


def test_tied_weights_count_once():
    model = nn.Sequential(Scale(), Scale())
    model[1].weight.data = model[0].weight.data
    assert ckpt.measure(model, lambda model: model(torch.zeros(ROW // 4)).sum()).parameters == WEIGHT


@pytest.mark.parametrize(
    "kind", ["BatchNorm", "TokenCounter", "OwnGenerator", "OwnPythonAndNumpyGenerators", "TiedRouterScores"]
)
@pytest.mark.parametrize("action", [lambda *args: ckpt.measure(*args, optimizer="adamw"), ckpt.verify])
def test_they_leave_no_trace_even_between_a_forward_and_its_backward(kind, action):
    def program(model, interrupt):
        x = batch().requires_grad_()
        loss_of(model(x)).backward()
        loss = loss_of(model(x))
        if interrupt:
            action(model, lambda model: loss_of(model(x)))
        loss.backward()
        return x.grad

    make = situations.SITUATIONS[kind][0]
    plain = toys.trace(make, lambda model: program(model, False), None, steps=2)
    toys.assert_identical(plain, toys.trace(make, lambda model: program(model, True), "full", steps=2))


def test_a_step_that_raises_leaves_no_trace():
    model = Net(situations.TokenCounter)
    with pytest.raises(ZeroDivisionError):
        ckpt.measure(model, lambda model: (model(batch()), 1 / 0))
    assert (model.layers[0].calls, model.layers[0].tokens.sum()) == (0, 0)


def test_a_report_prints_and_converts_to_json_under_the_same_names():
    x = batch()
    report = ckpt.measure(ckpt.apply(Net(), "uniform:2"), lambda model: loss_of(model(x)), optimizer="adam")
    stored = json.loads(report.to_json())
    assert (stored["version"], stored["policy"], stored["findings"]) == (1, "uniform:2", [])
    for name in ("peak", "activations", "parameters", "gradients", "optimizer", "others"):
        assert (size := stored[name]) == getattr(report, name) > 0
        assert (f"{size / 2**10:.2f} KiB" if size < 2**20 else f"{size / 2**20:.2f} MiB") in str(report)
    assert [(layer["engine"], layer["attention"]) for layer in stored["layers"]] == [("replay", "SDPA CPU flash")] * 3


@pytest.mark.parametrize(
    ("step", "options", "message"),
    [
        (lambda model: model(batch()), {}, r"must return the loss.*shape \[4, 24, 32\]"),
        (lambda model: model(batch()).sum().detach(), {}, "needs no gradient"),
        (toys.one_step, {}, "ran a backward"),
        (lambda model: model(batch()).sum(), {"optimizer": "adamv"}, "Did you mean 'adam"),
    ],
)
def test_a_bad_step_or_optimizer_is_refused(step, options, message):
    with pytest.raises(ValueError, match=message):
        ckpt.measure(Net(), step, **options)


def test_verify_refuses_a_step_that_takes_a_new_batch_each_time():
    batches = iter([batch() for _ in range(9)])
    with pytest.raises(ValueError, match="same batch"):
        ckpt.verify(ckpt.apply(Net(), "full"), lambda model: loss_of(model(next(batches))))


def test_the_formulas_give_the_papers_figures():
    def saving(h, a):
        return 1 - formulas.layer_bytes(2048, 1, h, a, "selective:core_attn") / formulas.layer_bytes(2048, 1, h, a)

    assert (round(saving(12288, 96), 2), round(saving(20480, 128), 2)) == (0.70, 0.65)
    assert round(100 * formulas.core_flops_fraction(96, 2048, 12288, 51200), 2) == 0.90
    assert round(100 * formulas.core_flops_fraction(105, 2048, 20480, 51200), 2) == 0.55
    assert formulas.pipeline_factor(8, 3) == pytest.approx(1 + 7 / 24)


@pytest.mark.parametrize(
    ("policy", "options", "sbh"),
    [
        ("none", {}, 5 * (34 + 80)),
        ("none", {"fused_attention": True}, 5 * 34),
        ("none", {"t": 8}, 5 * (10 + 3 + 10)),
        ("selective:core_attn", {"t": 8}, 5 * 13),
        ("none", {"t": 2, "sequence_parallel": True}, 5 * (17 + 40)),
        ("full", {"t": 8}, 5 * 2),
        ("uniform:2", {}, 3 * 2),
        ("block:2", {}, 2 * 2 + 3 * 114),
    ],
)
def test_the_formulas_follow_the_papers_table(policy, options, sbh):
    assert formulas.stack_bytes(5, 1024, 12, 1024, 16, policy, **options) == sbh * 1024 * 12 * 1024


def test_a_free_that_the_profiler_misses_in_the_warm_up_does_not_lower_the_peak():
    """It sees nothing on another thread, such as gloo's. The second step's block then has the first one's address."""
    addresses, size = [], 2**26  # so large that the system maps it anew

    def step(model):
        held = [torch.empty(size, dtype=torch.uint8)]
        addresses.append(held[0].data_ptr())
        if len(addresses) == 1:
            thread = threading.Thread(target=held.clear)
            thread.start()
            thread.join()
        return model(torch.ones(1, 1)).sum()

    model = nn.Sequential(nn.Linear(1, 1), nn.Linear(1, 1))
    peak = ckpt.measure(model, step).peak
    if addresses[0] != addresses[1]:
        pytest.skip("this allocator did not use the address again")
    assert size <= peak < size + 1000
