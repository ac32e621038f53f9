"""`chunk_loss` gives the model's own loss and gradients, to rounding, without the logits."""

import copy
import pickle

import peft
import pytest
import torch
import transformers as hf

import ckpt
from tests import zoo

SIZE = {"hidden_size": 64, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 128}
TOKENS = {"vocab_size": 500, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "use_cache": False}
CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**SIZE, **TOKENS),
    "tied": lambda: hf.GPT2Config(n_embd=64, n_layer=2, n_head=4, **TOKENS),
    "capped": lambda: hf.Gemma2Config(**SIZE, **TOKENS, num_key_value_heads=2, final_logit_softcapping=0.3),
    "scaled": lambda: hf.CohereConfig(**SIZE, **TOKENS, logit_scale=4.0),
    "biased": lambda: hf.PhiConfig(**SIZE, **TOKENS),
    "auxiliary": lambda: hf.MixtralConfig(**SIZE, **TOKENS, num_key_value_heads=2, output_router_logits=True),
}


def build(name="llama", **changes):
    config = CONFIGS[name]()
    config.update(changes)
    return hf.AutoModelForCausalLM.from_config(config).train()


def batch(tokens=37, vocabulary=500):
    ids = torch.randint(3, vocabulary, (2, tokens))
    return {"input_ids": ids, "labels": ids.masked_fill(ids % 5 == 0, -100)}


def outcome(model, inputs):
    torch.manual_seed(1)
    model.zero_grad()
    output = model(**inputs)
    output.loss.backward()
    return output.logits, [output.loss, *(p.grad for p in model.parameters() if p.requires_grad)]


@pytest.mark.parametrize("extra", [{}, {"num_items_in_batch": torch.tensor(100)}])
@pytest.mark.parametrize("name", CONFIGS)
def test_the_loss_and_the_gradients_are_the_models_own(name, extra, device):
    model, inputs = build(name).to(device), {key: value.to(device) for key, value in (batch() | extra).items()}
    _, expected = outcome(model, inputs)
    logits, found = outcome(ckpt.apply(ckpt.chunk_loss(model), "full"), inputs)
    assert logits is None
    torch.testing.assert_close(found, expected)


def test_under_autocast_and_with_an_adapter_on_the_head():
    adapters = peft.LoraConfig(task_type="CAUSAL_LM", target_modules=["q_proj", "lm_head"], init_lora_weights=False)
    model, inputs = peft.get_peft_model(build(), adapters), batch()
    with torch.autocast("cpu", torch.bfloat16):
        _, expected = outcome(model, inputs)
        logits, found = outcome(ckpt.chunk_loss(model), inputs)
    assert logits is None
    for one, other in zip(found, expected, strict=True):
        assert (one - other).norm() < 0.02 * other.norm()


@pytest.mark.parametrize("name", ["llama", pytest.param("capped", marks=pytest.mark.long)])
def test_with_a_128k_vocabulary_it_halves_the_peak_under_full_and_estimates_know_it(name):
    model, inputs = ckpt.apply(build(name, vocab_size=128_000), "full"), batch(192, 128_000)

    def above_states(run):
        report = run(model, lambda model: model(**inputs).loss, accumulate=True)
        return report.peak - report.parameters - report.gradients, [finding.code for finding in report.findings]

    whole, findings = above_states(ckpt.measure)
    assert "logits-dominate" in findings
    ckpt.chunk_loss(model)
    chunked, findings = above_states(ckpt.measure)
    assert chunked < whole / 2
    assert "logits-dominate" not in findings
    assert chunked <= above_states(ckpt.estimate)[0] < 1.01 * chunked


def test_logits_stay_with_no_labels_with_no_gradients_and_after_remove():
    model, inputs = build().eval(), batch()
    expected, names = model(**inputs).logits, set(vars(model))
    ckpt.chunk_loss(ckpt.chunk_loss(model))
    assert model(**inputs, return_dict=False)[1] is None
    assert torch.equal(model(inputs["input_ids"]).logits, expected)
    with torch.no_grad():
        assert torch.equal(model(**inputs).logits, expected)
    assert model.generate(inputs["input_ids"], max_new_tokens=2, min_new_tokens=2).shape == (2, 39)
    assert torch.equal(ckpt.remove(model)(**inputs).logits, expected)
    assert set(vars(model)) == names


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_chunks_its_own_loss(duplicate):
    original = ckpt.chunk_loss(build())
    assert outcome(duplicate(original), batch())[0] is None
    assert original.lm_head.weight.grad is None


def test_a_shallow_copy_uses_its_own_head():
    original = ckpt.chunk_loss(build())
    twin = copy.copy(original)
    twin._modules = twin._modules | {"lm_head": copy.deepcopy(original.lm_head)}
    assert outcome(twin, batch())[0] is None
    assert original.lm_head.weight.grad is None
    assert twin.lm_head.weight.grad is not None


def test_a_model_that_needs_its_logits_whole_trains_the_same_and_warns():
    class Masking(hf.LlamaForCausalLM):
        def forward(self, input_ids, labels):
            logits = self.lm_head(self.model(input_ids).last_hidden_state).roll(1, 1)
            loss = self.loss_function(logits, labels, self.config.vocab_size)
            return hf.modeling_outputs.CausalLMOutput(loss=loss, logits=logits)

    model, inputs = Masking(CONFIGS["llama"]()), batch()
    expected = outcome(model, inputs)
    with pytest.warns(ckpt.RecomputeWarning, match="needs them whole"):
        torch.testing.assert_close(outcome(ckpt.chunk_loss(model), inputs), expected, rtol=0, atol=0)


def test_a_model_with_no_causal_head_is_refused():
    for model in (zoo.build("llama")[0], hf.BertForMaskedLM(zoo.CONFIGS["bert"]()), torch.nn.Linear(2, 2), None):
        with pytest.raises(ckpt.PolicyError, match="causal LM"):
            ckpt.chunk_loss(model)


def small_llama(**changes):
    sizes = {"hidden_size": 64, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
    return hf.LlamaForCausalLM(hf.LlamaConfig(**sizes, vocab_size=4000, use_cache=False, **changes))


@pytest.mark.parametrize("tokens", [8, 32, 48, 64, 96])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_with_few_tokens_it_takes_no_more_than_the_whole_loss(dtype, tokens):
    model, ids = small_llama().to(dtype), torch.full((1, tokens), 5)
    whole, chunked = (
        ckpt.measure(change(model), lambda model: model(ids, labels=ids).loss, accumulate=True).peak
        for change in (ckpt.remove, ckpt.chunk_loss)
    )
    assert chunked <= whole + 2048  # a few scalars, and the labels


def test_pefts_trainable_tokens_on_a_tied_head_are_chunked():
    adapters = peft.LoraConfig(target_modules=["q_proj"], trainable_token_indices=[1, 5])
    model, ids = peft.get_peft_model(small_llama(tie_word_embeddings=True), adapters), torch.randint(9, (2, 128))
    trained = [weight for weight in model.parameters() if weight.requires_grad]
    expected = torch.autograd.grad(model(ids, labels=ids).loss, trained)
    output = ckpt.chunk_loss(model)(ids, labels=ids)
    assert output.logits is None
    torch.testing.assert_close(torch.autograd.grad(output.loss, trained), expected)


def test_a_warning_names_the_call_that_needed_the_logits_whole():
    model, ids = ckpt.chunk_loss(small_llama()), torch.full((1, 128), 5)
    model.lm_head.register_forward_hook(lambda module, args, logits: logits.roll(1, 1))
    with pytest.warns(ckpt.RecomputeWarning, match="calls roll on the logits"):
        model(ids, labels=ids)


@pytest.mark.parametrize("chunks_first", [True, False])
def test_under_trls_own_fused_head_it_says_that_it_does_nothing(chunks_first):
    fuse = getattr(pytest.importorskip("trl.trainer.utils"), "add_fused_lm_head", None) or pytest.skip("an older TRL")
    model, ids = small_llama(), torch.full((1, 16), 5)
    for change in (ckpt.chunk_loss, fuse)[:: 1 if chunks_first else -1]:
        change(model)
    with pytest.warns(ckpt.RecomputeWarning, match="chunk_loss has no effect"):
        model(ids, labels=ids, fused_lm_head=True)
