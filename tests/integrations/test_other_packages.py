"""What other packages do that a policy must allow for. Each is played here as that package's source has it."""

import collections
import contextvars
import functools
import subprocess
import sys
import threading
import warnings
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
import torch.utils.checkpoint
import transformers as hf
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

import ckpt
from ckpt.engine.offload import host_limit
from ckpt.engine.runtime import randomness
from tests import commands, tiles, toys
from tests.tiles import small_tiles  # noqa: F401 (a fixture)
from tests.toys import WIDTH, Layer, Net

POLICIES = [("selective", "auto"), ("full", "auto"), ("full", "rerun"), ("uniform:2+offload", "auto")]


class AccumulatingLinear(torch.autograd.Function):
    """As Megatron's does, its backward finds where to put the weight's gradient on the saved weight."""

    @staticmethod
    def forward(ctx, x, bias, weight):
        ctx.save_for_backward(x, bias, weight)
        return x @ weight.T

    @staticmethod
    def backward(ctx, gradient):
        x, _, weight = ctx.saved_tensors
        weight.main_grad += gradient.flatten(0, -2).T @ x.flatten(0, -2)
        weight.grad_added_to_main_grad = True
        return gradient @ weight, None, None


@pytest.mark.parametrize(("policy", "engine"), POLICIES)
def test_a_saved_weight_keeps_its_attributes(policy, engine, device):
    class Accumulating(Layer):
        def mlp(self, x):
            return self.down(F.gelu(AccumulatingLinear.apply(x, None, self.up.weight)))

    def program(model):
        weights = [layer.up.weight for layer in model.layers]
        for weight in weights:
            weight.main_grad, weight.grad_added_to_main_grad = torch.zeros_like(weight), False
        toys.one_step(model)
        return [[weight.main_grad, weight.grad_added_to_main_grad] for weight in weights]

    toys.assert_same_training(lambda: Net(Accumulating).to(device), program, policy, engine=engine)


def test_a_weight_that_an_operator_inside_a_function_saved_is_not_taken_for_the_functions_own():
    class Inner(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            with torch.enable_grad():
                result = ((leaf := x.detach().requires_grad_()) * weight).tanh()
                ctx.save_for_backward(*torch.autograd.grad(result.sum(), leaf))
            return result.detach()

        @staticmethod
        def backward(ctx, gradient):
            return gradient * ctx.saved_tensors[0], None

    class Using(Layer):
        def act(self, h):
            self.up.bias.is_marked = True
            return Inner.apply(h, self.up.bias)

    toys.assert_same_training(lambda: Net(Using), toys.one_step, "full")


ALLOCATOR = contextvars.ContextVar("allocator")  # Triton keeps its own in one


class Allocating(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x)
        return x.sin() * ALLOCATOR.get()

    @staticmethod
    def backward(ctx, gradient):
        return 2 * gradient * ctx.saved_tensors[0].cos()


@torch.library.custom_op("tests::allocating", mutates_args=())
def allocating(x: torch.Tensor) -> torch.Tensor:
    return 2 * x * (ALLOCATOR.get() / 2)


allocating.register_autograd(lambda ctx, gradient: 2 * gradient)
DECLARED = ckpt.token_wise(type("Declared", (Allocating,), {}))


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize(("policy", "engine"), [*POLICIES, ("full+tile", "auto")])
@pytest.mark.parametrize(
    "kernel", [Allocating.apply, DECLARED.apply, allocating], ids=["Function", "tiled", "operator"]
)
def test_a_recompute_in_another_thread_has_the_forwards_context_variables(kernel, policy, engine):
    def program(model):
        def forward():
            ALLOCATOR.set(2.0)
            return toys.loss_of(model(toys.batch()))

        backward = threading.Thread(target=contextvars.copy_context().run(forward).backward)
        backward.start()
        backward.join()

    make = functools.partial(Net, type("Varied", (Layer,), {"act": lambda self, h: kernel(h)}))
    model = tiles.assert_same_to_rounding(make, program, policy, engine=engine)
    assert all(layer.dropped or layer.tiles for layer in ckpt.status(model).layers)


@pytest.mark.usefixtures("small_tiles")
@pytest.mark.parametrize("kind", [list, collections.UserList])
@pytest.mark.parametrize(("policy", "engine"), [("full", "auto"), ("full", "rerun"), ("full+tile", "auto")])
def test_a_context_variable_that_collects_hidden_states_is_neither_held_nor_added_to(policy, engine, kind):
    collector, model = contextvars.ContextVar("collector", default=None), ckpt.apply(Net(), policy, engine=engine)
    for layer in model.layers:  # as Transformers does
        layer.up.register_forward_hook(lambda module, args, output: (collector.get() or [[]])[0].append(output))
    token = collector.set(collected := kind([[]]))
    loss = toys.loss_of(model(toys.batch()))
    collector.reset(token)
    assert sys.getrefcount(collected) == 2
    loss.backward()
    assert len(collected[0]) == 3


RUNS = []


def attention(q, k, v):
    RUNS.append(None)
    return ((q @ k.mT).softmax(-1) @ v).clone()


@torch.library.custom_op("_flash_attn2_9e27194_dirty::_flash_attn_forward", mutates_args=())
def hub_operator(q: torch.Tensor, k: torch.Tensor, v: torch.Tensor) -> torch.Tensor:
    return attention(q, k, v)


class FlashAttnFunc(torch.autograd.Function):
    kernel = staticmethod(attention)

    @staticmethod
    def forward(ctx, q, k, v):
        ctx.save_for_backward(q, k, v, result := FlashAttnFunc.kernel(q, k, v))
        return result

    @staticmethod
    def backward(ctx, gradient):
        return tuple(gradient * ctx.saved_tensors[3] + tensor for tensor in ctx.saved_tensors[:3])


hub_operator.register_autograd(
    FlashAttnFunc.backward, setup_context=lambda ctx, inputs, output: ctx.save_for_backward(*inputs, output)
)


@pytest.mark.parametrize(("kernel", "name"), [(hub_operator, "flash-attn 2"), (FlashAttnFunc.apply, "flash-attn")])
def test_selective_never_redoes_flash_attn_from_the_hub(kernel, name):
    class Fused(Layer):
        def attend(self, x, mask=None):
            return self.proj(kernel(*self.qkv(self.norm1(x)).chunk(3, -1)))

    toys.assert_same_training(lambda: Net(Fused), toys.one_step, "selective")
    model, x = ckpt.apply(Net(Fused), "selective"), toys.batch()
    report = ckpt.measure(model, lambda model: toys.loss_of(model(x)))
    RUNS.clear()
    toys.one_step(model)
    assert (len(RUNS), {layer.attention for layer in report.layers}) == (3, {name})


@pytest.mark.gpu
def test_nor_torchs_varlen_attn():
    varlen = pytest.importorskip("torch.nn.attention.varlen")

    class Packed(Layer):
        def attend(self, x, mask=None):
            q, k, v = self.qkv(self.norm1(x)).flatten(0, 1).unflatten(-1, (3, 2, -1)).unbind(1)
            ends = torch.arange(0, len(q) + 1, toys.TOKENS, dtype=torch.int32, device=x.device)
            return self.proj(varlen.varlen_attn(q, k, v, ends, ends, toys.TOKENS, toys.TOKENS).reshape(x.shape))

    model, x = ckpt.apply(Net(Packed).cuda().bfloat16(), "selective"), toys.batch(device="cuda").bfloat16()
    for _ in range(2):
        with sdpa_kernel(SDPBackend.FLASH_ATTENTION):
            seen = toys.operators_of(model, lambda model: toys.loss_of(model(x)))
    assert seen.count("_varlen_attn") == 3
    assert all(layer.dropped for layer in ckpt.status(model).layers)


@pytest.mark.parametrize("kind", [nn.MultiheadAttention, nn.TransformerEncoderLayer])
@pytest.mark.parametrize("held_by", ["a closure", "a list", "an argument"])
def test_a_frozen_fused_module_that_is_no_submodule_takes_its_own_kernel(kind, held_by):
    frozen = kind(WIDTH, 4, batch_first=True).eval().requires_grad_(False)

    def call(module, x):
        with torch.no_grad():
            return module(x, x, x, need_weights=False)[0] if kind is nn.MultiheadAttention else module(x)

    class InAClosure(Layer):
        def forward(self, x):
            return super().forward(x) + call(frozen, x)

    class Elsewhere(Layer):
        def forward(self, x, helper=None):
            return super().forward(x) + call(helper or self.helpers[0], x)

    def make():
        model = Net(InAClosure if held_by == "a closure" else Elsewhere)
        for layer in model.layers:
            layer.helpers = (frozen,) * (held_by == "a list")
        return model

    options = {"helper": frozen} if held_by == "an argument" else {}
    toys.assert_same_training(make, lambda model: toys.loss_of(model(toys.batch(), **options)).backward(), "full")


@pytest.mark.filterwarnings("ignore:.*jit")
@pytest.mark.skipif(not hasattr(torch.jit, "script"), reason="this torch has no jit.script")
def test_a_layer_may_have_a_scripted_submodule():
    class Scripted(Layer):
        def __init__(self):
            super().__init__()
            self.norm2 = torch.jit.script(nn.Tanh())

    toys.assert_same_training(lambda: Net(Scripted), toys.one_step, "full")


def reentrant(function):
    return functools.partial(torch.utils.checkpoint.checkpoint, function, use_reentrant=True)


def test_a_reentrant_checkpoint_around_each_layer_is_noticed_and_nothing_runs_a_third_time():
    def wrapped(model):
        for layer in model.layers:  # as verl does
            layer.forward = reentrant(layer.forward)
        return model

    x = toys.batch()
    step = lambda model: toys.loss_of(model(x))  # noqa: E731
    with pytest.warns(ckpt.RecomputeWarning, match="inside another checkpoint"):
        ours = toys.operators_of(wrapped(ckpt.apply(Net(), "full")), step)
    assert ours.count("addmm") == toys.operators_of(wrapped(Net()), step).count("addmm")


def test_around_several_layers_it_leaves_work_for_the_policy():
    model = ckpt.apply(Net(), "full")
    toys.loss_of(reentrant(model)(toys.batch().requires_grad_())).backward()
    assert all(layer.dropped for layer in ckpt.status(model).layers)


def hf_grad_checkpoint_offload_wrapper(layer, *args, use_reentrant=None):  # axolotl's
    return layer(*args)


def llama_factorys(function):
    return functools.wraps(function, assigned=("__name__", "__self__"))(lambda *args: function(*args))


UNSLOTH = type("UnslothGradientCheckpointing", (torch.autograd.Function,), {})
CHECKPOINT = reentrant(None).func


@pytest.mark.parametrize(
    ("function", "replaced", "warns"),
    [
        (functools.partial(hf_grad_checkpoint_offload_wrapper, use_reentrant=True), None, True),
        (functools.partial(CHECKPOINT, use_reentrant=True), "HiddenStatesOffloadCheckpoint", True),
        (llama_factorys(UNSLOTH.apply), None, True),
        (llama_factorys(functools.partial(CHECKPOINT, use_reentrant=True)), None, False),
    ],
)
def test_a_trainers_own_offloading_is_not_dropped_in_silence(function, replaced, warns, monkeypatch):
    if replaced:
        monkeypatch.setattr(torch.utils.checkpoint, "CheckpointFunction", type(replaced, (), {}))
    config = hf.LlamaConfig(hidden_size=16, intermediate_size=16, num_hidden_layers=2, num_attention_heads=2)
    for policy in ("full", "full+offload"):
        model = ckpt.apply(hf.LlamaModel(config), policy)
        with warnings.catch_warnings(record=True, action="always") as seen:
            model._set_gradient_checkpointing(True, function)
        assert ["Use full+offload" in str(item.message) for item in seen] == [True] * (warns and policy == "full")


@pytest.mark.parametrize(
    ("variables", "ranks"),
    [
        ({}, 1),
        ({"LOCAL_WORLD_SIZE": "8"}, 8),
        ({"LOCAL_SIZE": "4"}, 4),
        ({"RAY_LOCAL_WORLD_SIZE": "4", "LOCAL_WORLD_SIZE": "1"}, 4),
        ({"OMPI_COMM_WORLD_LOCAL_SIZE": "2"}, 2),
        ({"SLURM_STEP_TASKS_PER_NODE": "4(x16),3"}, 4),
        ({"SLURM_STEP_TASKS_PER_NODE": "1(x2)", "LOCAL_WORLD_SIZE": "8"}, 8),
    ],
)
@pytest.mark.parametrize(
    ("own", "folder", "name"),
    [("0::/job/step", "", "memory.max"), ("4:memory:/job/step", "memory", "memory.limit_in_bytes")],
)
def test_the_host_budget_is_this_ranks_share_of_its_jobs_limit(variables, ranks, own, folder, name, tmp_path):
    (step := tmp_path / folder / "job" / "step").mkdir(parents=True)
    (step / name).write_text("max\n")
    (step.parent / name).write_text(f"{2**30}\n")
    (tmp_path / "own").write_text(f"1:cpu:/\n{own}\n")
    with (
        mock.patch.multiple(host_limit, _GROUPS=tmp_path, _OWN_GROUPS=tmp_path / "own"),
        mock.patch.dict("os.environ", variables, clear=True),
    ):
        assert host_limit.default_budget() == 3 * 2**28 // ranks


def test_mps_has_a_generator_to_rewind(monkeypatch):
    monkeypatch.setattr(torch.mps, "_default_mps_generator", generator := torch.Generator())
    assert randomness.default_generator(torch.device("mps")) is generator


def test_nothing_needs_what_windows_lacks(monkeypatch):
    for name in ("os.sysconf", "mmap.MAP_PRIVATE"):
        monkeypatch.delattr(name)
    for policy in ("auto:50%", "full+offload"):
        toys.assert_same_training(Net, toys.one_step, policy, steps=2)
    monkeypatch.setattr(sys, "platform", "win32")
    commands.assert_refused("Run it under WSL", "run --recompute full python")


@pytest.mark.gpu
@pytest.mark.long
def test_cuda_malloc_async_has_no_remark_on_record_stream(monkeypatch):
    monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", "backend:cudaMallocAsync")
    program = "import ckpt; from tests.toys import *; one_step(ckpt.apply(Net().cuda(), 'full'))"
    done = subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=False)
    assert (done.returncode, "record_stream" in done.stderr) == (0, False), done.stderr
