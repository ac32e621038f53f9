"""Targets: their limits, their workspaces, and the rules of CUDA's kernels."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ckpt
from ckpt.simulation.targets import find_target
from tests.memory.test_estimate import kept_by

MIB, GIB = 2**20, 2**30


def linear_on(target):
    model, x = nn.Linear(1024, 1024, bias=False, device="meta"), torch.empty(256, 1024, device="meta")
    return ckpt.estimate(model, lambda model: model(x).sum(), target=target)


@pytest.mark.parametrize(
    ("text", "memory", "like"),
    [
        ("24GB", 24 * 10**9, "rtx4090"),
        (" 16 gb", 16 * 10**9, "rtx4090"),
        ("40g", 40 * GIB, "a100-40gb"),
        ("79.5GiB", 79.5 * GIB, "a100-80gb"),
        ("141GB", 141 * 10**9, "h200"),
    ],
)
def test_a_size_is_a_target_and_the_report_says_which_card_it_is_like(text, memory, like):
    report = linear_on(text)
    assert (report.device, report.limit) == (text.strip(), memory - 768 * MIB)
    assert report.peak == linear_on(like).peak
    assert any(like in assumption for assumption in report.assumptions)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        ("24", "size such as 24GB"),
        ("-24GB", "above 0"),
        ("24,5GB", "size such as"),
        ("24XB", "size such as"),
        ({"memory": "24GB", "capability": 89}, "8.9"),
    ],
)
def test_a_bad_size_or_capability_is_refused(target, message):
    with pytest.raises(ValueError, match=message):
        find_target(target)


def test_a_long_file_is_refused_unread(tmp_path):
    (file := tmp_path / "weights.json").write_text("[" * 2**20)
    with pytest.raises(ValueError, match="too long for a target"):
        find_target(file)


def test_a_cards_limit_is_what_cuda_sees_less_its_context():
    seen = {"a100-40gb": 39.56, "a100-80gb": 79.25, "h100": 79.19, "h200": 139.81, "b200": 178.35}
    assert {name: round(linear_on(name).limit / GIB + 0.75, 2) for name in seen} == seen


@pytest.mark.parametrize(
    ("target", "each"), [("a100", 8.125), ("h100", 32), ({"like": "a100", "capability": 12.0}, 32)]
)
def test_the_peak_counts_a_cublas_workspace_for_each_of_two_threads(target, each, monkeypatch):
    monkeypatch.setenv("TORCH_CUBLAS_WORKSPACE_CACHE", "1")  # as always before torch 2.15
    report, bare = linear_on(target), linear_on({"like": "a100", "workspace": 0})
    assert report.peak - bare.peak == report.at_peak["workspaces"] == 2 * each * MIB
    assert sum(report.at_peak.values()) == report.peak <= report.reserved
    assert (report.activations, report.parameters) == (bare.activations, 4 * MIB)


def test_a_convolution_on_cuda_has_a_workspace_unless_its_channels_are_last():
    def temporaries(layout):
        model = nn.Conv2d(64, 64, 3, padding=1, bias=False, device="meta").to(memory_format=layout)
        x = torch.empty(8, 64, 32, 32, device="meta", memory_format=layout)
        report = ckpt.estimate(model, lambda model: model(x).square().sum(), target="h100")
        assert any("cuDNN" in assumption for assumption in report.assumptions)
        return report.timeline["temporaries"]

    first, last = temporaries(torch.contiguous_format), temporaries(torch.channels_last)
    assert max(a - b for a, b in zip(first, last, strict=True)) == 4 * (2 * 8 * 64 * 32 * 32 + 64 * 64 * 9)


MASK = {"attn_mask": torch.ones(256, 256, dtype=torch.bool)}


@pytest.mark.parametrize(
    ("target", "head", "options", "kernels"),
    [
        ("t4", 64, {}, {"2.13.0": None, "2.14.0a0+git": "efficient"}),
        ("a100", 64, MASK, {"2.13.0": None, "2.16.0": "efficient"}),
        ("h100", 64, {"dropout_p": 0.1}, {"2.11.0": "cudnn", "2.12.1": "flash"}),
        ("h100", 64, {"dropout_p": 0.125}, {"2.13.0": "cudnn"}),
        ("h100", 256, {}, {"2.13.0": "flash", "2.14.1": "cudnn"}),
    ],
)
def test_attention_on_grouped_keys_follows_the_installed_torch(monkeypatch, target, head, options, kernels):
    def attend(*qkv):
        return F.scaled_dot_product_attention(*qkv, enable_gqa=True, **options)

    for version, kernel in kernels.items():
        monkeypatch.setattr(torch, "__version__", type(torch.__version__)(version))
        kept = kept_by(attend, target, (1, 8, 256, head), *[(1, 2, 256, head)] * 2)
        assert {name.split("_")[4] for name, _ in kept if "_attention" in name} == {kernel} - {None}
        if kernel:  # the output, its statistics and the mask, and no copy of the keys
            assert sum(nbytes for _, nbytes in kept) == 8 * 256 * (2 * head + 4) + 2 * 256 * 256 * (options is MASK)


@pytest.mark.parametrize(
    ("function", "given", "expected"),
    [
        (lambda x: torch.mv(x, x[0]), torch.float32, torch.bfloat16),
        (lambda x: torch.einsum("ij,ij->ij", x, x), torch.float32, torch.bfloat16),
        (lambda x: torch.einsum("ij,ij->ij", [x, x]), torch.float32, torch.bfloat16),
        (lambda x: torch.linalg.multi_dot([x, x]), torch.float32, torch.bfloat16),
        (lambda x: F.pad(x, (1, 1), "reflect"), torch.bfloat16, torch.bfloat16),
        (lambda x: F.avg_pool3d(x.view(1, 4, 4, 4), 2), torch.bfloat16, torch.bfloat16),
        (torch.exp, torch.bfloat16, torch.float32),
    ],
)
def test_autocast_on_a_card_follows_cudas_lists(function, given, expected):
    seen = set()

    def step(model):
        with torch.autocast("cuda", torch.bfloat16):
            seen.add((result := function(model.weight)).dtype)
        return result.sum()

    ckpt.estimate(nn.Linear(8, 8, dtype=given), step, target="h100")
    assert seen == {expected}
