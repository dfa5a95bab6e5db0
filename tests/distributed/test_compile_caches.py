"""What ranks load from a compile cache that they share, that only some have warm, or that was saved and loaded.

A launch is a reset of the compiler here. Products and collectives need no kernel to be built.
"""

import pytest
import torch
import torch._functorch.config
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch.distributed._functional_collectives import all_reduce
from torch.distributed.tensor import Replicate, Shard

from compiled import compiled, values
from known import known_bug
from rankwise import assert_parity
from rankwise.internals import caches
from rankwise.operators.placing import place

pytestmark = pytest.mark.ranks(tp=2)
# With a replicated weight, each rank's graph cuts its own rows out of it.
WEIGHTS = [
    pytest.param(Shard(0), id="sharded"),
    pytest.param(Replicate(), id="replicated", marks=known_bug("rank-missing-from-cache-key")),
]


def launch(mesh, placement, cache):
    """Whether the product and its gradient are right, and whether the graph came from the cache."""
    torch.compiler.reset()
    counters.clear()
    x, weight = values(mesh, (4, 512)), values(mesh, (512, 4), seed=1).requires_grad_()
    placed = place(weight, mesh, [placement])
    with caches.graph_caches_in(cache):
        result = compiled(lambda x, weight: x @ weight, backend="inductor")(place(x, mesh, [Shard(1)]), placed)
        result = result.full_tensor()
        result.sum().backward()
    (x @ weight).sum().backward()
    pairs = (result, x @ weight), (placed.grad.full_tensor(), weight.grad)
    dist.barrier()
    # A sum of 512 terms of order 1 may round by 512 × 2⁻²⁴ × 30. Another rank's slice is off by about 20.
    return all(torch.allclose(*pair, atol=1e-3) for pair in pairs), counters["aot_autograd"]["autograd_cache_hit"] > 0


@pytest.mark.parametrize("placement", WEIGHTS)
@pytest.mark.parametrize("warm_ranks", [(0, 1), (1,)], ids=["shared", "warm on one rank"])
def test_a_later_launch_computes_what_the_first_did(mesh, rank, shared_tmp_path, placement, warm_ranks):
    first = [shared_tmp_path / f"first-{number}" for number in range(2)]
    second = shared_tmp_path / f"second-{rank}"
    assert launch(mesh, placement, first[rank]) == (True, False)
    if rank in warm_ranks:
        caches.fill_for_second_launch(second, first[rank], first)
    is_right, has_hit = launch(mesh, placement, second)
    assert has_hit == (rank in warm_ranks)
    assert is_right, "wrong after the cache was warm"


@pytest.mark.parametrize("placement", WEIGHTS)
def test_artifacts_that_one_rank_has_saved_serve_all(mesh, rank, tmp_path, placement):
    assert launch(mesh, placement, tmp_path / "first") == (True, False)
    saved = [torch.compiler.save_cache_artifacts()[0]]
    dist.broadcast_object_list(saved, 0)
    with caches.graph_caches_in(tmp_path / "second"):
        assert torch.compiler.load_cache_artifacts(saved[0]).aot_autograd_artifacts
    is_right, has_hit = launch(mesh, placement, tmp_path / "second")
    # An older torch has the rank in a graph's key, so there the others compile anew.
    assert has_hit or (rank > 0 and torch.__version__ < "2.13")
    assert is_right, "wrong after the cache was warm"


def test_each_ranks_own_artifacts_serve_it(mesh, tmp_path):
    assert launch(mesh, Replicate(), tmp_path / "first") == (True, False)
    saved, _ = torch.compiler.save_cache_artifacts()
    with caches.graph_caches_in(tmp_path / "second"):
        torch.compiler.load_cache_artifacts(saved)
    assert launch(mesh, Replicate(), tmp_path / "second") == (True, True)


class Summed(nn.Linear):
    def forward(self, x):
        return all_reduce(x @ self.weight @ self.weight, "sum", dist.group.WORLD) @ self.weight


@pytest.mark.ranks(2)
@pytest.mark.parametrize("synchronises", [False, pytest.param(True, marks=known_bug("partly-warm-cache-hangs"))])
def test_no_rank_that_compiles_waits_for_one_that_is_warm(synchronises):
    with torch._functorch.config.patch(_sync_decision_cross_ranks=synchronises):
        assert_parity(lambda: Summed(4, 4, bias=False), lambda: [torch.randn(4, 4)], data_parallel="ddp", ac="none")
