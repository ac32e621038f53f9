"""A chunked loss has the layers' promises: six steps of the plain run's training, to rounding, or a clear error."""

import copy
import functools

import peft
import pytest
import torch
import torch.nn.functional as F
import transformers as hf
from torch.utils.flop_counter import FlopCounterMode

import ckpt
from tests import toys

WIDTH, VOCABULARY, SHAPE = 16, 200, (2, 19)


def llama(kind=hf.LlamaConfig, **changes):
    size = {"hidden_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32}
    config = kind(**size, **changes, num_key_value_heads=2, vocab_size=VOCABULARY, use_cache=False)
    return hf.AutoModelForCausalLM.from_config(config).train()


def capped(**changes):
    """Its loss goes through the engine, where a bare float32 head's goes to torch's kernel."""
    return llama(hf.Gemma2Config, head_dim=8, final_logit_softcapping=0.5, **changes)


def adapted(**options):
    config = peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False, **options)
    model = peft.get_peft_model(llama(), config)
    model.add_adapter("other", copy.deepcopy(config))
    return model.train()


def batch():
    ids = torch.randint(3, VOCABULARY, SHAPE)
    return {"input_ids": ids, "labels": ids.masked_fill(ids % 5 == 0, -100)}


def assert_close_training(plain, chunked, tolerance=1e-5):
    assert plain.keys() == chunked.keys()
    for name, expected in plain.items():
        if isinstance(expected, torch.Tensor):
            atol = tolerance * float(expected.nan_to_num(0, 0, 0).abs().max()) * expected.is_floating_point()
            torch.testing.assert_close(chunked[name], expected, rtol=0, atol=atol, equal_nan=True, msg=name)
        else:
            assert chunked[name] == expected, name


def assert_same_training(make, program, tolerance=1e-5):
    """The suite turns the warning of a loss that was not chunked into an error."""
    runs = [toys.trace(build, program, None, steps=6) for build in (make, lambda: ckpt.chunk_loss(make()))]
    assert_close_training(*runs, tolerance)
    return runs[1]


def step(model, before_backward=lambda model: None, **changes):
    loss = model(**batch() | changes).loss
    before_backward(model)
    loss.backward()
    return loss


@pytest.mark.parametrize("make", [llama, capped])
@pytest.mark.parametrize("extra", [{}, {"num_items_in_batch": 0}, {"num_items_in_batch": torch.tensor(0)}])
def test_with_no_label_at_all_the_loss_is_nan_and_the_gradients_are_zero(make, extra):
    seen = assert_same_training(make, functools.partial(step, labels=torch.full(SHAPE, -100), **extra))
    assert seen["step 5: result"].isnan()
    assert not any(value.any() for name, value in seen.items() if name.endswith(".grad"))


def with_masked_chunks(model):
    return step(model, labels=batch()["labels"].index_fill(0, torch.tensor(0), -100))


def through_functional_call(model):
    weights = {name: 1.5 * weight for name, weight in model.named_parameters()}
    loss = torch.func.functional_call(model, weights, (), batch()).loss
    loss.backward()
    return loss


def with_two_forwards(model):
    first, second = model(**batch()).loss, model(**batch()).loss
    second.backward()
    (3 * first).backward()
    return first


def with_two_backwards(model):
    loss = model(**batch()).loss
    loss.backward(retain_graph=True)
    (2 * loss).backward()
    return loss


def with_a_gradient_penalty(model):
    model.set_attn_implementation("eager")
    loss = model(**batch()).loss
    penalty = sum(grad.square().sum() for grad in torch.autograd.grad(loss, model.parameters(), create_graph=True))
    (loss + 0.01 * penalty).backward()
    return penalty


def with_a_frozen_head(model):
    model.lm_head.requires_grad_(False)
    return step(model)


def with_only_the_head_training(model):
    model.requires_grad_(False).lm_head.requires_grad_(True)
    return step(model)


def with_hooks_that_go_before_the_backward(model):
    def scale(module, args, output):
        module.calls = getattr(module, "calls", 0) + 1
        assert isinstance(output, torch.Tensor) and output.shape == (*SHAPE, VOCABULARY) and output.requires_grad
        output *= module.calls
        return output + torch.linspace(0, 1, VOCABULARY)

    centre = model.lm_head.register_forward_pre_hook(lambda module, args: args[0] - args[0].mean(1, keepdim=True))
    with centre, model.lm_head.register_forward_hook(scale):
        loss = model(**batch()).loss
    loss.backward()
    return loss


def under_a_flop_counter(model):
    with FlopCounterMode(display=False):
        return step(model)


@pytest.mark.parametrize("make", [llama, capped])  # the second has tied weights
@pytest.mark.parametrize(
    "program",
    [
        with_masked_chunks,
        through_functional_call,
        with_two_forwards,
        with_two_backwards,
        with_a_gradient_penalty,
        with_a_frozen_head,
        with_only_the_head_training,
        with_hooks_that_go_before_the_backward,
        under_a_flop_counter,
    ],
)
def test_programs_train_as_with_whole_logits(make, program):
    assert_same_training(make, program, 1e-4)


def test_a_tied_weight_gets_each_gradient_once_in_a_second_backward():
    assert_same_training(functools.partial(llama, tie_word_embeddings=True), with_two_backwards)


@pytest.mark.parametrize("options", [{"lora_dropout": 0.3}, {"use_dora": True}])
def test_adapters_draw_the_same_masks_and_may_be_switched_before_the_backward(options):
    def switch(model):
        model.set_adapter("other")
        model.requires_grad_(True).eval()

    def program(model):
        model.train().set_adapter("default")
        return step(model, switch)

    assert_same_training(functools.partial(adapted, **options), program)


@pytest.mark.parametrize("backward_too", [False, True])
def test_under_autocast(backward_too):
    def program(model):
        with torch.autocast("cpu", torch.bfloat16):
            loss = model(**batch()).loss
        with torch.autocast("cpu", torch.bfloat16, enabled=backward_too):
            loss.backward()
        return loss

    assert_same_training(llama, program, 0.05)


def test_a_loss_function_that_is_set_later_is_the_one_that_runs():
    def smoothed(logits, labels, vocab_size, **kwargs):
        return F.cross_entropy(logits.flatten(0, 1), labels.flatten(), label_smoothing=0.2)

    def program(model):
        model.loss_function = smoothed
        return step(model)

    with pytest.warns(ckpt.RecomputeWarning, match="loss_function of its own") as warned:
        assert_same_training(llama, program, 0)
    assert len(warned) == 1


def writing(head):
    def hook(module, args, output):
        output[..., 5] = -3.0
        output.mul_(2)

    return head.register_forward_hook(hook)


def reading(head):
    def hook(module, args, output):
        with torch.no_grad():
            module.largest = output.max()

    return head.register_forward_hook(hook)


def scaling_the_gradient(head):
    return head.register_full_backward_pre_hook(lambda module, grads: (2 * grads[0],))


@pytest.mark.parametrize("hook", [writing, reading, scaling_the_gradient])
def test_a_hook_that_needs_all_logits_gets_them_with_a_warning(hook):
    def program(model):
        with hook(model.lm_head):
            return step(model)

    with pytest.warns(ckpt.RecomputeWarning, match="chunk_loss saves nothing.*hook"):
        assert_same_training(llama, program, 0)


def test_a_write_to_the_head_before_the_backward_raises_or_does_no_harm():
    def double(model):
        model.lm_head.weight.detach().mul_(2)

    with pytest.raises(ckpt.RecomputeError, match=r"chunked loss.*modified in place.*after the backward"):
        step(ckpt.chunk_loss(capped(tie_word_embeddings=False)), double)

    def gradients(model, change):
        toys.seed()
        step(model, change)
        return [weight.grad for weight in model.parameters()]

    if hasattr(F, "linear_cross_entropy"):  # that kernel has the gradients by the end of the forward
        model = llama()
        expected = gradients(copy.deepcopy(model), lambda model: None)
        torch.testing.assert_close(gradients(ckpt.chunk_loss(model), double), expected)


def test_logits_that_a_hook_kept_cannot_be_read_after_the_weights_moved_unless_it_detached_them():
    model, kept = ckpt.chunk_loss(llama()), []
    with model.lm_head.register_forward_hook(lambda module, args, output: kept.append(output)):
        step(model)
    model.lm_head.register_forward_hook(lambda module, args, output: kept.append(output.detach()))
    with pytest.warns(ckpt.RecomputeWarning, match="calls detach on the logits"):
        step(model)
    torch.optim.SGD(model.parameters(), lr=1).step()
    with pytest.raises(ckpt.RecomputeError, match=r"logits\.detach"):
        kept[0].sum()
    assert kept[1].isfinite().all()


@pytest.mark.parametrize("bits", [4, 8])
def test_a_quantized_head_with_an_adapter(bits):
    bnb = pytest.importorskip("bitsandbytes")

    def make():
        model = llama()
        options = {"quant_type": "nf4"} if bits == 4 else {"has_fp16_weights": False, "threshold": 6.0}
        kind = bnb.nn.Linear4bit if bits == 4 else bnb.nn.Linear8bitLt
        model.lm_head = kind(WIDTH, VOCABULARY, bias=False, **options).to("cpu")
        setattr(model, f"is_loaded_in_{bits}bit", True)
        config = peft.LoraConfig(target_modules=["q_proj", "lm_head"], init_lora_weights=False, lora_dropout=0.2)
        return peft.get_peft_model(model, config).train()

    assert_same_training(make, step, 1e-4)
