"""The paper's table by tracing, and four public reports of memory that did not drop, through `ckpt estimate`."""

import pytest

from ckpt import formulas
from tests.commands import codes, config_file, estimate

GB, GIB = 10**9, 2**30
CORE = "selective:core_attn"
THREE = f"--policy none --policy {CORE} --policy full"


def per_layer(flags, key="activations", depths=(1, 3)):
    """The difference that layers make, which leaves out the embedding and the head."""
    few, more = (estimate(f"{flags} --num-layers {depth}") for depth in depths)
    return {policy: (more[policy][key] - few[policy][key]) / (depths[1] - depths[0]) for policy in few}


@pytest.mark.parametrize(("t", "split"), [(1, False), (8, False), (8, True), (2, True)])
def test_tracing_gives_the_papers_table(t, split):
    s, b, h, a = 2048, 4, 6144, 64
    flags = f"--seq-length {s} --micro-batch-size {b} --hidden-size {h} --num-attention-heads {a} --fp16 {THREE}"
    traced = per_layer(f"{flags} --attention unfused --tensor-model-parallel-size {t}" + " --sequence-parallel" * split)
    outside, scores = 10 / t if split else 10, 5 * a * s / (h * t)
    table = {"none": outside + 24 / t + scores, CORE: outside + 24 / t, "full": 2 / t if split else 2}
    assert traced == pytest.approx({policy: sbh * s * b * h for policy, sbh in table.items()}, rel=0.02)


@pytest.mark.parametrize(("h", "a", "saving"), [(12288, 96, 70), (20480, 128, 65)])
def test_tracing_gives_the_papers_savings(h, a, saving):
    traced = per_layer(
        f"--seq-length 2048 --hidden-size {h} --num-attention-heads {a} --bf16 --attention unfused {THREE}"
    )
    assert round(100 * (1 - traced[CORE] / traced["none"])) == saving


@pytest.mark.parametrize(("chunks", "flag"), [(1, ""), (2, "--num-layers-per-virtual-pipeline-stage 1")])
def test_the_first_pipeline_stage_holds_all_the_layers_worth(chunks, flag):
    shape = "--num-layers 8 --seq-length 2048 --hidden-size 1024 --num-attention-heads 16 --vocab-size 128 --bf16"
    report = estimate(f"{shape} --attention unfused --pipeline-model-parallel-size 4 {flag} --policy none")["none"]
    expected = formulas.stack_bytes(8, 2048, 1, 1024, 16) * formulas.pipeline_factor(4, chunks)
    assert report["activations"] == pytest.approx(expected, rel=0.02)
    assert "the first needs most" in report["assumptions"][-1]


def test_the_last_pipeline_stage_is_the_worst_when_logits_outweigh_layers():
    shape = "--num-layers 2 --seq-length 4096 --hidden-size 256 --num-attention-heads 4 --bf16"
    report = estimate(f"{shape} --pipeline-model-parallel-size 2 --policy full")["full"]
    assert "the last needs most" in report["assumptions"][-1]
    assert "logits-dominate" in codes(report)


def test_distributing_saved_activations_splits_each_input():
    flags = "--seq-length 512 --hidden-size 1024 --num-attention-heads 8 --bf16 --tensor-model-parallel-size 4"
    traced = per_layer(f"{flags} --policy full --recompute-granularity full --distribute-saved-activations")
    assert traced == {"full": 2 * 512 * 1024, "full+distribute": 2 * 512 * 1024 / 4}


def test_case_a_recomputing_the_core_saves_nothing_under_fused_attention():
    flags = "--num-layers 20 --hidden-size 1024 --num-attention-heads 16 --seq-length 1024 --micro-batch-size 12 --bf16"
    unfused = estimate(f"{flags} --policy none --policy {CORE} --attention unfused")
    assert unfused["none"]["activations"] - unfused[CORE]["activations"] == pytest.approx(20.1 * GB, rel=0.01)
    assert "fused-attention" not in codes(unfused[CORE])
    fused = estimate(f"{flags} --policy none --policy {CORE} --recompute-granularity selective")
    assert (fused[CORE]["activations"], fused[CORE]["peak"]) == (fused["none"]["activations"], fused["none"]["peak"])
    assert codes(fused[CORE]) == codes(fused["selective"]) == ["fused-attention"]
    assert "Use selective" in fused[CORE]["findings"][0]["message"]
    # In each layer the activation's result goes, 8 sbh, and two dropout masks. The norms are inside the linear layers.
    assert fused["none"]["peak"] - fused["selective"]["peak"] == pytest.approx(20 * 10 * 1024 * 12 * 1024, rel=0.01)


def test_case_b_one_group_cannot_lower_the_peak_and_states_dominate():
    reports = estimate(
        "--num-layers 24 --hidden-size 6144 --ffn-hidden-size 16384 --swiglu --num-attention-heads 48 "
        "--group-query-attention --num-query-groups 8 --normalization RMSNorm --disable-bias-linear --seq-length 128 "
        "--tensor-model-parallel-size 8 --bf16 --use-flash-attn --policy none --recompute-granularity full "
        "--recompute-method uniform --recompute-num-layers 24"
    )
    plain, grouped = reports["none"], reports["uniform:24"]
    weights = (24 * 6144 * (2 * 6144 + 2 * 1024 + 3 * 16384) + 51200 * 6144) / 8
    states = sum(plain[name] for name in ("parameters", "gradients", "optimizer"))
    assert states == pytest.approx(18 * weights, rel=0.002)
    assert 0.005 < plain["activations"] / states < 0.02
    assert grouped["peak"] == pytest.approx(plain["peak"], rel=0.01)
    assert {"one-group", "states-dominate"} <= set(codes(grouped))
    assert grouped["peak"] <= grouped["reserved"] < grouped["process"]


def test_case_c_sharding_saves_the_states_and_a_compiler_lies_between_selective_and_none(tmp_path):
    file = config_file(tmp_path, hidden_size=5120, intermediate_size=13824, num_attention_heads=40, vocab_size=32000)
    flags = f"--model {file} --bf16 --seq-length 4096 --micro-batch-size 2 --policy none --policy selective"
    alone, sharded = (per_layer(f"{flags} --fsdp {ranks}", "peak", (4, 10)) for ranks in (1, 8))
    assert alone["none"] - sharded["none"] == pytest.approx(1.67 * GB, rel=0.01)
    assert alone["selective"] < 3.51 * GB < alone["none"]


@pytest.mark.long
def test_case_d_the_target_decides_and_not_the_machine(tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32, "vocab_size": 128256}
    file = config_file(tmp_path, **sizes, num_attention_heads=32, num_key_value_heads=8)
    h100, t4, eager = (
        estimate(f"--model {file} --bf16 --seq-length 8192 --policy none {flags}")["none"]
        for flags in ("--target h100", "--target t4", "--attention unfused")
    )
    assert round(h100["parameters"] / GIB, 2) == round(t4["parameters"] / GIB, 2) == 14.96
    assert sum(item["bytes"] for item in h100["kept"]) == pytest.approx(49 * 4096 * 8192, rel=0.002)
    assert t4["activations"] - h100["activations"] >= 128 * GIB
    assert eager["activations"] - h100["activations"] == pytest.approx(380 * GIB, rel=0.03)
