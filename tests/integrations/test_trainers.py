"""The examples train to the same losses with less memory, and what they save needs no `ckpt`."""

import importlib
import re
import subprocess
import sys

import peft
import pytest
import tokenizers
import torch
import transformers
from accelerate.state import AcceleratorState

import ckpt
from examples import finetune_lora, tiny

UNITS = {"KiB": 2**10, "MiB": 2**20}


def run_example(name, policy, capsys):
    """Its losses, and the activations that it reports."""
    try:
        importlib.import_module(f"examples.{name}").main(["--recompute", policy])
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)  # a singleton, which would outlive the example
    printed = capsys.readouterr().out
    size, unit = re.search(r"activations +(\S+) (\S+)", printed).groups()
    return re.findall(r"step \d+: loss (\S+)", printed), float(size) * UNITS[unit]


@pytest.mark.parametrize(
    ("name", "policy", "share"),
    [("trainer_lora", "selective", 0.4), ("accelerate_loop", "uniform:2", 0.1), ("lightning_module", "full", 0.1)],
)
def test_an_example_trains_to_the_same_losses_with_less_memory(name, policy, share, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (plain_losses, plain), (losses, kept) = (run_example(name, each, capsys) for each in ("none", policy))
    assert len(losses) == tiny.STEPS
    assert losses == plain_losses
    assert float(losses[-1]) < float(losses[0])
    assert kept < share * plain


def test_the_lora_example_keeps_every_layer_on_the_steady_path_as_lengths_change(tmp_path, capsys):
    characters = {character: number for number, character in enumerate(["<end>", *sorted(set(finetune_lora.TEXT))])}
    by_character = tokenizers.Tokenizer(tokenizers.models.BPE(characters, merges=[]))
    transformers.PreTrainedTokenizerFast(tokenizer_object=by_character, eos_token="<end>").save_pretrained(tmp_path)
    tiny.llama().save_pretrained(tmp_path)

    def train(policy):
        model = finetune_lora.main(["--model", str(tmp_path), "--steps", "5", "--recompute", policy])
        printed = capsys.readouterr().out
        return model, printed, re.findall(r"loss (\S+) on 2 x (\d+) tokens", printed)

    *_, plain_steps = train("none")
    model, printed, steps = train("selective")
    assert steps == plain_steps
    assert len({length for _, length in steps}) == 4
    assert float(steps[4][0]) < float(steps[0][0])  # the fifth batch is the first again
    assert [layer.path for layer in ckpt.status(model).layers] == ["steady"] * 4
    assert "steady" in printed


@pytest.mark.parametrize("policy", ["selective", "uniform:2"])
def test_generate_gives_the_same_tokens_between_training_steps(policy):
    def generated(model):
        batch = torch.utils.data.default_collate(tiny.dataset()[:2])
        loss = model(**batch).loss
        tokens = model.generate(batch["input_ids"][:, :8], max_new_tokens=8, do_sample=True, use_cache=True)
        loss.backward()
        return [tokens, *(parameter.grad for parameter in model.parameters())]

    torch.testing.assert_close(generated(ckpt.apply(tiny.llama(), policy)), generated(tiny.llama()), rtol=0, atol=0)


LOAD = """
import sys
sys.modules["ckpt"] = None  # importing it now raises
import peft, torch, transformers
model = peft.PeftModel.from_pretrained(transformers.AutoModelForCausalLM.from_pretrained("base"), "adapter")
torch.save(model(torch.arange(8)[None]).logits, "logits.pt")
"""


@pytest.mark.long
def test_a_model_and_an_adapter_saved_under_a_policy_load_without_ckpt(tmp_path):
    model = ckpt.chunk_loss(ckpt.apply(tiny.llama(), "full"))
    model.save_pretrained(tmp_path / "base")
    model = peft.get_peft_model(model, peft.LoraConfig(target_modules="all-linear", init_lora_weights=False))
    ckpt.apply(model, "selective").eval().save_pretrained(tmp_path / "adapter")
    subprocess.run([sys.executable, "-c", LOAD], cwd=tmp_path, check=True, timeout=300)
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt"), model(torch.arange(8)[None]).logits)
