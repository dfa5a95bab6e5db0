"""The pytest plugin. It loads in every pytest run, so nothing here imports torch until a `ranks` test is selected."""

import pytest

from rankwise.plugin.fixtures import device, mesh, rank, shared_tmp_path, world_size

__all__ = ["device", "mesh", "rank", "shared_tmp_path", "world_size"]


def pytest_addoption(parser: pytest.Parser) -> None:
    group = parser.getgroup("rankwise", "tests on several ranks")
    group.addoption(
        "--ranks-backend",
        choices=("auto", "gloo", "nccl"),
        default="auto",
        help="auto: NCCL when there is a GPU for every rank, else Gloo on the CPU",
    )
    group.addoption("--ranks-share-gpus", action="store_true", help="use NCCL even if ranks must share a GPU")
    group.addoption("--ranks-timeout", type=float, metavar="SECONDS", help="for markers without a timeout (300)")


def pytest_configure(config: pytest.Config) -> None:
    from rankwise.plugin import controller, marker

    config.addinivalue_line(
        "markers", "ranks(N, timeout=SECONDS) or ranks(dp=2, tp=2): run the test on that many fresh processes"
    )
    config.pluginmanager.register(marker.MarkerReader(), "rankwise-marker")
    # A rank that started as a new interpreter runs pytest only to collect its test.
    if not config.pluginmanager.has_plugin(marker.COLD_RANK):
        controller.install(config)
