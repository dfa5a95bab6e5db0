"""Every way for a rank to go wrong. test_rank_faults.py runs this file and holds the right outcomes."""

import atexit
import ctypes
import os
import signal
import subprocess
import sys
import threading
import time

import pytest
import torch
import torch.distributed as dist

two = pytest.mark.ranks(2)
hangs = pytest.mark.ranks(2, timeout=2)


def ones():
    return torch.ones(3, device="cuda" if torch.cuda.is_initialized() else "cpu")


def all_reduce():
    total = ones()
    dist.all_reduce(total)
    assert total[0] == dist.get_world_size()


@pytest.mark.ranks(3)
def test_assert_while_peers_wait(rank):
    assert rank != 1, "only this one"
    all_reduce()


@two
def test_first_failure_is_the_cause(rank):
    time.sleep(1 - rank)
    raise ValueError(f"error of {rank}")


@two
def test_failure_while_a_peer_sleeps(rank):
    assert rank == 0
    time.sleep(600)


@two
def test_segfault(rank):
    if rank == 1:
        ctypes.string_at(0)
    all_reduce()


@pytest.fixture
def segfault_afterwards(rank):
    yield
    if rank == 1:
        ctypes.string_at(0)


@two
def test_segfault_in_teardown(segfault_afterwards):
    all_reduce()


@two
def test_segfault_at_exit(rank):
    if rank == 1:
        atexit.register(ctypes.string_at, 0)


@two
def test_sigkill(rank):
    if rank == 1:
        os.kill(os.getpid(), signal.SIGKILL)
    all_reduce()


@two
def test_exit_zero(rank):
    if rank == 1:
        os._exit(0)


@two
def test_sys_exit_zero(rank):
    if rank == 1:
        sys.exit(0)


@two
def test_pytest_exit(rank):
    if rank == 1:
        pytest.exit("enough", returncode=0)


@two
def test_unpicklable_exception(rank):
    class Local(Exception):
        lock = threading.Lock()

    if rank == 1:
        raise Local("cannot travel", threading.Lock())


@two
def test_stack_overflow(rank):
    def descend():
        descend()

    if rank == 1:
        try:
            descend()
        except RecursionError as error:
            raise ValueError("too deep") from error


@two
def test_megabytes_of_output(rank):
    os.write(1, b"\xff" * 1000)
    print("x" * 3_000_000)
    print("y" * 3_000_000, file=sys.stderr)
    all_reduce()
    assert rank == 0, "after the flood"


@two
def test_leaves_children():
    for detached in (False, True):
        subprocess.Popen(["sleep", "600"], start_new_session=detached)


@hangs
def test_hang_in_different_collectives(rank):
    dist.all_reduce(torch.ones(3)) if rank == 0 else dist.broadcast(torch.ones(3), 0)


@pytest.mark.ranks(3, timeout=2)
def test_hang_one_never_arrives(rank):
    if rank == 1:
        time.sleep(600)
    all_reduce()


@hangs
def test_hang_in_native_code(rank):
    if rank == 1:
        mutex, libc = ctypes.create_string_buffer(64), ctypes.PyDLL(None)  # PyDLL keeps the GIL.
        libc.pthread_mutex_lock(mutex)
        libc.pthread_mutex_lock(mutex)
    all_reduce()


@pytest.mark.ranks(2, timeout=5)
def test_unmatched_collective(rank):
    all_reduce()
    if rank == 1:
        dist.all_reduce(ones(), async_op=True)


@two
def test_all_skip():
    pytest.skip("nobody wants to")


@two
def test_one_skips_one_fails(rank):
    if rank == 0:
        pytest.skip("not me")
    raise ValueError("real trouble")


@two
def test_one_skips_one_waits(rank):
    if rank == 1:
        pytest.skip("not me")
    all_reduce()


@two
def test_one_skips_one_makes_a_group(rank):
    if rank == 1:
        pytest.skip("not me")
    dist.new_group([0, 1])
    all_reduce()


@two
def test_one_skips_one_passes(rank):
    if rank == 1:
        pytest.skip("not me")


@two
@pytest.mark.xfail(raises=ValueError, strict=True, reason="known")
def test_xfail_on_one_rank(rank):
    if rank == 1:
        raise ValueError
    all_reduce()


@two
@pytest.mark.xfail(raises=ValueError, strict=True)
def test_xfail_with_another_error(rank):
    raise (KeyError if rank == 1 else ValueError)("other")


@two
@pytest.mark.xfail(strict=True, reason="known")
def test_strict_xpass():
    all_reduce()


@two
@pytest.mark.xfail(strict=False)
def test_xfail_hides_no_crash(rank):
    if rank == 1:
        os.abort()
    all_reduce()


@pytest.fixture
def broken_setup(rank):
    assert rank == 0, "no set-up"


@two
def test_error_in_setup(broken_setup):
    all_reduce()


@pytest.fixture
def broken_teardown(rank):
    yield
    assert rank == 0, "no teardown"


@two
def test_error_in_teardown(broken_teardown):
    all_reduce()


@two
def test_parent_dies(rank):
    if rank == 1:
        os.kill(os.getppid(), signal.SIGKILL)
    time.sleep(600)


@two
def test_the_next_one_runs():
    all_reduce()
