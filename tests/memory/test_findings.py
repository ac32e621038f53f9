"""Each finding appears where its cause is, and only there, whether the step is measured or estimated."""

import pytest
import torch
import transformers as hf

import ckpt
from ckpt.sizes import format_bytes

pytestmark = pytest.mark.filterwarnings("ignore::ckpt.RecomputeWarning")


@pytest.fixture(params=[ckpt.measure, ckpt.estimate])
def report_of(request):
    def report(policy, tokens=128, hidden=32, vocabulary=32, use_cache=False, **options):
        sizes = {"hidden_size": hidden, "intermediate_size": 3 * hidden, "num_attention_heads": 2}
        model = hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, num_hidden_layers=4, vocab_size=vocabulary))
        ids = torch.randint(vocabulary, (2, tokens))
        step = lambda model: model(ids, labels=ids, use_cache=use_cache).loss  # noqa: E731
        return request.param(ckpt.apply(model, policy), step, **options)

    return report


def messages(report):
    return {finding.code: finding.message for finding in report.findings}


@pytest.mark.parametrize("policy", ["none", "selective", "selective:layernorm", "full", "uniform:2", "block:1"])
def test_a_policy_that_does_its_job_has_none(report_of, policy):
    assert report_of(policy).findings == ()


def test_fused_attention(report_of):
    report = report_of("selective:core_attn")
    assert list(messages(report)) == ["fused-attention"]
    assert messages(report)["fused-attention"].count(format_bytes(report.activations)) == 2


def test_one_group_keeps_little_and_peaks_as_high(report_of):
    found = messages(report_of("uniform:4"))
    assert list(found) == ["one-group", "peak-elsewhere"]
    assert "the backward of model.layers.3. Use full." in found["peak-elsewhere"]


def test_states_dominate_and_the_peak_is_in_the_optimizer(report_of):
    report = report_of("full", tokens=4, hidden=256, optimizer="adamw")
    found = messages(report)
    assert list(found) == ["states-dominate", "peak-elsewhere"]
    assert format_bytes(report.parameters + report.gradients + report.optimizer) in found["states-dominate"]
    assert "the optimizer's step" in found["peak-elsewhere"]
    assert "optimizer's step" not in str(report_of("full", tokens=4, hidden=256, optimizer="fused-adamw"))


def test_logits_dominate(report_of):
    found = messages(report_of("full", vocabulary=8192))
    assert list(found) == ["logits-dominate"]
    assert f"2 x 128 x 8192, are {format_bytes(4 * 2 * 128 * 8192)}" in found["logits-dominate"]
    assert "chunk_loss" in found["logits-dominate"]
    assert "logits-dominate" not in messages(report_of("full", tokens=2, vocabulary=8192))


def test_cache_held(report_of):
    keys_and_values = 4 * 2 * (4 * 2 * 128 * 32)
    assert format_bytes(keys_and_values) in messages(report_of("full", use_cache=True))["cache-held"]


def test_does_not_fit():
    with torch.device("meta"):
        model = hf.LlamaModel(hf.LlamaConfig(num_hidden_layers=4)).half()
    ids = torch.ones(8, 2048, dtype=torch.int64)
    reports = [
        ckpt.estimate(model, lambda model: model(ids, use_cache=False)[0].sum(), policy=policy, target=target)
        for policy, target in (("none", "t4"), ("full", "t4"), ("none", "h100"))
    ]
    assert ["does-not-fit" in messages(report) for report in reports] == [True, False, False]
    assert format_bytes(reports[0].peak - (round(14.56 * 1024) - 768) * 2**20) in messages(reports[0])["does-not-fit"]
