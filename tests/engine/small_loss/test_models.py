"""The small loss under `auto` and in plans: on Transformers' models, in the user's own loop, and in estimates."""

import json
import pickle
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from accelerate.state import AcceleratorState

import ckpt
from tests import toys
from tests.budgets import Run, peaks_of
from tests.toys import long

pytestmark = pytest.mark.filterwarnings("ignore:.*over the budget")
WIDE = {"vocab_size": 2001}
RUNS = {
    "llama with LoRA, tied": Run(precision="bf16", lora=True, config=WIDE | {"tie_word_embeddings": True}),
    "gemma2, soft-capped, autocast": Run("gemma2", precision="autocast", config=WIDE),
    "gpt2, tied": Run("gpt2", precision="bf16", config=WIDE),
    "bert": Run("bert", config=WIDE),
}
RUN = Run(layers=2, precision="bf16", lora=True, config=WIDE)


def models_loss(model, batch):
    return model(**batch).loss


def own_loop(model, batch):
    logits = model(batch["input_ids"], attention_mask=batch["attention_mask"]).logits[:, :-1]
    return F.cross_entropy(logits.float().flatten(0, 1), batch["labels"][:, 1:].flatten(), label_smoothing=0.1)


def dpo(model, batch):
    def likelihood(ids):
        return model(ids).logits.float().log_softmax(-1).gather(-1, ids.roll(-1, 1)[..., None]).sum((1, 2))

    return -F.logsigmoid(0.01 * (likelihood(batch["input_ids"]) - likelihood(batch["input_ids"].flip(1)))).mean()


def most_softmax_rows(action):
    """That any softmax over the vocabulary runs on at once."""
    rows = [0]

    class Looking(toys.Operators):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            is_softmax = "softmax" in op.name() or "cross_entropy" in op.name()  # inference mode shows it whole
            if is_softmax and args[0].shape[-1] == WIDE["vocab_size"]:
                rows.append(args[0].numel() // args[0].shape[-1])
            return result

    with Looking():
        action()
    return max(rows)


@pytest.mark.parametrize(
    ("job", "loss_of"),
    [
        ("llama with LoRA, tied", models_loss),
        ("gemma2, soft-capped, autocast", own_loop),
        ("gpt2, tied", dpo),
        long("gemma2, soft-capped, autocast", models_loss),
        long("llama with LoRA, tied", own_loop),
        long("bert", models_loss),
    ],
)
def test_training_on_padded_batches_is_bit_identical(device, repeatable, job, loss_of):
    run, models = RUNS[job], []

    def program(model):
        models.append(model)
        batch = run.batch(tokens=(24, 41, 17)[len(models) % 3], padding=3)
        with torch.autocast(device.type, torch.bfloat16, enabled=run.precision == "autocast"):
            loss = loss_of(model, {name: tensor.to(device) for name, tensor in batch.items()})
        loss.backward()
        return loss

    toys.assert_same_training(lambda: run.build().to(device), program, "auto:1KiB", steps=6)
    assert most_softmax_rows(lambda: program(models[-1])) == 16  # rows of a chunk


def test_the_logits_are_those_of_no_policy():
    model, batch = RUN.build(), RUN.batch(padding=3)
    expected = model(**batch).logits
    output = ckpt.apply(model, "auto:1KiB")(**batch)
    assert torch.equal(output.logits, expected)
    output.loss.backward()
    assert (type(output.logits), torch.equal(output.logits, expected)) == (torch.Tensor, True)
    assert ckpt.status(model).small_losses == 1


def test_it_is_taken_only_where_the_usual_loss_lacks_room_and_never_by_a_fixed_policy():
    model, batch = RUN.build(), RUN.batch()
    for policy, rows in (("auto:1GiB", 256), ("full", 256), ("auto:3MiB", 16)):
        ckpt.apply(model, policy)
        assert [most_softmax_rows(lambda: model(**batch).loss.backward()) for _ in range(3)] == [rows] * 3
    assert "forwards with the small loss: 3" in str(ckpt.status(model))
    assert most_softmax_rows(lambda: pickle.loads(pickle.dumps(model))(**batch).loss.backward()) == 16
    assert not any("forward" in vars(module) for module in ckpt.remove(model).modules())


@pytest.mark.parametrize("loss_of", [models_loss, long(dpo)])
def test_auto_holds_a_budget_that_full_would_pass_by_half(loss_of):
    model, batches = RUN.build(), [RUN.batch(tokens=tokens, padding=3) for tokens in (64, 48, 256, 100, 256)]
    steps = [lambda model, batch=batch: loss_of(model, batch) for batch in batches]
    budget = int(max(peaks_of(ckpt.apply(model, "full"), steps)) / 1.5)
    assert max(peaks_of(ckpt.apply(model, f"auto:{budget}"), steps)) <= budget


def test_under_trainers_mixed_precision_the_logits_are_never_widened(tmp_path):
    def train(policy):
        toys.seed()
        model = ckpt.apply(RUN.build(), policy)
        rows = [{name: tensor[0] for name, tensor in RUN.batch(rows=1).items()} for _ in range(12)]
        options = {"per_device_train_batch_size": 4, "max_steps": 3, "save_strategy": "no", "disable_tqdm": True}
        arguments = hf.TrainingArguments(tmp_path, use_cpu=True, bf16=True, report_to=[], **options)
        with (meter := toys.Meter(torch.device("cpu"))) as mark:
            hf.Trainer(model, arguments, train_dataset=rows).train()
            mark("end")
        return [*model.parameters()], meter.readings["end"].peak / (4 * 128 * WIDE["vocab_size"])

    try:
        (expected, usual), (weights, small) = train("full"), train("auto:1KiB")
    finally:
        AcceleratorState._reset_state(reset_partial_state=True)
    assert all(map(torch.equal, weights, expected))
    assert small < 4 < 12 <= usual  # bytes for each logit; a float32 copy alone takes 4


def test_under_tile_auto_goes_on_to_chunks_only_for_a_batch_that_needs_them():
    model = RUN.build()
    short, longest = RUN.batch(tokens=32), RUN.batch(tokens=512)
    weights = sum(weight.nbytes for weight in model.parameters())
    budget = weights + int(2.2 * 2 * 512 * WIDE["vocab_size"])  # the logits alone take 2 bytes each
    expected = [model(**batch).loss.item() for batch in (short, longest)]
    ckpt.apply(model, f"auto:{budget}+tile")
    for _ in range(2):
        (exact := model(**short)).loss.backward()
        (chunked := model(**longest)).loss.backward()
        assert (exact.loss.item(), exact.logits.shape[-1], chunked.logits) == (expected[0], 2001, None)
        assert chunked.loss.item() == pytest.approx(expected[1], rel=1e-2)


def test_a_plan_takes_it_where_that_is_cheaper_and_keeps_it_in_its_file(tmp_path):
    model, step = RUN.build(), RUN.step(RUN.batch())
    plain, full = (ckpt.measure(ckpt.apply(model, policy), step).peak for policy in ("none", "full"))
    ckpt.remove(model)
    assert not ckpt.plan(model, step, 2 * plain).small_loss
    ckpt.plan(model, step, budget := int(0.7 * full)).save(tmp_path / "plan.json")
    plan = ckpt.Plan.load(tmp_path / "plan.json")
    assert (plan.small_loss, plan.to_dict()["version"], plan.extra_flops) == (True, 3, 0)
    assert max(peaks_of(pickle.loads(pickle.dumps(ckpt.apply(model, plan))), [step] * 3)) <= budget
    toys.assert_same_training(RUN.build, lambda model: step(model).backward(), plan)


def test_an_estimate_of_auto_has_its_peak_and_says_what_it_keeps():
    model, step = RUN.build(), RUN.step(RUN.batch())
    policy = f"auto:{int(0.8 * ckpt.measure(ckpt.apply(model, 'full'), step).peak)}"
    estimate = ckpt.estimate(model, step, policy=policy)
    assert estimate.peak == pytest.approx(peaks_of(ckpt.apply(model, policy), [step] * 3)[-1], rel=0.03)
    (choice,) = (finding.message for finding in estimate.findings if finding.code == "auto")
    unrecorded = sum(layer.path == "none" for layer in ckpt.status(model).layers)
    assert f"{unrecorded} of 2 layers run as with no policy" in choice
    assert "The loss is the small one" in choice


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_evaluation_takes_it_too_where_training_needed_it(mode):
    def evaluate():
        with mode():
            output = model(**batch)
        return [output.loss, output.logits]

    model, batch = RUN.build(), RUN.batch(padding=3)
    expected = evaluate()
    for policy, rows in (("auto:1GiB", 256), ("auto:3MiB", 16)):
        ckpt.apply(model, policy)(**batch).loss.backward()
        assert toys.same(evaluate(), expected)
        assert most_softmax_rows(evaluate) == rows


def test_a_head_that_is_replaced_after_apply_gets_it_too():
    run = Run(layers=2, config={"vocab_size": 1000})
    model, batch = ckpt.apply(run.build(), "auto:1KiB"), run.batch()
    model.lm_head = torch.nn.Linear(run.hidden, 2001)
    model.config.vocab_size = 2001
    assert most_softmax_rows(lambda: model(**batch).loss.backward()) == 16


def test_a_plan_file_of_version_3_opens_whole_and_has_the_small_loss():
    """Never make the file again: it stands for those that users have."""
    file = Path(__file__).parents[2] / "stored" / "plan-v3.json"
    plan, batch = ckpt.Plan.load(file), RUN.batch()
    assert json.loads(json.dumps(plan.to_dict())) == json.loads(file.read_text())
    model = ckpt.apply(RUN.build(), plan)
    assert most_softmax_rows(lambda: model(**batch).loss.backward()) == 16
