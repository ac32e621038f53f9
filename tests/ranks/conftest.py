import pytest
import torch

from tests.ranks.pool import Pool


def pool_of(ranks):
    too_few = pytest.mark.skipif(torch.cuda.device_count() < ranks, reason=f"needs {ranks} CUDA devices")

    @pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, too_few])])
    def fixture(request, tmp_path_factory):
        pool = Pool(ranks, request.param, tmp_path_factory)
        yield pool
        pool.close()

    return fixture


two_ranks, four_ranks = pool_of(2), pool_of(4)
