"""The peaks in torchtune's README, predicted by tracing torchtune's own Llama, adapters and loss.

The Llama 3.1 table first appears in release 0.3.1, and its settings are from that release's configs. The Llama 3.2
table was written at 0.4.0, and has that one's. Both are traced with 0.4.0, which builds Llama 3.1 as 0.3.1 does. Later
releases have other adapters in their configs, and another norm.

`ckpt.estimate` cannot trace three parts, so each has a stand-in that allocates alike: the compiled loss, NF4 weights,
and FlexAttention, which keeps the same tensors as the causal SDPA that torchtune calls when it gets no mask.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple
from unittest import mock

import torch
from torch import Tensor, nn

import ckpt

VERSION = "0.4.0"
INSTALL = f"pip install torchtune=={VERSION} torchao==0.6.1"
BATCH = 2

fused_adamw = functools.partial(torch.optim.AdamW, fused=True)


def adamw_in_backward(weights: list[nn.Parameter]) -> torch.optim.Optimizer:
    """The recipe has an optimizer for each weight. One does the same, as only one weight at a time has a gradient."""
    optimizer = fused_adamw(weights)

    def update(weight: Tensor) -> None:
        optimizer.step()
        weight.grad = None

    for weight in weights:
        weight.register_post_accumulate_grad_hook(update)
    return optimizer


def paged_in_backward(weights: list[nn.Parameter]) -> torch.optim.Optimizer:
    """PagedAdamW8bit updates in place and keeps its states outside torch's allocator, so only the gradients count."""
    for weight in weights:
        weight.register_post_accumulate_grad_hook(lambda weight: setattr(weight, "grad", None))
    return torch.optim.SGD(weights)  # it has no state


class Run(NamedTuple):
    name: str
    peak: float  # GiB
    builder: str  # in torchtune.models
    length: int
    target: str
    policy: str = "full"
    adapters: dict[str, object] | None = None
    optimizer: Callable[[list[nn.Parameter]], torch.optim.Optimizer] = fused_adamw
    chunked: bool = True  # every run with the chunked loss compiles it, and the recipes never compile the plain one
    fsdp: int = 1


def lora(rank: int, attention: str, mlp: bool) -> dict[str, object]:
    projections = [f"{name}_proj" for name in attention.split()]
    return {"lora_rank": rank, "lora_attn_modules": projections, "apply_lora_to_mlp": mlp}


on_a100 = functools.partial(Run, length=4096, target="a100")
on_4090 = functools.partial(Run, length=2048, target="rtx4090")
sharded = functools.partial(Run, length=2048, target="a100", fsdp=8)
ALL, OFFLOAD = "q k v output", "full+offload"

RUNS = [
    on_a100("3B, packed dataset", 60.0, "llama3_2_3b", policy="none", chunked=False),
    on_a100("3B, activation checkpointing", 24.9, "llama3_2_3b"),
    on_a100("3B, optimizer in the backward", 23.1, "llama3_2_3b", optimizer=adamw_in_backward),
    on_a100("3B, activation offloading", 21.8, "llama3_2_3b", optimizer=adamw_in_backward, policy=OFFLOAD),
    on_a100("3B, LoRA", 8.5, "lora_llama3_2_3b", adapters=lora(64, "q v output", mlp=True), policy=OFFLOAD),
    on_a100("3B, QLoRA", 4.6, "qlora_llama3_2_3b", adapters=lora(64, "q v output", mlp=True), policy=OFFLOAD),
    on_4090("8B, all weights on a 4090", 18.9, "llama3_1_8b", optimizer=paged_in_backward),
    on_4090("8B, LoRA on a 4090", 16.2, "lora_llama3_1_8b", adapters=lora(8, "q v", mlp=False)),
    on_4090("8B, QLoRA on a 4090", 7.4, "qlora_llama3_1_8b", adapters=lora(8, ALL, mlp=True)),
    sharded("70B, LoRA on 8 A100s", 27.6, "lora_llama3_1_70b", adapters=lora(16, "q k v", mlp=False)),
    sharded("405B, QLoRA on 8 A100s", 44.8, "qlora_llama3_1_405b", adapters=lora(16, ALL, mlp=True), chunked=False),
]


class CompiledCrossEntropy(torch.autograd.Function):
    """Inductor's code for one chunk keeps the logits, makes no float32 copy, and writes their gradient in one piece."""

    @staticmethod
    def forward(ctx, logits: Tensor, labels: Tensor) -> Tensor:
        ctx.save_for_backward(logits, labels)
        return logits.new_empty((), dtype=torch.float32)

    @staticmethod
    def backward(ctx, gradient: Tensor) -> tuple[Tensor, None]:
        return torch.empty_like(ctx.saved_tensors[0]), None


class PackedLinear(torch.autograd.Function):
    """Like torchao's `linear_nf4`, it keeps only the packed weight, and unpacks it once in each pass."""

    @staticmethod
    def forward(ctx, inputs: Tensor, packed: Tensor) -> Tensor:
        ctx.shape = len(packed), inputs.shape[-1]
        return nn.functional.linear(inputs, inputs.new_empty(ctx.shape))

    @staticmethod
    def backward(ctx, gradient: Tensor) -> tuple[Tensor, None]:
        return gradient @ gradient.new_empty(ctx.shape), None


def pack(weight: Tensor) -> Tensor:
    """As large as an NF4Tensor: 64 weights take 32 bytes and a byte of scale, where they took 128."""
    return weight.new_empty(len(weight), weight.shape[1] * 33 // 128)


@contextlib.contextmanager
def plain_nf4() -> Iterator[None]:
    """torchtune's builders still choose which weights to quantize."""
    parts = {"to_nf4": pack, "linear_nf4": lambda input, weight: PackedLinear.apply(input, weight)}
    with (
        mock.patch.multiple("torchtune.modules.peft.lora", **parts),
        mock.patch.multiple("torchtune.modules.low_precision.nf4_linear", **parts),
    ):
        yield


def require_torchtune() -> None:
    with contextlib.suppress(ImportError):
        import torchtune

        if torchtune.__version__.partition("+")[0] == VERSION:
            return
    raise SystemExit(f"The torchtune table needs torchtune {VERSION}. Install it with: {INSTALL}")


def build(run: Run) -> nn.Module:
    from torchtune import training
    from torchtune.models import llama3_1, llama3_2
    from torchtune.modules import peft

    builder = (vars(llama3_1) | vars(llama3_2))[run.builder]
    with training.set_default_dtype(torch.bfloat16), torch.device("meta"):
        model = builder(**run.adapters or {})
    for module in model.modules():
        if hasattr(module, "rope_init"):  # torchtune builds no rotary table on the meta device
            module.rope_init()
    if run.adapters:
        peft.set_trainable_params(model, peft.get_adapter_params(model))
    return model


def predict(run: Run) -> int:
    from torchtune.modules.loss import CEWithChunkedOutputLoss

    tokens = torch.zeros(BATCH, run.length, dtype=torch.long)
    positions = torch.arange(run.length).repeat(BATCH, 1)  # a packed batch brings its own
    chunked = CEWithChunkedOutputLoss()
    chunked.compute_cross_entropy = CompiledCrossEntropy.apply

    def step(model: nn.Module) -> Tensor:
        """As in the recipes, the logits are held until the loss is computed, and dropped before the backward."""
        logits, labels = model(tokens, input_pos=positions), tokens.roll(-1, 1)
        if run.chunked:
            return chunked(logits, labels)
        return nn.functional.cross_entropy(logits.flatten(0, 1), labels.flatten())

    with plain_nf4():
        model = build(run)
        model.set_num_output_chunks(chunked.num_output_chunks if run.chunked else 0)
        options = {"policy": run.policy, "target": run.target, "optimizer": run.optimizer, "fsdp": run.fsdp}
        return ckpt.estimate(model, step, **options).peak
