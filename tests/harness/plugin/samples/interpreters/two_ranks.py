"""The smallest class on torch's harness; the other files here build on it."""

import torch.distributed as dist
from torch.testing._internal.common_distributed import MultiProcessTestCase


class TwoRanks(MultiProcessTestCase):
    world_size = 2

    def setUp(self):
        super().setUp()
        self._spawn_processes()

    def connect(self):
        dist.init_process_group("gloo", store=dist.FileStore(self.file_name, 2), rank=self.rank, world_size=2)
