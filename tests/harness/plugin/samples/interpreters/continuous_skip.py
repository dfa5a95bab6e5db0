"""Right, on a machine with fewer than two GPUs: one skip and exit status 0."""

from torch.testing._internal.common_fsdp import FSDPTestContinuous


class TestNeedsGpus(FSDPTestContinuous):
    world_size = 2

    def test_anything(self):
        pass
