"""Say how a run failed: which rank raised, died or hangs, and where."""

import contextlib
import os
import re
import signal
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import psutil

from rankwise.audit.runs import Run
from rankwise.audit.trace.messages import INSPECT, Broken, Raised, Stuck, TorchImported, TrainingProgress, messages
from rankwise.records.errors import InternalError
from rankwise.records.failures import StuckRank, describe_crash, describe_hang, lost_a_peer, main_thread_frames
from rankwise.records.verdict import Kind
from rankwise.sandbox.uses import FileUse

_SHOWN_LINES = 30
_SHOWN_FRAMES = 8
_ANSWER_SECONDS = 1.5
_C10D = "torch/distributed/distributed_c10d.py"
_WAITING_FILES = ("torch/distributed/_functional_collectives.py", "torch/_ops.py")
# A shell gives this plus the signal's number for a program that a signal ended.
_SHELL_SIGNAL_BASE = 128
# By faulthandler's words for them.
_FATAL_SIGNALS = {
    "Segmentation fault": signal.SIGSEGV,
    "Bus error": signal.SIGBUS,
    "Illegal instruction": signal.SIGILL,
    "Floating-point exception": signal.SIGFPE,
    "Floating point exception": signal.SIGFPE,
}
_OUT_OF_MEMORY = re.compile(r"OutOfMemoryError|MemoryError|out of memory|can't allocate memory", re.I)


@dataclass
class ScriptFailed(Exception):
    kind: Kind
    message: str
    ranks: tuple[int, ...]
    detail: str
    # Whether any rank had begun to train. Before that, the failure says nothing about the training.
    had_started: bool
    # The name of the run.
    run: str
    torch: str = ""
    read: Sequence[FileUse] = ()

    @property
    def is_out_of_memory(self) -> bool:
        return bool(_OUT_OF_MEMORY.search(self.message))


def output_of(run: Run) -> str:
    with run.log.open("rb") as log:
        log.seek(max(log.seek(0, os.SEEK_END) - 20_000, 0))
        lines = log.read().decode(errors="replace").strip().splitlines()[-_SHOWN_LINES:]
    return "\n".join(["The end of the script's output:", *(f"  {line}" for line in lines)]) if lines else ""


def has_vanished(pid: int, progress: TrainingProgress) -> bool:
    """Whether a training process is gone without having come to its end."""
    return progress.status is None and not psutil.pid_exists(pid)


class Postmortem:
    """What a run's processes have left, once it has ended or is in trouble."""

    def __init__(self, run: Run) -> None:
        self.run = run
        self.progress = messages(run, TrainingProgress)
        imported = messages(run, TorchImported)
        self.torch = next((message.torch for message in imported.values()), "")
        self.ranks = {pid: message.rank for pid, message in imported.items()}
        self.ranks |= {pid: progress.rank for pid, progress in self.progress.items()}
        self._finished = [pid for pid, each in self.progress.items() if each.is_done or each.status is not None]
        self.raised = sorted(messages(run, Raised).items(), key=lambda pair: pair[1].at)

    def failure(self, status: int | None) -> ScriptFailed | None:
        """The first cause, given the command's own exit status. A pipe or a wrapper may have hidden that status."""
        for broken in messages(self.run, Broken).values():
            if not lost_a_peer(broken.summary):
                raise InternalError.of(broken.summary, broken.detail)
        for pid, rank in self.ranks.items():
            fatal = re.search(r"Fatal Python error: (.*)", self._stacks(pid))
            if fatal and not self._has_ended(rank):
                number = _FATAL_SIGNALS.get(fatal[1], signal.SIGABRT)
                return self._exit(rank, -number, main_thread_frames(self._stacks(pid)))
        for pid, raised in self.raised:
            rank = self.ranks.get(pid, 0) if raised.child_rank is None else raised.child_rank
            if raised.child_status:
                return self._exit(rank, raised.child_status)
            if not lost_a_peer(raised.summary) and "ChildFailedError" not in raised.summary:
                return self._failed("error", raised.summary, (rank,), raised.detail)
        # torchrun says which of its workers went first, and how.
        report = "".join(raised.summary for _, raised in self.raised)
        if first := re.search(r"Root Cause.*?rank +: (\d+).*?exitcode +: (-?\d+)", report, re.S):
            return self._exit(int(first[1]), int(first[2]))
        for progress in self.progress.values():
            if progress.status:
                return self._exit(progress.rank, progress.status)
        if status:
            is_signal = status - _SHELL_SIGNAL_BASE in set(signal.Signals)
            return self._exit(0, _SHELL_SIGNAL_BASE - status if is_signal else status)
        for pid, progress in self.progress.items():
            if has_vanished(pid, progress):
                return self._exit(progress.rank, -signal.SIGKILL)
        return None

    def stuck_ranks(self) -> dict[int, StuckRank]:
        """Ask each rank that has not finished where it is."""
        alive = {child.pid for child in psutil.Process().children(recursive=True)}
        stuck = sorted(alive.intersection(self.progress or self.ranks).difference(self._finished))
        (self.run.folder / INSPECT).touch()
        for pid in stuck:
            with contextlib.suppress(OSError):
                os.truncate(self.run.folder / str(pid) / "stacks", 0)
                os.kill(pid, signal.SIGUSR2)
        time.sleep(_ANSWER_SECONDS)
        (self.run.folder / INSPECT).unlink()
        states = {pid: answer.comm_state for pid, answer in messages(self.run, Stuck).items()}
        return {
            self.ranks[pid]: StuckRank(main_thread_frames(self._stacks(pid))[-_SHOWN_FRAMES:], states.get(pid))
            for pid in stuck
        }

    def waits_for_others(self, rank: int, stuck: StuckRank) -> bool:
        """A rank that compiles may have a collective open that it does not wait for."""
        if not (state := stuck.comm_state):
            return False
        is_busy = any(each.is_busy for each in self.progress.values() if each.rank == rank)
        file = state.location[0]
        return file.endswith(_C10D) or (bool(state.pending) and (not is_busy or file.endswith(_WAITING_FILES)))

    def hang(self, timeout: float, running: Mapping[int, StuckRank]) -> ScriptFailed:
        account = describe_hang(timeout, running, sorted(self.ranks[pid] for pid in self._finished))
        step = 1 + min((progress.steps for progress in self.progress.values()), default=0)
        message = f"no progress in step {step}; {account.summary}".removesuffix(": ")
        return self._failed("hang", message, tuple(sorted(running)), account.detail)

    def _exit(self, rank: int, status: int, frames: Sequence[str] = ()) -> ScriptFailed | None:
        has_ended = self._has_ended(rank)
        if status < 0 and has_ended:
            return None  # Gloo's threads sometimes abort a process as Python shuts down.
        account = describe_crash(status, frames, had_finished=has_ended)
        return self._failed("crash", f"rank {rank} {account.summary}", (rank,), account.detail)

    def _has_ended(self, rank: int) -> bool:
        return any(progress.rank == rank and progress.status == 0 for progress in self.progress.values())

    def _stacks(self, pid: int) -> str:
        file = self.run.folder / str(pid) / "stacks"
        return file.read_text(errors="replace") if file.exists() else ""

    def _failed(self, kind: Kind, message: str, ranks: tuple[int, ...], detail: str = "") -> ScriptFailed:
        had_started = any(progress.has_started or progress.backwards for progress in self.progress.values())
        detail = f"{detail}\n{output_of(self.run)}".strip()
        return ScriptFailed(kind, message, ranks, detail, had_started, self.run.spec.name, self.torch)
