"""`auto` keeps each step inside its budget, as the allocator sees it, and recomputes little."""

import functools
import math
import random
import warnings

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch import nn
from torch.utils.flop_counter import FlopCounterMode, sdpa_flop_count

import ckpt
from ckpt.attach.forward import layers_in
from ckpt.engine.auto import ranking
from tests import budgets, toys
from tests.budgets import Run, peaks_of
from tests.toys import Net, batch, long, loss_of


def budget_for(model, step, share=1.25, **options):
    """A share of `full`'s peak above the states."""
    full = ckpt.measure(ckpt.apply(model, "full"), step, **options)
    states = full.parameters + full.gradients + full.optimizer
    return int(states + share * (full.peak - states))


def flops_of(model, steps):
    """torch's counter leaves out the CPU's fused attention, so it is given its own formula for CUDA's."""
    attention = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
    counts, formulas = [], {attention: lambda query, key, value, *_, **__: sdpa_flop_count(query, key, value)}
    for step in steps:
        with FlopCounterMode(display=False, custom_mapping=formulas) as counter:
            step(model).backward()
        model.zero_grad()
        counts.append(counter.get_total_flops())
    return counts


def in_nf4(model):
    bnb = pytest.importorskip("bitsandbytes")
    for layer in budgets.layers_of(model):
        for name, linear in list(layer.named_modules()):
            if isinstance(linear, nn.Linear):
                quantized = bnb.nn.Linear4bit(linear.in_features, linear.out_features, False, quant_type="nf4")
                quantized.load_state_dict(linear.state_dict())
                layer.set_submodule(name, quantized.to("cpu"))
    model.is_loaded_in_4bit = True
    return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules="all-linear"))


def flops_by_formula(model, run, lengths):
    """Under a fixed policy a step's FLOPs are an + bn² for n tokens, so two short steps tell them all."""
    at_8, at_16 = flops_of(model, [run.step(run.batch(tokens=tokens, padding=1)) for tokens in (8, 16)])
    b = (at_16 - 2 * at_8) / 128
    return sum((at_8 / 8 - 8 * b) * n + b * n * n for n in lengths)


@pytest.mark.parametrize(
    ("training", "scale"), [("lora", 4), long("all weights", 1), long("lora", 1), long("qlora", 1)]
)
def test_on_log_normal_lengths_no_step_passes_the_budget_and_little_is_recomputed(training, scale):
    """The quick case has a quarter of the width and of the lengths, and fewer steps."""
    run, draw = Run(layers=12, hidden=128 // scale, lora=training == "lora", optimizer="adamw"), random.Random(0)
    model, late = in_nf4(run.build()) if training == "qlora" else run.build(), 25 if scale == 1 else 12
    lengths = [min(round(draw.lognormvariate(math.log(150), 0.6)), 512) for _ in range(late + 11 // scale)]
    lengths[: late + 1] = [*(min(length, 300) for length in lengths[:late]), 512]
    lengths = [length // scale for length in lengths]
    steps = [run.step(run.batch(tokens=length, padding=draw.randrange(1, length // 2))) for length in lengths]
    policy = f"auto:{(budget := budget_for(model, steps[late], **run.options))}"
    assert max(peaks_of(ckpt.apply(model, policy), steps, **run.options)) <= budget

    plain, full = (flops_by_formula(ckpt.apply(model, fixed), run, lengths[10:]) for fixed in ("none", "full"))
    ckpt.apply(model, policy)
    stepped = torch.optim.AdamW([weight for weight in model.parameters() if weight.requires_grad])
    for step in steps[:10]:
        step(model).backward()
        stepped.step()
        model.zero_grad()
    share = (sum(flops_of(model, steps[10:])) - plain) / (full - plain)
    print(f"{training}: {share:.3f} of full's extra FLOPs")
    assert 0.05 < share <= (0.35 if scale == 1 else 2 / 3)  # the longest batch is half of the quick case's work


JOBS = {
    "bert, bf16, lora": Run("bert", precision="bf16", lora=True, optimizer="adamw"),
    "gpt2, accumulating": Run("gpt2", accumulate=True, optimizer="adamw"),
    "gemma2, autocast": Run("gemma2", precision="autocast", config={"attn_implementation": "eager"}),
    "llama with a cache": Run(config={"use_cache": True}),
    "llama, wide vocabulary": Run(config={"vocab_size": 4000}, optimizer="sgd"),
    "mixtral": Run("mixtral", layers=3, config={"num_local_experts": 4, "experts_implementation": "eager"}),
}


@pytest.mark.parametrize("share", [long(1.01), 1.5, long(4)])
@pytest.mark.parametrize("job", JOBS)
def test_other_models_stay_inside_it_too_with_a_late_long_batch_and_late_changes(job, share):
    run = JOBS[job]
    model, longest = run.build(), run.step(run.batch(padding=3))
    change = functools.partial(budgets.skew_routing, busy=[0, 1]) if job == "mixtral" else budgets.add_logging
    budget = budget_for(model, budgets.after(change, longest), share, **run.options)
    shapes = [(1, 30, 0), (2, 40, 0), (2, 32, 5), (2, 64, 0), (2, 48, 9)]
    steps = [*(run.step(run.batch(*shape)) for shape in shapes), longest, budgets.after(change, longest), longest]
    assert max(peaks_of(ckpt.apply(model, f"auto:{budget}"), steps, **run.options)) <= budget
    status = ckpt.status(model)
    assert status.recomputed < status.full_recomputes


@pytest.mark.parametrize("job", ["bert, bf16, lora", long("gemma2, autocast"), "mixtral"])
def test_training_is_bit_identical_whatever_is_kept(job):
    run, models = JOBS[job], []
    budget = budget_for(run.build(), run.step(run.batch(padding=3)), 1.5)

    def program(model):
        models.append(model)
        loss = run.step(run.batch(tokens=random.choice([8, 40, 90, 128]), padding=2))(model)
        loss.backward()
        paths.update(toys.paths(model))
        return loss

    paths = set()
    toys.assert_same_training(run.build, program, f"auto:{budget}", steps=10)
    assert {"steady", "none"} <= paths


def toy_step(tokens):
    x = batch(tokens)
    return lambda model: loss_of(model(x))


def test_with_room_for_everything_it_recomputes_and_records_nothing():
    model, step = Net(depth=4), toy_step(64)
    (plain,) = flops_of(model, [step])
    ckpt.apply(model, f"auto:{2 * ckpt.measure(model, step).peak}")
    first, *later = flops_of(model, [step] * 3)
    assert (first > plain, later) == (True, [plain, plain])
    assert toys.paths(model) == {"none"}
    assert toys.dispatched(lambda: step(model).backward()) == 0


def pairs(tokens, count=2):
    """Several forwards before one backward, as in DPO."""
    steps = [toy_step(tokens) for _ in range(count)]
    return lambda model: math.prod(step(model) for step in steps)


@pytest.mark.parametrize("share", [1.05, 1.6, 2.5])
@pytest.mark.parametrize("first", ["one forward", "three forwards"])
def test_several_forwards_before_one_backward_fit_even_if_they_come_late(first, share):
    model = Net(depth=6)
    budget = budget_for(model, pairs(128, 3), share)
    steps = [pairs(128, 1 if first == "one forward" else 3)] * 3 + [pairs(128, 2), pairs(128, 3), pairs(128, 3)]
    assert max(peaks_of(ckpt.apply(model, f"auto:{budget}"), steps)) <= budget


def test_values_that_a_second_forward_drops_are_recomputed_exactly():
    def program(model):
        model.steps = getattr(model, "steps", 0) + 1
        loss = pairs(96, 1 + 2 * (model.steps > 3))(model)
        loss.backward()
        return loss

    make = functools.partial(Net, depth=6)
    toys.assert_same_training(make, program, f"auto:{budget_for(make(), pairs(96, 3), 1.3)}", steps=6)


def test_a_pipelines_order_of_forwards_and_backwards_fits():
    def schedule(model):
        losses = [toy_step(128)(model) for _ in range(3)]
        for _ in range(4):
            losses.pop(0).backward()
            losses.append(toy_step(128)(model))
        return sum(losses)

    model = Net(depth=6)
    budget = int(1.5 * max(peaks_of(ckpt.apply(model, "full"), [schedule] * 2)))
    assert max(peaks_of(ckpt.apply(model, f"auto:{budget}"), [schedule] * 3)) <= budget
    assert ckpt.status(model).recomputed < 0.9 * ckpt.status(model).full_recomputes


@pytest.mark.parametrize("loss", ["logits", "chunked", "pairs of tokens"])
def test_a_loss_outside_the_model_counts(loss):
    model = Net(depth=6)
    model.head = nn.Linear(toys.WIDTH, 2048)

    def step_of(tokens):
        x, labels = batch(tokens), torch.randint(2048, (toys.BATCH * tokens,))

        def step(model):
            hidden = model(x).flatten(0, 1)
            if loss == "chunked":
                return ckpt.chunked_cross_entropy(hidden, model.head, labels)
            logits = model.head(hidden) if loss == "logits" else hidden @ hidden.T
            return F.cross_entropy(logits, labels % logits.shape[1])

        return step

    budget, steps = budget_for(model, step_of(256), 1.1), [*map(step_of, (64, 64, 100, 256, 200, 128))]
    assert max(peaks_of(ckpt.apply(model, f"auto:{budget}"), steps)) <= budget
    assert ckpt.status(model).recomputed < 0.8 * ckpt.status(model).full_recomputes


def test_an_encoder_and_a_decoder_share_it():
    config = hf.T5Config(vocab_size=64, d_model=32, d_kv=8, d_ff=128, num_layers=3, num_heads=4, use_cache=False)
    config.decoder_start_token_id = 0
    model = hf.T5ForConditionalGeneration(config).train()

    def step_of(lengths):
        ids, labels = (torch.randint(3, 64, (2, length)) for length in lengths)
        return lambda model: model(ids, labels=labels).loss

    budget = budget_for(model, step_of((128, 128)))
    steps = [*map(step_of, [(32, 16), (32, 16), (64, 16), (16, 128), (128, 16), (128, 128), (64, 64)])]
    assert max(peaks_of(ckpt.apply(model, f"auto:{budget}"), steps)) <= budget


def test_evaluation_and_generation_between_steps_and_inside_one_fit():
    run = Run(layers=6)
    model, inputs = run.build(), run.batch(padding=3)

    def step(model):
        model.eval().generate(inputs["input_ids"][:1, :8], max_new_tokens=3, use_cache=True)
        loss = model.train()(**inputs).loss
        with torch.no_grad():  # a reference model's forward
            return loss * 1 if model(**inputs).loss is None else torch.enable_grad()(loss.mul)(2)

    budget = budget_for(model, step, 1.5)
    assert max(peaks_of(ckpt.apply(model, f"auto:{budget}"), [step] * 4)) <= budget
    assert ckpt.status(model).recomputed < ckpt.status(model).full_recomputes


def test_a_second_model_drops_what_the_first_has_kept():
    both = nn.ModuleList([Net(depth=6), Net(depth=6)])
    x = batch(256)

    def step(both):
        return loss_of(both[1](both[0](x)))

    for model in both:
        ckpt.apply(model, "full")
    budget = int(1.3 * max(peaks_of(both, [step] * 2)))
    states = 2 * sum(weight.nbytes for weight in both[0].parameters())  # on a CPU a model knows only its own
    for model in both:
        ckpt.apply(model, f"auto:{budget - states}")
    assert max(peaks_of(both, [step] * 4)) <= budget


def test_a_step_that_fails_and_is_caught_leaves_the_room_as_it_was(no_collector):
    def fail(*_):
        raise torch.OutOfMemoryError

    model, step = Net(depth=6), toy_step(128)
    ckpt.apply(model, f"auto:{budget_for(model, step, 1.5)}")
    before = flops_of(model, [step] * 3)[-1]
    with model.layers[4].register_forward_pre_hook(fail), pytest.raises(torch.OutOfMemoryError):
        step(model)
    assert flops_of(model, [step]) == [before]


@pytest.mark.parametrize(
    ("tokens", "head", "cause"),
    [(2, 8, "weights, gradients and optimizer state"), (256, 8, "one layer's backward"), (64, 8192, "chunk_loss")],
)
def test_if_nothing_fits_it_is_as_lean_as_full_and_warns_once(tokens, head, cause):
    model, x, wide = Net(depth=4), batch(tokens), torch.randn(toys.WIDTH, head)

    def step(model):
        return (model(x) @ wide).log_softmax(-1)[..., 0].mean()

    full = peaks_of(ckpt.apply(model, "full"), [step] * 3)
    with warnings.catch_warnings(record=True) as warned:
        warnings.simplefilter("always", ckpt.RecomputeWarning)
        peaks = peaks_of(ckpt.apply(model, f"auto:{full[-1] // 2}"), [step] * 3)
    (message,) = (str(warning.message) for warning in warned if warning.category is ckpt.RecomputeWarning)
    assert peaks[-1] <= full[-1]
    assert cause in message


def test_a_head_that_grows_while_the_batch_does_not_is_made_room_for():
    model, x = Net(depth=6), batch(128)
    model.head = nn.Linear(toys.WIDTH, 1024)

    def step_of(labelled):
        return lambda model: model.head(model(x)[:, -labelled:]).log_softmax(-1).sum()

    budget = budget_for(model, step_of(128), 1.1)
    peaks = peaks_of(ckpt.apply(model, f"auto:{budget}"), [*map(step_of, (8, 8, 128, 128, 8, 128))])
    assert max(peaks) <= budget


class Windowed(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv, self.up, self.down = nn.Linear(32, 96), nn.Linear(32, 128), nn.Linear(128, 32)

    def forward(self, x):
        query, key, value = self.qkv(x).reshape(-1, 16, 3, 2, 16).permute(2, 0, 3, 1, 4)
        x = x + F.scaled_dot_product_attention(query, key, value).transpose(1, 2).reshape(x.shape)
        return x + self.down(F.gelu(self.up(x)))


def windowed_stack():
    model = nn.Sequential(*(Windowed() for _ in range(6)))
    return model, lambda *shape: lambda model: model(torch.ones(*shape, 32)).square().mean()


def test_a_square_head_that_cannot_fit_warns_in_its_first_step():
    def step(tokens):
        hidden = model(torch.ones(2, tokens, 32)).flatten(0, 1)
        F.cross_entropy(hidden @ hidden.T, torch.arange(len(hidden))).backward()

    model = ckpt.apply(windowed_stack()[0], "auto:20MiB")
    for _ in range(2):
        step(48)
    with pytest.warns(ckpt.RecomputeWarning, match="is the head and the loss"):
        step(1024)


def test_a_head_that_only_looks_square_gives_no_warning_on_a_longer_batch():
    """2 * 16 tokens of width 32 have the shape of a result for each pair of tokens."""
    run = Run(layers=6, hidden=32)
    model, short, step = run.build(), run.step(run.batch(2, 16)), run.step(run.batch(2, 512))
    budget = budget_for(model, step, 1.15)
    with warnings.catch_warnings():
        warnings.simplefilter("error", ckpt.RecomputeWarning)
        assert max(peaks_of(ckpt.apply(model, f"auto:{budget}"), [short, short, step])) <= budget


def test_like_models_keep_the_same_values():
    """Attention's two results have one name, and must not be ranked by whichever comes last."""
    run, kept = Run(layers=3, hidden=32, lora=True), set()
    step = run.step(run.batch(tokens=64, padding=3))
    for model in [run.build() for _ in range(4)]:
        step(ckpt.apply(model, "auto:1GiB")).backward()
        worth = ranking.of(layers_in(model)[1]).worth
        kept.add(frozenset((name, found.rank((2, 64, 32))) for name, found in worth.items() if found))
        ranks = {name[:2]: found.rank((2, 64, 32)) for name, found in worth.items() if found}
        assert ranks["self_attn", "attention"] <= ranks["mlp.down_proj.lora_A.default", "aten.mm.default"]
    assert len(kept) == 1
