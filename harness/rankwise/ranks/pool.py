"""The entry to this package: a pool runs tasks, each on fresh ranks."""

import contextlib
import pickle
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rankwise.ranks.host import Host, LocalHost
from rankwise.ranks.job_result import JobResult
from rankwise.ranks.leases import lease
from rankwise.ranks.machine import BackendPolicy, Machine
from rankwise.ranks.protocol import Backend, ImportState, Job, RankConfig, Startup
from rankwise.ranks.seeds import fixed_hash_seed, hash_seed
from rankwise.ranks.supervisor import OnMessage, OnOutput, Supervisor
from rankwise.ranks.torchrun import Leader, TorchrunLaunch, follow
from rankwise.records.errors import UsageError

DEFAULT_TIMEOUT = 300.0
MAX_TIMEOUT = 7 * 24 * 3600.0
LIFELINE = "lifeline"


def checked_timeout(seconds: object) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds <= MAX_TIMEOUT:
        raise UsageError(f"timeout must be a number of seconds above 0 and at most {MAX_TIMEOUT:g}, not {seconds!r}")
    return float(seconds)


class Pool:
    """Pools that name the same `shared` folder take turns at the machine's GPUs and cores."""

    def __init__(
        self, policy: BackendPolicy, startup: Startup, launch: TorchrunLaunch | None = None, shared: Path | None = None
    ) -> None:
        self.policy = policy
        self.launch = launch
        self.shared = shared
        self._startup = startup
        self._local = LocalHost(replace(startup, lifeline=str(shared / LIFELINE) if shared else None))

    @cached_property
    def machine(self) -> Machine:
        return Machine.detect()

    @cached_property
    def _host(self) -> Host:
        return Leader(self.launch, self._local) if self.launch and self.launch.leads else self._local

    def backend_for(self, world_size: int) -> tuple[Backend, str]:
        """The backend that a job of this size gets, and why."""
        if self.launch:
            return self.policy.choose(self.machine.gpus, min(world_size, self.launch.local_world_size))
        return self.policy.choose(self.machine.gpus, world_size)

    def describe(self, world_sizes: Sequence[int], spawn: bool = False) -> str:
        choices: dict[tuple[Backend, str], list[int]] = {}
        for size in sorted(set(world_sizes)):
            choices.setdefault(self.backend_for(size), []).append(size)
        parts = [
            f"{backend} on {'the CPU' if backend == 'gloo' else 'GPUs'}"
            + (f" for {'/'.join(map(str, sizes))} ranks" if len(choices) > 1 else "")
            + f" ({why})"
            for (backend, why), sizes in choices.items()
        ]
        if self.launch:
            parts.append(f"{self.launch.world_size} processes from torchrun")
        parts.append("ranks start as new interpreters (as asked)" if spawn else "ranks fork from a warm parent")
        if fixed_hash_seed(self._startup.environment) is not None:
            parts.append("all share the hash seed in PYTHONHASHSEED")
        return "; ".join(parts)

    @property
    def uses_gpus(self) -> bool:
        return self.policy.requested != "gloo" and self.machine.gpus > 0

    def all_gpus(self) -> contextlib.AbstractContextManager[object]:
        """The lease for processes that may use any GPU."""
        if not (self.shared and self.uses_gpus):
            return contextlib.nullcontext()
        return lease(self.shared, "gpu", self.machine.gpus, self.machine.gpus)

    def start_parents(self, seed: int, ranks: Iterable[int]) -> None:
        """Ahead of the first job, so that they import torch meanwhile."""
        self._local.start_parents([hash_seed(seed, rank, self._startup.environment) for rank in ranks], ImportState())

    def follow(self) -> int:
        """Under torchrun, in every process but the first: run ranks for the first, and return its exit status."""
        assert self.launch
        return follow(self.launch, self._host)

    def run(self, task: object, world_size: int, folder: Path, *more: Any, **options: Any) -> JobResult:
        """Run a `job` to its end."""
        with self.job(task, world_size, folder, *more, **options) as supervisor:
            return supervisor.run()

    @contextlib.contextmanager
    def job(
        self,
        task: object,
        world_size: int,
        folder: Path,
        timeout: float = DEFAULT_TIMEOUT,
        warm: Sequence[str] = (),
        on_output: OnOutput | None = None,
        on_message: OnMessage | None = None,
        seed: int = 0,
        spawn: bool = False,
        disposable: bool = False,
        imports: ImportState | None = None,
        describes_seat: bool = True,
    ) -> Iterator[Supervisor]:
        """`task` on each of `world_size` new ranks, ready to start. `folder` is empty and theirs to use.

        The startup's entry decides what a task is. By default it is called with the rank's `RankContext`.
        """
        imports = imports or ImportState()
        # A `seed_everything` sets PYTHONHASHSEED too late for torchrun's processes, but in time for torch's harness.
        environment = self._startup.environment if describes_seat else self._startup.environment_in(imports)
        # Without a described config, ranks pick GPUs themselves, and the caller holds `all_gpus`.
        leases = describes_seat or not self.uses_gpus
        with self._assign_ranks(world_size, str(folder), timeout, leases) as configs:
            seeded = tuple(replace(config, hash_seed=hash_seed(seed, config.rank, environment)) for config in configs)
            job = Job(seeded, pickle.dumps(task), tuple(warm), seed, spawn, disposable, imports, describes_seat)
            yield Supervisor(self._host, job, on_output, on_message)

    @contextlib.contextmanager
    def _assign_ranks(self, size: int, folder: str, timeout: float, leases: bool = True) -> Iterator[list[RankConfig]]:
        backend, _ = self.backend_for(size)
        on_gpus = backend != "gloo"
        if isinstance(self._host, Leader):
            yield self._host.configs(size, backend, self.machine.gpus if on_gpus else 0, folder, timeout)
            return
        kind, total = ("gpu", self.machine.gpus) if on_gpus else ("core", self.machine.cores)
        alone = contextlib.nullcontext(list(range(min(size, total))))
        with lease(self.shared, kind, size, total) if self.shared and leases else alone as slots:
            gpus = [slots[rank % len(slots)] if on_gpus else None for rank in range(size)]
            shares = on_gpus and size > len(slots)
            yield [RankConfig(r, size, r, size, backend, gpus[r], shares, True, folder, timeout) for r in range(size)]

    def close(self) -> None:
        self._local.close()
