"""Public architectures at a small size, each with six layers a stack, dropout on, and a forward that gives a loss."""

import torch
import transformers as hf
from torch import nn

from tests.toys import loss_of

LAYERS, HIDDEN, HEADS, TOKENS, BATCH, VOCABULARY = 6, 64, 4, 48, 2, 100
_SIZE = {"hidden_size": HIDDEN, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS}
_ENCODER = {**_SIZE, "intermediate_size": 4 * HIDDEN}
_TOKENS = {"vocab_size": VOCABULARY, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
_DECODER = {**_SIZE, **_TOKENS, "intermediate_size": 3 * HIDDEN, "attention_dropout": 0.1, "use_cache": False}
_GROUPED = {**_DECODER, "num_key_value_heads": 2}
_DROPOUT = {"hidden_dropout_prob": 0.1, "attention_probs_dropout_prob": 0.1}
_SEQ2SEQ = {"d_model": HIDDEN, **_TOKENS, "use_cache": False}

CONFIGS = {
    "llama": lambda: hf.LlamaConfig(**_GROUPED),
    "gpt2": lambda: hf.GPT2Config(n_embd=HIDDEN, n_layer=LAYERS, n_head=HEADS, use_cache=False, **_TOKENS),
    "bert": lambda: hf.BertConfig(**_ENCODER, **_TOKENS),
    "t5": lambda: hf.T5Config(**_SEQ2SEQ, d_kv=16, d_ff=4 * HIDDEN, num_layers=LAYERS, num_heads=HEADS),
    "vit": lambda: hf.ViTConfig(**_ENCODER, **_DROPOUT, image_size=28, patch_size=4),
    "mixtral": lambda: hf.MixtralConfig(**_GROUPED, num_local_experts=4, router_jitter_noise=0.01),
    "gemma2": lambda: hf.Gemma2Config(**_GROUPED, head_dim=16, sliding_window=16),
}
MAIN = [*CONFIGS, "torch"]

CONFIGS |= {
    "bloom": lambda: hf.BloomConfig(**_DECODER, hidden_dropout=0.1),
    "opt": lambda: hf.OPTConfig(**_SIZE, **_TOKENS, ffn_dim=4 * HIDDEN, attention_dropout=0.1, use_cache=False),
    "gpt_neox": lambda: hf.GPTNeoXConfig(**_DECODER, hidden_dropout=0.1),
    "phi3": lambda: hf.Phi3Config(**_GROUPED),
    "deberta_v2": lambda: hf.DebertaV2Config(**_ENCODER, **_TOKENS, relative_attention=True, pos_att_type=["c2p"]),
    "swin": lambda: hf.SwinConfig(image_size=28, patch_size=2, embed_dim=32, depths=[4, 4], num_heads=[2, 4]),
    "bart": lambda: hf.BartConfig(
        **_SEQ2SEQ,
        **{f"{side}_{key}": size for side in ("encoder", "decoder") for key, size in _BART.items()},
        attention_dropout=0.1,
    ),
    "qwen2_moe": lambda: hf.Qwen2MoeConfig(
        **_GROUPED, num_experts=4, num_experts_per_tok=2, moe_intermediate_size=96, shared_expert_intermediate_size=96
    ),
    "deepseek_v3": lambda: hf.DeepseekV3Config(**_DECODER, **_DEEPSEEK),
}
OTHERS = [name for name in CONFIGS if name not in MAIN]

_BART = {"layers": LAYERS, "attention_heads": HEADS, "ffn_dim": 4 * HIDDEN}
_DEEPSEEK = {
    "num_key_value_heads": HEADS, "q_lora_rank": 16, "kv_lora_rank": 16, "qk_rope_head_dim": 8, "qk_nope_head_dim": 16,
    "v_head_dim": 16, "n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1,
    "moe_intermediate_size": 64, "first_k_dense_replace": 1,
}  # fmt: skip


def build(name, device="cpu", dtype=torch.float32, **changes):
    """The model, and a step on a fixed batch."""
    if name == "torch":
        layer = nn.TransformerEncoderLayer(HIDDEN, HEADS, 4 * HIDDEN, batch_first=True)
        model = nn.TransformerEncoder(layer, LAYERS).to(device, dtype)
        x = torch.randn(BATCH, TOKENS, HIDDEN, device=device, dtype=dtype)
        return model, lambda model: loss_of(model(x.clone()))

    config = CONFIGS[name]()
    implementation = changes.pop("attn_implementation", None)
    config.update(changes)
    model = hf.AutoModel.from_config(config, attn_implementation=implementation).to(device, dtype).train()
    if model.main_input_name == "pixel_values":
        inputs = {"pixel_values": torch.randn(BATCH, 3, 28, 28, device=device, dtype=dtype)}
    else:
        inputs = {"input_ids": torch.randint(3, VOCABULARY, (BATCH, TOKENS), device=device)}
    if config.is_encoder_decoder:
        inputs["decoder_input_ids"] = inputs["input_ids"].flip(1)
    return model, lambda model: loss_of(model(**inputs).last_hidden_state)
