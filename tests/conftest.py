import collections
import contextlib
import fcntl
import gc
import logging
import os

import pytest
import torch

import ckpt.with_torch  # noqa: F401 (now, before a fixture patches something that it refers to)
from ckpt import software_gpu
from ckpt.engine.auto import gauge
from tests import waits

# cuBLAS reads this when it starts, and needs it to be deterministic.
os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
os.environ.setdefault("USE_HUB_KERNELS", "0")  # on CUDA, Transformers would go to the network for them
# The models are tiny, and the tests run in several processes.
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"  # for the commands that they start
# Liger logs an exception from inside its first call. pytest would hold it, and with it that layer's tensors.
logging.getLogger("liger_kernel").setLevel(logging.ERROR)
EITHER_DEVICE = {"device", "two_ranks", "four_ranks"}  # fixtures


def pytest_addoption(parser):
    parser.addoption("--all-operators", action="store_true", help="sweep all of torch's operator database")
    parser.addoption("--long", action="store_true", help="also run the tests marked long")
    parser.addoption("--only", choices=("cpu", "gpu"), help="the tests without, or with, the mark gpu")
    parser.addoption("--without-wait", choices=waits.WAITS, help="take one of ckpt's waits out, to see tests fail")
    parser.addoption("--examples", type=int, default=200, help="how many random layers to try")
    parser.addoption("--interrupts", type=int, default=20, help="how many interrupts to try under each policy")
    parser.addoption("--plans", type=int, default=1, help="how many plans for random models to try")


def pytest_collection_modifyitems(config, items):
    """A test that a CPU runs too takes four times as long on the software GPU. So most of its cases there are long.

    Ranks are slower still, so of their tests only the first in each file is not.
    """
    cases = collections.Counter()
    for item in items:
        is_twin = item.get_closest_marker("gpu") and not EITHER_DEVICE.isdisjoint(item.fixturenames)
        if is_twin and not (item.get_closest_marker("long") or item.path.parent.name == "packages"):
            cases[key := item.function if "device" in item.fixturenames else item.path] += 1
            if cases[key] > 1:
                item.add_marker(pytest.mark.long)
    if only := config.getoption("--only"):
        items[:] = [item for item in items if bool(item.get_closest_marker("gpu")) == (only == "gpu")]


def pytest_runtest_setup(item):
    marked = item.get_closest_marker
    if marked("gpu") and not torch.cuda.is_available():
        pytest.skip(os.environ.get("CKPT_WHY_NO_GPU", "needs a CUDA device; scripts/test provides one"))
    if marked("gpu") and marked("real_card") and software_gpu.is_running():
        pytest.skip(f"needs a real card: {marked('real_card').args[0]}")
    if marked("software_gpu") and not software_gpu.is_running():
        pytest.skip("needs the software GPU's checks or counters; run it under scripts/cuda")
    on_real_card = marked("gpu") and not software_gpu.is_running()
    if marked("long") and not (item.config.getoption("--long") or on_real_card):
        pytest.skip("needs --long")


@pytest.fixture(autouse=True)
def values_on_the_software_gpu(request):
    """The CPU would take hours over a model of real size."""
    is_large = request.node.get_closest_marker("real_size") and software_gpu.is_running()
    with software_gpu.values_for("small") if is_large else contextlib.nullcontext():
        yield


@pytest.fixture(autouse=True)
def share_of_a_real_card(request, tmp_path_factory):
    """pytest's workers use one card. A test marked `whole_card` waits until it is alone there."""
    marked = request.node.get_closest_marker
    if not marked("gpu") or software_gpu.is_running():
        yield
        return
    folder = tmp_path_factory.getbasetemp().parent
    with open(folder / "card.lock", "a") as lock:
        with open(folder / "queue.lock", "a") as queue:  # while one test waits for the card, no other starts
            fcntl.flock(queue, fcntl.LOCK_EX)
            fcntl.flock(lock, fcntl.LOCK_EX if marked("whole_card") else fcntl.LOCK_SH)
        yield
        if marked("real_size"):
            gc.collect()
            torch.cuda.empty_cache()


@pytest.fixture(autouse=True)
def streams_at_rest(request):
    """A backward that a test broke off leaves work on side streams, which would race with the next test's."""
    yield
    if request.node.get_closest_marker("gpu") and torch.cuda.is_initialized():
        torch.cuda.synchronize()


@pytest.fixture(autouse=True)
def wait_taken_out(request):
    wait = request.config.getoption("--without-wait")
    with waits.without(wait) if wait else contextlib.nullcontext():
        yield


@pytest.fixture(scope="module", autouse=True)
def quick_collections():
    """`measure` runs the collector, which would otherwise go through all of torch and Transformers each time."""
    gc.collect()
    gc.freeze()


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return torch.device(request.param)


@pytest.fixture
def deterministic():
    """It also fills new memory with NaN."""
    torch.use_deterministic_algorithms(True)
    yield
    torch.use_deterministic_algorithms(False)


@pytest.fixture
def repeatable(device, request):
    """Makes two plain runs bit-identical on CUDA too, so that a checkpointed run must be."""
    if device.type == "cuda":
        request.getfixturevalue("deterministic")


@pytest.fixture
def no_collector():
    gc.collect()
    gc.disable()
    yield
    gc.enable()


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


@pytest.fixture(autouse=True)
def device_to_itself():
    """Under `auto` the models on a device make room for each other, also those that earlier tests left about."""
    gauge.gauge_for.cache_clear()
