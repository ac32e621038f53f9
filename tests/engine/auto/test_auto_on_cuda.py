"""`auto` with CUDA's allocator: where its budget comes from, and what it learns from peaks and from failures."""

import functools
import gc

import pytest
import torch

import ckpt
from benchmarks.allocator import start_afresh
from benchmarks.real_jobs import RealJob
from tests import toys
from tests.toys import Net, batch, loss_of

pytestmark = [pytest.mark.gpu, pytest.mark.real_size]
MIB = 2**20
TOKENS = 8192  # a layer's input is then 4 MiB, and with no recompute a layer keeps about 70


@pytest.fixture(autouse=True)
def workspaces_and_nothing_else():
    start_afresh()  # every stream that an earlier test used has workspaces of its own
    toys.one_step(Net().cuda())
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    yield
    torch.cuda.set_per_process_memory_fraction(1.0)


def limit_to(nbytes):
    """Above what is there already. Returns the allocator's limit."""
    limit = torch.cuda.memory_reserved() + nbytes
    torch.cuda.set_per_process_memory_fraction(limit / torch.cuda.mem_get_info()[1])
    return limit


def step(model, tokens=TOKENS, before_backward=lambda: None):
    loss = loss_of(model(batch(tokens, "cuda")))
    before_backward()
    loss.backward()


def kept_after(model, steps=2):
    for _ in range(steps):
        step(model)
    return sum(layer.kept for layer in ckpt.status(model).layers)


def reach(peak):
    """As a kernel with scratch of its own does."""
    torch.empty(peak - torch.cuda.memory_allocated(), dtype=torch.uint8, device="cuda")


def under(policy):
    return ckpt.apply(Net(depth=6).cuda(), policy)


@pytest.mark.whole_card
def test_the_budget_is_nine_tenths_of_what_the_allocator_could_get_or_a_share_of_the_card():
    free, total = torch.cuda.mem_get_info()
    for policy, budget in (("auto", 0.9 * (free + torch.cuda.memory_reserved())), ("auto:80%", 0.8 * total)):
        step(model := under(policy), 8)
        assert ckpt.status(model).budget == pytest.approx(budget, abs=4 * MIB)
    limit = limit_to(300 * MIB)
    step(model := under("auto"), 8)
    assert ckpt.status(model).budget == pytest.approx(0.9 * limit, abs=2)


def test_a_peak_above_the_foreseen_one_makes_later_steps_keep_less():
    model = under(f"auto:{(budget := torch.cuda.memory_allocated() + 300 * MIB)}")
    before = kept_after(model)
    step(model, before_backward=functools.partial(reach, budget + 40 * MIB))
    assert (ckpt.status(model).peak, ckpt.status(model).peak_is_measured) == (torch.cuda.max_memory_allocated(), True)
    assert kept_after(model, 1) < before - 30 * MIB


def test_a_fixed_surprise_on_a_small_batch_costs_a_large_one_only_its_bytes():
    model = under(f"auto:{(there := torch.cuda.memory_allocated()) + 1000 * MIB}")
    step(model, 2, functools.partial(reach, there + 32 * MIB))  # as cuBLAS's workspace comes with the first backward
    step(model), step(model)
    assert toys.paths(model) == {"none"}


def test_a_peak_above_the_budget_at_the_leanest_warns():
    model = under(f"auto:{(budget := torch.cuda.memory_allocated() + 300 * MIB)}")
    with pytest.warns(ckpt.RecomputeWarning, match="needs at least"):
        step(model, before_backward=functools.partial(reach, 2 * budget))


def test_running_out_of_memory_inside_the_budget_makes_later_steps_keep_less():
    def fail(tokens):
        too_much = model.layers[4].register_forward_pre_hook(lambda *_: reach(2**40))
        with too_much, pytest.raises(torch.OutOfMemoryError):
            step(model, tokens)

    limit, model = limit_to(400 * MIB), under("auto")
    before = kept_after(model)
    fail(TOKENS)
    assert kept_after(model, 1) < before - 10 * MIB
    assert ckpt.status(model).budget == pytest.approx(0.9 * 0.9 * limit, abs=2)
    for _ in range(12):
        fail(2)
    assert ckpt.status(model).budget == pytest.approx(0.6 * 0.9 * limit, abs=2)


def test_it_holds_its_budget_waits_for_nothing_and_resets_nothing(monkeypatch):
    def peak_of(model, tokens):
        torch.cuda.reset_peak_memory_stats()
        step(model, tokens)
        return torch.cuda.max_memory_allocated()

    model = ckpt.apply(Net(depth=12).cuda(), "full")
    peak_of(model, 4096)
    resident = torch.cuda.memory_allocated()
    budget = resident + int(1.25 * (peak_of(model, 4096) - resident))
    ckpt.apply(model, f"auto:{budget}")
    assert max(peak_of(model, tokens) for tokens in (512, 512, 1024, 4096, 2048, 1024)) <= budget
    assert ckpt.status(model).recomputed < 0.8 * ckpt.status(model).full_recomputes
    monkeypatch.setattr(torch.cuda, "reset_peak_memory_stats", None)
    torch.cuda.set_sync_debug_mode("error")
    try:
        step(model, 2048)
    finally:
        torch.cuda.set_sync_debug_mode("default")


def test_plain_auto_fits_a_lora_fine_tune_on_padded_batches_that_would_not_fit_whole():
    job, device = RealJob("Llama 3.2 1B", lora=16, lora_dropout=0.05, padded=True), torch.device("cuda")
    limit_to(14 * 2**30)
    model = job.build(device)
    optimizer = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
    with pytest.raises(torch.OutOfMemoryError):
        job.step(2, 1500, device)(model).backward()
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    ckpt.apply(model, "auto")
    paths = []
    for tokens in (200, 300, 1500, 250, 900, 1400):
        job.step(2, tokens, device)(model).backward()
        optimizer.step()
        optimizer.zero_grad()
        paths.append(toys.paths(model))
    assert torch.cuda.max_memory_allocated() <= ckpt.status(model).budget
    assert (paths[3], "steady" in paths[5]) == ({"none"}, True)
