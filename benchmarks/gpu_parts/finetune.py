"""A bf16 LoRA fine-tune of a Llama with random weights, on padded batches whose length changes at every step.

The contenders share the frozen weights. Each has its own adapters and its own AdamW, and they take turns on each batch.
A contender that runs out of memory on the longest batches is timed on the shorter ones alone.
"""

import copy
import dataclasses
import functools
import gc
import random
import statistics
import time
from typing import Any

import peft
import torch
import transformers
from torch import Tensor, nn

import ckpt
from benchmarks import stock
from benchmarks.gpu_parts import Cases

Batch = dict[str, Tensor]
BASELINE, MOST_TIME = "transformers", 1.02
SAMPLES = 2  # in a batch: one that fills it, and a shorter one that is padded


@dataclasses.dataclass(frozen=True)
class Workload:
    hidden: int
    ffn: int
    layers: int
    tied: bool  # whether the embedding and the head are one matrix
    heads: int = 32
    groups: int | None = None  # of keys and values; by default a quarter of the heads
    vocabulary: int = 128256
    shortest: int = 256
    longest: int = 4096
    steps: int = 24
    dropout: float = 0.05  # LoRA's


# The shapes of Llama 3.2 1B and of Llama 3 8B.
MODELS = {"1b": Workload(2048, 8192, 16, tied=True), "8b": Workload(4096, 14336, 32, tied=False)}
DRY_RUN = Workload(32, 64, 2, tied=True, heads=4, vocabulary=64, shortest=8, longest=32, steps=2)


def _transformers_checkpointing(model: nn.Module) -> None:
    base = model.get_base_model()
    # Newer versions of Transformers deprecate the second name.
    enable = getattr(base, "activation_checkpointing_enable", None) or base.gradient_checkpointing_enable
    enable({"use_reentrant": False})


CONTENDERS: dict[str, stock.Setting] = {
    BASELINE: _transformers_checkpointing,
    "ckpt selective": stock.under("selective"),
    "ckpt full": stock.under("full"),
    "none": lambda model: None,
}


def build(workload: Workload, device: torch.device) -> nn.Module:
    config = transformers.LlamaConfig(
        hidden_size=workload.hidden,
        intermediate_size=workload.ffn,
        num_hidden_layers=workload.layers,
        num_attention_heads=workload.heads,
        num_key_value_heads=workload.groups or workload.heads // 4,
        vocab_size=workload.vocabulary,
        max_position_embeddings=workload.longest,
        tie_word_embeddings=workload.tied,
        use_cache=False,
    )
    torch.manual_seed(0)
    with device:  # 8 billion random numbers would take minutes on the host
        model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    adapter = peft.LoraConfig(task_type="CAUSAL_LM", r=16, target_modules="all-linear", lora_dropout=workload.dropout)
    return peft.get_peft_model(model, adapter).train()


def padded_batch(workload: Workload, length: int, device: torch.device) -> Batch:
    generator = torch.Generator().manual_seed(length)
    tokens = torch.randint(workload.vocabulary, (SAMPLES, length), generator=generator)
    lengths = torch.randint(length // 2, length, (SAMPLES, 1), generator=generator)
    lengths[0] = length
    mask = torch.arange(length) < lengths
    batch = {"input_ids": tokens * mask, "attention_mask": mask.long(), "labels": tokens.masked_fill(~mask, -100)}
    return {name: tensor.to(device) for name, tensor in batch.items()}


def loss_of(model: nn.Module, batch: Batch) -> Tensor:
    with torch.autocast(batch["input_ids"].device.type, torch.bfloat16):
        return model(**batch).loss


class Run:
    """One contender's fine-tune."""

    def __init__(self, original: nn.Module, prepare: stock.Setting, device: torch.device) -> None:
        frozen = {id(weight): weight for weight in original.parameters() if not weight.requires_grad}
        self.model = copy.deepcopy(original, frozen)
        prepare(self.model)
        self.optimizer = torch.optim.AdamW([p for p in self.model.parameters() if p.requires_grad], lr=1e-4)
        self.device = device

    def step(self, batch: Batch) -> dict[str, Any] | None:
        """The step's figures, or None if it ran out of memory."""
        try:
            return self._timed_step(batch)
        except torch.OutOfMemoryError:
            pass  # the error's traceback holds the step's tensors until this block has ended
        self.optimizer.zero_grad()
        gc.collect()
        return None

    def _timed_step(self, batch: Batch) -> dict[str, Any]:
        backend = torch.get_device_module(self.device)
        on_gpu = self.device.type == "cuda"
        torch.manual_seed(batch["input_ids"].shape[1])  # the same dropout for every contender
        if on_gpu:
            backend.reset_peak_memory_stats(self.device)
        resident = backend.memory_allocated(self.device) if on_gpu else 0
        backend.synchronize(self.device)
        start = time.perf_counter()
        loss = loss_of(self.model, batch)
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        backend.synchronize(self.device)
        seconds = time.perf_counter() - start
        peak = backend.max_memory_allocated(self.device) - resident if on_gpu else None
        return {"seconds": seconds, "peak": peak, "loss": loss.item()}

    def warm_up(self, workload: Workload) -> int:
        """Takes two steps at the longest length that fits, found by halving, and returns it. 0 if none fits."""
        length = workload.longest
        while length >= workload.shortest:
            if all(self.step(padded_batch(workload, each, self.device)) for each in (length, length - 1)):
                return length
            length //= 2
        return 0


def summarize(steps: dict[int, dict[str, Any]], baseline: dict[int, dict[str, Any]]) -> dict[str, Any]:
    """Both hold steps by their length. A peak is what a step allocates above weights and optimizer states."""
    shared = steps.keys() & baseline.keys()
    if not shared:
        return {"steps": steps}
    ours, theirs = ([each[length]["seconds"] for length in shared] for each in (steps, baseline))
    return {
        "median_time_ratio": statistics.median(a / b for a, b in zip(ours, theirs, strict=True)),
        "total_time_ratio": sum(ours) / sum(theirs),
        "longest": max(steps),
        "peak": steps[max(steps)]["peak"],
        "steps": steps,
    }


def compare(workload: Workload, device: torch.device) -> dict[str, Any]:
    original = build(workload, device)
    runs = {name: Run(original, prepare, device) for name, prepare in CONTENDERS.items()}
    limits = {name: run.warm_up(workload) for name, run in runs.items()}

    # Evenly spaced on a log scale, since short samples are the more common.
    growth = (workload.longest / workload.shortest) ** (1 / (workload.steps - 1))
    lengths = [round(workload.shortest * growth**number) for number in range(workload.steps)]
    shuffler = random.Random(0)
    steps: dict[str, dict[int, dict[str, Any]]] = {name: {} for name in runs}
    for length in shuffler.sample(lengths, len(lengths)):
        batch = padded_batch(workload, length, device)
        # cuBLAS and cuDNN prepare kernels for each new shape. This untimed pass pays for that, so no contender does.
        loss_of(runs[BASELINE].model, batch).backward()
        runs[BASELINE].optimizer.zero_grad()
        for name in shuffler.sample(list(runs), len(runs)):
            if length <= limits[name] and (figures := runs[name].step(batch)):
                steps[name][length] = figures

    rows = {name: summarize(steps[name], steps[BASELINE]) for name in runs}
    for name, run in runs.items():
        # At one length that all of them can take. The peak above is mostly the logits'; this shows the layers' part.
        batch = padded_batch(workload, min(filter(None, limits.values())), device)
        if limits[name]:
            report = ckpt.measure(run.model, functools.partial(loss_of, batch=batch))
            rows[name]["activations_per_token"] = report.activations / batch["input_ids"].numel()
    problems = []
    if len(steps["ckpt full"]) < len(steps[BASELINE]):
        problems.append("ckpt full ran out of memory on a batch that fits under Transformers' checkpointing.")
    if device.type == "cuda" and (ratio := rows["ckpt full"]["total_time_ratio"]) > MOST_TIME:
        problems.append(f"ckpt full takes {ratio:.2f} of the time of Transformers' checkpointing.")
    return {"workload": dataclasses.asdict(workload), "rows": rows, "problems": problems}


def cases(size: str, device: torch.device) -> Cases:
    if device.type == "cuda":
        return {"fine-tune": functools.partial(compare, MODELS[size], device)}
    if size == "1b":
        return {"fine-tune": functools.partial(compare, DRY_RUN, device)}
    return {"fine-tune": lambda: {"skipped": "the dry run has only one size, in the part `lora-1b`"}}
