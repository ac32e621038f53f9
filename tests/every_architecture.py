"""Each architecture in Transformers at a small size, by rules on the names in its config. All else is its default."""

import copy
import inspect
import re

import torch
import transformers as hf
from transformers.models.auto.modeling_auto import MODEL_MAPPING_NAMES

from ckpt.engine.graph.storage import tensors_in
from tests.toys import loss_of

NAMES = sorted(MODEL_MAPPING_NAMES)
LAYERS, HIDDEN, HEADS, TOKENS, VOCABULARY, SIDE = 4, 64, 4, 128, 160, 128
MOST_PARAMETERS = 12e6
# The first pattern that matches a whole name gives its largest value.
COUNTS = {
    r"(n|num)_(?!feat_extract)(\w+_)?(layers?|blocks)|\w*coder_layers|depth|layers": LAYERS,
    r"num_experts_per_tok\w*|moe_topk|moe_k|top_k\w*|num_selected_experts": 2,
    r"(n|num)_(\w+_)?experts|moe_num_experts": 4,
    r"n_groups?|topk_group|first_k_dense_replace": 1,
    r"(mamba_)?chunk_size|\w*state_size|\w*d_state": 16,
    r"\w*intermediate_size\w*|\w*ffn_(dim|hidden_size)|d_ff|dff|d_inner|n_inner|dim_ff|mlp_dim|\w+_lora_rank": 128,
    r"\w*vocab_size\w*": VOCABULARY,
    r"image_size": SIDE,
    r"max_source_positions": TOKENS,
    r"max_(position_embeddings|seq_len)|n_positions": 1024,
}
WIDTHS = {
    r"(n|num)_(\w*_)?(heads?|kv_heads)|\w*_attention_heads|attention_heads": HEADS,
    r"hidden_size|d_model|n_embd|dim|\w*emb(ed|edding)?_(dim|size)|d_embed": HIDDEN,
}
INNER_WIDTHS = {
    r"qk_(rope|nope)_head_dim|rotary_dim": HIDDEN // HEADS // 2,
    r"\w*head_(dim|size)|d_kv|d_head|kv_channels|\w*_n_heads|\w+_num_(\w+_)?heads": HIDDEN // HEADS,
    r"\w*hidden_(size|dim)\w*|(word_embed_)?proj\w*_dim": HIDDEN,
    r"\w+_d_ssm": 2 * HIDDEN,
}
# The sizes of some configs depend on each other, so fewer are changed until a model builds and runs.
ATTEMPTS = COUNTS | WIDTHS | INNER_WIDTHS, COUNTS | WIDTHS, COUNTS
FOLLOW_FROM_OTHERS = "qk_head_dim", "out_features", "out_indices", "stage_names", "mamba_d_head"


class Unbuildable(Exception):
    pass


def shrunk(fields, limits):
    """Lists with an entry for each layer are cut, and special tokens are moved into the vocabulary."""
    depth, small = fields.get("num_hidden_layers") or fields.get("num_layers"), {}
    left_out = *FOLLOW_FROM_OTHERS, *["head_dim"] * ("qk_rope_head_dim" in fields)
    for name, value in fields.items():
        limit = next((limit for pattern, limit in limits.items() if re.fullmatch(pattern, str(name))), None)
        if name in left_out or (str(name).isdecimal() and isinstance(value, dict) and int(name) >= LAYERS):
            continue
        if isinstance(value, dict):
            value = shrunk(value, limits)
        elif type(value) is int and re.search("token_(id|index)$", str(name)) and value >= VOCABULARY:
            value = VOCABULARY - 1 - len(small) % 8
        elif type(value) is int and limit is not None:
            value = min(value, limit)
        elif name == "mrope_section" and limits is ATTEMPTS[0]:
            value = [2, 3, 3]  # they share half of a head
        elif name == "conv_dim":
            value = [HIDDEN] * len(value)
        elif name == "attention_types":
            value = [[kinds, LAYERS // len(kinds)] for kinds, _ in value]
        elif name == "depths" and isinstance(value, list):
            value = [min(count, 2) for count in value]
        elif isinstance(value, list) and len(value) == depth:
            value = value[:LAYERS]
        small[name] = value
    return small


def inputs_for(model):
    config, names = model.config, inspect.signature(model.forward).parameters
    main = model.main_input_name if isinstance(model.main_input_name, str) else model.main_input_name[0]
    positions = config.get_text_config().to_dict().get("max_position_embeddings") or TOKENS
    ids = torch.randint(3, 30, (1, min(TOKENS, positions - 2) if positions > 2 else TOKENS))
    vision = getattr(config, "vision_config", None) or config
    side = getattr(vision, "image_size", None)
    side = side if type(side) is int else SIDE
    images = {"pixel_values": torch.randn(1, getattr(vision, "num_channels", 3), side, side)}
    bins = getattr(config, "num_mel_bins", None) or getattr(config, "input_feat_per_channel", 80)
    frames = 2 * getattr(config, "max_source_positions", TOKENS)
    choices = {
        "input_ids": [{"input_ids": ids}, {"input_ids": ids, "attention_mask": torch.ones_like(ids), **images}],
        "pixel_values": [images, {"input_ids": ids, **images}],
        "input_values": [{"input_values": torch.randn(1, 32_000)}],
        "input_features": [{"input_features": torch.randn(1, *shape)} for shape in ((bins, frames), (frames, bins))],
    }
    others = {"decoder_input_ids": ids} if "decoder_input_ids" in names else {}
    others |= {"use_cache": False} if "use_cache" in names else {}  # as the stock switch sets it
    return [inputs | others for inputs in choices.get(main, ())]


def build(name):
    """The model, and a step on a fixed batch."""
    causes = []
    for limits in ATTEMPTS:
        try:
            return build_within(name, limits)
        except Unbuildable as error:
            causes.append(error)
    raise causes[0]


def build_within(name, limits):
    try:
        kind = hf.CONFIG_MAPPING[name]
        config = kind.from_dict(shrunk(kind().to_dict(), limits))
        with torch.device("meta"):
            empty = hf.AutoModel.from_config(config)
    except Exception as error:  # a small config may fail anywhere in a constructor
        raise Unbuildable(f"{type(error).__name__}: {error}"[:100]) from None
    if not empty.supports_gradient_checkpointing:
        raise Unbuildable("it has no stock switch")
    if sum(weight.numel() for weight in empty.parameters()) > MOST_PARAMETERS:
        raise Unbuildable("it stays large")
    model, cause = hf.AutoModel.from_config(config).float().train(), "its input is of another kind"
    for inputs in inputs_for(model):

        def step(model, inputs=inputs):
            torch.manual_seed(1)
            return loss_of(next(tensor for tensor in tensors_in(model(**inputs)) if tensor.requires_grad))

        try:
            (loss := step(copy.deepcopy(model))).backward()
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"[:100]
        else:
            if loss.isfinite():
                return model, step
    raise Unbuildable(cause)
