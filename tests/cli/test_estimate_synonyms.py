"""What a run's other flags and files imply is taken, or makes the answer unknown."""

import json

import pytest

from tests.commands import assert_refused, config_file, estimate, output_of

SHAPE = "--num-layers 2 --hidden-size 64 --num-attention-heads 4 --seq-length 256 --vocab-size 128 --bf16"
TRAINER = "python train.py --max_length 96 --per_device_train_batch_size 1 --optim adamw_torch --model_name_or_path"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    config_file(tmp_path, num_hidden_layers=2)
    (tmp_path / "half").mkdir()
    config_file(tmp_path / "half", num_hidden_layers=2, dtype="bfloat16")
    settings = {"train_micro_batch_size_per_gpu": 4, "gradient_accumulation_steps": 8}
    (tmp_path / "ds.json").write_text(json.dumps(settings | {"zero_optimization": {"stage": 2}}))
    return tmp_path


def report(flags):
    return estimate(f"{flags} --policy full")["full"]


def of_script(folder, text):
    (folder / "run.sh").write_text(text)
    return report("@run.sh")


@pytest.mark.parametrize(
    ("script", "flags"),
    [
        (
            "python train.py --model_name_or_path config.json --per_device_train_batch_size 8 --max_length 96 "
            "--gradient_accumulation_steps 4 --gradient_checkpointing True --lora_rank 0 --learning_rate 1e-5",
            "--model config.json --micro-batch-size 8 --seq-length 96 --accumulate --optimizer fused-adamw",
        ),
        (
            "python train.py --model config.json --seq-length 96 --global-batch-size 8",
            "--model config.json --seq-length 96 --accumulate",
        ),
        (
            "deepspeed --num_gpus 8 train.py --model config.json --deepspeed ds.json --seq_length 96",
            "--model config.json --seq-length 96 --zero-stage 2 --data-parallel-size 8 --micro-batch-size 4 "
            "--accumulate",
        ),
        (f"export NVTE_FLASH_ATTN=0 NVTE_FUSED_ATTN=0\npython pretrain_gpt.py {SHAPE}", f"{SHAPE} --attention unfused"),
        (f"NVTE_FLASH_ATTN=0 NVTE_FUSED_ATTN=0 python pretrain_gpt.py {SHAPE}", f"{SHAPE} --attention unfused"),
        (f"srun --export=NVTE_FLASH_ATTN=0,NVTE_FUSED_ATTN=0 pretrain_gpt.py {SHAPE}", f"{SHAPE} --attention unfused"),
        (f"python pretrain_gpt.py {SHAPE}\nexport NVTE_FLASH_ATTN=0 NVTE_FUSED_ATTN=0", SHAPE),
        (
            f"set -- 3\nfor B do :; done\npython pretrain_gpt.py {SHAPE} --micro-batch-size $B",
            f"{SHAPE} --micro-batch-size 3",
        ),
        (f"{TRAINER} config.json --bf16 True --fp16 False", "--model config.json --seq-length 96 --autocast"),
        (f"{TRAINER} half/config.json --bf16", "--model config.json --seq-length 96 --bf16 --autocast"),
        (f"{TRAINER} half/config.json --fp16 --dtype float32", "--model config.json --seq-length 96 --autocast fp16"),
        (f"{TRAINER} half/config.json --fp16", "--model config.json --seq-length 96 --autocast fp16"),
        (f"{TRAINER} config.json --torch_dtype bfloat16", "--model config.json --seq-length 96 --bf16"),
        (
            f"{TRAINER} config.json --bf16 --zero_stage 2 --data_parallel_size 2",
            "--model config.json --seq-length 96 --bf16 --zero-stage 2 --data-parallel-size 2",
        ),
    ],
)
def test_a_script_means_these_flags(script, flags, folder):
    found, expected = of_script(folder, script), report(flags)
    assert (found["peak"], found["activations"], found["fits"]) == (expected["peak"], expected["activations"], "yes")


@pytest.mark.parametrize(
    "script",
    [
        f"python pretrain_t5.py {SHAPE}",
        "python train.py --model config.json --fsdp 'full_shard auto_wrap' --learning_rate 1e-5",
        "python train.py --model config.json --fp8-format hybrid",
    ],
)
def test_another_kind_of_run_is_unknown(script, folder):
    assert of_script(folder, script)["fits"] == "unknown"


def under_deepspeed(folder, settings):
    (folder / "ds.json").write_text(
        json.dumps({"zero_optimization": {"stage": 2, "reduce_bucket_size": 99}} | settings)
    )
    return "--model config.json --seq-length 96 --data-parallel-size 2 --deepspeed ds.json"


@pytest.mark.parametrize(
    ("settings", "flags"),
    [
        ({"train_batch_size": 8}, "--micro-batch-size 4"),
        ({"train_batch_size": 8, "gradient_accumulation_steps": 2}, "--micro-batch-size 2 --accumulate"),
        ({"train_batch_size": 8, "train_micro_batch_size_per_gpu": 2}, "--micro-batch-size 2 --accumulate"),
        ({"bf16": {"enabled": True}, "fp16": {"enabled": "auto"}, "train_batch_size": "auto"}, "--bf16"),
        ({"optimizer": {"type": "AdamW"}, "train_batch_size": 2}, "--optimizer fused-adamw"),
    ],
)
def test_deepspeeds_config_means_these_flags(settings, flags, folder):
    found = report(under_deepspeed(folder, settings))
    plain, expected = (report(f"{under_deepspeed(folder, {})} {more}") for more in ("", flags))
    assert found["at_peak"] == expected["at_peak"] and found["extra_time"] == expected["extra_time"]
    assert (found["peak"], found["extra_time"]) != (plain["peak"], plain["extra_time"])


@pytest.mark.parametrize("settings", [{"optimizer": {"type": "Lamb"}}, {"torch_autocast": {"enabled": True}}])
def test_the_rest_of_deepspeeds_config_is_unknown(settings, folder):
    assert report(under_deepspeed(folder, settings))["fits"] == "unknown"


@pytest.mark.parametrize("settings", [{"train_micro_batch_size_per_gpu": "4"}, {"bf16": True}, {"optimizer": "Adam"}])
def test_a_value_that_deepspeed_would_refuse_is_refused(settings, folder):
    assert_refused(f"DeepSpeed's {next(iter(settings))} must be", f"estimate {under_deepspeed(folder, settings)}")


def test_ddp_holds_the_gradients_twice():
    alone, replicated = (
        report(f"--model config.json --context-parallel-size 1 --data-parallel-size {n}") for n in (1, 8)
    )
    assert replicated["peak"] - alone["peak"] == pytest.approx(alone["gradients"], rel=0.02)
    assert replicated["fits"] == "yes"


def test_a_remedy_says_how_many_gpus_it_takes_and_which_flags_it_replaces():
    shape = "--num-layers 2 --hidden-size 8192 --num-attention-heads 8 --seq-length 64 --vocab-size 128 --bf16"
    command = f"estimate {shape} --nproc-per-node 1 --nnodes 1 --target 12GB --policy full"
    words, flags = output_of(f"{command} --recompute block:1")["answer"].split(": ")
    assert words.endswith("on 8 GPUs, in place of the recompute flags") and "--tensor-model-parallel-size 8" in flags
    assert output_of(f"{command} {flags}")["reports"][0]["fits"] == "yes"
