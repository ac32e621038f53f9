"""Measured memory and FLOPs of the paper's layer, against the paper's formulas written out here."""

import contextlib
import dataclasses

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import ckpt
from ckpt import software_gpu
from ckpt.memory.cost import count_flops
from ckpt.models.expected import expected_activations
from ckpt.models.shape import Shape
from ckpt.models.transformer import build
from tests import toys

LAYERS = 5
pytestmark = pytest.mark.real_size


class Paper:
    """On CUDA the tensors are a few MiB or whole multiples of 2 MiB, so that the allocator rounds little."""

    def __init__(self, device, attention="unfused", dropout=0.1):
        self.s, self.b, self.h, self.a = (128, 2, 64, 4) if device.type == "cpu" else (1024, 8, 1024, 16)
        self.device = device
        self.shape = Shape("gpt", LAYERS, self.h, self.a, self.s, self.b, 0, 0, torch.bfloat16, dropout, attention)
        self.model, self.step = build(self.shape, device)
        self.sbh = self.s * self.b * self.h
        self.scores = 5 * self.a * self.s / self.h if attention == "unfused" else 0
        # Two norms' means and deviations, and the fused kernel's log-sum-exp, in float32.
        self.statistics = 4 * self.s * self.b * (4 + (0 if self.scores else self.a))

    def measure(self, policy, **options):
        return ckpt.measure(ckpt.apply(self.model, policy, **options), self.step, accumulate=True)

    def assert_keeps(self, policy, sbh, whole_layers=LAYERS, **options):
        measured = self.measure(policy, **options).activations
        assert 0.98 * sbh * self.sbh <= measured <= 1.02 * sbh * self.sbh + whole_layers * self.statistics

    def verify(self, policy):
        """On the software GPU, at a size at which every tensor has values."""
        small = dataclasses.replace(self.shape, hidden=64, heads=4, groups=0, ffn=0, seq=64, batch=2)
        model, step = build(small, self.device) if software_gpu.is_running() else (self.model, self.step)
        ckpt.verify(ckpt.apply(model, policy), step)

    def peak_in_sbh(self, policy):
        report = self.measure(policy)
        return (report.peak - report.parameters - report.gradients) / self.sbh


@pytest.fixture(params=["unfused", "fused"])
def paper(request, device):
    return Paper(device, request.param)


def test_no_recompute_keeps_34_sbh_and_the_scores_unless_fused(paper):
    paper.assert_keeps("none", LAYERS * (34 + paper.scores))


def test_core_attention_recompute_keeps_34_sbh(device):
    Paper(device).assert_keeps("selective:core_attn", LAYERS * 34)


def test_core_attention_recompute_on_fused_attention_redoes_nothing_and_says_so_once(device):
    paper = Paper(device, "fused")
    paper.step(paper.model).backward()  # from here on the input's gradient is added to
    paper.model.zero_grad()
    plain = toys.operators_of(paper.model, paper.step)
    with pytest.warns(ckpt.RecomputeWarning, match="saves nothing.*fused.*Use selective") as caught:
        paper.assert_keeps("selective:core_attn", LAYERS * 34)
        report = ckpt.measure(paper.model, paper.step)
        recomputed = toys.operators_of(paper.model, paper.step)
    assert len([item for item in caught if item.category is ckpt.RecomputeWarning]) == 1
    assert [finding.code for finding in report.findings] == ["fused-attention"]
    assert [name for name in recomputed.calls if name != "detach"] == [name for name in plain.calls if name != "detach"]


@pytest.mark.parametrize("engine", ["replay", "rerun"])
def test_full_keeps_2_sbh(paper, engine):
    paper.assert_keeps("full", LAYERS * 2, whole_layers=0, engine=engine)


@pytest.mark.parametrize("count", [1, 3, 5])
def test_block_keeps_the_inputs_of_the_first_layers_and_all_of_the_rest(paper, count):
    paper.assert_keeps(f"block:{count}", 2 * count + (LAYERS - count) * (34 + paper.scores), LAYERS - count)


@pytest.mark.parametrize("engine", ["replay", "rerun"])
@pytest.mark.parametrize(("size", "groups"), [(2, 3), (3, 2), (4, 2)])
def test_uniform_keeps_one_input_a_group_with_a_short_last_group(paper, size, groups, engine):
    paper.assert_keeps(f"uniform:{size}", 2 * groups, whole_layers=0, engine=engine)


def test_selective_keeps_at_most_22_sbh(paper):
    # The input, q, k, v, the residual sum and the MLP's first matmul; and the result of fused attention.
    paper.assert_keeps("selective", LAYERS * (18 if paper.scores else 20))


def test_selective_under_the_rerun_engine_keeps_every_matmul_result(paper):
    paper.assert_keeps("selective", LAYERS * (20 if paper.scores else 22), engine="rerun")


@pytest.mark.parametrize(("parts", "saved"), [("mlp", 16), ("layernorm", 4), ("up,down", 8), ("mlp,layernorm", 20)])
def test_named_parts_drop_what_they_make(paper, parts, saved):
    paper.assert_keeps(f"selective:{parts}", LAYERS * (34 + paper.scores - saved))


def test_the_peak_is_what_is_kept_and_what_is_rebuilt_at_once(paper):
    layer = 34 + paper.scores
    # Gradients in flight: two of the widest tensor, the residual stream's, and one weight's.
    in_flight = 2 * max(8, 0.4 * paper.scores) + 4 + 8 * paper.h / (paper.s * paper.b)
    if paper.device.type == "cpu":
        # Its dropout casts the mask, and its matmuls take scratch: how much depends on the processor.
        in_flight += 0.8 * paper.scores + max(2, toys.largest_scratch(paper.model, paper.step) / paper.sbh)
    else:
        # Summing a bias's gradient can take more scratch than the second of the widest tensors.
        widest = torch.empty(paper.s * paper.b, 4 * paper.h, dtype=torch.bfloat16, device=paper.device)
        with (meter := toys.Meter(paper.device)) as mark:
            widest.sum(0)
            mark("sum")
        in_flight += max(0, (meter.readings["sum"].peak - widest.nbytes) / paper.sbh)
    for policy, least in [
        ("none", LAYERS * layer),
        ("block:3", 6 + 2 * layer),
        ("full", 2 * (LAYERS - 1) + layer - 1),
        ("uniform:2", 2 + 2 * layer - 1),
    ]:
        assert least <= paper.peak_in_sbh(policy) <= 1.02 * least + in_flight, policy
    kept = LAYERS * (18 if paper.scores else 20)
    assert kept <= paper.peak_in_sbh("selective") <= kept + max(8, paper.scores) + in_flight


def test_one_group_for_the_whole_stack_warns_and_the_peak_does_not_fall(paper):
    with pytest.warns(ckpt.RecomputeWarning, match="peak cannot fall"):
        assert paper.peak_in_sbh(f"uniform:{LAYERS}") >= LAYERS * (34 + paper.scores)


@pytest.mark.parametrize("policy", ["selective", "full", "uniform:2", "block:2"])
def test_the_first_step_peaks_at_most_two_layers_above_a_steady_one(paper, policy):
    paper.step(paper.model).backward()  # lets CUDA's libraries take their workspaces
    paper.model.zero_grad()
    ckpt.apply(paper.model, policy)
    first, steady = (toys.first_step(paper.model, paper.step, paper.device)[1] for _ in range(2))
    assert first <= steady + 2 * (34 + paper.scores) * paper.sbh


def test_extra_flops_are_those_of_the_operators_that_each_policy_names(paper):
    h = paper.sbh * paper.h  # a matmul by an h-by-h weight takes 2 of these
    half_core = 2 * paper.sbh * paper.s
    # Nothing saves the MLP's last result, so a group's last layer stops short of it.
    layer, last_matmul = 24 * h + 2 * half_core, 8 * h
    expected = {
        "selective": LAYERS * 2 * half_core if paper.scores else 0,
        "full": LAYERS * (layer - last_matmul),
        "block:2": 2 * (layer - last_matmul),
        "uniform:2": LAYERS * layer - 3 * last_matmul,
    }
    if paper.scores:
        expected["selective:core_attn"] = LAYERS * half_core
    plain = count_flops(paper.model, paper.step)
    for policy, extra in expected.items():
        ckpt.apply(paper.model, policy)
        assert [count_flops(paper.model, paper.step) - plain for _ in range(2)] == [extra, extra], policy


@pytest.mark.parametrize("policy", ["selective", "full", "uniform:2", "block:2"])
def test_gradients_are_those_of_no_checkpointing(paper, policy):
    paper.verify(policy)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("backend", "kernel"),
    [
        (SDPBackend.FLASH_ATTENTION, "SDPA flash"),
        (SDPBackend.EFFICIENT_ATTENTION, "SDPA efficient"),
        (SDPBackend.CUDNN_ATTENTION, "SDPA cuDNN"),
    ],
)
def test_each_fused_cuda_kernel_is_named_meets_the_formulas_and_replays_its_dropout(backend, kernel):
    paper = Paper(torch.device("cuda"), "fused", dropout=0.125)  # cuDNN drops only in sixteenths
    with sdpa_kernel(backend):
        paper.assert_keeps("none", LAYERS * 34)
        plain = toys.operators_of(paper.model, paper.step)
        for policy, sbh in (("full", 2), ("selective", 20)):
            paper.assert_keeps(policy, LAYERS * sbh)
            assert {layer.attention for layer in ckpt.measure(paper.model, paper.step).layers} == {kernel}
            paper.verify(policy)
        fused = [name for name in plain.calls if "attention" in name]
        assert [name for name in toys.operators_of(paper.model, paper.step).calls if "attention" in name] == fused


@pytest.mark.parametrize("arch", ["gpt", "llama"])
@pytest.mark.parametrize("policy", ["none", "selective", "selective:core_attn", "block:2", "uniform:2"])
def test_what_bench_expects_is_what_the_allocator_gives(paper, arch, policy):
    shape = dataclasses.replace(paper.shape, arch=arch, groups=2, ffn=0, layers=3)
    model, step = build(shape, paper.device)
    saves_nothing = policy == "selective:core_attn" and not paper.scores
    with pytest.warns(ckpt.RecomputeWarning) if saves_nothing else contextlib.nullcontext():
        measured = ckpt.measure(ckpt.apply(model, policy), step).activations
    assert measured == pytest.approx(expected_activations(shape, ckpt.Policy.parse(policy)), rel=0.02)
