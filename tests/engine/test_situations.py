"""The program behaves as it does with no checkpointing, or raises an error that says why."""

import contextlib
import threading

import peft
import pytest
import torch
import transformers as hf
from torch.utils._python_dispatch import TorchDispatchMode

import ckpt
from ckpt.memory.meter import Meter
from tests import toys, zoo
from tests.situations import SITUATIONS
from tests.toys import TOKENS, Net, batch, loss_of

POLICIES = ["selective", "full", "uniform:2"]
every_policy = pytest.mark.parametrize("policy", POLICIES)
both_engines = pytest.mark.parametrize("engine", ["auto", "rerun"])


@both_engines
@every_policy
@pytest.mark.parametrize("name", SITUATIONS)
def test_the_same_as_with_no_checkpointing(name, policy, engine):
    toys.assert_same_training(*SITUATIONS[name], policy, engine=engine)


@pytest.mark.parametrize("policy", ["full+offload", toys.long("selective+offload"), toys.long("uniform:2+offload")])
@pytest.mark.parametrize("name", SITUATIONS)
def test_the_same_with_offload(name, policy):
    toys.assert_same_training(*SITUATIONS[name], policy)


@pytest.mark.parametrize("name", ["ReturnsAViewThatWasWrittenOver", "TorchCheckpointInside"])
def test_the_same_under_auto(name):
    toys.assert_same_training(*SITUATIONS[name], "auto:1GiB")


class _Reached(Exception):
    pass


def kept_at_the_first_backward(make, program, policy, monkeypatch):
    toys.seed()
    model = ckpt.apply(make(), policy)
    meter = Meter(torch.device("cpu"))

    def stop(*args, **kwargs):
        mark("backward")
        raise _Reached

    with monkeypatch.context() as patch, meter as mark, pytest.raises(_Reached):
        patch.setattr(torch.autograd, "backward", stop)
        program(model)
    return meter.readings["backward"].allocated


# These run a backward of their own, or have no activations.
_NO_PLAIN_BACKWARD = {"gradient_penalty", "gradients_of_some_weights_only", "batched_gradients", "empty_batch"}


@pytest.mark.parametrize("name", [name for name in SITUATIONS if name not in _NO_PLAIN_BACKWARD])
def test_the_memory_is_still_saved(name, monkeypatch):
    plain, selective, full, uniform = (
        kept_at_the_first_backward(*SITUATIONS[name], policy, monkeypatch) for policy in ("none", *POLICIES)
    )
    assert selective <= 0.85 * plain
    assert uniform <= 1.01 * full <= 0.4 * plain


def llama(**changes):
    config = zoo.CONFIGS["llama"]()
    config.update({"num_hidden_layers": 3, **changes})
    return hf.LlamaForCausalLM(config).train()


def tokens():
    return torch.randint(3, zoo.VOCABULARY, (2, 12))


def lora_with_two_adapters():
    config = peft.LoraConfig(target_modules="all-linear", init_lora_weights=False)
    model = peft.get_peft_model(llama(), config, adapter_name="one")
    model.add_adapter("other", config)
    return model


def two_adapters_then_one_backward(model):
    ids, loss = tokens(), 0
    for adapter in ("one", "other"):
        model.set_adapter(adapter)
        loss = loss + model(ids, labels=ids).loss
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("lora" in name)
    loss.backward()


def cache_on_with_padding(model):
    ids = tokens()
    output = model(ids, attention_mask=(torch.arange(12) >= torch.tensor([[0], [4]])).long(), labels=ids)
    output.loss.backward()
    return [layer.keys for layer in output.past_key_values.layers]


def training_after_a_prefill(model):
    with torch.no_grad():
        cache = model(tokens()).past_key_values
    ids = tokens()
    model(ids, past_key_values=cache, labels=ids).loss.backward()
    return cache.get_seq_length()


def prefix_tuned():
    return peft.get_peft_model(llama(), peft.PrefixTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=4))


def language_model_step(model):
    ids = tokens()
    model(ids, labels=ids).loss.backward()


@both_engines
@every_policy
@pytest.mark.parametrize(
    ("make", "program"),
    [
        (lora_with_two_adapters, two_adapters_then_one_backward),
        (lambda: llama(use_cache=True), cache_on_with_padding),
        (lambda: llama(use_cache=True), training_after_a_prefill),
        (prefix_tuned, language_model_step),
    ],
)
def test_adapters_and_caches_behave_as_with_no_checkpointing(make, program, policy, engine):
    toys.assert_same_training(make, program, policy, steps=2, engine=engine)


def test_selective_keeps_the_sum_of_a_layer_and_its_adapter_rather_than_both():
    ids = torch.randint(3, zoo.VOCABULARY, (2, 48))

    def kept(model):
        step = lambda model: loss_of(model(ids).logits)  # noqa: E731
        return ckpt.measure(ckpt.apply(model, "selective"), step).activations

    adapted = peft.get_peft_model(llama(), peft.LoraConfig(target_modules="all-linear", r=2))
    assert kept(adapted) <= 1.05 * kept(llama())


@both_engines
@every_policy
def test_a_keyword_tensor_refilled_before_the_backward_is_an_error(policy, engine):
    class Biased(toys.Layer):
        def forward(self, x, bias):
            return x + self.mlp((x + bias).sin())

    model, bias = ckpt.apply(Net(Biased), policy, engine=engine), torch.randn(TOKENS, 1)
    toys.seed()
    loss = loss_of(model(batch(), bias=bias))
    bias.normal_()
    with pytest.raises(ckpt.RecomputeError, match=r"layers\.\d: a tensor of shape \[24, 1\].*modified in place"):
        loss.backward()


@both_engines
def test_a_mask_refilled_through_numpy_is_an_error_on_any_step(engine):
    model, array = ckpt.apply(Net(), "full", engine=engine), torch.randn(TOKENS, TOKENS).numpy()
    for _ in range(2):
        loss_of(model(batch(), mask=torch.from_numpy(array))).backward()
    loss = loss_of(model(batch(), mask=torch.from_numpy(array)))
    array *= 2
    with pytest.raises(ckpt.RecomputeError, match="modified in place"):
        loss.backward()


@both_engines
@every_policy
def test_an_optimizer_step_before_the_backward_is_an_error_as_in_plain_autograd(policy, engine):
    model = ckpt.apply(Net(), policy, engine=engine)
    loss = loss_of(model(batch()))
    with torch.no_grad():
        model.layers[1].up.weight.mul_(2)
    with pytest.raises(ckpt.RecomputeError, match="modified"):
        loss.backward()


@both_engines
@every_policy
def test_overwriting_a_saved_tensor_is_an_error_as_in_plain_autograd(policy, engine):
    class Overwrites(toys.Layer):
        def act(self, h):
            return h.sigmoid().mul_(2)

    with pytest.raises(RuntimeError, match="inplace operation"):
        toys.one_step(Net(Overwrites))
    with pytest.raises(ckpt.RecomputeError, match="inplace operation"):
        toys.one_step(ckpt.apply(Net(Overwrites), policy, engine=engine))


def per_sample_gradients(model):
    def loss(weights, sample):
        return loss_of(torch.func.functional_call(model.eval(), weights, sample))

    weights = {name: weight.detach() for name, weight in model.named_parameters()}
    with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
        return list(torch.func.vmap(torch.func.grad(loss), (None, 0))(weights, batch()).values())


def under_torch_checkpoint(model):
    loss_of(torch.utils.checkpoint.checkpoint(model, batch(), use_reentrant=False)).backward()


class RoundsMatmuls(TorchDispatchMode):
    def __init__(self, in_place):
        super().__init__()
        self.in_place = in_place

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op is not torch.ops.aten.addmm.default:
            return result
        return result.copy_(result.bfloat16()) if self.in_place else result.bfloat16().float()


def rounding(forward, backward, in_place=False):
    def program(model):
        with RoundsMatmuls(in_place) if forward else contextlib.nullcontext():
            loss = loss_of(model(batch()))
        with RoundsMatmuls(in_place) if backward else contextlib.nullcontext():
            loss.backward()

    return program


@both_engines
@every_policy
@pytest.mark.parametrize(
    ("program", "cause"),
    [
        (per_sample_gradients, "torch.func"),
        (under_torch_checkpoint, "inside another checkpoint"),
        (rounding(forward=True, backward=False), "changes results"),
        (rounding(forward=True, backward=True, in_place=True), "changes results"),
    ],
)
def test_where_exactness_costs_the_saving_it_warns_once(program, cause, policy, engine):
    with pytest.warns(ckpt.RecomputeWarning, match=cause) as caught:
        toys.assert_same_training(Net, program, policy, engine=engine)
    assert len([item for item in caught if item.category is ckpt.RecomputeWarning]) == 1


@both_engines
@pytest.mark.parametrize("in_place", [False, True])
def test_a_mode_around_the_backward_alone_does_not_reach_the_recompute(engine, in_place):
    toys.assert_same_training(Net, rounding(forward=False, backward=True, in_place=in_place), "full", engine=engine)


def test_a_mode_that_only_watches_sees_the_real_saving():
    x = batch()

    def watched(model):
        with toys.Operators():
            return loss_of(model(x))

    assert toys.kept_ratio(Net, watched, "full") < 0.07


@both_engines
@every_policy
def test_saved_tensor_hooks_around_the_model_receive_what_is_kept(policy, engine):
    def offload():
        return torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().numpy().copy(), torch.from_numpy)

    def forward(model):
        with offload():
            return loss_of(model(batch()))

    toys.assert_same_training(Net, lambda model: forward(model).backward(), policy, engine=engine)
    model = ckpt.apply(Net(), policy, engine=engine)
    assert ckpt.measure(model, forward).activations < 1000


def test_saved_tensor_hooks_that_lose_precision_are_an_error():
    model = ckpt.apply(Net(), "full")
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().bfloat16(), lambda t: t.float()):
        loss = loss_of(model(batch()))
    with pytest.raises(ckpt.RecomputeError, match="came back changed"):
        loss.backward()


def test_is_recomputing_is_true_only_while_a_layer_is_rerun():
    seen = []

    class Asking(toys.Layer):
        def act(self, h):
            seen.append(ckpt.is_recomputing())
            return h.sin()

    toys.one_step(ckpt.apply(Net(Asking), "full"))
    assert seen == [False] * 3
    toys.one_step(ckpt.apply(Net(Asking), "full", engine="rerun"))
    assert seen[3:] == [False] * 3 + [True] * 3
    assert not ckpt.is_recomputing()


@pytest.mark.parametrize("later", [lambda h: (2 * h).sin(), lambda h: h.sin().sin()])
def test_a_rerun_that_takes_another_path_is_an_error(later):
    class Moody(toys.Layer):
        def act(self, h):
            return later(h) if ckpt.is_recomputing() else (3 * h).sin()

    with pytest.raises(ckpt.RecomputeError, match=r"layers\.2: running the layer again gave"):
        toys.one_step(ckpt.apply(Net(Moody), "full", engine="rerun"))


@every_policy
def test_two_threads_train_two_models(policy):
    class Noisy(toys.Layer):
        """Draws from the generator that the threads share, and notes the mask that the gradient must match."""

        def forward(self, x):
            noise = torch.empty_like(x).uniform_()
            self.expected = (x.detach() * noise).cos() * noise
            return (x * noise).sin() + 0 * self.mlp(x.detach())

    def train(results):
        block = ckpt.apply(Net(Noisy), policy).layers[0]
        for _ in range(40):
            x = torch.randn(64, 64, toys.WIDTH, requires_grad=True)
            block(x).sum().backward()
            results.append(torch.equal(x.grad, block.expected))

    results = []
    threads = [threading.Thread(target=train, args=(results,)) for _ in range(2)]
    for thread in threads:
        thread.start()
    for thread in threads:
        thread.join()
    assert results == [True] * 80
