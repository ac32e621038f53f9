"""LoRA, quantized weights, 8-bit AdamW, autocast and ZeRO, against the real model and against formulas."""

import json

import peft
import pytest
import torch
import transformers as hf

import ckpt
from tests import toys
from tests.commands import assert_refused, config_file, estimate, output_of, run

bitsandbytes = pytest.importorskip("bitsandbytes")
SHAPE = {"hidden_size": 128, "intermediate_size": 384, "num_hidden_layers": 3, "num_attention_heads": 4}
LINEARS = 3 * (4 * 128 * 128 + 3 * 128 * 384)
SIZES = "--seq-length 48 --micro-batch-size 2"
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4", "bnb_4bit_compute_dtype": "bfloat16"}
FORMATS = {
    "": None,
    "--load-in-4bit": NF4,
    "--load-in-4bit --bnb-4bit-use-double-quant": NF4 | {"bnb_4bit_use_double_quant": True},
    "--load-in-8bit": {"load_in_8bit": True},
}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Transformers quantizes weights as it loads them."""
    model = hf.LlamaForCausalLM(hf.LlamaConfig(**SHAPE, vocab_size=64, use_cache=False)).bfloat16()
    model.save_pretrained(path := tmp_path_factory.mktemp("llama"))
    return path


def as_training_builds(folder, flag="", targets="all-linear", dropout=0.0, dtype=torch.bfloat16):
    quantization = FORMATS[flag] and hf.BitsAndBytesConfig(**FORMATS[flag])
    model = hf.AutoModelForCausalLM.from_pretrained(folder, quantization_config=quantization, dtype=dtype)
    adapters = peft.LoraConfig(r=32, target_modules=targets, lora_dropout=dropout, task_type="CAUSAL_LM")
    return peft.get_peft_model(model, adapters).train()


def step(model):
    ids = torch.arange(96).view(2, 48) % 64
    return model(input_ids=ids, labels=ids).loss


@pytest.mark.parametrize(
    ("flag", "policy", "optimizer"),
    [
        ("--load-in-4bit", "full", "adamw8bit"),
        ("--load-in-8bit", "none", "adamw"),
        toys.long("--load-in-4bit", "none", "adamw"),
        toys.long("--load-in-4bit --bnb-4bit-use-double-quant", "selective", "adamw"),
        toys.long("--load-in-8bit", "uniform:2", "adamw8bit"),
        toys.long("", "full+offload", "adamw8bit"),
    ],
)
def test_the_command_and_python_are_within_3_percent_of_the_measured_peak(folder, flag, policy, optimizer):
    model = as_training_builds(folder, flag, dropout=0.1)
    flags = f"{flag} --lora-rank 32 --lora-dropout 0.1 --optimizer {optimizer} --policy {policy}"
    report = estimate(f"--model {folder} --target cpu {SIZES} {flags}")[policy]
    from_python = ckpt.estimate(model, step, policy=policy, optimizer=optimizer)
    measured = ckpt.measure(ckpt.apply(model, policy), step, optimizer=optimizer)
    assert [report["peak"], from_python.peak] == pytest.approx([measured.peak] * 2, rel=0.03)
    for name in ("parameters", "gradients", "optimizer"):
        assert report[name] == getattr(from_python, name) == getattr(measured, name)


@pytest.mark.long
def test_float32_weights_under_autocast_are_within_3_percent_of_the_measured_peak(folder):
    model = hf.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).train()
    measured = ckpt.measure(model, torch.autocast("cpu", torch.bfloat16)(step), optimizer="adamw")
    report = estimate(f"--model {folder} --target cpu {SIZES} --autocast --policy none")["none"]
    assert report["parameters"] == 4 * model.num_parameters()
    assert report["activations"] == pytest.approx(measured.activations, rel=0.03)
    assert report["peak"] == pytest.approx(measured.peak, rel=0.03)


def test_under_a_gpus_autocast_peft_makes_no_float32_copy_of_an_adapters_input():
    """So autograd saves the input itself, and the adapter adds only a cast weight and its narrow result."""
    model = torch.nn.Sequential(bitsandbytes.nn.Linear4bit(256, 256, False, torch.bfloat16).to("cpu"))
    model.is_loaded_in_4bit = True
    model = peft.get_peft_model(model, peft.LoraConfig(r=8, target_modules=["0"]))
    x = torch.ones(1024, 256, dtype=torch.bfloat16)

    def step(model):
        with torch.autocast("cuda", torch.bfloat16):
            return model(x).sum()

    assert ckpt.estimate(model, step, target="h100").activations == 2 * 8 * (1024 + 256) + 512


def test_a_plan_from_the_command_holds_for_the_peft_model_that_training_builds(folder, tmp_path):
    def build():
        return as_training_builds(folder, "--load-in-4bit", ["down_proj"])

    plain = ckpt.measure(build(), step, optimizer="adamw")
    budget, file = plain.peak - plain.activations // 3, tmp_path / "plan.json"
    flags = f"--load-in-4bit --lora-rank 32 --lora-modules down_proj --budget {budget} --output {file}"
    status, out, _ = run(f"plan --model {folder} --target cpu {SIZES} {flags}")
    assert status == 0
    assert out.splitlines()[-1].endswith(f"--recompute-plan {file}")
    assert ckpt.measure(ckpt.apply(build(), ckpt.Plan.load(file)), step, optimizer="adamw").peak <= budget


def test_an_8b_qlora_fits_in_24_gb(tmp_path):
    h, f, kv, layers, vocabulary, rank = 4096, 14336, 1024, 32, 128256, 16
    sizes = {"hidden_size": h, "intermediate_size": f, "num_hidden_layers": layers, "num_attention_heads": 32}
    file = config_file(tmp_path, **sizes, num_key_value_heads=8, vocab_size=vocabulary, dtype="bfloat16")
    report = estimate(f"--model {file} --load-in-4bit --lora-rank {rank} --target 24GB --policy full")["full"]
    linears = layers * (2 * h * h + 2 * h * kv + 3 * h * f)
    adapters = layers * rank * (2 * 2 * h + 2 * (h + kv) + 3 * (h + f))
    # Half a byte for each weight, and a float32 scale for each 64.
    expected = linears * (1 / 2 + 4 / 64) + 2 * (2 * vocabulary + 2 * layers + 1) * h + 4 * adapters
    assert report["parameters"] == pytest.approx(expected, rel=1e-4)
    assert (report["gradients"], report["fits"]) == (4 * adapters, "yes")


def test_a_configs_own_quantization_is_followed_and_needs_adapters(tmp_path):
    def command(**fields):
        return (
            f"--model {config_file(tmp_path, **SHAPE, dtype='bfloat16', **fields)} --target cpu --policy none {SIZES}"
        )

    whole = estimate(f"{command()} --lora-rank 4")["none"]["parameters"]
    saved = {"quant_method": "bitsandbytes", "_load_in_4bit": False, "_load_in_8bit": True, "llm_int8_threshold": 6.0}
    own = command(quantization_config=saved)
    rows = 3 * (5 * 128 + 2 * 384)
    assert estimate(f"{own} --lora-rank 4")["none"]["parameters"] == whole - LINEARS + 4 * rows
    assert_refused("Add --lora-rank 16", f"estimate {own}")
    assert_refused("stored in 8 bits", f"estimate {own} --lora-rank 4 --load-in-4bit")


def test_a_quantization_that_is_not_modelled_makes_the_answer_unknown(tmp_path):
    file = config_file(tmp_path, dtype="float16", quantization_config={"quant_method": "gptq", "bits": 4})
    output = output_of(f"estimate --model {file} --lora-rank 4 --policy none {SIZES}")
    assert output["reports"][0]["fits"] == "unknown"
    assert "gptq" in output["unmodelled"][0]


def test_an_mxfp4_config_with_no_dtype_trains_in_bfloat16_and_any_other_says_float32(tmp_path):
    experts = {"model_type": "gpt_oss", "num_local_experts": 4, "num_key_value_heads": 2, "head_dim": 16}
    command = f"--target cpu --policy none --seq-length 16 --num-layers 2 --model {tmp_path}"
    config_file(tmp_path, **experts)
    assumed = estimate(command)["none"]
    config_file(tmp_path, **experts, quantization_config={"quant_method": "mxfp4"})
    dequantized = estimate(command)["none"]
    assert 2 * dequantized["parameters"] == assumed["parameters"]
    assert "float32 is assumed" in str(assumed["assumptions"])
    assert "bfloat16 is assumed" in str(dequantized["assumptions"])


@pytest.mark.parametrize(("stage", "bytes_each"), [(1, 2 + 12 / 4), toys.long(2, 2 + 12 / 4), (3, (2 + 2 + 12) / 4)])
def test_zero_shards_what_its_paper_says(tmp_path, stage, bytes_each):
    """Between steps. Only stage 3 holds its gradients then."""
    sizes = {"stage": stage, "reduce_bucket_size": 1, "stage3_param_persistence_threshold": 0}
    (settings := tmp_path / "zero.json").write_text(json.dumps({"zero_optimization": sizes}))
    flags = f"--model {config_file(tmp_path, **SHAPE)} --bf16 --deepspeed {settings} --data-parallel-size 4"
    report = estimate(f"{flags} --target cpu --policy none {SIZES}")["none"]
    weights = LINEARS + (2 * 100 + 7) * 128
    assert report["parameters"] + report["gradients"] + report["optimizer"] == pytest.approx(bytes_each * weights, 1e-3)


def test_what_deepspeed_offloads_is_not_modelled_and_says_so():
    model, config = torch.nn.Linear(8, 8), {"zero_optimization": {"stage": 2, "offload_optimizer": {"device": "cpu"}}}
    report = ckpt.estimate(model, lambda model: model(torch.ones(8)).sum(), target="t4", ranks=2, deepspeed=config)
    assert (report.fits, report.unmodelled) == ("unknown", ("DeepSpeed's offload_optimizer",))


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--load-in-4bit", "Add --lora-rank 16"),
        ("--load-in-4bit --load-in-8bit --lora-rank 4", "not allowed with"),
        ("--lora-targets q_proj", "Add --lora-rank 16"),
        (
            "--lora-rank 4 --lora-targets q_proj,k_proj query",
            "no module 'query' to adapt. Use all-linear, or any of q_proj",
        ),
        ("--lora-rank 0", "at least 1"),
        ("--autocast int8", "expected bf16 or fp16"),
        ("--zero-stage 3", "--data-parallel-size 8"),
        ("--zero-stage 3 --fsdp 2", "two ways to shard"),
        ("--deepspeed nowhere.json --data-parallel-size 2", "cannot be read"),
        ("--offload --tile", "--policy full+tile+offload"),
        ("--offload", "--policy full+offload"),
    ],
)
def test_bad_flags_give_one_line_and_status_2(tmp_path, flags, message):
    assert_refused(message, f"estimate --model {config_file(tmp_path)} {flags}")
