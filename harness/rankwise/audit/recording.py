"""Launch one run, and read what it has left."""

import shlex
import shutil
import time
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from rankwise.audit.launch.failure import output_of
from rankwise.audit.launch.launcher import Launcher
from rankwise.audit.limits import STEPS_BEHIND
from rankwise.audit.runs import Resume, Run, RunId, RunSpec, Save
from rankwise.audit.trace.lead import Lead, write_leads
from rankwise.audit.trace.log import read_events
from rankwise.audit.trace.messages import TorchImported, TrainingProgress, messages
from rankwise.audit.trace.trace import Rank, Trace
from rankwise.internals.caches import keys_collide
from rankwise.sandbox.protocol import Effects
from rankwise.sandbox.uses import FileUse


@dataclass
class Launch:
    """One entry of the JSON's `runs`."""

    name: str
    command: str
    ranks: int | None = None
    steps: int | None = None
    seconds: float | None = None


@dataclass
class NoSteps(Exception):
    """The command ended without an error, and without an optimizer step."""

    message: str
    output: str = ""
    read: Sequence[FileUse] = ()


class Recordings:
    """The runs of one audit, each in a folder of its own."""

    def __init__(self, launcher: Launcher, timeout: float, show: Callable[[str], None], keeps_tensors: bool) -> None:
        self.launcher = launcher
        self.timeout = timeout
        self.show = show
        self.keeps_tensors = keeps_tensors
        self.launches: list[Launch] = []

    def record(self, spec: RunSpec, leads: Mapping[int | None, Lead]) -> Trace:
        """Launch the run and read its trace, or raise `ScriptFailed` or `NoSteps`."""
        if not isinstance(spec, Resume):
            self.launcher.discard()
        launch = Launch(spec.name, shlex.join(spec.command))
        self.launches.append(launch)
        run = Run(spec, self._folder(len(self.launches)))
        run.create()
        write_leads(run.lead, leads)
        title = f"run {len(self.launches)}, {spec.name}"
        self.show(f"{title}: starting")
        started = time.monotonic()
        try:
            processes, activity = self.launcher.run(run, self.timeout, lambda step: self._show_step(title, step))
        except Exception:
            self.release(len(self.launches))
            raise
        finally:
            if not isinstance(spec, Save):
                self.launcher.discard()
        trace = read_trace(run, len(self.launches), processes, activity)
        if not trace.ranks:
            raise NoSteps(f"{launch.command} {_why_no_steps(run, processes)}", output_of(run), activity.read)
        launch.ranks = len(trace.ranks)
        launch.steps = trace.last_step
        launch.seconds = round(time.monotonic() - started, 2)
        return trace

    def release(self, run: RunId) -> None:
        """Free the disk of a run's large tensors. Its summaries stay."""
        if not self.keeps_tensors:
            shutil.rmtree(self._folder(run) / "tensors", ignore_errors=True)

    def _folder(self, run: RunId) -> Path:
        return self.launcher.records / f"run{run}"

    def _show_step(self, title: str, step: int) -> None:
        if step <= 3 or step % 10 == 0:
            self.show(f"{title}: step {step}")


def read_trace(run: Run, number: RunId, processes: Mapping[int, TrainingProgress], activity: Effects) -> Trace:
    most_steps = max((progress.steps for progress in processes.values()), default=0)
    most_backwards = max((progress.backwards for progress in processes.values()), default=0)
    ranks = {}
    idle = []
    for pid, progress in sorted(processes.items(), key=lambda pair: pair[1].rank):
        is_behind = progress.steps <= most_steps - STEPS_BEHIND and progress.backwards >= most_backwards - 1
        if progress.backwards and (not progress.steps or is_behind):
            idle.append(progress.rank)
        if progress.steps:
            ranks[progress.rank] = Rank(read_events(run.folder / str(pid)))
    return Trace(
        ranks,
        min((progress.steps for progress in processes.values() if progress.steps), default=0),
        run.spec,
        number,
        idle_ranks=tuple(idle),
        keys_collide=keys_collide(list(run.graphs.glob("*"))),
        written=activity.written,
        read=activity.read,
    )


def _why_no_steps(run: Run, processes: Mapping[int, TrainingProgress]) -> str:
    if any(progress.has_optimizer for progress in processes.values()):
        return "ended before its first optimizer step"
    return (
        "made no torch optimizer"
        if messages(run, TorchImported)
        else "ended before any Python of it had imported torch"
    )
