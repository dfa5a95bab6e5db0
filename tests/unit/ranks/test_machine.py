import pytest

from rankwise import UsageError
from rankwise.ranks.machine import BackendPolicy


@pytest.mark.parametrize(
    ("requested", "share", "gpus", "backend"),
    [
        ("auto", False, 0, "gloo"),
        ("auto", False, 3, "gloo"),
        ("auto", False, 4, "nccl"),
        ("auto", True, 1, "nccl"),
        ("auto", True, 0, "gloo"),
        ("gloo", True, 8, "gloo"),
        ("gloo-cuda", False, 1, "gloo-cuda"),
        ("nccl", True, 1, "nccl"),
    ],
)
def test_backend_for_four_ranks(requested, share, gpus, backend):
    assert BackendPolicy(requested, share).choose(gpus, 4)[0] == backend


def test_nccl_with_too_few_gpus_names_the_way_out():
    with pytest.raises(UsageError, match="--ranks-share-gpus"):
        BackendPolicy("nccl").choose(1, 4)
