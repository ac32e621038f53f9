"""`estimate` against the allocator, and what it does with a model, a target and values that it cannot know."""

import json

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.utils.checkpoint import checkpoint

import ckpt
from ckpt.memory.meter import Meter
from ckpt.simulation.allocation_log import AllocationLog
from ckpt.simulation.reserved import Ticks, reserved_for
from tests import situations, toys, zoo
from tests.toys import Net, batch, loss_of

MIB = 2**20


def assert_predicted(model, step, policy, **options):
    """On the CPU never below the allocator, and within 1% of what lies above the states."""
    predicted = ckpt.estimate(model, step, policy=policy, **options)
    measured = ckpt.measure(ckpt.apply(model, policy), step, **options)
    ckpt.remove(model)
    if measured.device == "cpu":
        states = measured.parameters + measured.optimizer + measured.gradients * options.get("accumulate", False)
        assert 0 <= predicted.peak - measured.peak <= 0.01 * (measured.peak - states), policy
        assert predicted.activations == pytest.approx(measured.activations, rel=0.01, abs=2048), policy
        for name in ("parameters", "gradients", "optimizer"):
            assert getattr(predicted, name) == getattr(measured, name)
    else:
        assert predicted.peak == pytest.approx(measured.peak, rel=0.03), policy
    assert predicted.layers == measured.layers


@pytest.mark.parametrize("name", toys.sampled(zoo.MAIN + zoo.OTHERS, 2))
def test_the_predicted_peak_is_the_allocators(name, device):
    model, step = zoo.build(name, device)
    assert_predicted(model, step, "selective")


@pytest.mark.parametrize("name", [name if name in ("llama", "gpt2", "torch") else toys.long(name) for name in zoo.MAIN])
def test_also_under_the_other_policies(name, device):
    model, step = zoo.build(name, device)
    for policy in ("none", "full", "uniform:3", "block:2"):
        assert_predicted(model, step, policy)


@pytest.mark.parametrize("name", ["llama", "gpt2", "torch"])
def test_also_in_16_bits_with_fused_attention_an_optimizer_and_accumulation(name, device):
    model, step = zoo.build(name, device, torch.bfloat16)
    assert_predicted(model.eval(), step, "full", optimizer="adamw", accumulate=True)
    assert_predicted(
        model, step, "selective:layernorm", optimizer=lambda weights: torch.optim.SGD(weights, momentum=0.9)
    )

    def under_autocast(model):
        with torch.autocast(device.type, torch.bfloat16):
            return step(model)

    if name != "torch":  # its input is in 16 bits
        assert_predicted(model.float().train(), under_autocast, "selective")


def test_it_allocates_no_activation_and_runs_no_profiler():
    model = nn.Sequential(*(nn.Sequential(nn.Linear(1024, 1024), nn.GELU(), nn.Linear(1024, 1024)) for _ in range(3)))
    x = torch.zeros(4096, 1024)
    meter = Meter(torch.device("cpu"))
    with meter as mark:  # `measure` refuses to run inside this
        report = ckpt.estimate(model, lambda model: model(x).sum(), policy="full", optimizer="adamw")
        mark("end")
    assert report.activations == pytest.approx(2 * x.nbytes, rel=0.001)
    assert meter.readings["end"].peak < x.nbytes / 100


def test_a_real_a_meta_and_a_fake_model_give_one_answer():
    def report():
        model = hf.LlamaForCausalLM(zoo.CONFIGS["llama"]())
        ids = torch.ones(2, 64, dtype=torch.int64)
        return ckpt.estimate(model, lambda model: model(ids, labels=ids).loss, policy="selective", target="a100")

    real = report()
    for context in (torch.device("meta"), FakeTensorMode()):
        with context:
            other = report()
        assert (other.peak, other.activations, other.kept) == (real.peak, real.activations, real.kept)


@pytest.mark.parametrize(
    "kind", toys.sampled(["BatchNorm", "TokenCounter", "OwnPythonAndNumpyGenerators", "OwnGenerator"], 2)
)
def test_it_leaves_no_trace_even_between_a_forward_and_its_backward(kind):
    def program(model, interrupt):
        x = batch().requires_grad_()
        loss = loss_of(model(x))
        if interrupt:
            ckpt.estimate(model, lambda model: loss_of(model(x)), optimizer="adamw", target="h100")
            ckpt.plan(model, lambda model: loss_of(model(x)), ckpt.estimate(model, lambda m: loss_of(m(x))).peak + 9999)
        loss.backward()
        return x.grad

    make = situations.SITUATIONS[kind][0]
    plain = toys.trace(make, lambda model: program(model, False), None, steps=2)
    toys.assert_identical(plain, toys.trace(make, lambda model: program(model, True), "full", steps=2))


def test_the_models_own_policy_is_the_default_and_stays():
    model, x = ckpt.apply(Net(), "block:2"), batch()
    own, other = (ckpt.estimate(model, lambda model: loss_of(model(x)), policy=policy) for policy in (None, "full"))
    measured = ckpt.measure(model, lambda model: loss_of(model(x)))
    assert (own.policy, other.policy, measured.policy) == ("block:2", "full", "block:2")
    assert other.activations < own.activations == pytest.approx(measured.activations, rel=0.01)


def test_torchs_own_checkpoint_in_a_model_is_traced_too():
    model, x = Net(), batch()

    def step(model):
        hidden = model.embed(x)
        for layer in model.layers:
            hidden = checkpoint(layer, hidden, use_reentrant=False, preserve_rng_state=False)
        return loss_of(hidden)

    assert ckpt.estimate(model, step).peak == pytest.approx(ckpt.measure(model, step).peak, rel=0.01)
    assert ckpt.estimate(model, step, target="h100").activations == pytest.approx(3 * x.nbytes, rel=0.05)


def kept_by(function, target, *shapes, dtype=torch.float16, **options):
    """The operators whose results a layer that is this function keeps, with their bytes."""

    class Layer(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = nn.ParameterList(torch.empty(shape, dtype=dtype, device="meta") for shape in shapes)

        def forward(self):
            return function(*(weight.clone() for weight in self.weights)).sum()

    layer = Layer()
    report = ckpt.estimate(layer, lambda layer: layer(), target=target, layers=[layer], **options)
    return [(item.operator, item.bytes) for item in report.kept if item.bytes > 512 and item.operator != "clone"]


@pytest.mark.parametrize(
    ("target", "dtype", "head", "key_heads", "options", "kernel"),
    [
        ("h100", torch.bfloat16, 128, 2, {"is_causal": True}, "cudnn"),
        ("b200", torch.bfloat16, 160, 8, {}, "flash"),
        ("a100-80gb", torch.bfloat16, 64, 2, {"dropout_p": 0.1}, "flash"),
        ("a100-80gb", torch.bfloat16, 64, 8, {"attn_mask": torch.ones(256, 256, dtype=torch.bool)}, "efficient"),
        ("h100", torch.float32, 64, 8, {}, "efficient"),
        ("h100", torch.float64, 64, 8, {}, None),
        ("rtx4090", torch.float16, 256, 8, {"dropout_p": 0.1}, "efficient"),
        ("t4", torch.float16, 64, 8, {}, "efficient"),
        ("t4", torch.bfloat16, 64, 8, {}, None),
        ("cpu", torch.float32, 64, 2, {}, "flash"),
        ("cpu", torch.float32, 64, 8, {"dropout_p": 0.1}, None),
    ],
)
def test_the_target_decides_the_attention_kernel(target, dtype, head, key_heads, options, kernel):
    def kernels(**override):
        shapes = (1, 8, 256, head), *[(1, key_heads, 256, head)] * 2
        attend = lambda *qkv: F.scaled_dot_product_attention(*qkv, enable_gqa=True, **options)  # noqa: E731
        names = [name for name, _ in kept_by(attend, target, *shapes, dtype=dtype, **override)]
        return {name.split("_")[4] for name in names if "_attention" in name}, "_safe_softmax" in names

    assert kernels() == ({kernel} - {None}, kernel is None)
    assert kernels(attention="unfused") == (set(), True)
    assert kernels(attention="fused")[0]


def test_the_target_decides_dropout_masks_norms_and_rounding():
    size = 64 * 1024
    assert [nbytes for _, nbytes in kept_by(F.dropout, "cpu", (size,))] == [2 * size]
    assert [nbytes for _, nbytes in kept_by(F.dropout, "t4", (size,))] == [size]
    norm = lambda x, weight: F.rms_norm(x, (64,), weight)  # noqa: E731
    assert kept_by(norm, "h100", (1024, 64), (64,)) == [("_fused_rms_norm", 4 * 1024)]
    assert sum(nbytes for _, nbytes in kept_by(norm, "cpu", (1024, 64), (64,))) > 4 * size
    tiny = nn.Linear(3, 3)
    sizes = [ckpt.estimate(tiny, lambda m: m(torch.ones(3)).sum(), target=name).parameters for name in ("cpu", "h100")]
    assert sizes == [4 * 12, 2 * 512]


def test_cudas_autocast_needs_no_gpu_and_widens_a_softmax():
    def softmax(x, weight):
        with torch.autocast("cuda", torch.bfloat16):
            return (x.cuda() @ weight.to("cuda:0") + torch.zeros((), device="cuda")).softmax(-1)

    init = torch.autocast.__init__
    kept = kept_by(softmax, "h100", (256, 64), (64, 128), dtype=torch.float32)
    assert sorted(kept) == [("_softmax", 4 * 256 * 128), ("_to_copy", 2 * 64 * 128), ("_to_copy", 2 * 256 * 64)]
    assert torch.autocast.__init__ is init


def test_a_target_can_be_described(tmp_path):
    (file := tmp_path / "card.json").write_text('\ufeff{"name": "mine", "memory": "1 GiB", "capability": "8.6"}')
    model, x = Net(), batch()
    for target in (file, str(file), {"like": "RTX 4090", "name": "mine", "memory": 2**30}):
        report = ckpt.estimate(model, lambda model: loss_of(model(x)), target=target)
        assert (report.device, report.limit) == ("mine", 2**30 - 768 * MIB)
        assert report.peak <= report.reserved == report.process - 768 * MIB
    for target, message in (
        ("h10", "Did you mean 'h100'"),
        ({"memory": "8g"}, "capability"),
        ({"memroy": 1}, "memory"),
    ):
        with pytest.raises(ValueError, match=message):
            ckpt.estimate(model, lambda model: loss_of(model(x)), target=target)


def test_reserved_memory_counts_the_holes_that_no_block_fits():
    log = AllocationLog(512)
    first, _ = (log.allocate(12 * MIB, "") for _ in range(2))
    log.free(first)
    log.advance()
    for nbytes in (16 * MIB, 6 * MIB, 6 * MIB, 1024):  # a new segment, the hole in two halves, and the small pool
        log.allocate(nbytes, "")
    assert reserved_for(log.blocks, Ticks(0, 0, 0, 0), Ticks(0, 0, 9, 9)) == (12 + 12 + 16 + 2) * MIB


@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
def test_routing_is_taken_to_be_even_and_says_so(experts):
    model, step = zoo.build("mixtral")
    model.set_experts_implementation(experts)
    for policy in ("none", "full"):
        report = ckpt.estimate(model, step, policy=policy)
        assert report.peak == pytest.approx(ckpt.measure(ckpt.apply(model, policy), step).peak, rel=0.03)
        assert any("evenly over the experts" in text for text in report.assumptions) == (experts == "eager")


def test_branches_on_inputs_are_followed_and_those_on_weights_get_an_assumption():
    model, ids = zoo.build("llama", attention_dropout=0.0)[0], torch.ones(1, 64, dtype=torch.int64)

    def step(mask, model):
        hidden = model(ids, attention_mask=mask).last_hidden_state
        return loss_of(hidden)

    for mask in (ids, ids.triu(3)):
        assert_predicted(model, lambda model, mask=mask: step(mask, model), "none")
        assert ckpt.estimate(model, lambda model, mask=mask: step(mask, model)).assumptions == ()

    def checking(model):
        hidden = model(ids).last_hidden_state
        assert hidden.isfinite().all()
        assert not hidden.isnan().any()
        assert f"{hidden.mean():.1f}" == str(round(hidden.mean().item(), 1))
        return hidden[hidden > 0].sum()

    assert "taken to be finite" in ckpt.estimate(model, checking).assumptions[0]


def test_a_tensor_that_escapes_the_simulation_says_what_it_is():
    outputs = []
    ckpt.estimate(Net(), lambda model: outputs.append(model(batch())) or loss_of(outputs[-1]))
    with pytest.raises(RuntimeError, match="no data"):
        outputs[0].sum()


def test_a_report_lists_what_a_layer_keeps_and_follows_the_step():
    model, x = Net(), batch()
    report = ckpt.estimate(model, lambda model: loss_of(model(x)), policy="selective", optimizer="adamw")
    kept = {(item.module, item.operator): item for item in report.kept}
    assert kept["layers.0", "input"].bytes == x.nbytes
    assert (kept["layers.0.up", "addmm"].bytes, kept["layers.0.up", "addmm"].why) == (
        4 * x.nbytes,
        "a matmul is dear to redo",
    )
    assert 3 * sum(item.bytes for item in report.kept) == pytest.approx(report.activations, rel=0.01)
    series = {name: values for name, values in report.timeline.items() if name != "time"}
    assert max(map(sum, zip(*series.values(), strict=True))) == sum(report.at_peak.values()) == report.peak
    assert {"parameters", "gradients", "optimizer", "activations", "recompute", "optimizer temporaries"} <= set(series)
    stored = json.loads(report.to_json())
    assert (stored["version"], stored["predicted"], stored["peak"]) == (1, True, report.peak)
    assert "predicted for cpu" in str(report)


def test_extra_time_follows_the_roofline():
    """Matmuls this large are bound by arithmetic. `full` redoes one of the two, where a step has six."""
    with torch.device("meta"):
        model = nn.Sequential(*(nn.Sequential(*(nn.Linear(8192, 8192, False) for _ in range(2))) for _ in range(4)))
        x = torch.empty(65536, 8192, requires_grad=True)
    report = ckpt.estimate(model, lambda model: model(x).sum(), policy="full", target="h100")
    assert report.extra_flops == pytest.approx(1 / 6)
    assert report.extra_time == pytest.approx(1 / 6, rel=0.02)


@pytest.mark.parametrize(
    ("options", "message"),
    [({"attention": "flash"}, "fused or unfused"), ({"fsdp": 0}, "number of ranks"), ({"policy": "fulll"}, "'full'")],
)
def test_a_bad_option_is_refused(options, message):
    with pytest.raises(ValueError, match=message):
        ckpt.estimate(Net(), lambda model: loss_of(model(batch())), **options)


def test_a_bad_step_is_refused_and_leaves_the_model_real():
    model = Net()
    for step, message in ((toys.one_step, "ran a backward"), (lambda model: model(batch()), "must return the loss")):
        with pytest.raises(ValueError, match=message):
            ckpt.estimate(model, step)
    assert toys.one_step(model).isfinite()
