"""TRL's trainers switch the stock checkpointing on by default, and off and on again as they train."""

import functools
import tempfile

import peft
import pytest
import tokenizers
import torch
import transformers as hf
from accelerate.state import AcceleratorState

import ckpt
from tests import budgets, toys

datasets = pytest.importorskip("datasets")
trl = pytest.importorskip("trl")
WORDS = ["<pad>", "<start>", "<end>", *(f"w{number}" for number in range(budgets.VOCABULARY - 3))]


def text(number, length):
    return "".join(f" {WORDS[3 + (7 * number + 3 * place) % 61]}" for place in range(length))


def rows(**lengths):
    columns = {name: [text(n + length, length + 3 * n) for n in range(12)] for name, length in lengths.items()}
    return datasets.Dataset.from_dict(columns)


def reward(completions, **_):
    return [float(sum(map(ord, completion)) % 7) for completion in completions]


TRAINERS = {
    "SFT": (lambda: rows(text=20), {}, {}),
    "DPO": (lambda: rows(prompt=5, chosen=12, rejected=9), {}, {}),
    "GRPO": (lambda: rows(prompt=5), {"num_generations": 2, "max_completion_length": 8}, {"reward_funcs": reward}),
    "RLOO": (lambda: rows(prompt=5), {"num_generations": 2, "max_completion_length": 8}, {"reward_funcs": reward}),
}


def train(name, policy):
    """TRL's defaults but for the sizes. With no policy, its checkpointing is off."""
    data, settings, arguments = TRAINERS[name]
    by_word = tokenizers.Tokenizer(tokenizers.models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>"))
    by_word.pre_tokenizer = tokenizers.pre_tokenizers.WhitespaceSplit()
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_object=by_word, pad_token="<pad>", eos_token="<end>")
    toys.seed()
    model = budgets.Run(layers=3, config={"use_cache": True}).build()
    if policy is None:
        has_new_name = hasattr(hf.TrainingArguments, "activation_checkpointing")
        settings = settings | {"activation_checkpointing" if has_new_name else "gradient_checkpointing": False}
    else:
        ckpt.apply(model, policy)
    sizes = {"max_steps": 6, "per_device_train_batch_size": 2, "learning_rate": 1e-2}
    with tempfile.TemporaryDirectory() as folder:
        try:
            trainer = getattr(trl, f"{name}Trainer")(
                model,
                args=getattr(trl, f"{name}Config")(folder, use_cpu=True, save_strategy="no", **sizes, **settings),
                train_dataset=data(),
                processing_class=tokenizer,
                peft_config=peft.LoraConfig(r=4, target_modules="all-linear", lora_dropout=0.1, task_type="CAUSAL_LM"),
                **arguments,
            )
            trainer.train()
        finally:
            AcceleratorState._reset_state(reset_partial_state=True)
    return trainer.model


@functools.cache
def plain(name):
    model = train(name, None)
    assert not model.is_gradient_checkpointing
    assert all(weight.any() for key, weight in model.named_parameters() if "lora_B" in key)
    return model.state_dict()


@pytest.mark.parametrize("policy", ["selective", "full", "auto:1GiB"])
@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO", toys.long("RLOO")])
def test_the_weights_are_those_of_a_run_with_no_checkpointing(name, policy):
    model = train(name, policy)
    assert model.is_gradient_checkpointing
    torch.testing.assert_close(model.state_dict(), plain(name), rtol=0, atol=0)
    status = ckpt.status(model)
    assert (status.policy, len(status.layers)) == (policy, 3)
    if policy.startswith("auto"):
        assert status.peak and status.recomputed < status.full_recomputes / 2
    else:
        assert all(layer.path == "steady" and layer.dropped for layer in status.layers), status
