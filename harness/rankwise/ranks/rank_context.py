"""Runs in a rank: join the process group, run the task, report, and leave."""

import faulthandler
import functools
import gc
import os
import pickle
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn

from rankwise.internals.caches import compile_on_one_thread, use_graph_caches_in
from rankwise.internals.generators import seed_rank
from rankwise.ranks import shutdown
from rankwise.ranks.interpreter import exec_new_interpreter
from rankwise.ranks.network import interface_between_nodes, rank_variables
from rankwise.ranks.prompt import Prompts
from rankwise.ranks.protocol import (
    BACKEND_CONFIGS,
    INSPECT_SIGNAL,
    RELEASE_BYTE,
    FailureReport,
    Finished,
    Joined,
    Message,
    RankStart,
    Skipped,
    TaskMessage,
    TimeLimit,
    frame,
)
from rankwise.ranks.reach import LineTracer
from rankwise.ranks.variables import ReadVariables, set_environment
from rankwise.records.comm_log import CommLog, CommState
from rankwise.records.simulation import Traits

if TYPE_CHECKING:
    import torch

# A finished rank keeps its connections open this long, for peers that are still reading from them.
LINGER_SECONDS = 1.0
# How long ranks wait in a collective for one that may have a debugger's prompt.
_AT_A_PROMPT = timedelta(days=7)


class RankContext:
    """A task's handle on its job. The task calls `init_process_group` before it communicates."""

    def __init__(self, start: RankStart, inherited: ReadVariables | None) -> None:
        """`inherited` is given in a fork: the variables that its parent's libraries have read."""
        self.config = start.config
        self.seed = start.job.seed
        self._start = start
        self._inherited = inherited
        self._messages = os.fdopen(start.messages, "wb")
        self._sending = threading.Lock()
        self._released = threading.Event()
        self._joined = self._failed = False
        self._comm_log: Callable[[], CommLog] = CommLog
        self._traits: Callable[[], Traits | None] = lambda: None
        self._pid = os.getpid()
        set_environment(start.environment)
        self._restart_if_stale()
        if LineTracer.active:
            LineTracer.active.watches_programs = True
            LineTracer.active.begin(start.job.reach_label)
        if inherited:
            shutdown.forget_earlier_exit_handlers()
        # At Python's default of 700 objects, collecting takes a tenth of a compile's time.
        gc.set_threshold(10_000)
        sys.stdout, sys.stderr = (
            open(fd, "w", buffering=1, encoding="utf-8", errors="backslashreplace", closefd=False)  # noqa: SIM115
            for fd in (1, 2)
        )
        self._report_stacks()
        Path(self.config.folder).mkdir(parents=True, exist_ok=True)
        seed_rank(self.seed, self.config.rank)
        self.prompts = Prompts(start.job.debugging, self.config.rank, Path(self.config.folder), self._write)

    def _restart_if_stale(self) -> None:
        """Become a new interpreter if a library of the parent has read a variable that this rank has otherwise."""
        stale = self._inherited.stale_in(os.environ) if self._inherited else []
        if stale:
            why = f"a library reads {stale[0]} at import, and each rank has its own"
            exec_new_interpreter(replace(self._start, spawn_reason=why))

    def _report_stacks(self) -> None:
        """Dump the stacks on a crash and on request. faulthandler needs no GIL, so this works when stuck in C++."""
        faulthandler.enable(self._start.stacks)
        faulthandler.register(INSPECT_SIGNAL, self._start.stacks)

    @functools.cached_property
    def task(self) -> Any:
        """The job's task. Unpickling it imports its module."""
        return pickle.loads(self._start.job.task)

    def run_task(self, *arguments: object) -> NoReturn:
        """Run the task, report its exception if it raises one, and exit."""
        try:
            self.task(self, *arguments)
        except BaseException as error:
            self.fail("".join(traceback.format_exception_only(error)).strip(), traceback.format_exc())
        self.finish()

    @property
    def device(self) -> "torch.device":
        import torch

        return torch.device(self.config.device)

    @property
    def shared_folder(self) -> Path:
        """One folder for all of the job's ranks on this machine."""
        folder = Path(self.config.folder, "shared")
        folder.mkdir(exist_ok=True)
        return folder

    def init_process_group(self) -> None:
        """Make the default process group of the job's ranks."""
        import torch
        import torch.distributed as dist

        from rankwise.internals.startup import set_group_timeout

        config = self.config
        self._prepare()
        # The controller's timeout must fire first: it is the one that explains the hang.
        group_timeout = _AT_A_PROMPT if self._start.job.debugging.terminal else timedelta(seconds=config.timeout + 300)
        set_group_timeout(group_timeout)
        if config.simulated:
            self._simulate(group_timeout)
            return
        store: dist.Store
        if config.store is None:
            store = dist.FileStore(str(Path(config.folder, "store")), config.world_size)
            store.set_timeout(group_timeout)
        else:
            host, port, prefix = config.store
            store = dist.PrefixStore(prefix, dist.TCPStore(host, port, timeout=group_timeout))
        interface = None if config.one_machine else interface_between_nodes(config, store)
        if interface:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
        if config.gpu is not None:
            torch.cuda.set_device(config.gpu)
        dist.init_process_group(
            BACKEND_CONFIGS[config.backend],
            store=store,
            rank=config.rank,
            world_size=config.world_size,
            timeout=group_timeout,
            device_id=None if config.gpu is None else self.device,
        )
        # `device_id` has connected NCCL. Left bound, new groups would be split from this one, which hangs on a Gloo
        # group of some ranks (pytorch#145376), and on a mesh after any group of some ranks (pytorch#189073).
        world: Any = dist.group.WORLD
        world.bound_device_id = None
        self._report_joined()

    def _simulate(self, timeout: timedelta) -> None:
        from rankwise.simulation.rank import SimulatedRank

        config = self.config
        rank = SimulatedRank(config.rank, config.world_size, config.simulated, Path(config.folder), timeout)
        rank.guard_memory(lambda error: self.fail(str(error), payload=error))
        self._traits = rank.traits
        self._report_joined()

    def start_without_group(self) -> None:
        """Set the rank up as `init_process_group` does, for a task that makes its own group."""
        from rankwise.internals.startup import set_group_timeout

        self._prepare()
        if self._start.job.debugging.terminal:
            set_group_timeout(_AT_A_PROMPT)
        self._report_joined()

    def _prepare(self) -> None:
        """Set torch up. It comes after the import of the task's modules, which may have changed the environment."""
        self._restart_if_stale()
        if not self._start.job.adopted:
            os.environ.update(rank_variables(self.config, os.environ))
        self._report_stacks()  # pytest has pointed it elsewhere.
        import torch

        from rankwise.internals.collectives import logger

        torch.set_num_threads(1)
        compile_on_one_thread()
        use_graph_caches_in(self.config.scratch / f"graphs-{self.config.rank}")
        self._comm_log = logger().snapshot
        threading.Thread(target=self._serve_commands, name="rankwise", daemon=True).start()

    def _report_joined(self) -> None:
        import torch

        self._joined = True
        self._write(Joined(os.path.dirname(torch.__file__), self._start.spawn_reason))

    def send(self, payload: Any) -> None:
        """Send a value to the controller, where it is added to `RankLog.messages`."""
        self._write(TaskMessage(payload))

    def fail(
        self, summary: str, detail: str = "", at: float | None = None, payload: Any = None, expected: bool = False
    ) -> None:
        """Report a failure. Unless it was expected, the job's other ranks then have a few seconds left."""
        self._failed = True
        self._write(FailureReport(summary, detail, at or time.time(), payload, expected))

    def limit_time(self, seconds: float | None) -> None:
        """Count this rank as hung unless it calls this again within `seconds`. None lifts the limit."""
        self._write(TimeLimit(seconds))

    def mark_skipped(self) -> None:
        """Report that this rank has skipped, and will join no more collectives."""
        self._write(Skipped())

    def finish(self) -> NoReturn:
        """Shut down as an interpreter does, report that, and exit."""
        if os.getpid() != self._pid:
            os._exit(0)  # A process that the task forked has run on into the harness.
        on_gpu = self._joined and self.config.gpu is not None and not self._start.job.adopted
        if on_gpu and not self._failed:
            import torch

            # Kernels and collectives are asynchronous: one that faults or hangs must not pass.
            torch.cuda.synchronize()
        _save_coverage()  # Before its own exit handler stops it.
        shutdown.join_threads_and_run_handlers()
        if LineTracer.active:
            LineTracer.active.end()
        self._write(Finished(self._comm_log(), self._traits()))
        if self._failed:
            os._exit(0)  # Its collectives may be open, and its destructors would wait for them.
        self._released.wait(LINGER_SECONDS)
        self.prompts.wait_until_closed()
        if on_gpu and self.config.backend == "nccl":
            from rankwise.internals.startup import abort_groups

            abort_groups()
        shutdown.finalize_and_exit()

    def _write(self, message: Message) -> None:
        if os.getpid() != self._pid:
            os._exit(0)  # A process that the task forked has run on into the harness; it must not report.
        with self._sending:
            self._messages.write(frame(message))
            self._messages.flush()

    def _comm_state(self) -> CommState:
        from rankwise.internals.flight_recorder import read_comm_state

        main = sys._current_frames()[threading.main_thread().ident or 0]
        return CommState(
            *read_comm_state(self.config.backend), self._comm_log(), (main.f_code.co_filename, main.f_lineno)
        )

    def _serve_commands(self) -> None:
        """Answer the parent's commands. It runs in a thread, since the main one may be stuck."""
        while command := os.read(self._start.commands, 1):
            if command == RELEASE_BYTE:
                self._released.set()
            else:
                self._write(self._comm_state())


Task = Callable[[RankContext], None]
# What an interpreter does first. It calls its argument, which returns only in a rank, and then runs that rank's task.
Entry = Callable[[Callable[[], RankContext]], object]


def run_task(become_rank: Callable[[], RankContext]) -> NoReturn:
    """The default `Entry`: a rank calls its task with its `RankContext`."""
    become_rank().run_task()


def _save_coverage() -> None:
    coverage = sys.modules.get("coverage")
    measurement = coverage.Coverage.current() if coverage else None
    if measurement:
        measurement.save()
