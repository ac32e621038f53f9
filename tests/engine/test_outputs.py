"""What a layer returns beside its hidden states costs no memory once its caller has thrown it away."""

import pytest
import torch
import transformers

import ckpt
from benchmarks.stock import transformers_switch
from tests import toys

every_engine = pytest.mark.parametrize("engine", ["replay", "rerun"])


class ReturnsWeights(toys.Layer):
    def forward(self, x):
        q, k, v = self.qkv(self.norm1(x)).chunk(3, -1)
        weights = (q[:, None] @ k[:, None].mT).expand(-1, 8, -1, -1).softmax(-1)
        return x + self.mlp(x + (weights @ v[:, None]).mean(1)), weights


class Net(toys.Net):
    def __init__(self, uses_weights=False):
        super().__init__(ReturnsWeights, depth=4)
        self.uses_weights = uses_weights

    def forward(self, x):
        x, penalty = self.embed(x), 0
        for layer in self.layers:
            x, weights = layer(x)
            penalty = penalty + weights.square().mean() if self.uses_weights else 0
        return x + penalty


@every_engine
@pytest.mark.parametrize("uses_weights", [False, True])
@pytest.mark.parametrize("policy", ["selective", "full", "uniform:2", "full+offload"])
def test_training_is_the_same_whether_or_not_the_caller_uses_it(policy, uses_weights, engine, device):
    toys.assert_same_training(lambda: Net(uses_weights).to(device), toys.one_step, policy, engine=engine)


@every_engine
@pytest.mark.parametrize(("policy", "inputs"), [("full", 4), ("uniform:2", 2)])
def test_only_the_layers_inputs_are_kept(policy, inputs, engine):
    x = toys.batch()
    report = ckpt.measure(ckpt.apply(Net(), policy, engine=engine), lambda model: toys.loss_of(model(x)))
    assert report.activations == pytest.approx(inputs * x.nbytes, abs=x.nbytes / 2)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("mpt", {"d_model": 64, "n_heads": 8, "n_layers": 4}),
        ("bloom", {"hidden_size": 64, "n_head": 8, "n_layer": 4}),
        ("gpt_neo", {"hidden_size": 64, "num_heads": 8, "num_layers": 4, "attention_types": [[["global"], 4]]}),
    ],
)
def test_full_peaks_no_higher_than_the_stock_switch_on_models_that_return_a_softmax(name, sizes):
    config = transformers.AutoConfig.for_model(name, vocab_size=128, use_cache=False, **sizes)
    stock, ours = (transformers.AutoModelForCausalLM.from_config(config).train() for _ in range(2))
    transformers_switch(stock)
    tokens = torch.randint(128, (1, 256))
    peaks = [
        ckpt.measure(model, lambda model: model(tokens, labels=tokens).loss).peak
        for model in (ckpt.apply(ours, "full"), stock)
    ]
    assert peaks[0] <= peaks[1]
