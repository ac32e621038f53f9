"""One of torchtune's published runs, run on the software GPU with nothing of ckpt in the step.

    pip install torchtune==0.4.0 torchao==0.6.1
    scripts/cuda --target a100 --values small python -m benchmarks.torchtune_step "3B, LoRA"

It follows the recipes, with torchtune's own checkpointing, offloading, compiled layers and loss, FlexAttention,
torchao's NF4 weights and bitsandbytes' optimizer. A sharded run is rank 0 of a process group whose collectives do
nothing. That torchao cannot be sharded by today's FSDP2, so there NF4 weights are plain tensors of their size.
"""

import argparse
import contextlib
from typing import Any

import torch
from torch import nn

from benchmarks import published_torchtune
from benchmarks.published_torchtune import RUNS, Run

STEPS = 3


def build(run: Run, offloads: bool) -> tuple[nn.Module, contextlib.AbstractContextManager[Any]]:
    from torchtune import modules, training
    from torchtune.models import llama3_1, llama3_2

    builder = (vars(llama3_1) | vars(llama3_2))[run.builder]
    with training.set_default_dtype(torch.bfloat16), torch.device("cuda" if run.fsdp == 1 else "meta"):
        model = builder(**run.adapters or {})
    if run.adapters:
        modules.peft.set_trainable_params(model, modules.peft.get_adapter_params(model))
    if run.policy != "none":
        training.compile_model(model, verbose=False)
        training.set_activation_checkpointing(model, auto_wrap_policy={modules.TransformerSelfAttentionLayer})
    if run.fsdp > 1:
        shard(model, run.fsdp)
    return model, training.get_act_offloading_ctx_manager(model, offloads)


def shard(model: nn.Module, ranks: int) -> None:
    from torch.testing._internal.distributed.fake_pg import FakeStore
    from torchtune import training

    torch.distributed.init_process_group("fake", store=FakeStore(), rank=0, world_size=ranks)
    is_layer = [lambda name, module: name.startswith("layers.") and name.count(".") == 1]
    training.shard_model(model, is_layer, cpu_offload=False, reshard_after_forward=True)
    model.to_empty(device="cuda")
    with training.set_default_dtype(torch.bfloat16), torch.device("cuda"):
        for module in model.modules():
            if hasattr(module, "rope_init"):
                module.rope_init()


def optimizer_step(run: Run, weights: list[nn.Parameter]) -> Any:
    """What is left to do after the backward."""
    if run.optimizer is published_torchtune.fused_adamw:
        optimizer = run.optimizer(weights)
        return lambda: (optimizer.step(), optimizer.zero_grad())
    from bitsandbytes.optim import PagedAdamW8bit

    kind = PagedAdamW8bit if run.optimizer is published_torchtune.paged_in_backward else published_torchtune.fused_adamw
    for weight in weights:
        own = kind([weight])
        weight.register_post_accumulate_grad_hook(lambda _, own=own: own.step() or own.zero_grad())
    return lambda: None


def measure(run: Run, batch: int, offloads: bool) -> int:
    """The active peak of the last step, which is what the recipes log."""
    from torchtune import training
    from torchtune.modules.attention_utils import packed_block_causal_mask
    from torchtune.modules.loss import CEWithChunkedOutputLoss

    model, offloading = build(run, offloads)
    loss_of = CEWithChunkedOutputLoss() if run.chunked else nn.CrossEntropyLoss()
    if run.chunked:
        model.set_num_output_chunks(training.compile_loss(loss_of, verbose=False).num_output_chunks)
    finish = optimizer_step(run, [weight for weight in model.parameters() if weight.requires_grad])
    tokens = torch.zeros(batch, run.length, dtype=torch.long, device="cuda")
    positions = torch.arange(run.length, device="cuda").repeat(batch, 1)
    mask = packed_block_causal_mask([torch.tensor([run.length // 2] * 2)] * batch).to("cuda")
    for _ in range(STEPS):
        torch.cuda.reset_peak_memory_stats()
        with offloading:
            logits = model(tokens, mask=mask, input_pos=positions)
        loss = loss_of(logits, tokens) if run.chunked else loss_of(logits.flatten(0, 1), tokens.flatten())
        del logits
        loss.backward()
        finish()
    return torch.cuda.memory_stats()["active_bytes.all.peak"]


def main() -> None:
    runs = {run.name: run for run in RUNS}
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("run", choices=list(runs), metavar="RUN", help="; ".join(runs))
    parser.add_argument("--batch", type=int, default=published_torchtune.BATCH, help="default: the published one")
    parser.add_argument("--offload", action="store_true", help="also where the published config does not")
    parser.add_argument("--rank", type=int, help="of the adapters; default: the published one")
    args = parser.parse_args()
    published_torchtune.require_torchtune()
    run = runs[args.run]
    if args.rank and run.adapters:
        run = run._replace(adapters=run.adapters | {"lora_rank": args.rank})
    with published_torchtune.plain_nf4() if run.fsdp > 1 else contextlib.nullcontext():
        peak = measure(run, args.batch, args.offload or "+offload" in run.policy) / 2**30
    print(f"{run.name}: {peak:.2f} GiB on {torch.cuda.get_device_name()}, for {run.peak} published")


if __name__ == "__main__":
    main()
