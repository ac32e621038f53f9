"""The rules for tiles against torch's own database of operators: a call that is put off gives what it gives whole."""

import functools
import itertools
import weakref

import pytest
import torch
from torch.utils._pytree import tree_leaves, tree_map_only

from ckpt.engine.tiling.deferred import Deferred
from ckpt.engine.tiling.sizes import Tokens
from ckpt.engine.tiling.terms import Axis
from ckpt.engine.tiling.tiler import TiledForward

PARTS = 8


@functools.cache
def operators():
    from torch.testing._internal.common_methods_invocations import op_db

    on_cpu = (op for op in op_db if torch.float64 in op.supported_dtypes("cpu") and "jiterator" not in op.name)
    return [op for op in on_cpu if "as_strided" not in op.name]  # its samples reach beyond a clone's memory


class Along(Tokens):
    """Takes one dimension for the tokens, whatever its size."""

    def __init__(self, tensor, dim):
        self.axis = Axis(dim, tensor.shape[dim], 2)
        self.length, self.tiles, self.least, self.numel, self.nbytes = tensor.shape[dim], 2, 1, 1, 1
        self.first = weakref.ref(tensor)

    def axis_of(self, tensor, has_rows):
        return self.axis if tensor is self.first() else None

    def rows_of(self, tensor):
        return None


def in_tiles(op, sample, dim):
    """The results, and whether the call was put off. Three steps come first, since fewer are not worth tiles."""
    first, was_deferred = tree_leaves(sample.input)[0], []

    def forward():
        deferred = first.clone().clone().clone()
        given = tree_map_only(torch.Tensor, lambda tensor: deferred if tensor is first else tensor, sample.input)
        results = op(given, *sample.args, **sample.kwargs)
        was_deferred.extend(type(item) is Deferred for item in tree_leaves(results))
        return results

    return TiledForward("layer", forward, Along(first, dim), {})(), any(was_deferred)


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("part", range(PARTS))
def test_a_call_that_is_put_off_gives_the_same(part, request):
    everything, tiled = request.config.getoption("--all-operators"), set()
    for op in operators()[part :: PARTS if everything else 4 * PARTS]:
        for sample in itertools.islice(op.sample_inputs("cpu", torch.float64), 200 if everything else 20):
            first = next(iter(tree_leaves(sample.input)), None)
            if not isinstance(first, torch.Tensor) or first.layout is not torch.strided or not first.numel():
                continue
            for dim in (dim for dim, size in enumerate(first.shape) if size >= 4):
                torch.manual_seed(0)
                results, was_deferred = in_tiles(op, sample, dim)
                if was_deferred:
                    torch.manual_seed(0)
                    given = tree_map_only(torch.Tensor, lambda t: t.clone() if t is first else t, sample.input)  # noqa: B023
                    expected = op(given, *sample.args, **sample.kwargs)
                    torch.testing.assert_close(results, expected, equal_nan=True, msg=f"{op.name} along {dim}")
                    tiled.add(op.name)
    assert len(tiled) >= (15 if everything else 2)
