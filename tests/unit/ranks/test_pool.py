import pytest

from rankwise.internals.startup import CPU_KERNELS
from rankwise.ranks.host import this_startup
from rankwise.ranks.machine import BackendPolicy, Machine
from rankwise.ranks.pool import Pool


def test_ranks_get_the_gpus_that_are_free(tmp_path):
    pool = Pool(BackendPolicy(share_gpus=True), this_startup(), shared=tmp_path)
    pool.machine = Machine(cores=2, gpus=4)
    with pool._assign_ranks(2, "", 1) as first, pool._assign_ranks(2, "", 1) as second:
        assert [config.device for config in first + second] == ["cuda:0", "cuda:1", "cuda:2", "cuda:3"]
        assert not any(config.shares_gpu for config in first)
    with pool._assign_ranks(6, "", 1) as crowded:
        assert [(config.gpu, config.shares_gpu) for config in crowded] == [(gpu, True) for gpu in (0, 1, 2, 3, 0, 1)]


@pytest.mark.parametrize(
    ("gpus", "warm", "probes"), [(0, "inductor", True), (2, "inductor", False), (0, "compile", False)]
)
def test_the_cpus_toolchain_is_probed_only_for_inductor_on_the_cpu(tmp_path, gpus, warm, probes):
    pool = Pool(BackendPolicy(), this_startup())
    pool.machine = Machine(cores=2, gpus=gpus)
    with pool.job(None, 2, tmp_path, warm=[warm]) as supervisor:
        assert (CPU_KERNELS in supervisor.job.warm) is probes
