"""`ckpt estimate` on configs and launch scripts as people have them."""

import re

import pytest

from tests.commands import assert_refused, config_file, estimate, output_of, run

SHAPE = "--num-layers 4 --hidden-size 128 --num-attention-heads 4 --seq-length 64"
FLAGS = f"{SHAPE} --bf16 --swiglu --tensor-model-parallel-size 2 --policy none --recompute-modules mlp layernorm"
SCRIPT = """#!/bin/bash
# --num-layers 96 was too many
TP=2
GPT_ARGS=(
    --num-layers 4  # it's small; --fp16
    --hidden_size=128 --num-attention-heads "4"
    --seq-length
    64
)
MORE="--bf16 \\
  --swiglu \\
  --tensor-model-parallel-size ${TP}"
torchrun --nproc_per_node $GPUS --master_port 6000 pretrain_gpt.py ${GPT_ARGS[@]} $MORE \\
  --lr ${LR} --min-lr 1e-5 --data-path 0.5 a 0.5 b --split 949,50,1 --save $(pwd)/out --context-parallel-size 1 \\
  --recompute-activations --recompute-modules mlp layernorm
echo done
"""


def test_by_default_it_compares_the_five_policies_and_the_one_that_the_flags_give(tmp_path):
    chart = tmp_path / "chart.png"
    status, out, _ = run(f"estimate {SHAPE} --bf16 --recompute block:3 --kept --plot {chart}")
    assert status == 0
    assert re.findall(r"^(\S+) .*%\s+yes", out, re.M) == [
        "none",
        "selective",
        "block:2",
        "full",
        "uniform:2",
        "block:3",
    ]
    assert "predicted for h100" in out
    assert re.search(r"mlp.linear_fc1 +addmm +bfloat16\[64, 512\] +64.00 KiB +saved for GeluBackward", out)
    assert chart.read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(("newline", "encoding"), [("\n", "utf-8"), ("\r\n", "utf-8-sig"), (" \r\n", "utf-16")])
def test_a_launch_script_gives_what_its_flags_do(tmp_path, newline, encoding):
    (script := tmp_path / "run.sh").write_bytes(SCRIPT.replace("\n", newline).encode(encoding))
    expected = output_of(f"estimate {FLAGS} --recompute-activations")
    assert [report["policy"] for report in expected["reports"]] == ["none", "selective:layernorm,mlp"]
    assert output_of(f"estimate @{script} --policy none") == output_of(f"estimate {script} --policy none") == expected


def test_flags_that_could_matter_and_are_not_modelled_are_listed():
    flags = "--lr 3e-4 --cpu-offloading --log-interval 1 --load-in-low-bit nf3 --use-mcore-models $MORE --bf16 $EXTRA"
    output = output_of(f"estimate {SHAPE} --policy none {flags}")
    assert output["unmodelled"] == ["--cpu-offloading", "--load-in-low-bit", "$MORE", "$EXTRA"]
    assert output["reports"][0]["fits"] == "unknown"


def script_file(folder, text):
    (script := folder / "run.sh").write_text(text)
    return f"@{script}"


@pytest.mark.parametrize(
    ("before", "after", "typed", "described"),
    [
        ('WIDE=no\nif [ $WIDE = yes ]; then MORE="--micro-batch-size 8 --fp16"; fi', "$MORE", "", "1 x 64, float32"),
        ('B=1\nUNUSED="--fp16"\nA=1 B=8', "--micro-batch-size $B", "", "8 x 64, float32"),
        ("case $1 in a) B=1;; b) B=2;; esac", "--micro-batch-size $B", "--micro-batch-size 3", "3 x 64, float32"),
    ],
)
def test_a_script_describes_the_run_that_it_would_start(tmp_path, before, after, typed, described):
    script = script_file(tmp_path, f"{before}\npython pretrain_gpt.py {SHAPE} {after}")
    output = output_of(f"estimate {script} --policy full {typed}")
    assert output["model"].endswith(f"batch {described}")
    assert output["unmodelled"] == []


def test_a_plan_from_a_script_writes_no_file(tmp_path):
    (log := tmp_path / "train.log").write_text("three weeks of losses")
    script = script_file(tmp_path, f"srun --output={log} python train.py {SHAPE} --output {log} --plot {log}.png")
    assert len(output_of(f"plan {script}")["plan"]["layers"]) == 4
    assert log.read_text() == "three weeks of losses"
    assert sorted(path.name for path in tmp_path.iterdir()) == ["run.sh", "train.log"]


def test_a_forks_script_with_alibi_and_uneven_stages_is_estimated(tmp_path):
    flags = (
        "--position-embedding-type alibi --pad-vocab-size-to 1000 --pipeline-model-parallel-size 3 "
        "--pp-partition-method 'type:transformer|embedding' --checkpoint-activations"
    )
    report = estimate("--policy full", script_file(tmp_path, f"python pretrain_gpt.py {SHAPE} {flags}"))["full"]
    h = 128
    assert f"{4 * (12 * h * h + 13 * h) + (1000 + 2) * h:,} parameters" in str(report["assumptions"])


def test_a_vocabulary_that_the_tokenizer_sets_is_asked_for(tmp_path):
    flags = "--tokenizer-type HuggingFaceTokenizer --tokenizer-model $NAME --make-vocab-size-divisible-by 100"
    command = f"estimate {script_file(tmp_path, f'python pretrain_gpt.py {SHAPE} {flags}')} --policy none"
    assert_refused("--vocab-size", command)
    h, (report,) = 128, output_of(command, "--vocab-size", 1234)["reports"]
    assert report["parameters"] == pytest.approx(4 * (4 * (12 * h * h + 13 * h) + (1300 + 64 + 2) * h), rel=0.001)


LIKE_MEGATRONS_EXAMPLES = """
NODES=${{SLURM_NNODES:-16}}
SAVE=$1
RANKS=(--nproc_per_node 8 --nnodes $NODES --master_addr ${{MASTER_ADDR:-localhost}})
MODEL=(
    {}  # the shape
)
if [ -n "$WANDB_API_KEY" ]; then MODEL+=("--wandb-project ${{PROJECT:-x}}"); fi
[ -f pretrain_gpt.py ] || exit 1
torchrun ${{RANKS[@]}} pretrain_gpt.py ${{MODEL[@]}} --bf16 --seq-length 2048 --lr 1e-4 --save $SAVE --data-path $2
"""
LLAMA_LAYERS = (
    "--num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 --group-query-attention "
    "--num-query-groups 8 --swiglu --normalization RMSNorm --disable-bias-linear --position-embedding-type rope "
    "--untie-embeddings-and-output-weights --pipeline-model-parallel-size 16"
)


@pytest.mark.long
@pytest.mark.parametrize(
    ("flags", "published"),
    [
        (f"{LLAMA_LAYERS} --tokenizer-type NullTokenizer --vocab-size 128256", 8_030_261_248),
        (f"{LLAMA_LAYERS} --tokenizer-type Llama2Tokenizer --num-experts 8 --moe-router-topk 2", 46_702_792_704),
        ("--num-layers 96 --hidden-size 12288 --num-attention-heads 96 --pipeline-model-parallel-size 16", 174.6e9),
    ],
    ids=["llama-3-8b", "mixtral-8x7b", "gpt-3"],
)
def test_scripts_for_well_known_models_give_their_published_sizes(tmp_path, flags, published):
    output = output_of("estimate --policy full", script_file(tmp_path, LIKE_MEGATRONS_EXAMPLES.format(flags)))
    counted = re.search(r"has ([\d,]+) parameters", str(output["reports"][0]["assumptions"]))[1]
    assert int(counted.replace(",", "")) == pytest.approx(published, rel=0 if isinstance(published, int) else 0.001)
    assert output["unmodelled"] == []


@pytest.mark.parametrize(
    ("flags", "bytes_each"),
    [
        ("--bf16", 18),
        ("", 16),
        ("--bf16 --use-distributed-optimizer --data-parallel-size 4", 6 + 12 / 4),
        ("--bf16 --use-distributed-optimizer --nproc-per-node 8 --nnodes 2", 6 + 12 / 16),
        ("--bf16 --optimizer sgd", 14),
        ("--bf16 --optimizer adamw", 8),
        ("--bf16 --fsdp 4", 18 / 4),
    ],
)
def test_shape_flags_mean_megatrons_model_and_optimizer(flags, bytes_each):
    h, layers, positions = 1024, 2, 64
    weights = layers * (12 * h * h + 13 * h) + (50304 + positions + 2) * h
    report = estimate(f"{SHAPE} --num-layers {layers} --hidden-size {h} --policy none {flags}")["none"]
    states = report["parameters"] + report["gradients"] + report["optimizer"]
    assert states == pytest.approx(bytes_each * weights, rel=0.001)


@pytest.mark.parametrize(
    ("fields", "head"),
    [
        ({}, "LlamaForCausalLM"),
        ({"architectures": ["LlamaForSequenceClassification"], "pad_token_id": 0}, "LlamaForSequenceClassification"),
        ({"model_type": "bert"}, "BertForMaskedLM"),
        ({"model_type": "t5", "decoder_start_token_id": 0}, "T5ForConditionalGeneration"),
        ({"model_type": "vit"}, "ViTForImageClassification"),
        ({"model_type": "gpt2", "_attn_implementation": "someone/kernel"}, "GPT2LMHeadModel"),
    ],
)
def test_a_config_means_its_training_head_with_adamw_and_no_cache(tmp_path, fields, head):
    config_file(tmp_path, dtype="bfloat16", **fields)
    output = output_of(f"estimate --model {tmp_path} --target cpu --seq-length 32 --policy full")
    (report,) = output["reports"]
    assert f"{head}, batch 1" in output["model"]
    assert "bfloat16" in output["model"]
    assert report["optimizer"] == pytest.approx(2 * report["parameters"], rel=0.01)
    assert "cache-held" not in str(report["findings"])


def test_a_hub_name_fetches_only_the_config():
    huggingface_hub = pytest.importorskip("huggingface_hub")
    try:
        huggingface_hub.hf_hub_download("openai-community/gpt2", "config.json")
    except OSError:
        pytest.skip("openai-community/gpt2 cannot be downloaded")
    assert estimate("--model openai-community/gpt2 --target cpu --policy none")["none"]["parameters"] == 4 * 124_439_808


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--target h1000", "Did you mean 'h100'"),
        ("--num-attention-heads 7", "7 heads do not divide the hidden size 128"),
        ("--tensor-model-parallel-size 8", "do not divide 4 heads"),
        ("--pipeline-model-parallel-size 3", "do not divide 4 layers"),
        ("--tensor-model-parallel-size ${TP}", "unexpanded ${TP}"),
        ("--num-layers 1000000000", "past the limit of 1024"),
        ("--seq-length 99999999999", "past the limit"),
        ("--hidden-sise 5", "Did you mean '--hidden-size'"),
        ("--hidden-dropout nan", "from 0 to below 1"),
        ("--optimizer adamv", "Unknown optimizer"),
        ("--policy selective:nothing", "matches nothing"),
        ("--recompute-num-layers 2", "no effect"),
        ("--model gpt2", "cannot go with --model"),
        ("@nowhere.sh", "no file 'nowhere.sh'"),
        ("--bf16 stray", "unrecognized"),
    ],
)
def test_bad_flags_give_one_line_and_status_2(flags, message):
    assert_refused(message, f"estimate {SHAPE} {flags}")


@pytest.mark.parametrize(
    ("fields", "message"),
    [
        ({"num_attention_heads": 7}, "7 heads do not divide the hidden size 64"),
        ({"num_key_value_heads": 3}, "3 key-value heads do not divide"),
        ({"hidden_size": "big"}, "whole number"),
        ({"num_hidden_layers": 10**9}, "past the limit"),
        ({"hidden_act": "nonsense"}, "No model can be built"),
        ({"model_type": "gpt2", "n_positions": 16}, "learned positions for 16 tokens"),
        ({"model_type": "[bold]x\x1b[2J\ny"}, r"[bold]x\x1b[2J\ny"),
    ],
)
def test_a_bad_config_gives_one_line_and_status_2(tmp_path, fields, message):
    assert_refused(message, f"estimate --seq-length 32 --model {config_file(tmp_path, **fields)}")


def test_a_missing_or_broken_config_gives_one_line_and_status_2(tmp_path):
    assert_refused("--num-layers, --hidden-size", "estimate")
    assert_refused("has no config.json", f"estimate --model {tmp_path}")
    assert_refused("no file or folder", f"estimate --model {tmp_path}/absent")
    for text, message in (('{"model_type": "lla', "not valid JSON"), ("[]", "JSON object"), ("{}", "no model_type")):
        (tmp_path / "config.json").write_text(text)
        assert_refused(message, f"estimate --model {tmp_path}")


def test_a_models_own_code_runs_only_when_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    (tmp_path / "own.py").write_text(
        f"import transformers\nopen({str(tmp_path / 'ran')!r}, 'w').close()\n"
        "class Config(transformers.LlamaConfig):\n    model_type = 'own'\n"
        "class Model(transformers.LlamaForCausalLM):\n    config_class = Config\n"
    )
    classes = {"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"}
    command = f"estimate --model {tmp_path} --policy none --seq-length 16"
    config_file(tmp_path, auto_map=classes)
    assert "LlamaForCausalLM" in output_of(command)["model"]
    config_file(tmp_path, auto_map=classes, model_type="own")
    assert_refused("--trust-remote-code", command)
    assert not (tmp_path / "ran").exists()
    assert "as Model" in output_of(command, "--trust-remote-code")["model"]
