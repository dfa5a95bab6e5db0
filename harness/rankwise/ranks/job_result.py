"""How a job ended: what each rank did, and which failure was the cause."""

import signal
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from rankwise.ranks.protocol import FailureReport, RankConfig
from rankwise.records.comm_log import CommLog, CommState, Disagreement, first_difference
from rankwise.records.failures import StuckRank, describe_crash, describe_hang, lost_a_peer, main_thread_frames
from rankwise.records.mesh import name_ranks
from rankwise.records.simulation import Traits, what_sets_apart


@dataclass
class RankLog:
    """All that the controller has received from one rank."""

    config: RankConfig
    # What its task sent with `RankContext.send`.
    messages: list[Any] = field(default_factory=list)
    reported: list[FailureReport] = field(default_factory=list)
    stdout: bytearray = field(default_factory=bytearray)
    stderr: bytearray = field(default_factory=bytearray)
    stacks: bytearray = field(default_factory=bytearray)
    # How many bytes were dropped from the start of each stream.
    cut: Counter[str] = field(default_factory=Counter)
    comm_state: CommState | None = None
    # As of its end, or of the last inspection.
    comm_log: CommLog = field(default_factory=CommLog)
    # Of a simulated rank that has finished.
    traits: Traits | None = None
    # Where the rank imported torch from, once it has joined the group.
    torch_path: str | None = None
    # Why it had to be a new interpreter.
    spawn_reason: str | None = None
    skipped: bool = False
    finished: bool = False
    # Whether the controller killed it before it had finished.
    stopped: bool = False
    exited_at: float | None = None
    status: int | None = None

    @property
    def rank(self) -> int:
        return self.config.rank

    @property
    def frames(self) -> tuple[str, ...]:
        """The main thread's stack in its last dump, innermost last."""
        return main_thread_frames(self.stacks.decode(errors="replace"))

    @property
    def has_left(self) -> bool:
        """Whether it has left the task, so that it will join none of its collectives."""
        return self.skipped or self.finished or bool(self.reported) or self.exited_at is not None

    @property
    def blocked_on(self) -> frozenset[int]:
        """The ranks that it waits for, as of its last `CommState`."""
        if self.comm_state is None:
            return frozenset()
        file = self.comm_state.location[0]
        # Under NCCL the wait comes at any later line. Under Gloo, a rank on another line is still at work.
        if self.comm_state.pending and ("torch/distributed/" in file or self.config.backend == "nccl"):
            return self.comm_state.awaited - {self.rank}
        # Making a group is not in the flight recorder, and neither are Gloo's messages.
        if file.endswith("torch/distributed/distributed_c10d.py"):
            return frozenset(range(self.config.world_size)) - {self.rank}
        return frozenset()


@dataclass(frozen=True)
class RankFailure:
    """One way in which a rank failed: it raised, it died, or it had to be stopped."""

    rank: int
    kind: Literal["raised", "crash", "hang"]
    summary: str
    detail: str
    at: float
    # True if this rank only noticed that a peer had gone.
    consequence: bool = False
    payload: Any = None
    expected: bool = False

    @property
    def headline(self) -> str:
        if self.kind == "hang" and not self.consequence:
            return self.summary  # It names the ranks itself.
        return f"rank {self.rank}{':' if self.kind == 'raised' else ''} {self.summary}"


class Timeout(NamedTuple):
    """A time limit that ran out: when, and after how many seconds."""

    at: float
    seconds: float


@dataclass(frozen=True)
class JobResult:
    """How a job ended: the log of each rank, and the failures that follow from them."""

    logs: tuple[RankLog, ...]
    timeout: Timeout | None = None

    @property
    def failures(self) -> list[RankFailure]:
        """All failures: causes in order of time, then consequences. Empty only if every rank exited cleanly."""
        failures = [_raised(log.rank, report) for log in self.logs for report in log.reported]
        failures += filter(None, map(_crash, self.logs))
        stopped = [log for log in self.logs if log.stopped]
        if self.timeout and stopped:
            failures.append(self._hang(stopped, self.timeout))
        else:
            failures += map(_stopped, stopped)
        return sorted(failures, key=lambda failure: (failure.consequence, failure.at))

    def ranks_involved(self, failure: RankFailure) -> tuple[int, ...]:
        """The rank that failed, or for a hang, all that had not finished."""
        if failure.kind == "hang":
            return tuple(log.rank for log in self.logs if not log.finished)
        return (failure.rank,)

    def collective_mismatch(self, finished: bool = True) -> Disagreement | None:
        """The first collective or message on which the ranks disagree."""
        difference = first_difference({log.rank: log.comm_log for log in self.logs}, finished)
        traits = {log.rank: log.traits for log in self.logs if log.traits}
        if not (difference and traits):
            return difference
        sides = {rank: own for rank, own in traits.items() if rank in difference.ranks} or traits
        return difference._replace(words="\n".join([difference.words, *what_sets_apart(sides)]))

    def secondary_failures(self, cause: RankFailure | None) -> list[str]:
        """One line for each thing that happened besides `cause`. Ranks with the same line share it."""
        ranks_by_line: dict[str, list[int]] = {}
        failures = self.failures
        for failure in failures:
            if failure != cause:
                ranks_by_line.setdefault(_one_line(failure), []).append(failure.rank)
        failed_ranks = {failure.rank for failure in failures}
        for rank in self._finished_ranks():
            if rank not in failed_ranks:
                ranks_by_line.setdefault("had finished", []).append(rank)
        return [f"{name_ranks(ranks)}: {line}" for line, ranks in ranks_by_line.items()]

    def _finished_ranks(self) -> list[int]:
        return [log.rank for log in self.logs if log.finished and not log.stopped]

    def _hang(self, stopped: list[RankLog], timeout: Timeout) -> RankFailure:
        stuck = {log.rank: StuckRank(log.frames, log.comm_state) for log in stopped}
        comm_logs = {log.rank: log.comm_log for log in self.logs}
        account = describe_hang(timeout.seconds, stuck, self._finished_ranks(), comm_logs)
        return RankFailure(stopped[0].rank, "hang", account.summary, account.detail, timeout.at)


def _one_line(failure: RankFailure) -> str:
    line = failure.summary.strip().partition("\n")[0][:200]
    if not failure.consequence:
        return line
    return f"(consequence) {line if failure.kind == 'hang' else 'lost the connection to a peer'}"


def _raised(rank: int, report: FailureReport) -> RankFailure:
    consequence = lost_a_peer(report.summary)
    return RankFailure(
        rank, "raised", report.summary, report.detail, report.at, consequence, report.payload, report.expected
    )


def _stopped(log: RankLog) -> RankFailure:
    """The failure of a rank that was killed because another had failed."""
    summary = "was stopped"
    if log.comm_state and log.comm_state.pending:
        summary += f" in {log.comm_state.pending[0]}"
    return RankFailure(log.rank, "hang", summary, "", log.exited_at or 0, consequence=True)


def _crash(log: RankLog) -> RankFailure | None:
    """The failure of a rank that died or exited by itself, unless it exited cleanly."""
    if log.exited_at is None or log.stopped or (log.finished and log.status == 0):
        return None
    stderr_tail = log.stderr[-2000:].decode(errors="replace").strip()
    account = describe_crash(log.status, log.frames, stderr_tail, had_finished=log.finished)
    # Gloo and NCCL abort the process when a background thread loses a peer.
    consequence = log.status == -signal.SIGABRT and lost_a_peer(stderr_tail)
    return RankFailure(log.rank, "crash", account.summary, account.detail, log.exited_at, consequence)
