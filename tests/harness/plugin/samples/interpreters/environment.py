"""Right: passes. The flight recorder is native code, and reads its size when it is first used."""

import json
import os

import torch
import torch.distributed as dist

from two_ranks import TwoRanks


class TestRecorderDefault(TwoRanks):
    def test_default_buffer_keeps_2000(self):
        self.connect()
        for _ in range(2100):
            dist.all_reduce(torch.ones(1))
        entries = json.loads(torch._C._distributed_c10d._dump_fr_trace_json())["entries"]
        self.assertEqual(len(entries), 2000, os.environ.get("TORCH_FR_BUFFER_SIZE"))
