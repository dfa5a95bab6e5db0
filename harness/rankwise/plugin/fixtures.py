"""The fixtures of a `ranks` test. They run in a rank, and fixtures of every scope may use them."""

from pathlib import Path
from typing import TYPE_CHECKING

import pytest

from rankwise.plugin.marker import RANK_CONTEXT
from rankwise.ranks.rank_context import RankContext
from rankwise.records.mesh import MeshShape

if TYPE_CHECKING:
    import torch
    from torch.distributed.device_mesh import DeviceMesh

SHAPE = pytest.StashKey[MeshShape]()


def _rank_context(request: pytest.FixtureRequest) -> RankContext:
    if RANK_CONTEXT not in request.config.stash:
        pytest.fail(f"the fixture {request.fixturename!r} needs @pytest.mark.ranks on the test", pytrace=False)
    return request.config.stash[RANK_CONTEXT]


@pytest.fixture(scope="session")
def rank(request: pytest.FixtureRequest) -> int:
    """This process's rank in the default process group."""
    return _rank_context(request).config.rank


@pytest.fixture(scope="session")
def world_size(request: pytest.FixtureRequest) -> int:
    """The number of ranks that run this test."""
    return _rank_context(request).config.world_size


@pytest.fixture(scope="session")
def device(request: pytest.FixtureRequest) -> "torch.device":
    """This rank's GPU under NCCL, or the CPU under Gloo."""
    return _rank_context(request).device


@pytest.fixture(scope="session")
def mesh(request: pytest.FixtureRequest) -> "DeviceMesh":
    """The marker's mesh. `ranks(N)` has the one axis `dp`."""
    from torch.distributed.device_mesh import init_device_mesh

    device_type = _rank_context(request).device.type
    names, sizes = zip(*request.config.stash[SHAPE].axes, strict=True)
    return init_device_mesh(device_type, sizes, mesh_dim_names=names)


@pytest.fixture(scope="session")
def shared_tmp_path(request: pytest.FixtureRequest) -> Path:
    """One empty folder for all of this test's ranks on a machine. `tmp_path` is each rank's own."""
    return _rank_context(request).shared_folder
