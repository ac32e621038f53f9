"""`+offload`: what moves, how much host memory that takes, and for how long."""

import copy
import gc
import pickle
import weakref

import pytest
import torch
from torch import nn

import ckpt
from ckpt.attach.forward import hosts_in
from ckpt.engine.offload import arena, link
from tests import budgets, toys
from tests.toys import Layer, Net, batch, loss_of

INPUT = 4 * toys.BATCH * toys.TOKENS * toys.WIDTH  # a layer's, in bytes


def report_of(policy, layer=Layer, device="cpu", **options):
    toys.seed()
    model, x = ckpt.apply(Net(layer, depth=6).to(device), policy, **options), batch(device=device)
    return ckpt.measure(model, lambda model: loss_of(model(x)))


def host_of(model):
    (host,) = hosts_in(model)
    return host


@pytest.mark.parametrize(("policy", "moved"), [("full", 5), ("uniform:2", 2), ("uniform:4", 1), ("block:3", 3)])
def test_the_inputs_of_all_but_the_last_group_leave_the_device(policy, moved, device):
    kept, offloaded = report_of(policy, device=device), report_of(f"{policy}+offload", device=device)
    assert (kept.host, offloaded.host) == (0, moved * INPUT)
    assert kept.activations - offloaded.activations == moved * INPUT
    assert offloaded.to_dict()["host"] == moved * INPUT
    assert "host" in str(offloaded) and "host" not in str(kept)


def test_selective_keeps_only_the_last_layers_tensors(device):
    kept, offloaded = report_of("selective", device=device), report_of("selective+offload", device=device)
    assert offloaded.activations < 1.3 / 6 * kept.activations
    assert offloaded.host == pytest.approx(kept.activations - offloaded.activations, rel=0.02)


def test_an_output_that_its_own_layer_saved_moves_once():
    class EndsInTanh(Layer):
        def forward(self, x):
            return super().forward(x).tanh()

    kept, offloaded = report_of("full", EndsInTanh), report_of("full+offload", EndsInTanh)
    assert offloaded.host == kept.activations - offloaded.activations == 5 * INPUT


def test_a_mask_that_all_layers_share_stays():
    model, x, mask = ckpt.apply(Net(depth=4), "full+offload"), batch(), torch.randn(toys.BATCH, 4, 24, 24)
    assert ckpt.measure(model, lambda model: loss_of(model(x, mask=mask))).host == 3 * INPUT


def test_both_streams_of_a_layer_with_two_move():
    class Pair(nn.Module):
        def __init__(self):
            super().__init__()
            self.text, self.image = Layer(), Layer()

        def forward(self, x, y):
            return self.text(x + y), self.image(y)

    def step(model):
        x, y = batch().requires_grad_(), batch().requires_grad_()
        for layer in model:
            x, y = layer(x, y)
        return loss_of(x + y)

    model = ckpt.wrap(nn.ModuleList(Pair() for _ in range(4)), "full+offload")
    assert ckpt.measure(model, step).host == (1 + 2 + 2) * INPUT


def test_layers_that_are_wrapped_one_by_one_all_move():
    model, x = Net(depth=4), batch()
    for layer in model.layers:
        ckpt.wrap(layer, "full+offload")
    assert ckpt.measure(model, lambda model: loss_of(model(x))).host == 4 * INPUT


def test_strides_and_offsets_come_back(device):
    class Strided(Net):
        def forward(self, x):
            x = self.embed(x)
            for layer in self.layers:
                x = layer(torch.cat([x, x], -1).transpose(0, 1).contiguous().transpose(0, 1)[..., 8 : 8 + toys.WIDTH])
            return x

    toys.assert_same_training(lambda: Strided().to(device), toys.one_step, "full+offload")


@pytest.mark.parametrize("policy", ["full+offload", "selective+offload"])
@pytest.mark.parametrize("precision", ["bf16", toys.long("autocast")])
def test_a_lora_fine_tune_on_padded_batches_is_identical(policy, precision):
    run = budgets.Run(precision=precision, lora=True, tokens=48)

    def program(model):
        run.step(run.batch(tokens=int(torch.randint(20, 48, ())), padding=5))(model).backward()

    toys.assert_same_training(run.build, program, policy)


def test_host_memory_is_reused_whatever_the_lengths():
    model = ckpt.apply(Net(depth=5), "selective+offload")
    loss_of(model(batch(64))).backward()
    host = host_of(model)
    capacity, needed = host.capacity, host.peak
    for tokens in (63, 17, 40, 64, 33, 50):
        loss_of(model(batch(tokens))).backward()
    assert needed <= host.capacity == capacity < 1.25 * needed


@pytest.mark.usefixtures("no_collector")
@pytest.mark.parametrize("ending", ["backward", "dropped", "part of a backward", "error"])
def test_nothing_outlives_its_graph(ending):
    model = ckpt.apply(Net(depth=5), "selective+offload")
    if ending == "error":
        model.layers[3].down.register_forward_hook(lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            model(batch())
    else:
        loss = loss_of(model(batch()))
        assert host_of(model).in_use > 30 * INPUT
        if ending == "backward":
            loss.backward()
            assert host_of(model).in_use == 0
        elif ending == "part of a backward":
            torch.autograd.grad(loss, model.layers[3].up.weight)
        del loss
    assert host_of(model).in_use == 0 < host_of(model).peak


def test_remove_gives_the_host_memory_back():
    model = ckpt.apply(Net(), "full+offload")
    toys.one_step(model)
    slab = weakref.ref(next(iter(host_of(model)._arenas.values())).slabs[0][0])
    ckpt.remove(model)
    gc.collect()
    assert slab() is None


def test_a_full_host_leaves_the_rest_on_the_device_and_warns_once():
    with pytest.warns(ckpt.RecomputeWarning, match="host budget of 30.00 KiB is used up") as warned:
        toys.assert_same_training(lambda: Net(depth=6), toys.one_step, "full+offload", host_budget="30KiB")
    assert len(warned) == 1
    with pytest.warns(ckpt.RecomputeWarning):
        report = report_of("full+offload", host_budget="30KiB")
    assert report.host == 2 * INPUT
    assert [finding.code for finding in report.findings] == ["host-full"]
    assert report_of("full+offload", host_budget=5 * INPUT).host == 5 * INPUT  # the remedy


def test_memory_that_cannot_be_pinned_counts_as_a_full_host(monkeypatch):
    def refuse(self, nbytes):
        raise RuntimeError("CUDA error: out of memory")

    monkeypatch.setattr(link.Link, "new_slab", refuse)
    with pytest.warns(ckpt.RecomputeWarning, match="the system gave no more"):
        toys.assert_same_training(Net, toys.one_step, "full+offload")


def test_the_ranks_on_a_machine_share_the_default_budget(monkeypatch):
    alone = arena.default_budget()
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "8")
    assert arena.default_budget() == alone // 8


def test_a_policy_that_keeps_nothing_movable_warns():
    model = ckpt.apply(Net(), "full+offload")
    with pytest.warns(ckpt.RecomputeWarning, match="moves nothing to the host"):
        loss_of(model(torch.randn(1, 4, toys.WIDTH))).backward()


def test_an_input_that_is_changed_after_its_layer_is_an_error_though_the_host_has_it():
    model, inputs = ckpt.apply(Net(), "full+offload"), []
    model.layers[0].register_forward_pre_hook(lambda _, args: inputs.append(args[0]))
    loss = loss_of(model(batch()))
    with torch.no_grad():
        inputs[0].add_(1)
    with pytest.raises(ckpt.RecomputeError, match="modified in place"):
        loss.backward()


def test_status_shows_what_moved():
    model = ckpt.apply(Net(), "full+offload")
    for _ in range(2):
        toys.one_step(model)
    toys.assert_steady(model, lambda: toys.one_step(model))
    assert [(layer.kept, layer.offloaded) for layer in ckpt.status(model).layers] == [
        (0, INPUT),
        (0, INPUT),
        (INPUT, 0),
    ]
    assert "offloaded" in str(ckpt.status(model))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_a_copy_has_the_policy_and_host_memory_of_its_own(duplicate):
    model = ckpt.apply(Net(), "full+tile+offload", host_budget="1MiB")
    toys.one_step(model)
    other = duplicate(model)
    assert (host_of(other).capacity, host_of(other).budget) == (0, 2**20)
    toys.one_step(other)
    assert host_of(other).peak == 2 * INPUT


@pytest.mark.parametrize(
    ("policy", "budget", "message"), [("full", "1GiB", r"Use full\+offload"), ("full+offload", "lots", "host_budget=")]
)
def test_a_bad_host_budget_changes_nothing(policy, budget, message):
    model = Net()
    with pytest.raises(ckpt.PolicyError, match=message):
        ckpt.apply(model, policy, host_budget=budget)
    assert not ckpt.status(model).layers
