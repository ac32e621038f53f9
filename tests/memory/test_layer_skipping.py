"""A trace that skips like layers, against one that runs them all."""

import functools

import pytest
import torch
import transformers as hf

import ckpt
from ckpt.memory.estimate import job_for
from ckpt.memory.summary import report_on
from ckpt.memory.tracer import Tracer
from tests import toys

IDS = torch.arange(1024).view(1, -1) % 100


def llama(layers, **fields):
    sizes = {"hidden_size": 1024, "intermediate_size": 2048, "num_attention_heads": 8, "num_key_value_heads": 2}
    fields = {"model_type": "llama", "num_hidden_layers": layers, "vocab_size": 100, "use_cache": False, **fields}
    with torch.device("meta"):
        return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(**sizes | fields), dtype=torch.bfloat16)


def both(model, policy, accumulate=False, fsdp=1, **inputs):
    """The two reports, and the layers whose forward ran for the abridged one."""
    ran = set()

    def noting(index, forward, x):
        ran.add(index)
        return forward(x)

    for index, layer in enumerate(model.train().model.layers):
        layer.input_layernorm.forward = functools.partial(noting, index, layer.input_layernorm.forward)

    def report(skips_layers):
        step = lambda model: model(IDS, labels=IDS, **inputs).loss  # noqa: E731
        tracer = Tracer(job_for(model, step, "h100", "adamw", accumulate, None, None, fsdp), skips_layers)
        tracer.plain  # noqa: B018
        ran.clear()
        return report_on(tracer, tracer.trace(ckpt.Policy.parse(policy))).to_dict()

    return report(False), report(True), ran


@pytest.mark.parametrize(
    ("layers", "policy", "options"),
    [
        (6, "selective", {}),
        (10, "full", {"fsdp": 4}),
        toys.long(7, "none", {"accumulate": True}),
        toys.long(16, "block:9", {}),
        toys.long(19, "uniform:2", {"fsdp": 2, "accumulate": True}),
        toys.long(28, "uniform:3", {}),
        (10, "full+offload", {}),
        toys.long(10, "full+tile", {}),
        toys.long(7, "selective+offload", {}),
        toys.long(22, "uniform:2+offload", {"fsdp": 2}),
        toys.long(11, "full+tile+offload", {}),
    ],
)
def test_skipping_like_layers_changes_no_figure(layers, policy, options):
    whole, abridged, ran = both(llama(layers), policy, **options)
    assert abridged == whole
    assert len(ran) < layers


def test_layers_that_differ_are_all_run():
    model = llama(6)
    model.model.layers[2].self_attn.attention_dropout = 0.1
    whole, abridged, ran = both(model, "selective")
    assert (abridged, len(ran)) == (whole, 6)


@pytest.mark.long
def test_layers_whose_results_are_read_outside_the_stack_are_all_run():
    whole, abridged, ran = both(llama(7, model_type="mixtral"), "selective", output_router_logits=True)
    assert (abridged, len(ran)) == (whole, 7)


def test_a_layers_result_that_the_model_reads_later_is_not_skipped():
    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = torch.nn.ModuleList(toys.Layer() for _ in range(8))

        def forward(self, x):
            results = [x := layer(x) for layer in self.layers]
            return torch.stack(results).square().sum()

    x = torch.ones(64, 64, toys.WIDTH)
    job = job_for(Model(), lambda model: model(x), "h100", None, False, None, None, 1)
    abridged, whole = (Tracer(job, skips_layers).plain.allocated.tolist() for skips_layers in (True, False))
    assert abridged == whole


def test_a_model_that_fails_without_a_skipped_layers_side_effect_is_traced_whole():
    class Noting(toys.Layer):
        def forward(self, x):
            ran.append(self)
            return super().forward(x)

    def step(model):
        ran.clear()
        return toys.loss_of(model(toys.batch())) * ran.index(model.layers[3])

    ran = []
    job = job_for(toys.Net(Noting, depth=8), step, "h100", None, False, None, None, 1)
    abridged, whole = (Tracer(job, skips_layers).plain.allocated.tolist() for skips_layers in (True, False))
    assert abridged == whole


def test_a_fault_in_filling_in_the_skipped_layers_is_not_hidden(monkeypatch):
    monkeypatch.setattr("ckpt.memory.tracer.splice", lambda *args: 1 / 0)
    job = job_for(toys.Net(depth=8), lambda model: model(toys.batch()).sum(), "h100", None, False, None, None, 1)
    with pytest.raises(ZeroDivisionError):
        Tracer(job, skips_layers=True).trace(ckpt.Policy())
