"""The entry to this package: a pool runs tasks, each on fresh ranks."""

import contextlib
import pickle
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rankwise.ranks.ending import Ending
from rankwise.ranks.host import Host, LocalHost
from rankwise.ranks.leases import lease
from rankwise.ranks.machine import BackendPolicy, Machine
from rankwise.ranks.member import Task
from rankwise.ranks.protocol import Backend, Seat, Start
from rankwise.ranks.supervisor import OnNote, OnOutput, Supervisor
from rankwise.ranks.torchrun import Launch, Leader, follow
from rankwise.records.errors import UsageError

DEFAULT_TIMEOUT = 300.0
MAX_TIMEOUT = 7 * 24 * 3600.0
LIFELINE = "lifeline"


def checked_timeout(seconds: object) -> float:
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds <= MAX_TIMEOUT:
        raise UsageError(f"timeout must be a number of seconds above 0 and at most {MAX_TIMEOUT:g}, not {seconds!r}")
    return float(seconds)


class Pool:
    """Ranks are copies of this process as it is at `open`.

    Pools that name the same `shared` folder take turns at the machine's GPUs and cores.
    """

    def __init__(self, policy: BackendPolicy, launch: Launch | None = None, shared: Path | None = None) -> None:
        self.policy = policy
        self.launch = launch
        self.shared = shared
        self.machine = Machine.detect()
        self._host: Host | None = None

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
        hazard = self.machine.fork_hazard or (spawn and "as --ranks-spawn asks")
        parts.append(f"ranks start as new interpreters ({hazard})" if hazard else "ranks fork from a warm parent")
        return "; ".join(parts)

    def open(self) -> None:
        lifeline = str(self.shared / LIFELINE) if self.shared else None
        local = LocalHost(warm=not self.machine.fork_hazard, lifeline=lifeline)
        self._host = Leader(self.launch, local) if self.launch and self.launch.leads else local

    def follow(self) -> int:
        """Under torchrun, in every process but the first: run ranks for the first, and return its exit status."""
        assert self.launch and self._host
        return follow(self.launch, self._host)

    def run(self, task: Task, world_size: int, folder: Path, *more: Any, **options: Any) -> Ending:
        """Run a `job` to its end."""
        with self.job(task, world_size, folder, *more, **options) as supervisor:
            return supervisor.run()

    @contextlib.contextmanager
    def job(
        self,
        task: Task,
        world_size: int,
        folder: Path,
        timeout: float = DEFAULT_TIMEOUT,
        warm: Sequence[str] = (),
        on_output: OnOutput | None = None,
        on_note: OnNote | None = None,
        seed: int = 0,
        spawn: bool = False,
        disposable: bool = False,
    ) -> Iterator[Supervisor]:
        """`task` on each of `world_size` new ranks, ready to start. `folder` is empty and theirs to use."""
        assert self._host, "the pool is not open"
        with self._seats(world_size, str(folder), timeout) as seats:
            job = Start(tuple(seats), pickle.dumps(task), tuple(warm), seed, spawn, disposable)
            yield Supervisor(self._host, job, on_output, on_note)

    @contextlib.contextmanager
    def _seats(self, size: int, folder: str, timeout: float) -> Iterator[list[Seat]]:
        backend, _ = self.backend_for(size)
        on_gpus = backend != "gloo"
        if isinstance(self._host, Leader):
            yield self._host.seats(size, backend, self.machine.gpus if on_gpus else 0, folder, timeout)
            return
        kind, total = ("gpu", self.machine.gpus) if on_gpus else ("core", self.machine.cores)
        alone = contextlib.nullcontext(list(range(min(size, total))))
        with lease(self.shared, kind, size, total) if self.shared else alone as slots:
            gpus = [slots[rank % len(slots)] if on_gpus else None for rank in range(size)]
            shares = on_gpus and size > len(slots)
            yield [Seat(r, size, r, size, backend, gpus[r], shares, True, folder, timeout) for r in range(size)]

    def close(self) -> None:
        if self._host:
            self._host.close()
            self._host = None
