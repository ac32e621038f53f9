"""A Transformers model with its training head, on the meta device, from a config alone. No weights are fetched."""

from __future__ import annotations

import copy
from collections.abc import Mapping
from typing import Any

import torch
from torch import nn

from ckpt.errors import suggest
from ckpt.models import hub_config

_SIZES = "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads", "vocab_size"


class HubModel:
    """`base` is Transformers' model, and `model` what is trained: that, or PEFT's wrapper around it."""

    def __init__(
        self,
        name: str,
        dtype: torch.dtype | None,
        layers: int | None,
        eager: bool,
        trust_remote_code: bool,
        head: str | None = None,
    ) -> None:
        """`layers` overrides the config's depth, and `eager` asks for Transformers' unfused attention."""
        source, fields = hub_config.read(name)
        try:
            import transformers
        except ImportError:
            raise ValueError("--model needs Transformers. Install it with: pip install transformers") from None
        self.name, self.quantization = name, _take_quantization(fields, name)
        self.assumptions: list[str] = []
        self.unmodelled: list[str] = []
        remote = fields.get("model_type") not in transformers.CONFIG_MAPPING
        if remote and not (trust_remote_code and "auto_map" in fields):
            raise _unknown_type(name, fields, list(transformers.CONFIG_MAPPING))
        try:
            if remote:
                config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=True)
            else:
                config = transformers.CONFIG_MAPPING[fields["model_type"]].from_dict(copy.deepcopy(fields))
            self.config, self.text = config, config.get_text_config()
            self._note_defaults(fields)
            self._configure(layers)
            self.head = hub_config.HEADS[head or "causal-lm"][0] if remote else _head_for(config, transformers, head)
            if self.head == "SequenceClassification" and getattr(self.text, "pad_token_id", None) is None:
                config.pad_token_id = self.text.pad_token_id = 0  # a decoder finds each sequence's last token by it
            self.stated_dtype = _stated_dtype(config, self.text)
            self.dtype = dtype or self.stated_dtype or self._assume_dtype()
            with torch.device("meta"):
                self.base: Any = getattr(transformers, f"AutoModelFor{self.head}").from_config(
                    config, dtype=self.dtype, attn_implementation="eager" if eager else None, trust_remote_code=remote
                )
        except Exception as error:  # a config's values reach any part of a model's constructor
            raise ValueError(f"No model can be built from {name}: {type(error).__name__}: {error}") from None
        self.model: nn.Module = self.base.train()
        if fields.get("tie_word_embeddings") is False:
            self._untie()
        if self.head == "MaskedLM" and head is None:
            self.assumptions.append(
                "The masked-LM head is trained. For a classifier, add --head sequence-classification."
            )

    def _untie(self) -> None:
        """Some models are built tied whatever the config says, and come apart only when their weights are loaded."""
        output = self.base.get_output_embeddings()
        if isinstance(output, nn.Linear) and output.weight is self.base.get_input_embeddings().weight:
            output.weight = nn.Parameter(torch.empty_like(output.weight))

    def _note_defaults(self, fields: Mapping[str, Any]) -> None:
        """Loading the model would take them too, but a key may be missing by a slip."""
        parts = (fields.get(name) for name in ("text_config", "decoder") if self.text is not self.config)
        fields = next(filter(None, parts), fields)
        names = (self.text.attribute_map.get(name, name) for name in _SIZES if name not in fields)
        defaults = {name: vars(self.text).get(name) for name in names if name not in fields}
        if listed := ", ".join(f"{name} {value}" for name, value in defaults.items() if type(value) is int):
            self.assumptions.append(f"The config leaves these to Transformers' defaults: {listed}.")

    def _assume_dtype(self) -> torch.dtype:
        if self.quantization:
            self.assumptions.append("The config has no dtype. As it is quantized, bfloat16 is assumed.")
            return torch.bfloat16
        self.assumptions.append("The config has no dtype, so float32 is assumed. For 16 bits add --bf16 or --fp16.")
        return torch.float32

    def _configure(self, layers: int | None) -> None:
        text = self.text
        self.config.use_cache = text.use_cache = False
        for token in ("decoder_start_token_id", "pad_token_id") if self.config.is_encoder_decoder else ():
            if getattr(self.config, token, None) is None:  # a tokenizer supplies it, and any value allocates the same
                setattr(self.config, token, 0)
        if layers is not None:
            for key, value in list(vars(text).items()):
                if "layer" in key and isinstance(value, list) and len(value) == text.num_hidden_layers:
                    setattr(text, key, [value[index % len(value)] for index in range(layers)])
            text.num_hidden_layers = layers

    @property
    def positions(self) -> int | None:
        """How many tokens it was made for, if the config says. Some say -1 for any number."""
        most = getattr(self.text, "max_position_embeddings", None) or getattr(self.text, "max_target_positions", None)
        return most if type(most) is int and most > 0 else None

    @property
    def learned_positions(self) -> int | None:
        """How many tokens its table of positions has, if it has one."""
        most = self.positions or 0
        tables = (module for module in self.model.modules() if isinstance(module, nn.Embedding))
        tokens = getattr(self.text, "vocab_size", None)
        fits = (most <= table.num_embeddings <= most + 2 and table.num_embeddings != tokens for table in tables)
        return most if most and any(fits) else None


def _take_quantization(fields: dict[str, Any], name: str) -> dict[str, Any]:
    parts = [fields, *(part for key, part in fields.items() if key == "text_config" and isinstance(part, dict))]
    found: object = next(filter(None, [part.pop("quantization_config", None) for part in parts]), {})
    if not isinstance(found, dict):
        raise ValueError(f"quantization_config in {name} must be a JSON object, not {found!r}. Mend it, or remove it.")
    return found


def _stated_dtype(config: Any, text: Any) -> torch.dtype | None:
    """A model of several parts may state it for these alone."""
    parts = (config, text, *(getattr(config, name, None) for name in config.sub_configs))
    return next((dtype for part in parts if isinstance(dtype := getattr(part, "dtype", None), torch.dtype)), None)


def _unknown_type(name: str, fields: Mapping[str, Any], known: list[str]) -> ValueError:
    if "auto_map" in fields:
        return ValueError(f"{name} is built by code of its own, which is run only if you pass --trust-remote-code.")
    if "model_type" not in fields:
        return ValueError(f'{name} has no model_type, such as "llama", so it is not a Transformers config.')
    kind = fields["model_type"]
    return ValueError(f"{name} has the unknown model_type {kind!r}.{suggest(kind, known, 0.8)} Upgrade Transformers.")


def _head_for(config: Any, transformers: Any, asked: str | None) -> str:
    """The head that is asked for, or that the config was saved with, or else the first that the architecture has."""
    tables = transformers.models.auto.modeling_auto
    found = {
        head: getattr(tables, f"MODEL_FOR_{table}_MAPPING_NAMES").get(config.model_type)
        for head, table in hub_config.HEADS.values()
    }
    if getattr(config, "vision_config", None) is None and found["CausalLM"]:  # a text model may be listed as both
        found["ImageTextToText"] = None
    classes = {head: {names} if isinstance(names, str) else set(names) for head, names in found.items() if names}
    if not classes:
        raise ValueError(
            f"{config.model_type} has none of the heads that --head lists. In Python, ckpt.estimate takes any step."
        )
    if asked is not None:
        if hub_config.HEADS[asked][0] not in classes:
            offered = ", ".join(name for name, (head, _) in hub_config.HEADS.items() if head in classes)
            raise ValueError(f"{config.model_type} has no such head. Give --head one of: {offered}.")
        return hub_config.HEADS[asked][0]
    return next(
        (head for head, names in classes.items() if names & set(config.architectures or ())), next(iter(classes))
    )
