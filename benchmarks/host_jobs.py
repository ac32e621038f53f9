"""The training jobs that `benchmarks.host` times: 8 layers of hidden size 32, too small to hide the host's work.

To profile one:

    job = JOBS["lora"](torch.device("cpu"))
    ckpt.apply(job.model, "selective")
    job.warm_up()
    for number in range(WARM_UP, 100):
        job.step(number)(job.model).backward()
"""

import contextlib
import dataclasses
import functools
import importlib.util
import tempfile
from collections.abc import Callable
from typing import Any

import peft
import torch
import transformers
from torch import Tensor, nn

from benchmarks import stock

LAYERS, HIDDEN, HEADS, FFN, VOCABULARY = 8, 32, 4, 112, 64
WARM_UP = 6  # steps before the first that is timed
LONGEST_STEP = 41  # where lengths change
_HOOKED_STEP = 3  # late enough to interrupt a steady state, and early enough to leave two more warm-up steps
_SIZES = {
    "num_hidden_layers": LAYERS,
    "hidden_size": HIDDEN,
    "num_attention_heads": HEADS,
    "intermediate_size": FFN,
    "vocab_size": VOCABULARY,
}
_DECODER = {**_SIZES, "num_key_value_heads": 2, "use_cache": False}


def _hidden_states(model: nn.Module, tokens: Tensor) -> Tensor:
    return model(input_ids=tokens).last_hidden_state


@dataclasses.dataclass(frozen=True)
class Job:
    """A model with no checkpointing yet, and the batches that it trains on."""

    model: nn.Module
    device: torch.device
    forward: Callable[[nn.Module, Tensor], Tensor] = _hidden_states
    new_lengths: bool = False
    autocast: bool = False
    hook: bool = False  # whether a forward hook is there for one of the warm-up steps

    def step(self, number: int) -> Callable[[nn.Module], Tensor]:
        """A function from the model to its loss. The batch depends on `number` alone, and is made before the call."""
        # 59 is prime, so the lengths 5 to 63 come in a scattered order, and none comes twice within 59 steps.
        length = 5 + number * 23 % 59 if self.new_lengths else 8
        generator = torch.Generator().manual_seed(number)
        tokens = torch.randint(VOCABULARY, (1, length), generator=generator).to(self.device)

        def loss(model: nn.Module) -> Tensor:
            with torch.autocast(self.device.type, torch.bfloat16, enabled=self.autocast):
                return self.forward(model, tokens).sum()

        return loss

    def warm_up(self) -> None:
        for number in range(WARM_UP):
            handle = None
            if self.hook and number == _HOOKED_STEP:
                handle = stock.layers_of(self.model)[LAYERS // 2].mlp.register_forward_hook(_take_norm)
            self.step(number)(self.model).backward()
            self.model.zero_grad()
            if handle is not None:
                handle.remove()

    def kernels(self) -> contextlib.AbstractContextManager[None]:
        """What its steps must run under. These jobs swap in no other package's kernels."""
        return contextlib.nullcontext()


def _take_norm(module: nn.Module, inputs: tuple[Tensor, ...], output: Tensor) -> None:
    """What a logger of activation statistics does now and then."""
    output.norm()


class _SiLUFunction(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor) -> Tensor:
        ctx.save_for_backward(x)
        return x * x.sigmoid()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> Tensor:
        (x,) = ctx.saved_tensors
        sigmoid = x.sigmoid()
        return gradient * sigmoid * (1 + x * (1 - sigmoid))


class _CustomSiLU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return _SiLUFunction.apply(x)


def _llama(dropout: float = 0.0) -> nn.Module:
    return transformers.LlamaModel(transformers.LlamaConfig(**_DECODER, attention_dropout=dropout))


def _with_lora(model: nn.Module, dropout: float = 0.0) -> nn.Module:
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear", lora_dropout=dropout))


def _llama_with_function() -> nn.Module:
    model = _llama()
    for layer in model.layers:
        layer.mlp.act_fn = _CustomSiLU()
    return model


def _qlora() -> nn.Module:
    """Transformers quantizes weights as it loads them, so they go through a folder."""
    nf4 = transformers.BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=torch.bfloat16
    )
    transformers.logging.disable_progress_bar()
    # bitsandbytes quantizes in blocks of 64, and falls back to slower code for rows that hold no whole number of them.
    config = transformers.LlamaConfig(**_DECODER | {"intermediate_size": 128})
    with tempfile.TemporaryDirectory() as folder:
        transformers.LlamaModel(config).save_pretrained(folder)
        return _with_lora(transformers.LlamaModel.from_pretrained(folder, quantization_config=nf4))


def _mixtral(**options: str) -> nn.Module:
    return transformers.MixtralModel(transformers.MixtralConfig(**_DECODER, num_local_experts=4, **options))


def _gpt2() -> nn.Module:
    sizes = {"n_layer": LAYERS, "n_embd": HIDDEN, "n_head": HEADS, "vocab_size": VOCABULARY}
    return transformers.GPT2Model(transformers.GPT2Config(**sizes, bos_token_id=0, eos_token_id=0, use_cache=False))


def _bert() -> nn.Module:
    return transformers.BertModel(transformers.BertConfig(**_SIZES), add_pooling_layer=False)


def _gemma2() -> nn.Module:
    return transformers.Gemma2Model(transformers.Gemma2Config(**_DECODER, head_dim=HIDDEN // HEADS, sliding_window=4))


def _t5() -> nn.Module:
    """Half of the layers are the encoder's, and half the decoder's."""
    sizes = {"d_model": HIDDEN, "d_kv": HIDDEN // HEADS, "d_ff": FFN, "num_heads": HEADS, "vocab_size": VOCABULARY}
    return transformers.T5Model(transformers.T5Config(**sizes, num_layers=LAYERS // 2, use_cache=False))


def _t5_forward(model: nn.Module, tokens: Tensor) -> Tensor:
    return model(input_ids=tokens, decoder_input_ids=tokens).last_hidden_state


def _torch_encoder() -> nn.Module:
    layer = nn.TransformerEncoderLayer(HIDDEN, HEADS, FFN, batch_first=True)
    return nn.Sequential(nn.Embedding(VOCABULARY, HIDDEN), nn.TransformerEncoder(layer, LAYERS))


def _job(make_model: Callable[[], nn.Module], **options: Any) -> Callable[[torch.device], Job]:
    def build(device: torch.device) -> Job:
        torch.manual_seed(0)
        return Job(make_model().to(device).train(), device, **options)

    return build


JOBS: dict[str, Callable[[torch.device], Job]] = {
    "llama": _job(_llama),
    "lengths": _job(_llama, new_lengths=True),
    "hook": _job(_llama, hook=True),
    "lora": _job(lambda: _with_lora(_llama()), new_lengths=True, autocast=True),
    "dropout": _job(lambda: _with_lora(_llama(dropout=0.1), dropout=0.1)),
    "gpt2": _job(_gpt2),  # GPT-2, BERT, T5 and torch's encoder have dropout by default
    "mixtral": _job(_mixtral),
    # The experts as a Python loop, whose operators and shapes depend on where the tokens are routed.
    "mixtral-loop": _job(functools.partial(_mixtral, experts_implementation="eager")),
    "function": _job(_llama_with_function),
    **({"qlora": _job(_qlora, new_lengths=True)} if importlib.util.find_spec("bitsandbytes") else {}),
    "bert": _job(_bert),
    "t5": _job(_t5, forward=_t5_forward),
    "gemma2": _job(_gemma2),
    "encoder": _job(_torch_encoder, forward=lambda model, tokens: model(tokens)),
}
