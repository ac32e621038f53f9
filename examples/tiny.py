"""What the trainer examples share: a small Llama with random weights, text to learn, and the recompute flags."""

import argparse

import torch
from transformers import LlamaConfig, LlamaForCausalLM

import ckpt

VOCABULARY, TOKENS, BATCH, STEPS = 64, 64, 2, 4


def policy_from(description: str, argv: list[str] | None) -> ckpt.Policy:
    parser = argparse.ArgumentParser(description=description, formatter_class=argparse.RawDescriptionHelpFormatter)
    try:
        return ckpt.Policy.from_args(ckpt.add_arguments(parser).parse_args(argv))
    except ckpt.PolicyError as error:
        parser.exit(2, f"{parser.prog}: {error}\n")


def llama() -> LlamaForCausalLM:
    torch.manual_seed(0)
    size = {"hidden_size": 64, "intermediate_size": 192, "num_hidden_layers": 4, "num_attention_heads": 4}
    # The cache would keep every layer's keys and values, whatever the policy.
    return LlamaForCausalLM(LlamaConfig(**size, vocab_size=VOCABULARY, attention_dropout=0.1, use_cache=False))


def dataset() -> list[dict[str, torch.Tensor]]:
    """Each sample counts upwards from another token."""
    samples = [(torch.arange(TOKENS) + start) % VOCABULARY for start in range(BATCH * STEPS)]
    return [{"input_ids": tokens, "labels": tokens} for tokens in samples]


def print_memory(model: torch.nn.Module) -> None:
    device = next(model.parameters()).device
    batch = {name: tensor.to(device) for name, tensor in torch.utils.data.default_collate(dataset()[:BATCH]).items()}
    print(ckpt.measure(model.train(), lambda model: model(**batch).loss))
