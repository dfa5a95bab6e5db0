"""Runs in a rank: the variables that tell it its rank, and tell Gloo and NCCL how to reach the other ranks."""

import socket
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

import psutil

from rankwise.ranks.protocol import RankConfig
from rankwise.records.files import SCRATCH_VARIABLE

if TYPE_CHECKING:
    from torch.distributed import Store

RECORDED_COLLECTIVES = 20_000


def rank_variables(config: RankConfig, given: Mapping[str, str]) -> dict[str, str]:
    """The variables that torchrun would set, and rankwise's own. `given` is the environment so far."""
    # Hangs are explained from the flight recorder, so it cannot be switched off.
    asked = given.get("TORCH_FR_BUFFER_SIZE", "")
    return {
        "RANK": str(config.rank),
        "WORLD_SIZE": str(config.world_size),
        "LOCAL_RANK": str(config.local_rank if config.gpu is None else config.gpu),
        "LOCAL_WORLD_SIZE": str(config.local_world_size),
        "TORCH_FR_BUFFER_SIZE": str(max(int(asked) if asked.isdecimal() else 0, RECORDED_COLLECTIVES)),
        SCRATCH_VARIABLE: str(config.scratch),
        **local_settings(config, given),
    }


def local_settings(config: RankConfig, given: Mapping[str, str]) -> dict[str, str]:
    """Gloo's and NCCL's variables for ranks that share a machine or a GPU."""
    settings: dict[str, str] = {}
    if config.one_machine:
        loopback = "lo0" if sys.platform == "darwin" else "lo"
        # A cluster's NCCL_NET=IB would otherwise demand the network that is switched off here.
        settings.update(
            GLOO_SOCKET_IFNAME=loopback, NCCL_SOCKET_IFNAME=loopback, NCCL_IB_DISABLE="1", NCCL_NET="Socket"
        )
    if config.shares_gpu and given.get("NCCL_MULTI_RANK_GPU_ENABLE") != "1":
        # NCCL refuses two ranks on one GPU of one host, so each rank claims to be a host of its own.
        settings["NCCL_HOSTID"] = f"rankwise-{config.rank}"
    return settings


def interface_between_nodes(config: RankConfig, store: "Store") -> str | None:
    """The network interface that leads to the other nodes.

    Gloo would go by the host's own name, which often means loopback, or a network that the other nodes lack.
    """
    assert config.store
    host, port, _ = config.store
    # The first node, too, must take the address at which the others see it.
    if config.rank == config.world_size - 1:
        store.set("first node", str(socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0][4][0]))
    return interface_towards(store.get("first node").decode(), port)


def interface_towards(address: str, port: int) -> str | None:
    """The name of the interface through which this machine reaches `address`."""
    with socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET, socket.SOCK_DGRAM) as route:
        route.connect((address, port))  # This only picks a route, and sends nothing.
        own = route.getsockname()[0]
    return next((name for name, entries in psutil.net_if_addrs().items() if own in (e.address for e in entries)), None)
