"""Fine-tune SmolLM2 with LoRA on padded text of varying lengths, with the recompute policy chosen by flags.

    python examples/finetune_lora.py --recompute selective
    python examples/finetune_lora.py --recompute full --text samples.txt

The losses are the same under every policy. The table at the end shows what each layer kept, and which path it took.
"""

import argparse
import itertools
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import ckpt

# One sample on each line.
TEXT = """\
The ferry leaves at dawn.
Nobody on the island owns a clock.
The baker lights her oven when she hears the ferry's bell, and the school opens when the street smells of bread.
In fog the ferry stays in port, so the bell is silent, the oven is cold, and the children sleep until noon.
One winter the fog lasted nine days.
The teacher walked to the harbour and rang the bell herself.
The baker woke, lit the oven, and looked out for a boat that had not come. She baked anyway, since the dough had risen.
Since then the teacher has rung the bell on every foggy morning, and the ferryman, who hears it across the water, \
sets his watch by it and tells his passengers that the island keeps the best time on the whole coast.
"""


def main(argv: list[str] | None = None) -> torch.nn.Module:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a name on the Hub, or a folder")
    parser.add_argument("--text", type=Path, help="a UTF-8 file with one sample on each line; default: a short story")
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--seq-length", type=int, default=512, help="longer samples are cut to this many tokens")
    parser.add_argument("--micro-batch-size", type=int, default=2)
    ckpt.add_arguments(parser)
    args = parser.parse_args(argv)

    device = "cuda" if torch.cuda.is_available() else "cpu"
    torch.manual_seed(0)
    try:
        policy = ckpt.Policy.from_args(args)
        if min(args.steps, args.seq_length - 1, args.micro_batch_size) < 1:
            raise ValueError("--steps and --micro-batch-size must be at least 1, and --seq-length at least 2.")
        text = args.text.read_text(encoding="utf-8-sig") if args.text else TEXT
        tokenizer = AutoTokenizer.from_pretrained(args.model, padding_side="right")
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
        encoded = (tokenizer(line, truncation=True, max_length=args.seq_length) for line in text.splitlines())
        samples = [sample for sample in encoded if len(sample.input_ids) > 1]  # one token leaves nothing to predict
        if not samples:
            raise ValueError(f"{args.text} has no line of two tokens or more. Give a file with a sample on each line.")
        # Many CPUs have no quick bf16.
        base = AutoModelForCausalLM.from_pretrained(args.model, dtype="auto" if device == "cuda" else torch.float32)
        adapter = LoraConfig(task_type="CAUSAL_LM", r=8, lora_alpha=16, lora_dropout=0.05, target_modules="all-linear")
        model = get_peft_model(base, adapter).to(device).train()
        ckpt.apply(model, policy)
    except (ValueError, OSError) as error:
        parser.exit(2, f"{parser.prog}: {' '.join(str(error).split())}\n")

    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad], lr=1e-3)
    stream = itertools.cycle(samples)
    for number in range(1, args.steps + 1):
        # A batch is padded to its longest sample, so the length changes from step to step.
        batch = tokenizer.pad(list(itertools.islice(stream, args.micro_batch_size)), return_tensors="pt").to(device)
        labels = batch.input_ids.masked_fill(batch.attention_mask == 0, -100)  # the loss leaves out -100
        # The cache would keep every layer's keys and values, whatever the policy.
        loss = model(batch.input_ids, attention_mask=batch.attention_mask, labels=labels, use_cache=False).loss
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        print(f"step {number}: loss {loss.item():.7f} on {labels.shape[0]} x {labels.shape[1]} tokens")
    print(ckpt.status(model))
    return model


if __name__ == "__main__":
    main()
