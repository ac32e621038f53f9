"""Scripts for Transformers' Trainer, and the programs built on it, mean what those programs would do."""

import argparse
import dataclasses

import pytest

from ckpt.cli import argv
from ckpt.cli import estimate as command
from tests.commands import assert_refused, config_file, estimate, output_of

RUN = "--model_name_or_path m --per_device_train_batch_size 2 --max_length 96 --optim adamw_torch"
PLAIN = {"model": "m", "micro_batch_size": 2, "seq_length": 96, "optimizer": "adamw"}


@pytest.fixture
def read(tmp_path, monkeypatch):
    """The settings that a script comes to, and what is not modelled."""
    monkeypatch.chdir(tmp_path)

    def read(text, typed="@run.sh"):
        (tmp_path / "run.sh").write_text(text)
        command.define(parser := argparse.ArgumentParser())
        arguments, spec = argv.classify(parser, typed.split())
        args = parser.parse_args(arguments)
        spec.fill_in(args)
        args.dtype, args.autocast = spec.precision(args)
        spent = ["loaded_dtype"] + ["lora_targets", "lora_dropout"] * (not args.lora_rank)
        defaults = {name: value for name, value in vars(parser.parse_args([])).items() if name not in spent}
        settings = {name: getattr(args, name) for name in defaults if getattr(args, name) != defaults[name]}
        return settings, spec.unmodelled

    return read


@pytest.mark.parametrize(
    ("flags", "settings"),
    [
        ("--optim adamw_bnb_8bit", {"optimizer": "adamw8bit"}),
        ("--optim paged_adamw_32bit", {"optimizer": "paged-adamw32bit"}),
        ("--use_lora False --lora_r 8 --lora_dropout 0.1 --double_quant --bits 16", {}),
        ("--finetuning_type full --lora_rank 8 --stage sft --plot_loss --val_size 0.1", {}),
        ("--lora_enable True --lora_r 4 --lora_target q_proj", {"lora_rank": 4, "lora_targets": ["q_proj"]}),
        ("--lora_r 4 --quantization_bit 8", {"lora_rank": 4, "load_in_8bit": True}),
        (
            "--use_peft_lora True --lora_r 4 --use_4bit_quantization True --use_nested_quant --bnb_4bit_quant_type nf4",
            {"lora_rank": 4, "load_in_4bit": True, "bnb_4bit_use_double_quant": True},
        ),
        ("--attn_implementation eager", {"attention": "unfused"}),
        ("--deepspeed zero2 --bf16", {"zero_stage": 2, "dtype": "bfloat16"}),
        ("--gradient_checkpointing --use_reentrant False \\", {"recompute": "full"}),
    ],
)
def test_these_flags_mean_these_settings(read, flags, settings):
    assert read(f"python train.py {RUN} {flags}") == (PLAIN | settings, [])
    assert read("", f"{RUN} {flags}") == (PLAIN | settings, [])


def test_where_a_script_is_silent_trainers_defaults_hold(read):
    transformers = pytest.importorskip("transformers")
    defaults = {field.name: field.default for field in dataclasses.fields(transformers.TrainingArguments)}
    silent = "python run_clm.py --model_name_or_path m --do_train"
    spelled = " ".join(f"--{name} {defaults[name]}" for name in ("per_device_train_batch_size", "optim"))
    assert read(silent) == read(f"{silent} {spelled}")
    assert read(silent, "@run.sh --per_device_train_batch_size 3")[0]["micro_batch_size"] == 3
    assert read("", f"{RUN} --micro-batch-size 3") == (PLAIN | {"micro_batch_size": 3}, [])


def test_trl_loads_float32_and_adapts_only_when_it_is_told_to(read):
    whole = PLAIN | {"dtype": "float32", "autocast": "bfloat16"}
    assert read(f"trl sft {RUN} --lora_r 32") == (whole, [])
    adapters = {"dtype": "bfloat16", "lora_rank": 16, "lora_targets": ["default"], "lora_dropout": 0.05}
    assert read(f"python trl/scripts/sft.py {RUN} --use_peft --dtype bfloat16") == (whole | adapters, [])


@pytest.mark.parametrize(
    ("script", "typed", "settings"),
    [
        ('python train.py {} --fp16 "$@"', "", {"dtype": "float32", "autocast": "float16"}),
        ('python train.py {} --gradient_checkpointing "$@"', "", {"recompute": "full"}),
        ("python train.py {} --bf16", "--fp16", {"dtype": "float32", "autocast": "float16"}),
        ("python train.py {} --bf16", "--bf16 false", {}),
        ("python train.py {} --gradient_accumulation_steps 4", "--gradient_accumulation_steps 1", {}),
        ("python train.py {} --gradient_accumulation_steps $N", "--accumulate", {"accumulate": True}),
        ("python train.py {}", "--optim adamw_8bit", {"optimizer": "adamw8bit"}),
        ("python train.py {} --use_lora False", "--lora-rank 4", {"lora_rank": 4}),
        ("python train.py {} --use_lora False", "--lora-rank=4", {"lora_rank": 4}),
        ("python train.py {} --bits 4 --double_quant", "--load-in-8bit", {"load_in_8bit": True}),
        ("python train.py {} --deepspeed_config ds.json --deepspeed", "", {"deepspeed": "ds.json"}),
        ("python train.py {} --deepspeed '' --fsdp ''", "", {}),
        ("accelerate launch --num_processes 4 train.py {}", "--nproc-per-node 8", {"nproc_per_node": 8}),
        ("NNODES=2 NPROC_PER_NODE=4 swift sft {} --train_type full", "", {"nproc_per_node": 4, "nnodes": 2}),
        ("python /home/me/trl/mine/train.py {} --lora_r 4", "", {"lora_rank": 4}),
        ("python -m trl.scripts.sft {} --bf16 False", "", {"dtype": "float32"}),
        ("trl sft {}", "--dtype bfloat16", {"dtype": "bfloat16", "autocast": "bfloat16"}),
        (
            "python src/train.py {} --stage sft --template a --finetuning_type full --bf16", "",
            {"dtype": "float32", "autocast": "bfloat16"},
        ),
    ],
)  # fmt: skip
def test_a_script_and_the_command_line_make_one_run(read, script, typed, settings):
    assert read(script.format(RUN), f"@run.sh {typed}") == (PLAIN | settings, [])


def test_no_files_default_replaces_what_another_gives(read, tmp_path):
    (tmp_path / "more.txt").write_text("--model_name_or_path other")
    assert read(f"python train.py {RUN}", "@run.sh @more.txt") == (PLAIN | {"model": "other"}, [])


def test_advice_to_adapt_works_on_a_pasted_command(read):
    assert read("", f"{RUN} --finetuning_type full --lora-rank 4") == (PLAIN | {"lora_rank": 4}, [])


def test_two_programs_adapt_unless_they_are_told_not_to(read):
    assert read(f"llamafactory-cli train {RUN}")[0]["lora_rank"] == read(f"swift sft {RUN}")[0]["lora_rank"] == 8
    assert "lora_rank" not in read(f"swift sft {RUN} --train_type full")[0]


@pytest.mark.parametrize(
    ("script", "named"),
    [
        (f"trl dpo {RUN}", "trl dpo"),
        ("deepspeed --module openrlhf.cli.train_dpo --pretrain m --learning_rate 1", "train_dpo"),
        (f"python scripts/train_reward.py {RUN}", "train_reward.py"),
        (f"python train.py {RUN} --stage kto", "--stage"),
        (f"python train.py recipes/qlora.yaml {RUN}", "recipes/qlora.yaml"),
        (f"python train.py batch_size=64 {RUN}", "batch_size=64"),
        (f"python train.py {RUN} --use_lora", "--lora-rank"),
        (f"python train.py {RUN} --optim galore_adamw", "--optim"),
        (f"python train.py {RUN} --max_tokens 8192", "--max-tokens"),
        (f"python train.py {RUN} --fsdp full_shard", "--fsdp N"),
    ],
)
def test_what_may_be_another_run_is_named(read, script, named):
    (found,) = read(script)[1]
    assert named in found


def test_a_flag_on_the_command_line_settles_it(read):
    assert read(f"python train.py {RUN} --use_lora --fsdp full_shard", "@run.sh --lora-rank 4 --fsdp 2")[1] == []


@pytest.mark.parametrize(
    ("launcher", "is_ddp"),
    [
        ("python", False),
        ("torchrun --nproc_per_node 1", False),
        ("CUDA_VISIBLE_DEVICES=0 accelerate launch", False),
        ("deepspeed --include localhost:3", False),
        ("torchrun --nproc_per_node $(nvidia-smi -L | wc -l)", True),
        ("torchrun --nproc_per_node gpu", True),
        ("deepspeed --include localhost:0,1", True),
        ("accelerate launch", True),
        ("srun python", False),
        ("#SBATCH --ntasks-per-node=8\nsrun python", True),
        ("mpirun -np 8 python", True),
    ],
)
def test_a_launcher_that_may_start_several_processes_means_ddp(read, tmp_path, launcher, is_ddp):
    read(f"{launcher} train.py {RUN}")
    report = estimate(f"@run.sh --model {config_file(tmp_path, num_hidden_layers=1)} --policy none")["none"]
    assert (report["buffers"] >= report["gradients"]) == is_ddp


def test_a_classifiers_script_trains_a_classifier(read, tmp_path):
    read(f"python run_glue.py {RUN}")
    flags = f"--model {config_file(tmp_path)} --policy none"
    language, classifier = (estimate(f"{script} {flags}")["none"]["parameters"] for script in ("", "@run.sh"))
    assert language - classifier == 4 * 64 * (100 - 2)
    assert_refused("causal-lm, sequence-classification", f"estimate {flags} --head masked-lm")


def test_a_head_that_the_config_unties_is_counted_though_transformers_builds_it_tied(tmp_path):
    sizes = {"model_type": "t5", "d_model": 64, "d_ff": 64, "num_layers": 1}
    tied, untied = (
        estimate(f"--model {config_file(tmp_path, **sizes, tie_word_embeddings=ties)} --seq-length 8 --policy none")
        for ties in (True, False)
    )
    assert untied["none"]["parameters"] - tied["none"]["parameters"] == 4 * 64 * 100


def test_bitsandbytes_32_bit_adamw_has_float32_states_beside_16_bit_weights(tmp_path):
    pytest.importorskip("bitsandbytes")
    report = estimate(f"--model {config_file(tmp_path)} --bf16 --optimizer paged_adamw_32bit --policy none")["none"]
    assert report["optimizer"] == pytest.approx(4 * report["parameters"], rel=0.01)


def test_a_paged_optimizers_large_states_are_not_the_allocators_on_cuda(tmp_path):
    pytest.importorskip("bitsandbytes")
    flags = f"--model {config_file(tmp_path, vocab_size=2000, tie_word_embeddings=True)} --policy none --optimizer"
    whole, paged = (estimate(f"{flags} {name} --target a100")["none"] for name in ("adamw32bit", "paged_adamw_32bit"))
    assert whole["optimizer"] - paged["optimizer"] == 2 * 4 * 2000 * 64  # no other weight has 100,000 elements
    assert any("keeps 1000.00 KiB of state outside torch's allocator" in note for note in paged["assumptions"])


def test_a_variable_that_the_script_never_uses_is_pointed_out(read, tmp_path):
    (tmp_path / "run.sh").write_text(f"python train.py {RUN} --lora_r $B")
    output = output_of(f"estimate @run.sh --model {config_file(tmp_path)} --set B=1 --set BB=2 --policy none")
    assert [note for note in output["reports"][0]["assumptions"] if "--set" in note] == [
        "run.sh does not use $BB, so --set BB changes nothing."
    ]
