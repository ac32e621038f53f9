"""Two real processes over gloo: DDP, FSDP2, and layer inputs split across ranks."""

import datetime

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard

import ckpt
from tests import toys
from tests.toys import Net, batch, loss_of


def gradients(policy, prepare, **options):
    toys.seed()
    model = ckpt.apply(prepare(Net(depth=4)), policy, **options)
    for _ in ("first step", "steady step"):
        loss_of(model(batch())).backward()
    found = [p.grad.to_local() if hasattr(p.grad, "to_local") else p.grad for p in model.parameters()]
    x = batch()
    return found, toys.first_step(model, lambda model: loss_of(model(x)), x.device)[0]


def sharded(model):
    for module in (*model.layers, model):
        fully_shard(module, mesh=dist.device_mesh.init_device_mesh("cpu", (2,)))
    return model


def check_rank(rank, store):
    torch.set_num_threads(1)
    dist.init_process_group("gloo", f"file://{store}", datetime.timedelta(seconds=60), 2, rank)
    for prepare in (torch.nn.parallel.DistributedDataParallel, sharded):
        expected, plain = gradients("none", prepare)
        for policy, share in (("selective", 0.65), ("full", 0.15), ("uniform:2", 0.15)):
            found, kept = gradients(policy, prepare)
            assert toys.same(expected, found), policy
            assert kept < share * plain, policy

    expected, _ = gradients("none", lambda model: model)
    for engine in ("replay", "rerun"):
        found, kept = gradients("full+distribute", lambda model: model, group=dist.group.WORLD, engine=engine)
        assert toys.same(expected, found)
        assert kept == pytest.approx(4 * batch().nbytes / 2, rel=0.03)
    dist.destroy_process_group()


def test_each_rank_has_the_plain_gradients_and_keeps_less(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.multiprocessing.spawn(check_rank, (tmp_path / "store",), nprocs=2)
