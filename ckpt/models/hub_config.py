"""Reading and checking a Transformers config.json. It imports neither torch nor Transformers, so it refuses quickly."""

from __future__ import annotations

import functools
import json
import logging
import re
from pathlib import Path
from typing import Any

from ckpt.models import limits

# Each head's Auto class and the table of its models, in the order in which they are tried.
HEADS = {
    "image-text-to-text": ("ImageTextToText", "IMAGE_TEXT_TO_TEXT"),
    "seq2seq-lm": ("Seq2SeqLM", "SEQ_TO_SEQ_CAUSAL_LM"),
    "speech-seq2seq": ("SpeechSeq2Seq", "SPEECH_SEQ_2_SEQ"),
    "masked-lm": ("MaskedLM", "MASKED_LM"),
    "causal-lm": ("CausalLM", "CAUSAL_LM"),
    "image-classification": ("ImageClassification", "IMAGE_CLASSIFICATION"),
    "sequence-classification": ("SequenceClassification", "SEQUENCE_CLASSIFICATION"),
    "token-classification": ("TokenClassification", "TOKEN_CLASSIFICATION"),
}
_LIMITS = (
    (r"(^|_)(n|num)_(\w+_)?(layers?|blocks)$|coder_layers$|^depths?$", limits.LAYERS),
    (r"experts$", limits.EXPERTS),
    (r"heads?$", limits.HEADS),
    (r"(hidden|intermediate|vocab|image)_size$|_dim$|^d_|^n_(embd|inner)$|^num_labels$", limits.WIDTH),
)
# These can name code or kernels to download.
_IMPLEMENTATIONS = re.compile(r"_?(attn|experts)_implementation\w*")
_MAX_FILE = 2**24
_MAX_DEPTH = 16


def read(name: str) -> tuple[str, dict[str, Any]]:
    """Where remote code would be, and the config's fields."""
    source, fields = _load(name)
    level = [fields]
    for _ in range(_MAX_DEPTH):
        containers = (item.values() if isinstance(item, dict) else item for item in level if type(item) in (dict, list))
        level = [entry for container in containers for entry in container]
    if level:
        raise ValueError(f"{name} nests its fields over {_MAX_DEPTH} deep, as no model's config does. Check the file.")
    return source, _checked(fields, name)


def _load(name: str) -> tuple[str, Any]:
    path = Path(name).expanduser()
    if path.is_dir():
        source, path = str(path), path / "config.json"
        if not path.is_file() and path.with_name("adapter_config.json").is_file():
            raise ValueError(f"The folder {name} holds an adapter. Name its base model, and add --lora-rank.")
        if not path.is_file():
            raise ValueError(f"The folder {name} has no config.json. Name a model's folder, or the file itself.")
    elif path.is_file():
        source = str(path.parent)
    elif path.suffix.lower() == ".json" or not re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name):
        raise ValueError(f"There is no file or folder {name!r}. --model takes a hub name, a folder or a config.json.")
    else:
        source, path = name, _download(name)
    if path.stat().st_size > _MAX_FILE:
        raise ValueError(f"{name} is too large to be a config. Name the config.json, not the weights.")
    try:
        return source, json.loads(path.read_bytes())
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{name} is not valid JSON ({error}). Mend the file, or download it again.") from None


@functools.lru_cache(1)
def _download(name: str) -> Path:
    from huggingface_hub import hf_hub_download

    logging.getLogger("huggingface_hub").setLevel(logging.ERROR)  # its advice is for those who load weights
    try:
        return Path(hf_hub_download(name, "config.json"))
    except Exception as error:  # the hub's errors have no common base
        raise ValueError(
            f"Unknown model {name!r}: it is no file or folder, and its config.json could not be fetched from the hub "
            f"({type(error).__name__}). Check the name, log in if the model is gated, or name a local config.json."
        ) from None


def _checked(fields: Any, name: str) -> dict[str, Any]:
    """Before Transformers sees them, since it makes lists as long as some of them."""
    if not isinstance(fields, dict):
        raise ValueError(f"{name} must hold a JSON object with a model_type, as a config.json does.")
    for key, value in fields.items():
        limit = next((limit for pattern, limit in _LIMITS if re.search(pattern, key)), None)
        for size in value if isinstance(value, list) else [value]:
            if limit is not None and type(size) in (int, float):
                limits.require_within(f"{key} in {name}", size, limit)
    for key in ("hidden_size", "num_hidden_layers", "num_attention_heads", "vocab_size", "n_embd", "n_layer", "n_head"):
        if (
            (value := fields.get(key)) is not None
            and not (type(value) is int and value > 0)
            and type(value) is not list
        ):
            raise ValueError(f"{key} in {name} must be a whole number above 0, not {value!r}.")
    hidden, heads, groups = map(fields.get, ("hidden_size", "num_attention_heads", "num_key_value_heads"))
    sets_head_size = any(key.endswith(("head_dim", "kv_channels")) and value for key, value in fields.items())
    if type(hidden) is type(heads) is int and hidden % heads and not sets_head_size:
        raise ValueError(f"In {name}, {heads} heads do not divide the hidden size {hidden}. Change one of the two.")
    if type(groups) is type(heads) is int and (groups < 1 or heads % groups):
        raise ValueError(f"In {name}, {groups} key-value heads do not divide {heads} heads. Change one of the two.")
    return {
        key: _checked(value, name) if isinstance(value, dict) and key.endswith("_config") else value
        for key, value in fields.items()
        if not _IMPLEMENTATIONS.fullmatch(key)
    } | ({"model_type": str(fields["model_type"])} if "model_type" in fields else {})
