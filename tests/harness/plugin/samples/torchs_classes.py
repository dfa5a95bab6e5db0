"""Test classes on torch's real bases. A name says how the test ends when adopted, and under torch unless `late`."""

import os
import sys
import time
import unittest
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import Shard, distribute_tensor
from torch.testing._internal.common_distributed import MultiProcContinuousTest, MultiProcessTestCase, skip_if_lt_x_gpu
from torch.testing._internal.common_fsdp import FSDPTest
from torch.testing._internal.distributed._tensor.common_dtensor import DTensorTestBase, with_comms

MODE = os.environ.get("SAMPLE_MODE")


class Plain(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        os.environ["SET_IN_SETUP"] = self.id()
        self._spawn_processes()

    def join(self):
        dist.init_process_group("gloo", f"file://{self.file_name}", world_size=2, rank=self.rank)


class TestPlain(Plain):
    def test_passed(self):
        self.join()
        total = torch.tensor(self.rank + 1)
        dist.all_reduce(total)
        self.assertEqual((total.item(), os.environ["SET_IN_SETUP"], os.environ.get("RANK")), (3, self.id(), None))

    def test_failed_on_one_rank(self):
        self.join()
        print(f"words of rank {self.rank}")
        if self.rank == 1:
            raise KeyError("planted")
        dist.barrier()

    def test_skipped_in_the_body(self):
        self.skipTest("not today")

    @skip_if_lt_x_gpu(8)
    def test_skipped_by_exit_code(self):
        raise AssertionError

    @unittest.expectedFailure
    def test_xfailed(self):
        self.assertEqual(self.rank, 0)

    def test_late_abort(self):
        if self.rank == 1:
            time.sleep(0.5)
            os.abort()

    def test_late_exit(self):
        sys.exit(3 * self.rank)


class TestHang(Plain):
    def test_hang(self):
        self.join()
        time.sleep(600) if self.rank else dist.barrier()


class TestVariableReadAtImport(Plain):
    def setUp(self):
        os.environ["SAMPLE_MODE"] = "set"
        self.addCleanup(os.environ.pop, "SAMPLE_MODE")
        super().setUp()

    def test_passed(self):
        self.assertEqual(MODE, "set")


class TestDTensor(DTensorTestBase):
    @with_comms
    def test_passed(self):
        whole = torch.arange(8.0, device=self.device_type)
        self.assertEqual(distribute_tensor(whole, self.build_device_mesh(), [Shard(0)]).sum().full_tensor(), 28)


class TestFSDP(FSDPTest):
    world_size = 2

    @classmethod
    def _run(cls, *args, **kwargs):
        # torch skips this class without GPUs, and gives its barriers a GPU's number.
        barrier = dist.barrier
        with mock.patch("torch.accelerator.device_count", lambda: 2), mock.patch.object(dist, "barrier") as stand_in:
            stand_in.side_effect = lambda **_: barrier()
            super()._run(*args, **kwargs)

    def test_passed(self):
        model = fully_shard(torch.nn.Linear(2, 4))
        model(torch.full((1, 2), self.rank + 1.0)).sum().backward()
        self.assertEqual(model.weight.grad.full_tensor().cpu(), torch.full((4, 2), 1.5))


class TestContinuous(MultiProcContinuousTest):
    world_size = 2

    @classmethod
    def backend_str(cls, *device):
        return "gloo"

    def test_passed_1(self):
        type(self).kept = torch.tensor(self.rank + 1)
        dist.all_reduce(self.kept)

    def test_passed_2_on_the_same_ranks(self):
        self.assertEqual(self.kept.item(), 3)

    def test_z1_failed(self):
        self.assertEqual(self.rank, 0)

    def test_z2_skipped_after_a_failure(self):
        pass


class TestContinuousToTheEnd(MultiProcContinuousTest):
    world_size = 2
    backend_str = vars(TestContinuous)["backend_str"]

    def test_passed(self):
        dist.barrier()
