"""Turning a meta model into the one that fine-tuning builds: quantized by Transformers, adapted by PEFT."""

from __future__ import annotations

import importlib
import warnings
from collections.abc import Sequence
from typing import Any

import torch

from ckpt.integrations import bitsandbytes
from ckpt.models.hub import HubModel
from ckpt.sizes import format_bytes

ALL_LINEAR = "all-linear"
_TASKS = {
    "CausalLM": "CAUSAL_LM",
    "Seq2SeqLM": "SEQ_2_SEQ_LM",
    "SequenceClassification": "SEQ_CLS",
    "TokenClassification": "TOKEN_CLS",
}
_MOSTLY_WHOLE = 0.5  # of the weights' count


def quantize(hub: HubModel, bits: int | None, nested: bool, compute_dtype: torch.dtype) -> str:
    """By the config's own settings, or else to `bits`. Returns the format's name, or nothing if weights stay whole."""
    own = hub.quantization
    if own and own.get("quant_method", "bitsandbytes") != "bitsandbytes":
        _note_other_method(hub, str(own["quant_method"]), bits)
        return ""
    if not own and bits is None:
        return ""
    _require("bitsandbytes", "A quantized model")
    from transformers.quantizers.auto import AutoHfQuantizer

    make_settings = importlib.import_module("transformers").BitsAndBytesConfig
    asked = {f"load_in_{bits}bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": compute_dtype}
    stated = {key: value for key, value in own.items() if not key.startswith("_")}
    stated |= {key[1:]: value for key, value in own.items() if key.startswith("_load_in_") and key[1:] not in own}
    count = sum(weight.numel() for weight in hub.base.parameters())
    try:
        settings = make_settings(**(stated or asked | {"bnb_4bit_use_double_quant": nested}))
        if not (settings.load_in_4bit or settings.load_in_8bit) or settings.bnb_4bit_quant_type not in ("nf4", "fp4"):
            raise ValueError("it needs load_in_4bit or load_in_8bit, and nf4 or fp4 as the type")
        quantizer = AutoHfQuantizer.from_config(settings, pre_quantized=False)
        quantizer.preprocess_model(hub.base, device_map=None)
        for linear in bitsandbytes.linears_in(hub.base):
            bitsandbytes.pack_on_meta(
                linear, hub.stated_dtype if hub.dtype is torch.float32 and hub.stated_dtype else hub.dtype
            )
        quantizer.postprocess_model(hub.base)
    except Exception as error:  # the settings' values reach any part of it
        raise ValueError(f"The quantization_config of {hub.name} cannot be used ({error}). Mend it.") from None
    if bits not in (None, stored := 4 if settings.load_in_4bit else 8):
        raise ValueError(f"{hub.name} is stored in {stored} bits, and loads so. Drop --load-in-{bits}bit.")
    if settings.llm_int8_has_fp16_weight:
        hub.unmodelled.append("llm_int8_has_fp16_weight")
    whole = count - sum(linear.in_features * linear.out_features for linear in bitsandbytes.linears_in(hub.base))
    if whole > _MOSTLY_WHOLE * count:
        hub.assumptions.append(
            f"Transformers quantizes only linear layers, so {format_bytes(whole * hub.dtype.itemsize)} of weights "
            "stay whole, such as embeddings and fused experts."
        )
    kind = settings.bnb_4bit_quant_type.upper() + " with nested scales" * settings.bnb_4bit_use_double_quant
    return str(kind) if settings.load_in_4bit else "int8"


def _note_other_method(hub: HubModel, method: str, bits: int | None) -> None:
    if bits is not None:
        raise ValueError(
            f"{hub.name} is stored as {method}, and bitsandbytes cannot load that. Drop --load-in-{bits}bit."
        )
    if method == "mxfp4":  # Transformers has no backward for it
        hub.assumptions.append("Transformers trains mxfp4 weights only dequantized, so they count at their full size.")
    else:
        hub.unmodelled.append(f"the config's {method} quantization (weights count at their full size)")


def adapt(hub: HubModel, rank: int, modules: Sequence[str], dropout: float, cast: bool) -> None:
    """Adapters are float32, as PEFT makes them, unless `cast` leaves them in the weights' dtype."""
    peft = _require("peft", "--lora-rank")
    targets = ALL_LINEAR if ALL_LINEAR in modules else None if list(modules) == ["default"] else list(modules)
    names = [name for name, _ in hub.base.named_modules()]
    for target in targets if isinstance(targets, list) else ():  # PEFT would pass over it if another matches
        if not any(f".{name}".endswith(f".{target}") for name in names + _fused_names(hub)):
            linears = {name.rpartition(".")[2]: 0 for name, module in hub.base.named_modules() if _is_linear(module)}
            raise ValueError(
                f"{hub.name} has no module {target!r} to adapt. Use {ALL_LINEAR}, or any of {', '.join(linears)}."
            )
    settings = peft.LoraConfig(r=rank, target_modules=targets, lora_dropout=dropout, task_type=_TASKS.get(hub.head))
    try:
        with torch.device("meta"), warnings.catch_warnings(action="ignore"):
            hub.model = peft.get_peft_model(hub.base, settings, autocast_adapter_dtype=not cast).train()
    except Exception as error:  # PEFT has no class for its refusals
        raise ValueError(f"PEFT cannot adapt {hub.name}: {str(error)[:200]}. Name others in --lora-targets.") from None
    for weight in hub.model.parameters() if cast else ():
        if weight.requires_grad:
            weight.data = weight.data.to(hub.dtype)


def _fused_names(hub: HubModel) -> list[str]:
    """PEFT takes the names that experts' projections had before Transformers fused them."""
    is_fused = any(weight.dim() == 3 and "experts" in name for name, weight in hub.base.named_parameters())
    return ["gate_proj", "up_proj", "down_proj", "w1", "w2", "w3"] if is_fused else []


def _is_linear(module: torch.nn.Module) -> bool:
    return isinstance(module, torch.nn.Linear) or type(module).__name__ == "Conv1D"


def _require(package: str, what: str) -> Any:
    try:
        return importlib.import_module(package)
    except ImportError:
        raise ValueError(f"{what} needs {package}. Install it with: pip install {package}") from None
