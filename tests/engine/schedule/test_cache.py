"""Schedules are cached by the structure of a tape, and the cache and the work of a steady call stay small."""

import contextvars
import gc
import random
import sys
import tracemalloc

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ckpt
from benchmarks.real_jobs import RealJob
from ckpt.attach.forward import layers_in
from ckpt.engine.schedule import requests, schedule
from tests import toys, zoo
from tests.toys import Layer, Net, batch, loss_of

every_policy = pytest.mark.parametrize("policy", ["selective", "full", "uniform:2"])


def counts(model):
    status = ckpt.status(model)
    return status.schedule_hits, status.schedule_misses


def counted_in(model, step):
    before = counts(model)
    step()
    return tuple(now - then for now, then in zip(counts(model), before, strict=True))


class Varies(Layer):
    factor, longer = 1.0, False

    def act(self, h):
        h = F.gelu(h * self.factor)
        return h.sin() if self.longer else h


@every_policy
def test_new_shapes_and_numbers_are_hits_and_work_out_nothing(policy, device, monkeypatch):
    model = ckpt.apply(Net(Varies).to(device), policy)
    for _ in range(2):
        toys.one_step(model)
    monkeypatch.setattr(schedule.Schedule, "__init__", lambda *args: pytest.fail("made a schedule"))
    monkeypatch.setattr(requests.RequestPlanner, "__init__", lambda *args: pytest.fail("planned a backward"))
    for tokens in (3, 17, 40):
        for layer in model.layers:
            layer.factor = tokens / 7
        assert counted_in(model, lambda: loss_of(model(batch(tokens, device))).backward()) == (3, 0)  # noqa: B023


@pytest.mark.parametrize("policy", ["selective", "full"])
def test_a_fine_tune_in_bf16_on_padded_batches_of_new_lengths_has_only_hits_once_it_is_steady(policy, device):
    sizes = {"num_hidden_layers": 2, "hidden_size": 64, "intermediate_size": 128, "vocab_size": 128, "head_dim": 16}
    heads = {"num_attention_heads": 4, "num_key_value_heads": 2}
    job = RealJob("Llama 3 8B", sizes | heads, lora=4, lora_dropout=0.05, padded=True)
    model = ckpt.apply(job.build(device), policy)
    steps = [job.step(2, tokens, device) for tokens in (19, 21, 37, 12, 50)]
    seen = [counted_in(model, lambda: step(model).backward()) for step in steps]  # noqa: B023
    assert seen[2:] == [(2, 0)] * 3 and toys.paths(model) == {"steady"}


def test_a_miss_costs_that_call_only_and_the_layers_share_what_it_found():
    model = ckpt.apply(Net(Varies), "full")
    for _ in range(2):
        toys.one_step(model)
    seen = []
    for longer in ([1], [], [1], [0, 1, 2]):
        for index, layer in enumerate(model.layers):
            layer.longer = index in longer
        seen.append(counted_in(model, lambda: toys.one_step(model)))
    assert seen == [(2, 1), (3, 0), (3, 0), (3, 0)]
    hits, misses = counts(model)
    assert hits + misses == 6 * 3
    assert f"schedule cache: hits {hits}, misses {misses}" in str(ckpt.status(model))
    assert ckpt.status(model).to_dict()["schedule_misses"] == misses


class Routed(nn.Module):
    """Each call takes one of 2 ** 9 ways through its experts, so no cache can hold them all."""

    def __init__(self):
        super().__init__()
        self.experts, self.random = nn.ModuleList(nn.Linear(4, 4) for _ in range(3)), random.Random(0)

    def forward(self, x):
        for expert in 3 * list(self.experts):
            x = x + expert(x) if self.random.random() < 0.5 else x.tanh()
        return x


@pytest.mark.parametrize("policy", ["full", toys.long("selective")])
def test_2000_steps_of_changing_lengths_and_routing_leave_the_cache_and_the_hosts_memory_flat(policy):
    layer, lengths, used = ckpt.wrap(Routed(), policy), random.Random(1), {}
    tracemalloc.start()
    try:
        for step in range(1, 2001):
            layer(torch.randn(lengths.randint(1, 50), 4, requires_grad=True)).sum().backward()
            if step in (400, 2000):
                gc.collect()
                used[step] = tracemalloc.get_traced_memory()[0], len(layers_in(layer)[0].stack.schedules)
    finally:
        tracemalloc.stop()
    assert counts(layer)[1] > 1000  # a cache with no bound would have grown with them
    assert used[2000][1] == used[400][1]
    assert used[2000][0] <= 1.1 * used[400][0]


def test_backwards_that_ask_in_ever_new_orders_are_exact_and_leave_the_schedule_bounded():
    class Branches(nn.Linear):
        def forward(self, x):
            h = super().forward(x).tanh()
            return [(h * number).sin() for number in range(1, 10)]

    def gradients(layer):
        chooser, x = random.Random(0), torch.ones(2, 4)
        losses = (sum(map(torch.sum, chooser.sample(layer(x), 4))) for _ in range(200))
        return [torch.autograd.grad(loss, layer.weight)[0] for loss in losses]

    layer = Branches(4, 4)
    expected = gradients(layer)
    torch.testing.assert_close(gradients(ckpt.wrap(layer, "full")), expected, rtol=0, atol=0)
    (known,) = layers_in(layer)[0].stack.schedules._schedules.values()
    assert 1 < len(known.requests.starts) < 60  # of the 126 ways to choose four branches, about 100 came up


def test_a_group_may_have_more_layers_than_pythons_stack_has_room_for():
    depth, x = sys.getrecursionlimit(), torch.ones(2, 2)
    model = nn.Sequential(*(nn.Sequential(nn.Linear(2, 2), nn.Softsign()) for _ in range(2 * depth)))
    (expected,) = torch.autograd.grad(model(x).sum(), model[-2][0].weight)
    ckpt.wrap(model, f"uniform:{depth}")
    assert torch.equal(torch.autograd.grad(model(x).sum(), model[-2][0].weight)[0], expected)
    assert sum(layer.kept for layer in ckpt.status(model).layers) == 2 * x.nbytes


def bytecodes_of_ckpt(action):
    count = 0

    def trace(frame, event, argument):
        nonlocal count
        if not frame.f_globals.get("__name__", "").startswith("ckpt."):
            return None
        frame.f_trace_opcodes = True
        count += event == "opcode"
        return trace

    before = sys.gettrace()
    sys.settrace(trace)
    try:
        action()
    finally:
        sys.settrace(before)
    return count


@pytest.mark.skipif(sys.version_info[:2] != (3, 11), reason="each version of Python has bytecodes of its own")
@pytest.mark.parametrize(("policy", "most"), [("selective", 44_000), ("full", 41_000)])
def test_a_steady_llama_layer_takes_no_more_bytecodes_than_it_did(policy, most, no_collector):
    """Host time follows this count, and unlike time it is the same on every machine. Lower a limit when it falls.

    The collector is off, or the finalizers of earlier tests' models would be counted.
    """
    model, step = zoo.build("llama")
    ckpt.apply(model, policy)
    for _ in range(2):
        step(model).backward()
    context = contextvars.Context()
    for number in range(500):  # as torch's compiler leaves them
        context.run(contextvars.ContextVar(str(number)).set, () if number % 2 else object())
    count = context.run(bytecodes_of_ckpt, lambda: step(model).backward()) / len(model.layers)
    assert toys.paths(model) == {"steady"}
    assert most / 2 < count <= most
