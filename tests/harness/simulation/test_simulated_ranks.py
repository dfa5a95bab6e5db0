"""`ranks(simulate=True)`: which ranks run. A made-up value neither passes for a real one nor causes a fault."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Shard, distribute_tensor

from rankwise import UsageError, assert_parity
from rankwise.records.mesh import MeshShape
from rankwise.records.simulation import Cut, first_ranks, further_ranks

READS = {
    "item": lambda x: x.sum().item(),
    "bool": lambda x: bool((x == x).all()),
    "tolist": lambda x: x.flatten()[:2].tolist(),
    "numpy": lambda x: x.numpy(),
    "equal": lambda x: torch.equal(x, x),
    "allclose": lambda x: torch.allclose(x, x),
    "mask": lambda x: x[x > 0],
    "integers": lambda x: int(x.flatten().argmax()),
    "copied": lambda x: torch.zeros(()).copy_(x.flatten()[0]).item(),
    "format": lambda x: f"{x.sum():.2f}",
}


def made_up_tensors(mesh):
    summed, gathered, counts = torch.ones(2), torch.zeros(dist.get_world_size()), torch.ones(2, dtype=torch.int64)
    dist.all_reduce(summed)
    dist.all_reduce(counts)
    dist.all_gather_into_tensor(gathered, torch.ones(1))
    outer = torch.ones(60_000, 1) * torch.ones(1, 60_000)
    return [summed, gathered, counts, outer, distribute_tensor(torch.ones(64), mesh, [Shard(0)]).full_tensor()]


@pytest.mark.ranks(64, simulate=True)
def test_reading_a_made_up_value_is_an_error(mesh):
    for tensor in made_up_tensors(mesh):
        assert "<made up, of shape " in repr(tensor)
        for read in READS.values():
            with pytest.raises(UsageError, match=r"test_simulated_ranks.py:\d+, reads a value that the simulation has"):
                read(tensor)
        with pytest.raises(Exception, match=r"made up|Comparing") as raised:
            torch.testing.assert_close(tensor, tensor)
        assert not isinstance(raised.value, AssertionError)
    with pytest.raises(UsageError, match="has made up"):
        dist.all_gather_object([None] * 64, "a name")
    with pytest.raises(UsageError, match="has made up"):
        distribute_tensor(torch.ones(64), mesh, [Shard(0)]).sum().item()


@pytest.mark.ranks(64, simulate=True)
def test_small_tensors_are_real_and_made_up_ones_cause_no_fault(rank, world_size, mesh):
    assert (rank in (0, 63), world_size, mesh.get_local_rank()) == (True, 64, rank)
    assert ((torch.arange(4) * 0.5 + 1).tolist(), (torch.ones(2, dtype=torch.int8) * 3).dtype) == (
        [1, 1.5, 2, 2.5],
        torch.int8,
    )
    index = torch.tensor([7, 9])
    dist.broadcast(index, 0)
    assert torch.arange(3)[index].shape == (index // (index - index)).shape == (2,)
    assert torch.ones(1000, 1000)[torch.arange(1000) < 10].shape == (10, 1000)
    assert torch.nn.functional.one_hot(torch.ones(1000, 1000).argmax(1), 5).shape == (1000, 5)
    dist.barrier(dist.new_group(backend="gloo"))
    with pytest.raises(RuntimeError, match="on 64 ranks needs 64 × 2 elements, but got 64"):
        dist.all_gather_into_tensor(torch.ones(64), torch.ones(2))


@pytest.mark.ranks(64, simulate=True)
def test_the_room_for_huge_tensors_does_not_run_out():
    """FSDP pads 8 experts to 256 ranks, and gathers 84 GiB for each layer."""
    gathered = [torch.empty(84 << 30, dtype=torch.uint8) for _ in range(64)]
    assert len({each.untyped_storage().data_ptr() for each in gathered}) == 64


@pytest.mark.ranks(1)
def test_assert_parity_cannot_simulate_on_real_ranks():
    with pytest.raises(UsageError, match="give the test's marker simulate=True too"):
        assert_parity(torch.nn.Identity, list, simulate=True)


def test_a_test_fails_where_a_rank_raises_or_the_collectives_differ(pytester):
    pytester.makepyfile("""
        import pytest, torch, torch.distributed as dist
        from torch.distributed.tensor import Shard, distribute_tensor

        pytestmark = pytest.mark.ranks(dp=1024, simulate=True)

        def test_only_one_shard_is_short(mesh):
            local = distribute_tensor(torch.ones(2501), mesh, [Shard(0)]).to_local()
            dist.all_reduce(torch.ones(1 + (len(local) == 2)))

        def test_the_last_raises(rank):
            assert rank < 1023

        def test_a_sum():
            dist.all_reduce(total := torch.ones(()))
            assert total == 1
    """)
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(failed=3)
    result.stdout.fnmatch_lines(
        [
            "*ranks 0, 1023 issued all_reduce of 1 × Float; rank 833 issued all_reduce of 2 × Float",
            "a dimension of 2501 is sharded on dp into 3 on rank 0, and 2 on rank 833, and 0 on rank 1023",
            "*rank 1023 failed first*",
            "*reads a value that the simulation has made up*",
        ]
    )


def test_the_first_ranks_run_along_each_axis():
    assert first_ranks(MeshShape.parse("replicate=2,dp=64,tp=4")) == [0, 1, 2, 3, 252, 256]


def test_further_ranks_cover_every_combination_of_shard_sizes():
    ranks = tuple(range(0, 400, 4))
    for lengths in ([7], [250, 301], [99, 101, 150, 1234]):
        cuts = [Cut("dp", ranks, length) for length in lengths]
        sizes = {
            rank: tuple(len((*torch.arange(length).chunk(100), *[()] * 100)[rank // 4]) for length in lengths)
            for rank in ranks
        }
        chosen = [0, 396, *further_ranks(cuts, [0, 396])]
        assert sorted(sizes[rank] for rank in chosen) == sorted(set(sizes.values()))
