"""Every test here is wrong, so none may end as passed, skipped or xfailed. test_false_greens.py has the causes."""

import os
import random
import time

import numpy
import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor, Partial, Replicate
from torch.testing._internal import common_distributed

KEPT = []


def gathered(tensor):
    parts = [torch.empty_like(tensor) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, tensor.detach())
    return parts


@pytest.mark.ranks(2)
def test_unseeded_weights_were_never_broadcast():
    assert torch.equal(*gathered(torch.nn.Linear(4, 4).weight))


@pytest.mark.ranks(2)
@pytest.mark.parametrize("wanted", [pytest.param(4, marks=pytest.mark.ranks(4))])
def test_the_parameter_asks_for_more_ranks(wanted, world_size):
    assert world_size != wanted


@pytest.mark.ranks(2)
class OnTwo:
    def test_the_subclass_asks_for_more_ranks(self, world_size):
        assert world_size == 2


@pytest.mark.ranks(4)
class TestOnFour(OnTwo):
    pass


@pytest.mark.ranks(2)
class TestHalfPorted(common_distributed.MultiProcessTestCase):
    def test_body_fails(self):
        self.fail("the body ran")


@pytest.mark.ranks(2)
@pytest.mark.xfail(raises=NotImplementedError, strict=True)
def test_other_rank_fails_later_in_its_own_way(rank):
    if rank == 0:
        raise NotImplementedError
    time.sleep(5)  # a compile
    raise ValueError("not the expected failure")


@pytest.mark.ranks(2, timeout=20)
def test_async_collective_on_one_rank(rank):
    if rank == 1:
        dist.all_reduce(torch.ones(2), async_op=True)


@pytest.mark.ranks(2, timeout=20)
def test_async_redistribute_on_one_rank(rank, mesh):
    partial = DTensor.from_local(torch.ones(2), mesh, [Partial()])
    if rank == 0:
        partial.redistribute(mesh, [Replicate()], async_op=True)


@pytest.mark.ranks(2)
def test_finalizer_raises_in_a_cycle():
    class Cycle:
        def __del__(self):
            raise ValueError("in a finalizer")

    cycle = Cycle()
    cycle.itself = cycle


@pytest.mark.ranks(2)
@pytest.mark.parametrize("draw", [random.random, numpy.random.rand], ids=["python", "numpy"])
def test_unseeded_numbers_were_never_broadcast(draw):
    assert torch.equal(*gathered(torch.tensor(draw())))


@pytest.mark.ranks(2)
class TestStillSpawns(common_distributed.MultiProcessTestCase):
    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def test_spawns(self):
        assert self.rank >= 0


@pytest.mark.ranks(3)
@pytest.mark.xfail(raises=NotImplementedError)
def test_third_rank_aborts_later(rank):
    group = dist.new_group([0, 1])
    if rank == 0:
        raise NotImplementedError
    if rank == 1:
        dist.all_reduce(torch.ones(1), group=group)
    time.sleep(5)
    os.abort()


@pytest.mark.ranks(3, timeout=4)
@pytest.mark.xfail(raises=NotImplementedError)
def test_other_ranks_deadlock_by_themselves(rank):
    groups = [dist.new_group([1, 2]) for _ in range(2)]
    if rank == 0:
        raise NotImplementedError
    dist.all_reduce(torch.ones(1), group=groups[rank - 1])


@pytest.mark.ranks(3)
def test_async_collectives_differ_in_a_subgroup(rank):
    group = dist.new_group([0, 2], group_desc="pair")
    if rank != 1:
        dist.all_reduce(torch.ones(2), group=group)
        dist.barrier(group, async_op=True) if rank else dist.all_reduce(torch.ones(2), group=group, async_op=True)


@pytest.mark.ranks(2)
@pytest.mark.parametrize("start", [dist.isend, dist.irecv])
def test_message_on_one_rank(rank, start):
    if rank == 0:
        KEPT.append(start(torch.ones(2), 1))


@pytest.mark.ranks(2)
def test_passes_only_when_tried_again_in_the_rank(request):
    if not KEPT:
        KEPT.append(1)
        request.node.ihook.pytest_runtest_call(item=request.node)
