"""`ckpt estimate` on Megatron's flags, against published counts and peaks, and against formulas."""

import re

import pytest

from benchmarks import published, published_megatron
from tests.commands import assert_refused, estimate, output_of

S, B, H, HEADS, V = 512, 2, 256, 8, 1024
SBH = S * B * H
SHAPE = f"--num-layers 4 --hidden-size {H} --num-attention-heads {HEADS} --seq-length {S} --micro-batch-size {B} --bf16"
PLAIN = f"{SHAPE} --vocab-size {V} --hidden-dropout 0 --attention-dropout 0 --disable-bias-linear"
LLAMA = (
    "--bf16 --num-layers 32 --hidden-size 4096 --ffn-hidden-size 14336 --num-attention-heads 32 --swiglu "
    "--group-query-attention --num-query-groups 8 --position-embedding-type rope --normalization RMSNorm "
    "--untie-embeddings-and-output-weights --disable-bias-linear --seq-length 4096"
)
TP, PP, EP = (f"--{kind}-model-parallel-size" for kind in ("tensor", "pipeline", "expert"))


def plain(flags):
    return estimate(f"{flags} --policy none")["none"]


def kept(flags, policy="none"):
    """By one layer, in units of s x b x h bytes."""
    return sum(item["bytes"] for item in estimate(f"{PLAIN} {flags} --policy {policy}")[policy]["kept"]) / SBH


def about(value):
    """Statistics, indices and a router's scores are left out of the formulas."""
    return pytest.approx(value, rel=0.025)


def whole_count(report):
    return int(re.search(r"has ([\d,]+) parameters", " ".join(report["assumptions"]))[1].replace(",", ""))


@pytest.mark.parametrize(
    "run",
    [
        pytest.param(run, id=run.folder, marks=[pytest.mark.long] * (index % 5 > 0))
        for runs in (published_megatron.DENSE, published_megatron.EXPERTS)
        for index, run in enumerate(runs)
    ],
)
def test_peaks_that_nvidia_measured_are_predicted(run, monkeypatch):
    monkeypatch.setenv("TORCH_CUBLAS_WORKSPACE_CACHE", "1")  # they ran on a torch before 2.15
    assert published.predict(run.command) == pytest.approx(
        run.peak, rel=0.02 if run in published_megatron.DENSE else 0.05
    )


def test_llama_3_8b_in_fp8_has_its_published_count():
    fp8 = "--fp8-format hybrid --fp8-amax-history-len 1024 --fp8-amax-compute-algo max --fp8-param-gather"
    more = "--tokenizer-type NullTokenizer --vocab-size 128256 --grad-reduce-in-bf16 --cross-entropy-loss-fusion"
    output = output_of(f"estimate {LLAMA} {fp8} {more} --empty-unused-memory-level 1 --policy none")
    assert output["unmodelled"] == []
    assert output["reports"][0]["parameters"] == output["reports"][0]["gradients"] == 2 * 8_030_261_248


def test_mixtral_has_its_published_count_and_a_rank_its_share():
    experts = "--num-experts 8 --moe-router-topk 2 --moe-router-load-balancing-type aux_loss --moe-aux-loss-coeff 1e-2"
    split = f"--moe-grouped-gemm --moe-token-dispatcher-type alltoall {PP} 4 {EP} 8 --pipeline-stage 3"
    output = output_of(f"estimate {LLAMA} {experts} {split} --tokenizer-type Llama2Tokenizer --policy none")
    (report,), h = output["reports"], 4096
    assert (output["unmodelled"], whole_count(report)) == ([], 46_702_792_704)
    assert report["parameters"] == 2 * h * (8 * (2 * h + 2048 + 3 * 14336 + 8 + 2) + 32000 + 1)


def test_gpt_3_has_its_published_count():
    flags = f"--fp16 --num-layers 96 --hidden-size 12288 --num-attention-heads 96 --seq-length 2048 {TP} 8 {PP} 16"
    count = whole_count(plain(f"{flags} --pipeline-stage 15"))
    assert count == 96 * (12 * 12288 + 13) * 12288 + (51200 + 2048 + 2) * 12288
    assert round(count / 1e9) == 175


def test_deepseek_v3_has_its_published_count():
    report = plain(
        f"{LLAMA} --num-layers 61 --hidden-size 7168 --ffn-hidden-size 18432 --num-attention-heads 128 --qk-layernorm "
        "--multi-latent-attention --q-lora-rank 1536 --kv-lora-rank 512 --vocab-size 129280 --num-experts 256 "
        "--moe-layer-freq [0]*3+[1]*58 --moe-ffn-hidden-size 2048 --moe-shared-expert-intermediate-size 2048 "
        f"{EP} 64 {PP} 16 --pipeline-model-parallel-layout Et*3|(tttt|)*14,ttL --pipeline-stage 15"
    )
    assert round(whole_count(report) / 1e9) == 671


def test_a_vocabulary_that_the_tokenizer_sets_is_asked_for():
    qwen = f"{LLAMA} --num-layers 36 --ffn-hidden-size 12288 --make-vocab-size-divisible-by 1187"
    qwen += " --tokenizer-type HuggingFaceTokenizer --tokenizer-model Qwen/Qwen3-8B"
    assert_refused("--vocab-size", f"estimate {qwen}")
    assert plain(f"{qwen} --vocab-size 151669")["parameters"] == 16_381_452_288
    assert any("50,257" in note for note in plain(SHAPE)["assumptions"])


def test_alibi_has_no_table_and_the_embeddings_take_a_layers_place():
    flags = f"{SHAPE} --num-layers 10 --position-embedding-type alibi --pad-vocab-size-to 250880 {PP} 4"
    flags += " --pp-partition-method type:transformer|embedding"
    layer, table = (12 * H + 13) * H, 250880 * H
    counts = [plain(f"{flags} --pipeline-stage {stage}")["parameters"] / 2 for stage in (0, 1, 3)]
    assert counts == [2 * layer + table, 3 * layer, 2 * layer + table + 2 * H]


def test_a_stage_in_the_middle_is_reported_when_it_needs_most():
    ends = "--decoder-first-pipeline-num-layers 1 --decoder-last-pipeline-num-layers 1"
    report = plain(f"{PLAIN} --num-layers 8 {PP} 4 {ends}")
    assert "stage 1 needs most, and holds 3 forwards" in report["assumptions"][-1]
    assert report["activations"] == about(3 * 3 * 32 * SBH)


# A layer keeps 16 outside its MLP: the input and output of two norms, queries, keys, values and the context.
MIXTURE = "--num-experts 8 --moe-ffn-hidden-size 512"


@pytest.mark.parametrize(
    ("flags", "expected"),
    [
        ("--squared-relu", 16 + 2 * 8),
        ("--swiglu --ffn-hidden-size 512", 16 + 3 * 4),
        ("--swiglu --ffn-hidden-size 512 --no-bias-swiglu-fusion", 16 + 5 * 4),
        ("--qk-layernorm --num-attention-heads 1", 32 + 4),
        ("--attention-backend flash", 32 + 2),
        ("--transformer-impl local --use-flash-attn", 32 + 2 * HEADS * S / H),
        ("--context-parallel-size 4", 32 / 4),
        ("--fp8-format hybrid", 32 - 1 - 1 - 4 + 1),
        ("--fp8-format hybrid --fp8-recipe tensorwise", 32 - 1 - 1 - 4),
        (f"{TP} 4 --sequence-parallel --group-query-attention --num-query-groups 2", (32 - 2) / 4),
        (f"{MIXTURE} --swiglu --moe-router-topk 3", 16 + 3 * (2 + 3 * 4)),
        (f"{MIXTURE} --swiglu {EP} 4 --moe-token-dispatcher-type alltoall", 16 + 2 * (2 + 3 * 4)),
        (f"{MIXTURE} --swiglu --moe-shared-expert-intermediate-size 256", 16 + 2 * (2 + 3 * 4) + 3 * 2),
        (
            f"{MIXTURE} --swiglu {TP} 2 --sequence-parallel --moe-shared-expert-intermediate-size 256 "
            "--moe-shared-expert-overlap",
            16 / 2 + 2 * (2 + 3 * 4 / 2) + 3 * 2 / 2 + 2,
        ),
        (f"{MIXTURE} --swiglu {TP} 2 --sequence-parallel", 16 / 2 + 2 * (2 + 3 * 4 / 2)),
        (f"{MIXTURE} --swiglu {TP} 2 --sequence-parallel --expert-tensor-parallel-size 1", (16 + 2 * 14) / 2),
        (f"{MIXTURE} --swiglu --moe-expert-capacity-factor 1.5 --moe-pad-expert-input-to-capacity", 16 + 3 * 14),
        (f"{MIXTURE} --moe-router-topk 1", 16 + 2 + 3 * 4),
        (
            "--multi-latent-attention --q-lora-rank 128 --kv-lora-rank 64 --qk-head-dim 32 --qk-pos-emb-head-dim 16 "
            "--v-head-dim 32 --position-embedding-type rope",
            8 + 16 + 2 * (128 + 64 + HEADS * (48 + 48 + 32 + 32)) / H,
        ),
    ],
)
def test_what_a_layer_keeps(flags, expected):
    assert kept(flags) == about(expected)


@pytest.mark.parametrize(("policy", "expected"), [("full", 2), ("selective:moe_act", 44 - 8), ("selective:moe", 16)])
def test_policies_recompute_a_layer_with_experts(policy, expected):
    assert kept(f"{MIXTURE} --swiglu {EP} 2", policy) == about(expected)


@pytest.mark.parametrize(
    ("flags", "policy", "dropped"),
    [
        ("", "selective:layernorm", 0),
        (MIXTURE, "selective:layernorm", 2),  # the norm before the router
        ("--transformer-impl local", "selective:layernorm", 2 + 2),
        ("", "selective", 8),  # the activation's result
    ],
)
def test_no_policy_drops_a_norm_that_transformer_engine_computes_inside_a_linear_layer(flags, policy, dropped):
    assert kept(flags) - kept(flags, policy) == pytest.approx(dropped, abs=0.1)


def test_fused_norms_change_neither_the_engine_nor_the_flops_of_full():
    fused, apart = (
        estimate(f"{PLAIN} --attention unfused --transformer-impl {kind} --policy full")["full"]
        for kind in ("transformer_engine", "local")
    )
    assert {layer["engine"] for layer in fused["layers"]} == {"replay"}
    assert fused["extra_flops"] == pytest.approx(apart["extra_flops"])


def test_a_deferred_gradient_of_the_head_holds_that_of_the_logits_for_each_earlier_micro_batch():
    flags = f"{PLAIN} {PP} 2 --pipeline-stage 1 --global-batch-size {4 * B} --defer-embedding-wgrad-compute"
    without = plain(f"{flags} --no-defer-embedding-wgrad-compute")["peak"]
    held = [plain(f"{flags} --wgrad-deferral-limit {limit}")["peak"] - without for limit in (2, 0)]
    assert held == [count * 2 * S * B * (V + H) for count in (2, 3)]


def test_a_larger_group_of_micro_batches_lengthens_the_warm_up():
    flags = f"{PLAIN} {PP} 2 --num-layers-per-virtual-pipeline-stage 1 --pipeline-stage 0"
    report = plain(f"{flags} --microbatch-group-size-per-virtual-pipeline-stage 5")
    assert f"holds {2 + 5 + 1} forwards" in report["assumptions"][-1]


def test_only_the_layers_that_the_frequency_names_have_experts():
    dense, each = plain(PLAIN)["parameters"], 2 * H * (8 * 2 * 512 + 8 - 8 * H)
    for frequency, layers in (("3", 2), ("([0]*3+[1])", 1), ("[1,0]*2", 2)):
        assert plain(f"{PLAIN} {MIXTURE} --moe-layer-freq {frequency}")["parameters"] == dense + layers * each


@pytest.mark.parametrize(
    ("flags", "dense", "experts"),
    [
        (f"--use-distributed-optimizer --nproc-per-node 8 --nnodes 2 {EP} 4", 12 / 16, 12 / 4),
        (f"--use-distributed-optimizer --data-parallel-size 2 --context-parallel-size 2 {EP} 4", 12 / 4, 12),
        (f"--use-distributed-optimizer --data-parallel-size 4 --use-precision-aware-optimizer {EP} 4", 10 / 4, 10),
        (f"--optimizer muon {EP} 4", None, 8),
    ],
)
def test_optimizer_state_is_sharded_over_the_ranks_that_hold_the_same_weights(flags, dense, experts):
    matrices, rest = 4 * (4 * H + 8) * H, (V + S + 4 * 4 + 2) * H
    expected = 8 * matrices + 12 * rest if dense is None else dense * (matrices + rest)
    expected += experts * 4 * 2 * 2 * 512 * H
    assert plain(f"{PLAIN} {MIXTURE} {flags}")["optimizer"] == pytest.approx(expected, rel=0.002)


def test_fp8_keeps_two_copies_of_each_matrix_unless_they_replace_it():
    without, copies, gathered = (
        plain(f"{PLAIN} {flags}")["buffers"]
        for flags in ("", "--fp8-format e4m3", "--fp8-format e4m3 --fp8-param-gather")
    )
    assert (copies - without, gathered - without) == (2 * 4 * 12 * H * H, 0)


def test_what_is_not_modelled_is_listed_and_a_switch_can_be_turned_off():
    flags = f"{MIXTURE} --moe-token-dispatcher-type flex --optimizer soap --fp4-recipe nvfp4 --no-moe-grouped-gemm"
    output = output_of(f"estimate {PLAIN} {flags} --position-embedding-type relative --policy none")
    assert output["unmodelled"] == ["--fp4-recipe", "the flex dispatcher's own buffers", "--optimizer soap"]
    assert plain(f"{PLAIN} {MIXTURE} {EP} 2 --fsdp 4")["fits"] == "unknown"
    assert kept("--swiglu --no-swiglu") == about(32)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (f"{MIXTURE} {EP} 3", "do not divide 8 experts"),
        (f"{EP} 2", "Give --num-experts"),
        (f"{MIXTURE} --moe-router-topk 9", "more than the 8 experts"),
        (f"{MIXTURE} --moe-layer-freq [0]*2+[1]", "lists 3 layers"),
        (f"{MIXTURE} --moe-layer-freq [1]*99999999999", "takes a number, or a list"),
        (f"{MIXTURE} --moe-layer-freq len([1])", "takes a number, or a list"),
        (f"{MIXTURE} {EP} 8 --use-distributed-optimizer --data-parallel-size 4", "multiple of 8"),
        (f"{PP} 2 --pipeline-model-parallel-layout Et|t*99999L", "takes text such as"),
        (f"{PP} 2 --pipeline-model-parallel-layout Et|tL", "has 2 layers"),
        (f"{PP} 2 --decoder-first-pipeline-num-layers 5", "do not suit 4"),
        (f"{PP} 2 --pipeline-stage 2", "from 0 to 1"),
        ("--context-parallel-size 3", "do not divide the sequence length"),
        ("--fp8-format hybrid --target a100", "has no FP8"),
    ],
)
def test_bad_flags_give_one_line(flags, message):
    assert_refused(message, f"estimate {PLAIN} {flags}")


def test_half_precision_gradients_are_copied_to_float32_for_the_step():
    flags = f"--num-layers 2 --hidden-size 2048 --num-attention-heads 8 --seq-length 16 --vocab-size {V} --fp16"
    half, full = plain(flags), plain(f"{flags} --accumulate-allreduce-grads-in-fp32")
    assert half["parameters"] == half["gradients"] == full["gradients"] / 2
    assert half["at_peak"]["optimizer temporaries"] == pytest.approx(full["gradients"], rel=0.001)


def test_the_loss_and_the_data_loaders_mask_count_towards_the_peak():
    flags, logits = f"{PLAIN} --vocab-size 65536", S * B * 65536
    unmasked = f"{flags} --no-create-attention-mask-in-dataloader"
    peak, fused = plain(unmasked)["peak"], f"{unmasked} --cross-entropy-loss-fusion"
    assert plain(flags)["peak"] - peak == about(B * S * S)
    assert plain(fused)["peak"] - peak == about(4 * logits)
    assert plain(f"{fused} --cross-entropy-fusion-impl te")["peak"] - peak == about(-2 * logits)
