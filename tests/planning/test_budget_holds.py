"""A budget holds on the batches that follow the planned one, and a refusal names a true peak and a fitting remedy."""

import functools
import json
from pathlib import Path

import peft
import pytest
import torch
import transformers as hf
from torch import nn

import ckpt
from ckpt.engine import call_status
from ckpt.sizes import format_bytes
from tests import budgets, toys
from tests.budgets import Run, peaks_of
from tests.planning.test_plan import llama, planner_for
from tests.toys import Net, batch, long, loss_of


def plan_with_share(model, step, share):
    """Its budget is a share of what the plain step needs above weights and gradients."""
    plain = ckpt.measure(model, step, accumulate=True)
    states = plain.parameters + plain.gradients
    plan = ckpt.plan(model, step, states + int(share * (plain.peak - states)), accumulate=True)
    ckpt.apply(model, plan)
    return plan


def refusal(model, step, budget, **options):
    with pytest.raises(ckpt.BudgetError) as raised:
        ckpt.plan(model, step, budget, **options)
    return str(raised.value)


@pytest.mark.parametrize(
    ("dtype", "lora"), [(torch.bfloat16, False), long(torch.float16, False), long(torch.bfloat16, True)], ids=str
)
@pytest.mark.long
def test_with_32_layers_the_lowest_peak_is_at_most_072_of_fulls(dtype, lora):
    model, step = llama(32, 64, 64)
    model = model.to(dtype)
    model = peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear")) if lora else model
    plan = planner_for(model, step).leanest.plan
    full, planned = (ckpt.measure(ckpt.apply(model, policy), step, accumulate=True) for policy in ("full", plan))
    states = full.parameters + full.gradients
    assert planned.peak - states <= plan.peak - states <= 0.72 * (full.peak - states)


@pytest.mark.parametrize("precision", ["fp32", long("autocast")])
def test_a_plan_on_a_batch_with_no_padding_holds_with_padding_and_late_changes(precision):
    run = Run(layers=3, tokens=256, precision=precision)
    model = run.build()
    plan = plan_with_share(model, run.step(run.batch()), 0.9)
    steps = [run.step(run.batch(tokens=256 - cut, padding=padding)) for cut, padding in ((0, 0), (0, 1), (8, 90))]
    late = [budgets.after(change, steps[1]) for change in (budgets.change_scalars, budgets.add_logging)]
    assert max(peaks_of(model, [*steps, steps[0], *late], accumulate=True)) <= plan.budget


@pytest.mark.parametrize("family", ["llama", "gpt2", "bert", "mixtral"])
def test_a_name_in_a_plan_means_the_same_tensor_in_the_real_run(family, monkeypatch):
    """Names count a module's operators, so one more cast in the simulation would shift all the later ones."""
    experts = {"num_local_experts": 2, "experts_implementation": "eager"} if family == "mixtral" else {}
    run, report, found = Run(family, layers=2, precision="autocast", config=experts), call_status.report, {}

    def note(recorder, result, **options):
        tape = result.tape
        found.setdefault(result.layer.index, {tape.names[v]: tape.sizes[v] for v in result.saved if v in tape.names})
        report(recorder, result, **options)

    monkeypatch.setattr(call_status, "report", note)
    model, step = run.build(), run.step(run.batch(padding=3))
    ckpt.estimate(ckpt.apply(model, "selective"), step, target="cpu")
    simulated = found.pop(0)
    step(ckpt.apply(model, "selective")).backward()
    assert simulated == found[0] != {}


def test_a_first_batch_of_one_row_leaves_later_ones_keeping_no_more():
    """With one row, eager attention saves autocast's casts themselves, and with more it saves copies of them."""
    run = Run(layers=2, rows=3, tokens=24, precision="autocast", config={"attn_implementation": "eager"})
    model, kept = run.build(), []
    for first in (run.batch(), run.batch(rows=1)):
        peaks_of(ckpt.apply(model, "full"), [run.step(first), *[run.step(run.batch())] * 5])
        kept.append([layer.kept for layer in ckpt.status(model).layers])
    assert kept[0] == kept[1]


class Scales(toys.Layer):
    takes_pointers = False

    def act(self, h):
        for _ in range(3):
            h = h.sin()
            self.address = self.takes_pointers and h.data_ptr()  # after which it can only be kept
        return h


@pytest.mark.parametrize("cause", ["input has", "more than was planned"])
def test_a_step_that_outgrows_its_plan_warns_once_with_the_bytes_and_the_cause(cause, tmp_path):
    model, tokens = Net(Scales), 96 if cause == "input has" else 48
    plan_with_share(model, lambda model: loss_of(model(batch(48))), 0.5).save(tmp_path / "plan.json")
    ckpt.apply(model, plan := ckpt.Plan.load(tmp_path / "plan.json"), engine="replay")
    steps = [lambda model: loss_of(model(batch(tokens)))] * 3
    assert max(peaks_of(model, [lambda model: loss_of(model(batch(48)))] * 3, accumulate=True)) <= plan.budget
    for layer in model.layers:
        layer.takes_pointers = cause != "input has"
    with pytest.warns(ckpt.RecomputeWarning) as warned:
        peak = max(peaks_of(model, steps, accumulate=True))
    (message,) = (str(warning.message) for warning in warned if "budget" in str(warning.message))
    assert peak > plan.budget
    assert cause in message
    assert format_bytes(plan.budget) in message


@pytest.mark.long
def test_also_when_it_is_the_layers_backward_that_grows():
    run = Run(layers=3, tokens=256)
    model, step = run.build(), run.step(run.batch(padding=3))
    plan = plan_with_share(model, step, 0.55)
    model.set_attn_implementation("eager")
    with pytest.warns(ckpt.RecomputeWarning, match="more than was planned"):
        assert max(peaks_of(model, [step] * 2, accumulate=True)) > plan.budget


def test_a_planned_step_with_a_long_and_then_a_short_forward_gets_no_warning():
    def step(model):
        return loss_of(model(batch(96))) * loss_of(model(batch(24)))

    plan = plan_with_share(model := Net(), step, 0.6)
    assert max(peaks_of(model, [step] * 3, accumulate=True)) <= plan.budget


@pytest.mark.parametrize("dropout", [0.0, 0.1])
@pytest.mark.parametrize("rows", [(1, 2), (2, 1)])
def test_learning_that_attention_saves_other_tensors_takes_no_more_memory(rows, dropout):
    """With one row, unfused attention needs fewer copies."""
    run = Run("bert", layers=2, tokens=256, config={"attention_probs_dropout_prob": dropout, "hidden_dropout_prob": 0})
    first, later = (run.step(run.batch(rows=count)) for count in rows)
    model = ckpt.apply(run.build(), "full")
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        peaks = peaks_of(model, [first, first, later, later], accumulate=True)
        assert peaks[2] <= peaks[3]
        steps = iter([first, first, later, later] * 2)
        toys.assert_same_training(run.build, lambda model: next(steps)(model).backward(), "full", steps=4)


class Masking(Net):
    """It finds the padding by itself, and builds a mask only if there is any."""

    def forward(self, x, ids):
        real = ids != 7
        return super().forward(x, mask=None if real.all() else real[:, None, None].repeat(1, 4, x.shape[1], 1))


def test_also_where_the_model_finds_the_padding_among_the_token_ids():
    model, x, ids = Masking(depth=2), batch(96), torch.full((4, 96), 3)
    plan = plan_with_share(model, lambda model: loss_of(model(x, ids)), 1.0)
    padded = ids.index_fill(1, torch.tensor([95]), 7)
    assert max(peaks_of(model, [lambda model: loss_of(model(x, padded))] * 2, accumulate=True)) <= plan.budget


class Experts(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(nn.Sequential(nn.Linear(32, 256), nn.GELU(), nn.Linear(256, 32)) for _ in range(4))
        self.router = nn.Linear(32, 4)

    def forward(self, x):
        weights, chosen = self.router(x).softmax(-1).topk(2)
        result = torch.zeros_like(x)
        for number, expert in enumerate(self.experts):
            tokens, places = torch.where(chosen == number)
            result.index_add_(0, tokens, expert(x[tokens]) * weights[tokens, places, None])
        return x + result


@pytest.mark.parametrize("share", [0.5, long(0.8)])
def test_a_plan_holds_whichever_experts_get_the_tokens(share):
    model, x = Net(Experts, depth=4), torch.randn(256, 32)
    plan = plan_with_share(model, step := lambda model: loss_of(model(x)), share)

    def favour(busy, model):
        for layer in model.layers:
            layer.router.bias.data.zero_()[busy] = 20

    steps = [budgets.after(functools.partial(favour, busy), step) for busy in ([], [0, 1], [2, 3], [1], [0, 3])]
    assert max(peaks_of(model, steps, accumulate=True)) <= plan.budget


@pytest.mark.parametrize("policy", ["none", "full"])
@pytest.mark.parametrize("on_model", [True, False])
def test_an_output_that_the_step_stores_counts(policy, on_model):
    model, x, outputs = nn.Sequential(Net(), nn.Linear(32, 512)), batch(), {}

    def step(model):
        logits = (vars(model) if on_model else outputs)["last"] = model(x)
        return logits.logsumexp(-1).mean()

    predicted, measured = (report(ckpt.apply(model, policy), step).peak for report in (ckpt.estimate, ckpt.measure))
    outputs.clear()
    real = x.nbytes + peaks_of(model, [step] * 3)[-1]
    assert measured == real <= predicted <= 1.01 * real


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.lstm, self.out = nn.LSTM(32, 64, batch_first=True), nn.Linear(64, 32)

    def forward(self, x):
        return x + self.out(self.lstm(x)[0])


@pytest.mark.parametrize("policy", ["none", "full"])
def test_an_lstms_workspace_counts_and_the_assumption_is_stated(policy):
    model, x = ckpt.apply(Net(Recurrent), policy), batch(200)
    predicted, measured = (report(model, lambda model: loss_of(model(x))) for report in (ckpt.estimate, ckpt.measure))
    assert measured.peak <= predicted.peak <= 1.1 * measured.peak
    assert any("LSTM" in text for text in predicted.assumptions)


def test_a_kernel_whose_scratch_is_unknown_is_named():
    report = ckpt.estimate(nn.Linear(8, 8), lambda model: torch.linalg.inv(model(torch.randn(8, 8))).sum())
    assert any("scratch of linalg_inv_ex is not known" in text for text in report.assumptions)


def meta_llama(rows, tokens, lora=False):
    with torch.device("meta"):
        model = hf.LlamaModel(hf.LlamaConfig(num_hidden_layers=2, use_cache=False)).half()
        model = peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"])) if lora else model
    ids = torch.full((rows, tokens), 5)
    return model, lambda model: model(ids)[0].sum()


@pytest.mark.parametrize(("rows", "remedy"), [(1, "Shorten the sequence"), (2, "Take a smaller micro-batch")])
def test_where_a_layer_sets_the_peak_the_remedy_is_for_its_batch(rows, remedy):
    model, step = meta_llama(rows, 2**17 // rows)
    report = ckpt.estimate(model, step, policy="full", target="t4", optimizer="adamw")
    (finding,) = (finding.message for finding in report.findings if finding.code == "does-not-fit")
    for message in (finding, refusal(model, step, "10GiB", target="t4", optimizer="adamw")):
        assert remedy in message
        assert ("micro-batch" in message) == (rows > 1)
        assert "shard" not in message.lower()


def test_a_model_with_adapters_is_not_told_to_use_them():
    messages = []
    for lora in (False, True):
        report = ckpt.estimate(*meta_llama(1, 8, lora), target="t4", optimizer="fused-adamw")
        messages += [finding.message for finding in report.findings if finding.code == "states-dominate"]
    assert ["adapters" in message for message in messages] == [True, False]
    assert "quantize" in messages[1]


def test_a_plan_applies_to_a_model_with_no_stack():
    model = nn.Linear(32, 32)
    plan = ckpt.plan(model, step := lambda model: loss_of(model(batch())), "1MiB")
    assert ckpt.measure(ckpt.apply(model, plan), step).policy == plan


def test_text_from_a_plans_file_reaches_messages_without_control_codes(tmp_path):
    stored = json.loads((Path(__file__).parents[1] / "stored" / "plan-v1.json").read_text())
    stored["model"] = stored["target"] = stored["layers"][0]["name"] = "Net\x1b[2J\n"
    (file := tmp_path / "plan.json").write_text(json.dumps(stored))
    with pytest.raises(ckpt.PolicyError) as other_model:
        ckpt.apply(Net(), plan := ckpt.Plan.load(file))
    stored["layers"][0]["keeps"] = "some"
    file.write_text(json.dumps(stored))
    with pytest.raises(ckpt.PolicyError) as damaged:
        ckpt.Plan.load(file)
    for message in (repr(plan), str(other_model.value), str(damaged.value)):
        assert message.isprintable()
        assert "Net\\x1b[2J\\n" in message
