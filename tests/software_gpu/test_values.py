"""The software GPU computes what a CPU does, and computing it changes nothing that the allocator sees."""

import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel

from ckpt import software_gpu
from tests import toys, zoo

pytestmark = [pytest.mark.gpu, pytest.mark.software_gpu]
KERNELS = [SDPBackend.FLASH_ATTENTION, SDPBackend.EFFICIENT_ATTENTION, SDPBackend.CUDNN_ATTENTION]


def distance(actual, expected):
    actual, expected = (torch.cat([t.detach().double().flatten().cpu() for t in side]) for side in (actual, expected))
    return float((actual - expected).norm() / expected.norm())


def results(model, *inputs):
    output = model(*inputs)
    output = getattr(output, "last_hidden_state", output)
    toys.loss_of(output.sin()).backward()
    return [output], [weight.grad for weight in model.parameters() if weight.grad is not None], list(model.buffers())


@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-4), (torch.bfloat16, 0.05)], ids=str)
@pytest.mark.parametrize("name", ["llama", "gpt2", toys.long("mixtral"), toys.long("gemma2")])
def test_a_language_model_has_the_cpus_output_and_gradients(name, dtype, tolerance):
    model, ids = zoo.build(name)[0].eval(), torch.randint(3, zoo.VOCABULARY, (2, 24))
    mask = (torch.arange(24) < torch.tensor([[24], [17]])).long()
    on_device = results(copy.deepcopy(model).to("cuda", dtype), ids.cuda(), *(name == "llama") * [mask.cuda()])
    on_cpu = results(model, ids, *(name == "llama") * [mask])
    assert max(map(distance, on_device[:2], on_cpu[:2])) < tolerance * (1 + 3 * (name == "mixtral"))


def test_convolutions_and_norms_have_the_cpus_output_gradients_and_statistics():
    model = nn.Sequential(
        nn.Conv2d(3, 8, 3),
        nn.BatchNorm2d(8),
        nn.Conv2d(8, 8, 3, groups=8),
        nn.LogSigmoid(),
        nn.ConvTranspose2d(8, 4, 3, stride=2),
        nn.RMSNorm([13, 13]),
    )
    x = torch.randn(2, 3, 10, 10)
    assert max(map(distance, results(copy.deepcopy(model).cuda(), x.cuda()), results(model, x))) < 1e-4


@pytest.mark.parametrize("kernel", KERNELS, ids=lambda kernel: kernel.name)
def test_attention_with_dropout_has_the_gradients_of_autograd_under_the_same_mask(kernel):
    """With the identity for values, the output is the probabilities after dropout, and so shows the mask."""
    q, k, upstream = (torch.randn(2, 2, 32, 32, dtype=torch.float16) for _ in range(3))
    leaves = [t.requires_grad_() for t in (q, k, torch.eye(32, dtype=torch.float16).repeat(2, 2, 1, 1))]
    with sdpa_kernel(kernel):
        out, other = (F.scaled_dot_product_attention(*(t.cuda() for t in leaves), dropout_p=0.25) for _ in range(2))
    kept = out.cpu() != 0
    assert kept.float().mean() == pytest.approx(0.75, abs=0.03)
    assert not torch.equal(out, other)
    expected = ((q.float() @ k.float().mT / 32**0.5).softmax(-1) * kept / 0.75) @ leaves[2].float()
    gradients = (torch.autograd.grad(result, leaves, upstream.to(result)) for result in (out, expected))
    assert max(distance([out], [expected]), distance(*gradients)) < 0.005


@sdpa_kernel(SDPBackend.FLASH_ATTENTION)
def test_packed_attention_has_the_output_and_gradients_of_each_sequence_alone():
    varlen = pytest.importorskip("torch.nn.attention.varlen")
    packed, ends = torch.randn(3, 12, 2, 16, requires_grad=True), torch.tensor([0, 5, 12], dtype=torch.int32).cuda()
    parts = (F.scaled_dot_product_attention(*part.transpose(1, 2)[:, None])[0] for part in packed.split([5, 7], 1))
    outs = torch.cat(list(parts), 1).transpose(0, 1), varlen.varlen_attn(*packed.cuda().half(), ends, ends, 7, 7)
    expected, found = ([out, *torch.autograd.grad(out.square().sum(), packed)] for out in outs)
    assert max(map(distance, found, expected)) < 0.01


def test_draws_follow_the_devices_generator_alone():
    ones, state, on_cpu = torch.ones(256, device="cuda"), torch.cuda.get_rng_state(), torch.get_rng_state()
    first, second = F.dropout(ones), F.dropout(ones)
    torch.cuda.set_rng_state(state)
    assert torch.equal(F.dropout(ones), first) and not torch.equal(first, second)
    assert torch.equal(torch.get_rng_state(), on_cpu)


def test_a_python_number_promotes_as_on_a_cpu():
    for x in (torch.tensor(3, dtype=torch.bfloat16), torch.arange(4), torch.arange(4.0).double()):
        for function in (lambda x: x * 0.1, lambda x: 2**x, lambda x: x % 2, lambda x: 1 - x):
            torch.testing.assert_close(function(x.cuda()).cpu(), function(x), rtol=0, atol=0)


def test_results_that_are_sized_by_values_wait_for_the_device():
    x = torch.tensor([3, 0, 3, 1], device="cuda")
    before = software_gpu.counters()
    found = x[x > 0], x.unique(), x.bincount()
    assert (software_gpu.counters() - before).waits == 3
    assert [item.tolist() for item in found] == [[3, 3, 1], [0, 1, 3], [1, 1, 0, 2]]


def test_a_graph_computes_nothing_until_it_is_replayed_and_then_draws_what_eager_calls_do():
    graph, x, total = torch.cuda.CUDAGraph(), torch.ones(64, device="cuda"), torch.zeros(64, device="cuda")
    with torch.cuda.graph(graph):
        total += F.dropout(x) + 4 * F.dropout(x)
    torch.cuda.synchronize()  # torch 2.11 fills in the generator's state on the capture's stream, with no wait
    assert not total.any()
    x.fill_(3)
    toys.seed()
    for _ in range(2):
        graph.replay()
    toys.seed()
    assert torch.equal(total, sum(F.dropout(x) + 4 * F.dropout(x) for _ in range(2)))


def test_a_capture_refuses_to_read_the_device():
    x = torch.ones(1, device="cuda")
    with pytest.raises(RuntimeError, match="when stream is capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.item()


def test_a_capture_refuses_to_wait_for_its_own_event():
    x = torch.ones(1, device="cuda")
    with pytest.raises(RuntimeError, match="when stream is capturing"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        x.add_(1)
        torch.cuda.current_stream().record_event().synchronize()


@pytest.mark.parametrize(("pinned", "non_blocking", "waits"), [(0, 0, 1), (0, 1, 1), (1, 0, 1), (1, 1, 0)])
def test_a_copy_to_the_host_waits_once_unless_it_is_pinned_and_not_blocking(pinned, non_blocking, waits):
    x, host = torch.ones(8, device="cuda"), torch.empty(8, pin_memory=bool(pinned))
    before = software_gpu.counters()
    host.copy_(x, non_blocking=bool(non_blocking))
    assert (software_gpu.counters() - before).waits == waits


def test_with_small_values_what_comes_of_a_large_tensor_is_zero_and_with_none_every_read_is():
    with software_gpu.values_for("small"):
        assert (torch.ones(2**18, device="cuda").sum(), torch.ones(2**20, device="cuda").sum()) == (2**18, 0)
    with software_gpu.values_for("none"):
        assert torch.ones(8).cuda().cpu().tolist() == [0] * 8


def test_the_allocator_and_the_counters_move_alike_under_every_setting():
    def figures(values):
        with software_gpu.values_for(values):
            torch.cuda.reset_peak_memory_stats()
            before, there = software_gpu.counters(), torch.cuda.memory_allocated()
            toys.one_step(model)
            model.zero_grad()
            return torch.cuda.max_memory_allocated() - there, software_gpu.counters() - before

    model = toys.Net().cuda()
    figures("all")
    assert figures("all") == figures("small") == figures("none")
    assert figures("none")[1].launches > 100


def test_a_kernel_whose_values_cannot_be_computed_is_refused():
    with pytest.raises(
        NotImplementedError, match=r"cannot compute the values of aten::batch_norm_stats.*--values none"
    ):
        torch.batch_norm_stats(torch.ones(2, 4, device="cuda"), 1e-5)
    with pytest.raises(RuntimeError, match="no recurrent nets"):
        nn.LSTM(4, 4).cuda()(torch.ones(2, 1, 4, device="cuda"))
    kernel = torch.cuda.jiterator._create_jit_fn("template <typename T> T twice(T x) { return 2 * x; }")
    with pytest.raises(RuntimeError, match=r"cannot compute the values of .* --values small"):
        kernel(torch.ones(4, device="cuda"))


@pytest.mark.parametrize("mode", ["sum", "mean", "max"])
def test_embedding_bags_have_a_cpus_gradients(mode):
    bags, ids, offsets = nn.EmbeddingBag(20, 8, mode=mode), torch.randint(20, (12,)), torch.tensor([0, 3, 3, 7])
    on_device = copy.deepcopy(bags).cuda()
    bags(ids, offsets).square().sum().backward()
    on_device(ids.cuda(), offsets.cuda()).square().sum().backward()
    torch.testing.assert_close(on_device.weight.grad.cpu(), bags.weight.grad)


def test_a_result_that_is_sized_by_values_may_be_written_to_out():
    out = torch.empty(0, dtype=torch.long, device="cuda")
    torch.nonzero(torch.tensor([0, 5, 0, 7]).cuda(), out=out)
    assert out.tolist() == [[1], [3]]


def test_segments_are_summed_though_the_host_code_reads_their_lengths():
    sums = torch.segment_reduce(torch.arange(4.0).cuda(), "sum", lengths=torch.tensor([1, 3]).cuda())
    assert sums.tolist() == [0, 6]


def test_a_sparse_matmul_is_refused():
    with pytest.raises(RuntimeError, match="cusparseSpMM"):
        torch.eye(3).to_sparse_csr().cuda() @ torch.ones(3, 2, device="cuda")
