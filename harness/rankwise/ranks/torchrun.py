"""Jobs under torchrun. Its first process leads and reports; each other one starts a rank when told to.

They talk through torchrun's own store, so rankwise opens no port.
"""

import hashlib
import os
import pickle
import shutil
import tempfile
import time
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rankwise.ranks.host import Host
from rankwise.ranks.protocol import Backend, Command, Event, Exited, Job, RankConfig
from rankwise.records.errors import UsageError

if TYPE_CHECKING:
    from torch.distributed import Store

_POLL_SECONDS = 0.02
_STORE_TIMEOUT = timedelta(minutes=10)


@dataclass(frozen=True)
class TorchrunLaunch:
    """What torchrun's variables tell one of its processes."""

    rank: int
    world_size: int
    local_world_size: int
    host: str
    port: int
    attempt: str
    agent_has_store: bool

    @classmethod
    def from_environment(cls) -> "TorchrunLaunch | None":
        """Read torchrun's variables, if they are set. Programs that this process starts are then no part of it."""
        env = os.environ
        if env.pop("TORCHELASTIC_RUN_ID", None) is None:
            return None
        return cls(
            rank=int(env["RANK"]),
            world_size=int(env["WORLD_SIZE"]),
            local_world_size=int(env["LOCAL_WORLD_SIZE"]),
            host=env["MASTER_ADDR"],
            port=int(env["MASTER_PORT"]),
            attempt=env.get("TORCHELASTIC_RESTART_COUNT", "0"),
            agent_has_store=env.get("TORCHELASTIC_USE_AGENT_STORE") == "True",
        )

    @property
    def is_leader(self) -> bool:
        return self.rank == 0

    @property
    def prefix(self) -> str:
        return f"rankwise/{self.attempt}"

    @cached_property
    def store(self) -> "Store":
        import torch.distributed as dist

        serves = self.is_leader and not self.agent_has_store
        store = dist.TCPStore(self.host, self.port, is_master=serves, timeout=_STORE_TIMEOUT, wait_for_workers=False)
        return dist.PrefixStore(self.prefix, store)

    def publish_status(self, status: int) -> None:
        """Give every follower the leader's exit status, and wait until they have read it."""
        self.store.set("status", str(status))
        deadline = time.monotonic() + 60
        while self.store.add("left", 0) < self.world_size - 1 and time.monotonic() < deadline:
            time.sleep(_POLL_SECONDS)


class _Mailbox:
    """A one-way queue in the store."""

    def __init__(self, store: "Store", name: str) -> None:
        self.store = store
        self.name = name
        self.count = 0

    def put(self, item: object) -> None:
        self.store.set(f"{self.name}/{self.count}", pickle.dumps(item))  # type: ignore[arg-type]
        self.count += 1

    def take(self) -> list[Any]:
        key = f"{self.name}/{self.count}"
        if not self.store.check([key]):
            return []
        self.count += 1
        item = pickle.loads(self.store.get(key))
        self.store.delete_key(key)
        return [item]


class Leader:
    """All of torchrun's processes as one host. It lives in the first of them, and the others `follow`."""

    def __init__(self, launch: TorchrunLaunch, local: Host) -> None:
        self.launch = launch
        self.local = local
        followers = range(1, launch.world_size)
        self.commands = {rank: _Mailbox(launch.store, f"to/{rank}") for rank in followers}
        self.events = {rank: _Mailbox(launch.store, f"from/{rank}") for rank in followers}
        self.remote: set[int] = set()
        self.unresponsive: set[int] = set()
        self.jobs = 0

    def configs(self, size: int, backend: Backend, gpus: int, folder: str, timeout: float) -> list[RankConfig]:
        launch = self.launch
        if size > launch.world_size:
            raise UsageError(f"this needs {size} ranks, but torchrun launched only {launch.world_size}")
        if lost := sorted(rank for rank in self.unresponsive if rank < size):
            raise UsageError(f"torchrun's process for rank {lost[0]} no longer answers")
        self.jobs += 1
        store = (launch.host, launch.port, f"{launch.prefix}/job/{self.jobs}")
        per_node = min(size, launch.local_world_size)
        one_machine = size <= launch.local_world_size
        shares = 0 < gpus < per_node
        local_ranks = [rank % launch.local_world_size for rank in range(size)]
        devices = [local % gpus if gpus else None for local in local_ranks]
        return [
            RankConfig(rank, size, local, per_node, backend, devices[rank], shares, one_machine, folder, timeout, store)
            for rank, local in enumerate(local_ranks)
        ]

    def send(self, command: Job | Command) -> None:
        if isinstance(command, Job):
            self.remote = {config.rank for config in command.configs[1:]}
            for config in command.configs[1:]:
                self.commands[config.rank].put(replace(command, configs=(config,)))
            self.local.send(replace(command, configs=command.configs[:1]))
            return
        for rank in self.remote:
            self.commands[rank].put(command)
        self.local.send(command)

    def poll(self, seconds: float) -> list[Event]:
        events: list[Event] = [event for rank in self.remote for event in self.events[rank].take()]
        self.remote -= {event.rank for event in events if isinstance(event, Exited)}
        return events + self.local.poll(0 if events else min(seconds, _POLL_SECONDS))

    def abandon(self) -> list[Event]:
        for rank in self.remote:
            self.commands[rank].put("kill")
        lost: list[Event] = [Exited(rank, None, time.time()) for rank in self.remote]
        self.unresponsive |= self.remote
        self.remote = set()
        return lost + self.local.abandon()

    def close(self) -> None:
        self.local.close()


def follow(launch: TorchrunLaunch, local: Host) -> int:
    """Run ranks as the leader asks, until it publishes its exit status. Returns that status."""
    store = launch.store
    commands = _Mailbox(store, f"to/{launch.rank}")
    events = _Mailbox(store, f"from/{launch.rank}")
    local_folder: Path | None = None
    while not store.check(["status"]):
        for command in commands.take():
            if isinstance(command, Job):
                _remove(local_folder)
                (config,) = command.configs
                local_folder = _local_folder_for(config)
                command = replace(command, configs=(replace(config, folder=str(local_folder or config.folder)),))
            local.send(command)
        for event in local.poll(_POLL_SECONDS):
            events.put(event)
    _remove(local_folder)
    status = int(store.get("status"))
    store.add("left", 1)
    return status


def _local_folder_for(config: RankConfig) -> Path | None:
    """A folder for this node's ranks, if the node cannot see the leader's."""
    if Path(config.folder).is_dir():
        return None
    digest = hashlib.sha256(repr((config.folder, config.store)).encode()).hexdigest()[:16]
    folder = Path(tempfile.gettempdir(), f"rankwise-{digest}")
    folder.mkdir(mode=0o700, exist_ok=True)
    return folder


def _remove(folder: Path | None) -> None:
    if folder:
        shutil.rmtree(folder, ignore_errors=True)
