"""The healthy neighbours of must_not_pass.py."""

import io
import random
import time
from pathlib import Path

import numpy
import pytest
import torch
import torch.distributed as dist

random.seed(1)
numpy.random.seed(2)
torch.manual_seed(3)
DRAWN_AT_IMPORT = torch.rand(1)
OPENED_AT_IMPORT = io.FileIO(__file__)
pytestmark = pytest.mark.ranks(3)


def test_seeds_of_the_module_hold():
    generator = torch.Generator().manual_seed(3)
    assert [torch.rand(1, generator=generator) for _ in range(2)] == [DRAWN_AT_IMPORT, torch.rand(1)]
    assert (random.random(), numpy.random.rand()) == (random.Random(1).random(), numpy.random.RandomState(2).rand())


def test_each_rank_reads_an_open_file_for_itself():
    assert OPENED_AT_IMPORT.read() == Path(__file__).read_bytes()


def test_matched_traffic(rank):
    works = [dist.all_reduce(torch.ones(2), async_op=True), dist.isend(torch.ones(1), (rank + 1) % 3)]
    dist.recv(torch.ones(1), None if rank else 2)
    for work in works:
        work.wait()
    received = torch.empty(3 * (rank + 1))
    dist.all_to_all_single(received, torch.ones(6), [rank + 1] * 3, [1, 2, 3])
    dist.gather_object(rank, [None] * 3 if rank == 1 else None, dst=1)
    pair = dist.new_group([0, 1])
    if rank < 2:
        dist.barrier(pair)
        dist.destroy_process_group(pair)
    assert received.all()


def test_a_new_world_counts_its_collectives_anew(rank, shared_tmp_path):
    dist.barrier()
    dist.destroy_process_group()
    if rank < 2:
        dist.init_process_group("gloo", f"file://{shared_tmp_path}/store", rank=rank, world_size=2)
        dist.all_reduce(total := torch.ones(1))
        assert total == 2


@pytest.mark.ranks(3, timeout=60)
@pytest.mark.xfail(raises=NotImplementedError, strict=True)
def test_xfail_with_a_slow_rank_and_one_that_makes_a_group(rank):
    if rank == 1:
        dist.new_group([0, 1])
    time.sleep(2 * rank)
    raise NotImplementedError
