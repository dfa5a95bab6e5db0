"""Ordinary pytest features, used on ranks. test_feels_like_pytest.py runs this file."""

import logging
import os
import sys
import unittest
import warnings

import pytest
import torch
import torch.distributed as dist

pytestmark = pytest.mark.ranks(2)
STDERR_AT_COLLECTION = sys.stderr


def gathered(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


@pytest.fixture(scope="session")
def session_pid(rank):
    return os.getpid()


@pytest.fixture(scope="module", params=["a", "b"])
def letter(request):
    return request.param


class TestInAClass:
    @pytest.fixture(scope="class")
    def total(self, device):
        total = torch.ones(1, device=device)
        dist.all_reduce(total)
        return total.item()

    def test_fixtures(self, session_pid, letter, total, world_size):
        assert len(set(gathered(session_pid))) == total == world_size == 2
        assert gathered(letter) == [letter, letter]


@pytest.mark.ranks(tp=2, dp=2)
def test_mesh(mesh, rank):
    assert mesh.mesh_dim_names == ("dp", "tp")
    assert (mesh["dp"].get_local_rank(), mesh["tp"].get_local_rank()) == divmod(rank, 2)


@pytest.mark.ranks(tp=1, pp=2, dp=2)
def test_mesh_with_another_axis(mesh, rank):
    assert mesh.mesh_dim_names == ("tp", "pp", "dp")
    assert (mesh["pp"].get_local_rank(), mesh["dp"].get_local_rank()) == divmod(rank, 2)


class Legacy(unittest.TestCase):
    def setUp(self):
        self.rank = dist.get_rank()

    def test_unittest(self):
        self.assertEqual(gathered(self.rank), [0, 1])

    def test_unittest_fails(self):
        self.assertEqual(self.rank, 0)

    def test_unittest_subtest_fails(self):
        with self.subTest("inner"):
            self.assertEqual(self.rank, 0)


def test_builtin_fixtures(monkeypatch, capsys, caplog, rank):
    monkeypatch.setenv("MINE", str(rank))
    print(os.environ["MINE"])
    logging.getLogger().warning("logged")
    assert capsys.readouterr().out == f"{rank}\n"
    assert caplog.messages == ["logged"]
    with pytest.raises(ZeroDivisionError):
        print(1 / 0)


def test_folders(tmp_path, shared_tmp_path, rank):
    (shared_tmp_path / str(rank)).touch()
    assert len(set(gathered(tmp_path))) == 2
    assert tmp_path.is_dir()
    assert sorted(path.name for path in shared_tmp_path.iterdir()) == ["0", "1"]


def test_diff_fails(rank):
    print(f"printed by {rank}")
    print(f"logged by {rank}", file=STDERR_AT_COLLECTION, flush=True)
    assert {"a": rank} == {"a": 0}


@pytest.mark.filterwarnings("error")
def test_warning_as_error_fails(rank):
    if rank == 1:
        warnings.warn("strictly", stacklevel=1)


def test_warning(record_property):
    record_property("shape", torch.Size([2]))
    warnings.warn("gently", stacklevel=1)


def test_traffic_stays_on_loopback():
    import psutil

    dist.barrier()
    addresses = {connection.laddr.ip for connection in psutil.Process().net_connections("tcp")}
    assert addresses and addresses <= {"127.0.0.1", "::1"}
