"""Vision-language and encoder-decoder models whole: the command, from a config, against the real model's allocator."""

import json

import pytest
import torch
import transformers as hf

import ckpt
from tests import toys
from tests.commands import assert_refused, config_file, estimate, output_of, run

BATCH, SEQ, IMAGE = 2, 96, 99
TEXT = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT |= {"num_key_value_heads": 2, "head_dim": 16, "vocab_size": 128, "pad_token_id": 0}
TOWER = {"hidden_size": 48, "intermediate_size": 192, "num_hidden_layers": 2, "num_attention_heads": 2}
TOWER |= {"image_size": 64, "patch_size": 4}
GRID = {"depth": 2, "hidden_size": 48, "intermediate_size": 192, "num_heads": 2, "out_hidden_size": 64, "patch_size": 4}
ROTARY = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]}}
SPEECH = {"d_model": 64, "vocab_size": 128, "num_mel_bins": 16, "max_source_positions": 200, "pad_token_id": 0}
SPEECH |= {f"{part}_{key}": n for part in ("encoder", "decoder") for key, n in (("layers", 2), ("attention_heads", 4))}
SPEECH |= {"encoder_ffn_dim": 128, "decoder_ffn_dim": 128, "decoder_start_token_id": 1}


def text_with(tokens, *marks):
    ids = torch.randint(3, IMAGE, (BATCH, SEQ))
    ids[:, 3 : 3 + tokens] = IMAGE
    return {"input_ids": ids, "labels": ids} | {name: (ids == IMAGE).long() for name in marks}


def in_patches():
    """64 pixels are 16 patches a side, and 2 x 2 of those make a token."""
    grid = {"pixel_values": torch.randn(BATCH * 256, 3 * 2 * 16), "image_grid_thw": torch.tensor([[1, 16, 16]] * BATCH)}
    return text_with(64, "mm_token_type_ids") | grid


def labels(tokens):
    return {"labels": torch.randint(3, IMAGE, (BATCH, tokens))}


# Each has its config's fields, the flags, and the batch that its processor would give.
MODELS = {
    "qwen2_5_vl": (
        {"text_config": TEXT | ROTARY, "vision_config": GRID | {"fullatt_block_indexes": [1], "window_size": 32}},
        "--image-size 64",
        in_patches,
    ),
    "qwen3_vl": (
        {"text_config": TEXT | ROTARY, "vision_config": GRID | {"deepstack_visual_indexes": [0]}},
        "--image-size 64",
        in_patches,
    ),
    "gemma3": (
        {"text_config": TEXT, "vision_config": TOWER, "mm_tokens_per_image": 16},
        "",
        lambda: text_with(16, "token_type_ids") | {"pixel_values": torch.randn(BATCH, 3, 64, 64)},
    ),
    "llava": (
        {"text_config": TEXT, "vision_config": TOWER | {"patch_size": 8}},
        "",
        lambda: text_with(64) | {"pixel_values": torch.randn(BATCH, 3, 64, 64)},
    ),
    "idefics3": (
        {"text_config": TEXT, "vision_config": TOWER, "pad_token_id": 0},
        "",
        lambda: text_with(64) | {"pixel_values": torch.randn(BATCH, 1, 3, 64, 64)},
    ),
    "whisper": (
        SPEECH,
        "--decoder-seq-length 24",
        lambda: labels(24) | {"input_features": torch.randn(BATCH, 16, 400)},
    ),
    "t5": (
        {"d_model": 64, "d_kv": 16, "d_ff": 128, "num_layers": 2, "num_heads": 4, "vocab_size": 128},
        "--decoder-seq-length 24",
        lambda: text_with(0) | labels(24),
    ),
}


def saved(folder, name):
    fields = {"model_type": name, "dtype": "float32", "image_token_id": IMAGE, **MODELS[name][0]}
    (folder / "config.json").write_text(json.dumps(fields))
    return folder


@pytest.mark.parametrize(
    "name", ["gemma3", "whisper", *map(toys.long, ("qwen2_5_vl", "qwen3_vl", "llava", "idefics3", "t5"))]
)
def test_the_whole_model_is_within_3_percent_of_the_measured_peak(tmp_path, name):
    config = hf.AutoConfig.from_pretrained(saved(tmp_path, name), decoder_start_token_id=1)
    config.use_cache = config.get_text_config().use_cache = False
    config.decoder_start_token_id = 1
    head = {"whisper": hf.AutoModelForSpeechSeq2Seq, "t5": hf.AutoModelForSeq2SeqLM}
    model, batch = head.get(name, hf.AutoModelForImageTextToText).from_config(config).train(), MODELS[name][2]()
    sizes = f"--seq-length {SEQ} --micro-batch-size {BATCH} {MODELS[name][1]}"
    reports = estimate(f"--model {tmp_path} --target cpu {sizes} --policy none --policy full")

    def step(model):
        return model(**batch).loss

    for policy, report in reports.items():
        from_python = ckpt.estimate(model, step, policy=policy, optimizer="adamw")
        measured = ckpt.measure(ckpt.apply(model, policy), step, optimizer="adamw")
        assert [report["peak"], from_python.peak] == pytest.approx([measured.peak] * 2, rel=0.03)
        assert (report["gradients"], report["unmodelled"]) == (measured.gradients, [])


def test_a_dtype_in_the_text_config_holds_for_a_tower_that_is_trained_too(tmp_path):
    fields = MODELS["qwen3_vl"][0]
    fields = fields | {"model_type": "qwen3_vl", "text_config": fields["text_config"] | {"dtype": "bfloat16"}}
    (tmp_path / "config.json").write_text(json.dumps(fields))
    with torch.device("meta"):
        weights = hf.AutoModelForImageTextToText.from_config(hf.AutoConfig.from_pretrained(tmp_path)).num_parameters()
    output = output_of(f"estimate --model {tmp_path} --target cpu --policy none --seq-length 64")
    (report,) = output["reports"]
    assert report["parameters"] == report["gradients"] == 2 * weights
    # 448 pixels, the default, are halved until the image fits in the sequence.
    assert "1 image of 56 x 56 (49 tokens each), bfloat16" in output["model"]
    assert "--image-size" in str(report["assumptions"])
    alone = estimate(f"--model {tmp_path} --target cpu --policy none --seq-length 64 --images 0")["none"]
    assert alone["gradients"] < 0.7 * report["gradients"]
    assert "vision tower is unused" in str(alone["assumptions"])


def test_an_image_that_the_model_cannot_be_given_makes_the_answer_unknown(tmp_path):
    fields = MODELS["gemma3"][0] | {"model_type": "gemma3", "mm_tokens_per_image": 1024}  # more than it has patches
    (tmp_path / "config.json").write_text(json.dumps(fields))
    status, out, _ = run(f"estimate --model {tmp_path} --policy none --seq-length 32")
    assert status == 0
    assert out.index("this model's images") < out.index("activations")
    assert " unknown\n" in out


@pytest.mark.parametrize(
    ("name", "flags", "message", "remedy"),
    [
        ("gemma3", "--seq-length 32 --image-size 128", "takes no image of 128 pixels", "--image-size 64"),
        ("qwen3_vl", "--seq-length 32 --image-size 64", "take 64 tokens", "--seq-length 66"),
    ],
)
def test_a_size_that_cannot_be_is_refused_with_one_that_can(tmp_path, name, flags, message, remedy):
    command = f"estimate --policy none --model {saved(tmp_path, name)} {flags}"
    assert_refused(message, command)
    assert_refused(remedy, command)
    assert run(f"{command} {remedy}")[0] == 0


def test_sizes_of_inputs_that_a_model_lacks_are_refused(tmp_path):
    assert_refused("reads no images", f"estimate --model {config_file(tmp_path)} --image-size 64")
    assert_refused("no encoder and decoder", f"estimate --model {config_file(tmp_path)} --decoder-seq-length 64")
