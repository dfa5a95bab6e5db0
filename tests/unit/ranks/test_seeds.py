import pytest

from rankwise.ranks.seeds import hash_seed, new_job_seed, new_run_seed


@pytest.mark.parametrize("cores", [1, 2, 4, 64])
def test_neighbours_on_every_axis_get_other_hash_seeds(cores):
    run_seed = new_run_seed(cores)
    seeds, next_jobs = ([hash_seed(new_job_seed(run_seed), rank, {}) for rank in range(64)] for _ in range(2))
    assert seeds == next_jobs
    assert len(set(seeds)) == min(max(cores, 2), 8)
    assert all(seeds[rank] != seeds[rank ^ (1 << axis)] for rank in range(64) for axis in range(6))
