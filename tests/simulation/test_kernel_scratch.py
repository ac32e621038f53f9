"""The scratch of matmuls and attention on a CPU, which depends on the kernels that this processor gets."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ckpt
from ckpt.compat import backends
from ckpt.memory.meter import Meter
from ckpt.simulation import onednn_scratch

HALVES = [torch.bfloat16, torch.float16]
CALLS = {
    "mm": (torch.mm, (192, 48), (48, 160)),
    "linear": (F.linear, (192, 48), (160, 48), (160,)),
    "sliced": (lambda x, y: x[:, ::2] @ y[:, :96], (192, 96), (48, 160)),
    "bmm": (lambda x, y: x.transpose(0, 1) @ y.mT, (96, 4, 32), (4, 96, 32)),
    "attention": (F.scaled_dot_product_attention, *[(1, 2, 128, 32)] * 3),
    "grouped": (
        lambda *qkv: F.scaled_dot_product_attention(*qkv, is_causal=True, enable_gqa=True),
        (1, 4, 96, 32),
        *[(1, 2, 96, 32)] * 2,
    ),
}


def build(name, dtype):
    function, *shapes = CALLS[name]
    model = nn.Sequential(nn.ParameterList(torch.randn(shape, dtype=dtype) for shape in shapes))
    return model, lambda model: function(*model[0]).sum(), {"layers": [model[0]]}


@pytest.fixture(params=[1, 3])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


@pytest.fixture
def tried_anywhere(monkeypatch):
    """So that a processor without oneDNN's kernels tests measuring the scratch too."""
    monkeypatch.setattr(backends, "uses_onednn", HALVES.__contains__)
    onednn_scratch._measure.cache_clear()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_a_kernels_scratch_is_in_the_peak(name, dtype, threads):
    model, step, options = build(name, dtype)
    predicted, measured = ckpt.estimate(model, step, **options), ckpt.measure(model, step)
    assert 0 <= predicted.peak - measured.peak <= 0.01 * (measured.peak - measured.parameters)
    assert predicted.assumptions == ()


@pytest.mark.parametrize("dtype", HALVES, ids=str)
@pytest.mark.parametrize("name", CALLS)
def test_a_call_too_large_to_try_gets_a_bound_and_says_so(name, dtype, tried_anywhere, monkeypatch):
    monkeypatch.setattr(onednn_scratch, "MOST_FLOPS", 0)
    model, step, options = build(name, dtype)
    predicted = ckpt.estimate(model, step, **options)
    assert predicted.peak >= ckpt.measure(model, step).peak
    assert predicted.assumptions == (onednn_scratch.ASSUMPTION,)
    assert onednn_scratch._measure.cache_info().misses == 0


def test_a_trial_runs_once_and_a_running_meter_does_not_see_it(tried_anywhere):
    model, step, options = build("linear", torch.bfloat16)
    ckpt.estimate(model, step, target="h100", **options)
    assert onednn_scratch._measure.cache_info().misses == 0

    def metered():
        meter = Meter(torch.device("cpu"))
        with meter as mark:
            report = ckpt.estimate(model, step, **options)
            _held = torch.empty(2**20, dtype=torch.uint8)
            mark("end")
        assert 2**20 <= meter.readings["end"].peak < 2**20 + 2**14
        return report.peak, meter.readings["end"], onednn_scratch._measure.cache_info().misses

    first = metered()
    assert first[-1] > 0
    assert metered() == first
    onednn_scratch._measure.cache_clear()
    assert ckpt.estimate(model, step, **options).peak == first[0]
