"""The tests whose names end in `healthy` must pass, and no other."""

import threading

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.ranks(2)


def of_own_dtype(rank):
    return torch.ones(4, dtype=torch.int32 if rank else torch.float32)


def in_opposite_orders(rank, backend=None):
    groups = [dist.new_group(), dist.new_group(backend=backend)]
    for work in [dist.all_reduce(torch.ones(1), group=group, async_op=True) for group in groups[:: 1 - 2 * rank]]:
        work.wait()


def test_reduction(rank):
    dist.all_reduce(torch.ones(4), dist.ReduceOp.SUM if rank else dist.ReduceOp.MAX)


def test_gathered_dtype(rank):
    dist.all_gather([of_own_dtype(rank), of_own_dtype(rank)], of_own_dtype(rank))


def test_exchanged_dtype(rank):
    dist.all_to_all_single(of_own_dtype(rank), of_own_dtype(rank))


def test_exchanged_size(rank):
    dist.all_to_all_single(torch.ones(4 - rank), torch.ones(3), [[1, 3], [2, 1]][rank], [[1, 2], [2, 1]][rank])


def test_uneven_exchange_is_healthy(rank):
    dist.all_to_all_single(torch.ones(4 - rank), torch.ones(3 + rank), [[1, 3], [2, 1]][rank], [[1, 2], [3, 1]][rank])


def test_message_size(rank):
    dist.recv(torch.zeros(8), 0) if rank else dist.send(torch.ones(2), 1)


def test_long_ago(rank):
    dist.all_reduce(of_own_dtype(rank))
    alone, _ = dist.new_subgroups(1)
    for _ in range(20_001):
        dist.broadcast(torch.zeros(1), rank, alone)


def test_opposite_orders(rank):
    in_opposite_orders(rank)


def test_opposite_orders_with_gloo_by_name_are_healthy(rank):
    in_opposite_orders(rank, "gloo")


def test_opposite_orders_with_a_thread_are_healthy(rank):
    group, works = dist.new_group(), []
    thread = threading.Thread(target=lambda: works.append(dist.all_reduce(torch.ones(1), group=group, async_op=True)))
    steps = [lambda: (thread.start(), thread.join()), lambda: works.append(dist.barrier(async_op=True))]
    for step in steps[:: 1 - 2 * rank]:
        step()
    for work in works:
        work.wait()


def test_a_collective_after_a_graph_break_is_not_compiled_and_healthy():
    graphs = []

    @torch.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    def doubled(x):
        dist.all_reduce(x, async_op=True).wait()
        return x * 2

    assert doubled(torch.ones(1)) == 4
    assert len(graphs) == 1


@pytest.mark.ranks(4)
def test_left_out(rank):
    if rank != 2:
        dist.all_reduce(torch.ones(1))
