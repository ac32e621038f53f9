"""Real trainers and launchers run unedited in a dry run, as they stand and under `auto`, and save nothing."""

import shutil

import pytest

from tests.stacks.jobs import ckpt_json, under_run, write_job

datasets = pytest.importorskip("datasets")
pytestmark = under_run
TRAINER = "trainer.py --output_dir out --bf16 --per_device_train_batch_size 2"
TORCHRUN = "--gpus 2 torchrun --standalone --nproc-per-node 2"
SWIFT = (
    "swift sft --model llama --model_type llama --template default --dataset chats.jsonl --tuner_type lora "
    "--max_length 1024 --truncation_strategy right --per_device_train_batch_size 2 --gradient_accumulation_steps 1"
)
VERL = (
    f"{TORCHRUN} -m verl.trainer.sft_trainer model.path=llama model.lora_rank=16 data.train_files=chats.parquet "
    "data.train_batch_size=4 data.truncation=right data.num_workers=1 model.use_remove_padding=false "
    "+model.override_config.attn_implementation=sdpa engine.strategy=fsdp2 engine.use_torch_compile=false "
    "trainer.logger=console"
)
STACKS = {
    "trl-sft": (None, "trl sft --config trl_sft.yaml"),
    "trl-dpo": (None, "trl dpo --config trl_dpo.yaml"),
    "qlora": (None, f"python {TRAINER} --optim paged_adamw_8bit"),
    "accelerate-ddp": (None, f"--gpus 2 accelerate launch --multi_gpu --num_processes 2 {TRAINER}"),
    "deepspeed-zero3": (None, f"--gpus 2 deepspeed --master_port 29732 {TRAINER} --deepspeed zero3.json"),
    "axolotl": ("axolotl", "axolotl train axolotl.yaml"),
    "llamafactory": ("llamafactory", "llamafactory-cli train llamafactory.yaml"),
    "swift": ("swift", SWIFT),
    "verl": ("verl", VERL),
    "torchtitan": ("torchtitan", f"{TORCHRUN} -m torchtitan.train --module titan --config llama3_1b"),
    "diffusers": ("images", "accelerate launch --num_processes 1 --mixed_precision fp16 diffusion_lora.py"),
    "timm": ("images", "python vision.py"),
}


def reports_of(folder, environment, command, policies):
    write_job(folder)
    datasets.Dataset.from_json(str(folder / "chats.jsonl"), cache_dir=folder / "cache").to_parquet(
        folder / "chats.parquet"
    )
    shutil.rmtree(folder / "cache")
    before = sorted(folder.rglob("*"))
    answer = ckpt_json(folder, environment, f"dry-run --target a100 --json --steps 4 --recompute {policies} {command}")
    assert sorted(folder.rglob("*")) == before
    assert {(each["fits"], each["steps"], each["policy_was_used"]) for each in answer["reports"]} == {(True, 4, True)}
    return answer["reports"]


@pytest.mark.parametrize("name", STACKS)
def test_with_room_to_spare_auto_recomputes_less_than_the_trainers_own_checkpointing(tmp_path, name):
    stock, auto = reports_of(tmp_path, *STACKS[name], "stock,auto")
    assert auto["card_seconds"] < 0.95 * stock["card_seconds"]
    assert auto["parts"]["weights"] == stock["parts"]["weights"] > 2**28


def test_unsloth_runs_as_it_stands(tmp_path):
    (stock,) = reports_of(tmp_path, "unsloth", "python unsloth_lora.py", "stock")
    assert stock["lengths"] == [1024]
