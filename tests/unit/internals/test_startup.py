import pytest
import torch.distributed as dist

from rankwise.internals.startup import backend_of
from rankwise.ranks.protocol import BACKEND_CONFIGS


@pytest.mark.parametrize(("backend", "on_gpus"), [("nccl", "nccl"), ("gloo-cuda", "gloo")])
def test_a_group_on_gpus_takes_cpu_tensors_too_and_keeps_its_name(backend, on_gpus):
    assert dist.BackendConfig(BACKEND_CONFIGS[backend]).get_device_backend_map() == {"cpu": "gloo", "cuda": on_gpus}
    assert backend_of(BACKEND_CONFIGS[backend], "cuda") == backend
    assert backend_of(BACKEND_CONFIGS[backend], "cpu") == "gloo"
