"""The entry to this package: a pool runs tasks, each on fresh ranks."""

import contextlib
import pickle
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import Any

from rankwise.internals.startup import CPU_KERNELS
from rankwise.ranks.host import Host, LocalHost
from rankwise.ranks.job_result import JobResult
from rankwise.ranks.leases import lease
from rankwise.ranks.machine import BackendPolicy, Machine
from rankwise.ranks.protocol import Backend, Debugging, ImportState, Job, Prompt, RankConfig, Startup
from rankwise.ranks.reach import ALL_TESTS, LineTracer
from rankwise.ranks.seeds import DEFAULT_SEED, fixed_hash_seed, hash_seed
from rankwise.ranks.supervisor import OnMessage, OnOutput, Supervisor
from rankwise.ranks.torchrun import Leader, TorchrunLaunch, follow
from rankwise.records.errors import UsageError
from rankwise.records.mesh import MeshShape
from rankwise.records.simulation import first_ranks, further_ranks

DEFAULT_TIMEOUT = 300.0
MAX_TIMEOUT = 7 * 24 * 3600.0
KEEPALIVE = "keepalive"
_RANKS_ON_A_NODE = 8


def checked_timeout(seconds: object) -> float:
    """A user's timeout as a number, or a UsageError."""
    if isinstance(seconds, bool) or not isinstance(seconds, int | float) or not 0 < seconds <= MAX_TIMEOUT:
        raise UsageError(f"timeout must be a number of seconds above 0 and at most {MAX_TIMEOUT:g}, not {seconds!r}")
    return float(seconds)


class Pool:
    """Runs tasks, each on fresh ranks. Pools with the same `shared` folder take turns at the GPUs and cores."""

    def __init__(
        self, policy: BackendPolicy, startup: Startup, launch: TorchrunLaunch | None = None, shared: Path | None = None
    ) -> None:
        self.policy = policy
        self.launch = launch
        self.shared = shared
        self.debugging = Debugging()
        self.on_prompt: Callable[[Prompt], None] = lambda prompt: None
        self._startup = startup
        self._local = LocalHost(replace(startup, keepalive=str(shared / KEEPALIVE) if shared else None))

    @cached_property
    def machine(self) -> Machine:
        return Machine.detect()

    @cached_property
    def _host(self) -> Host:
        return Leader(self.launch, self._local) if self.launch and self.launch.is_leader else self._local

    def backend_for(self, world_size: int) -> tuple[Backend, str]:
        """The backend that a job of this size gets, and why."""
        if self.launch:
            return self.policy.choose(self.machine.gpus, min(world_size, self.launch.local_world_size))
        return self.policy.choose(self.machine.gpus, world_size)

    def describe(self, world_sizes: Sequence[int], spawn: bool = False) -> str:
        """The line that tells the user which backend jobs of these sizes get, and how their ranks start."""
        sizes_by_choice: dict[tuple[Backend, str], list[int]] = {}
        for size in sorted(set(world_sizes)):
            sizes_by_choice.setdefault(self.backend_for(size), []).append(size)
        parts = []
        for (backend, why), sizes in sizes_by_choice.items():
            part = f"{backend} on {'the CPU' if backend == 'gloo' else 'GPUs'}"
            if len(sizes_by_choice) > 1:
                part += f" for {'/'.join(map(str, sizes))} ranks"
            parts.append(f"{part} ({why})")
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
        """A lease on every GPU, for processes that may use any."""
        if not (self.shared and self.uses_gpus):
            return contextlib.nullcontext()
        return lease(self.shared, "gpu", self.machine.gpus, self.machine.gpus)

    def start_parents(self, seed: int, ranks: Iterable[int]) -> None:
        """Start the parents of these ranks ahead of the first job, so that they import torch meanwhile."""
        self._local.start_parents([hash_seed(seed, rank, self._startup.environment) for rank in ranks], ImportState())

    def follow(self) -> int:
        """Run ranks for torchrun's first process, and return its exit status. All other processes call this."""
        assert self.launch
        return follow(self.launch, self._host)

    def run(self, task: object, world_size: int, folder: Path, *more: Any, **options: Any) -> JobResult:
        """Run a task to its end. The arguments are those of `job`."""
        with self.job(task, world_size, folder, *more, **options) as supervisor:
            return supervisor.run()

    def simulate(
        self,
        task: object,
        shape: MeshShape,
        folder: Path,
        is_settled: Callable[[JobResult], bool] = lambda result: False,
        **options: Any,
    ) -> JobResult:
        """Run a task on those ranks of a mesh that can differ. Some are known only from the shards of the first ones.

        Those run in a second job, unless the first has failed or `is_settled`. Their logs come last.
        """
        ranks = first_ranks(shape)
        first = self.run(task, shape.world_size, folder, simulated=(ranks, ranks), **options)
        traits = first.logs[0].traits
        if not traits or first.failures or is_settled(first) or not (further := further_ranks(traits.cuts, ranks)):
            return first
        second = self.run(task, shape.world_size, folder, simulated=(further, sorted(ranks + further)), **options)
        return replace(second, logs=first.logs + second.logs)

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
        seed: int = DEFAULT_SEED,
        spawn: bool = False,
        disposable: bool = False,
        imports: ImportState | None = None,
        adopted: bool = False,
        simulated: tuple[Sequence[int], Sequence[int]] | None = None,
    ) -> Iterator[Supervisor]:
        """A job that is ready to start: `task` on each of `world_size` new ranks. `folder` is empty and theirs to use.

        The startup's entry decides what a task is. By default it is called with the rank's `RankContext`.
        `simulated` has the ranks to start, and those with the ones that ran before. `Job` describes the other options.
        """
        imports = imports or ImportState()
        # A `seed_everything` sets PYTHONHASHSEED too late for torchrun's processes, but in time for torch's harness.
        environment = self._startup.environment_in(imports) if adopted else self._startup.environment
        # Adopted ranks pick GPUs themselves, so the caller already holds `all_gpus`.
        needs_lease = not (adopted and self.uses_gpus)
        if simulated:
            assignment = self._assign_simulated_ranks(*simulated, world_size, str(folder), timeout)
        else:
            assignment = self._assign_ranks(world_size, str(folder), timeout, needs_lease)
        with assignment as configs:
            seeded = tuple(replace(config, hash_seed=hash_seed(seed, config.rank, environment)) for config in configs)
            if "inductor" in warm and configs[0].gpu is None:
                warm = (*warm, CPU_KERNELS)
            job = Job(seeded, pickle.dumps(task), tuple(warm), seed, spawn, disposable, imports, adopted)
            label = LineTracer.active.childrens_label if LineTracer.active else ALL_TESTS
            job = replace(job, debugging=self.debugging, reach_label=label)
            yield Supervisor(self._local if simulated else self._host, job, on_output, on_message, self.on_prompt)

    @contextlib.contextmanager
    def _assign_simulated_ranks(
        self, ranks: Sequence[int], peers: Sequence[int], size: int, folder: str, timeout: float
    ) -> Iterator[list[RankConfig]]:
        """Place simulated ranks on this machine, also under torchrun. Each is told of nodes of the usual size."""
        node = min(size, _RANKS_ON_A_NODE)
        first = RankConfig(0, size, 0, node, "simulated", None, False, True, folder, timeout, simulated=tuple(peers))
        with lease(self.shared, "core", len(ranks), self.machine.cores) if self.shared else contextlib.nullcontext():
            yield [replace(first, rank=rank, local_rank=rank % node) for rank in ranks]

    @contextlib.contextmanager
    def _assign_ranks(
        self, size: int, folder: str, timeout: float, needs_lease: bool = True
    ) -> Iterator[list[RankConfig]]:
        """Give each rank a backend and a device, and hold those devices meanwhile."""
        backend, _ = self.backend_for(size)
        on_gpus = backend != "gloo"
        if isinstance(self._host, Leader):
            yield self._host.configs(size, backend, self.machine.gpus if on_gpus else 0, folder, timeout)
            return
        total = self.machine.gpus if on_gpus else self.machine.cores
        with contextlib.ExitStack() as leases:
            if self.shared and needs_lease:
                slots = leases.enter_context(lease(self.shared, "gpu" if on_gpus else "core", size, total))
            else:
                slots = list(range(min(size, total)))
            yield [
                RankConfig(
                    rank=rank,
                    world_size=size,
                    local_rank=rank,
                    local_world_size=size,
                    backend=backend,
                    gpu=slots[rank % len(slots)] if on_gpus else None,
                    shares_gpu=on_gpus and size > len(slots),
                    one_machine=True,
                    folder=folder,
                    timeout=timeout,
                )
                for rank in range(size)
            ]

    def close(self) -> None:
        self._local.close()
