"""Training jobs at the sizes of public models, with random weights. On the software GPU, give them --values small."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any
from unittest import mock

import peft
import torch
import transformers
from torch import Tensor, nn
from transformers.models.llama import modeling_llama
from transformers.quantizers.auto import AutoHfQuantizer

import ckpt


def _decoder(
    kind: str, layers: int, hidden: int, ffn: int, heads: int, groups: int, vocabulary: int, **more: Any
) -> Any:
    sizes = {"num_hidden_layers": layers, "hidden_size": hidden, "intermediate_size": ffn, "vocab_size": vocabulary}
    return {"model_type": kind, **sizes, "num_attention_heads": heads, "num_key_value_heads": groups, **more}


MODELS: dict[str, dict[str, Any]] = {
    "Llama 3.2 1B": _decoder("llama", 16, 2048, 8192, 32, 8, 128256, tie_word_embeddings=True),
    "Llama 3.2 3B": _decoder("llama", 28, 3072, 8192, 24, 8, 128256, tie_word_embeddings=True),
    "Llama 3 8B": _decoder("llama", 32, 4096, 14336, 32, 8, 128256),
    "Qwen2.5 0.5B": _decoder("qwen2", 24, 896, 4864, 14, 2, 151936, tie_word_embeddings=True),
    "Qwen3 4B": _decoder("qwen3", 36, 2560, 9728, 32, 8, 151936, head_dim=128, tie_word_embeddings=True),
    "Gemma 2 2B": _decoder("gemma2", 26, 2304, 9216, 8, 4, 256000, head_dim=256),
    "OLMoE 1B-7B": _decoder("olmoe", 16, 2048, 1024, 16, 16, 50304, num_experts=64, num_experts_per_tok=8),
    "Mixtral 8x7B": _decoder("mixtral", 32, 4096, 14336, 32, 8, 32000, num_local_experts=8),
    "GPT-2 medium": {"model_type": "gpt2", "n_layer": 24, "n_embd": 1024, "n_head": 16},
}


@dataclasses.dataclass(frozen=True)
class RealJob:
    """A causal language model of Transformers with its own loss."""

    model: str
    changes: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # to its config
    dtype: torch.dtype = torch.bfloat16
    autocast: torch.dtype | None = None
    lora: int = 0  # the rank, on every linear
    lora_dropout: float = 0.0
    nf4: bool = False  # with nested scales, as in QLoRA
    liger: bool = False  # a Llama's norms, gates and rotation; build and run it under `kernels()`
    chunk_loss: bool = False
    padded: bool = False

    def build(self, device: torch.device) -> nn.Module:
        config = transformers.AutoConfig.for_model(**MODELS[self.model] | {"use_cache": False, **self.changes})
        with torch.device("meta") if self.nf4 else device:
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=self.dtype)
        if self.nf4:
            _load_in_nf4(model, self.dtype, device)
        if self.lora:
            adapters = peft.LoraConfig(r=self.lora, lora_dropout=self.lora_dropout, target_modules="all-linear")
            model = peft.get_peft_model(model, adapters)
        return (ckpt.chunk_loss(model) if self.chunk_loss else model).train()

    def step(self, rows: int, tokens: int, device: torch.device) -> Callable[[nn.Module], Tensor]:
        """The batch is made here, before the step."""
        ids = torch.randint(5, 100, (rows, tokens), generator=torch.Generator().manual_seed(tokens))
        batch = {"input_ids": ids, "labels": ids}
        if self.padded:
            mask = torch.arange(tokens) < torch.linspace(tokens // 2, tokens, rows)[:, None]
            batch |= {"attention_mask": mask.long(), "labels": ids.masked_fill(~mask, -100)}
        batch = {name: tensor.to(device) for name, tensor in batch.items()}

        def loss(model: nn.Module) -> Tensor:
            with torch.autocast("cuda", self.autocast, enabled=self.autocast is not None):
                return model(**batch).loss

        return loss

    @contextlib.contextmanager
    def kernels(self) -> Iterator[None]:
        with liger_in_llama() if self.liger else contextlib.nullcontext():
            yield


def liger_in_llama() -> contextlib.AbstractContextManager[Any]:
    """Swaps names in Transformers' Llama module, as Liger's own patch does, but puts them back afterwards."""
    from liger_kernel.transformers import LigerRMSNorm, LigerSwiGLUMLP, liger_rotary_pos_emb

    parts = {"LlamaRMSNorm": LigerRMSNorm, "LlamaMLP": LigerSwiGLUMLP, "apply_rotary_pos_emb": liger_rotary_pos_emb}
    return mock.patch.multiple(modeling_llama, **parts)


def _load_in_nf4(model: nn.Module, dtype: torch.dtype, device: torch.device) -> None:
    """What `from_pretrained` does with a quantization config, on zeros in place of a checkpoint."""
    nf4 = {"bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": dtype, "bnb_4bit_use_double_quant": True}
    settings = transformers.BitsAndBytesConfig(load_in_4bit=True, **nf4)
    quantizer = AutoHfQuantizer.from_config(settings, pre_quantized=False)
    quantizer.preprocess_model(model, device_map=None)
    for module in model.modules():
        for name, weight in module.named_parameters(recurse=False):
            blank = torch.zeros(weight.shape, dtype=dtype, device=device)
            if hasattr(weight, "quant_state"):
                setattr(module, name, type(weight)(blank, False, **vars(weight)).to(device))
            else:
                setattr(module, name, nn.Parameter(blank))
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, torch.ones_like(buffer, device=device))
    model.tie_weights()
    quantizer.postprocess_model(model)
