"""For pytest-timeout and pytest-rerunfailures. The first three fail, each with its own cause; the last passes."""

import time

import pytest
import torch
import torch.distributed as dist

tries = []


@pytest.mark.ranks(2)
def test_too_slow(rank):
    time.sleep(30 * rank)


@pytest.mark.ranks(2)
def test_always_wrong_on_one_rank(rank):
    dist.all_reduce(torch.ones(1))
    assert rank == 0, "the real cause"


@pytest.mark.ranks(2)
def test_wrong_in_every_fresh_process(rank):
    tries.append(rank)
    assert rank == 0 or len(tries) > 1


def test_the_run_goes_on():
    assert not tries
