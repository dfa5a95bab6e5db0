"""How a job ended: what each rank did, and which failure was the cause."""

import re
import signal
from collections import Counter
from dataclasses import dataclass, field
from typing import Any, Literal

from rankwise.ranks.protocol import CommState, FailureReport, RankConfig
from rankwise.ranks.stacks import describe_hang, main_thread_frames
from rankwise.records.comm_log import CommLog, first_difference
from rankwise.records.mesh import name_ranks

_PEER_IS_GONE = re.compile(
    r"gloo/transport/\S+\].*(Connection (closed|reset|refused)|Broken pipe|Socket (closed|unexpectedly closed))"
    r"|Connection (closed|reset) by peer \[|Gloo connectFullMesh failed"
    r"|ncclRemoteError|NCCL communicator was aborted|remote process exited",
    re.DOTALL,
)


def lost_a_peer(error: str) -> bool:
    return bool(_PEER_IS_GONE.search(error))


@dataclass
class RankLog:
    """All that the controller has heard from one rank."""

    config: RankConfig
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
    # Where the rank imported torch from, once it has joined the group.
    torch_path: str | None = None
    # Why it had to be a new interpreter.
    spawn_reason: str | None = None
    skipped: bool = False
    finished: bool = False
    stopped: bool = False
    exited_at: float | None = None
    status: int | None = None

    @property
    def rank(self) -> int:
        return self.config.rank

    @property
    def frames(self) -> tuple[str, ...]:
        return main_thread_frames(self.stacks.decode(errors="replace"))

    @property
    def is_out(self) -> bool:
        """Whether it has left the task, so that it will join none of its collectives."""
        return self.skipped or self.finished or bool(self.reported) or self.exited_at is not None

    @property
    def blocked_on(self) -> frozenset[int]:
        """The peers of the collective in which the last inspection found it."""
        if self.comm_state is None:
            return frozenset()
        file = self.comm_state.place[0]
        # Under NCCL the wait comes at any later line. Under Gloo, a rank on another line is still at work.
        if self.comm_state.pending and ("torch/distributed/" in file or self.config.backend == "nccl"):
            return self.comm_state.awaited - {self.rank}
        # Making a group is not in the flight recorder, and neither are Gloo's messages.
        if file.endswith("torch/distributed/distributed_c10d.py"):
            return frozenset(range(self.config.world_size)) - {self.rank}
        return frozenset()


@dataclass(frozen=True)
class RankFailure:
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


@dataclass(frozen=True)
class JobResult:
    logs: tuple[RankLog, ...]
    # When the timeout struck, and after how many seconds.
    timeout: tuple[float, float] | None = None

    @property
    def failures(self) -> list[RankFailure]:
        """Causes in order of time, then consequences. Empty only if every rank finished and exited cleanly."""
        failures = [_raised(log.rank, failure) for log in self.logs for failure in log.reported]
        failures += filter(None, map(_crash, self.logs))
        stopped = [log for log in self.logs if log.stopped]
        if self.timeout and stopped:
            at, seconds = self.timeout
            headline, detail = describe_hang(self._snapshots(stopped), self._gone())
            if mismatch := self.collective_mismatch(finished=False):
                headline += f"; {mismatch}"
            failures.append(
                RankFailure(stopped[0].rank, "hang", f"timed out after {seconds:g} s: {headline}", detail, at)
            )
        else:
            for log in stopped:
                where = f" in {log.comm_state.pending[0]}" if log.comm_state and log.comm_state.pending else ""
                failures.append(
                    RankFailure(log.rank, "hang", f"was stopped{where}", "", log.exited_at or 0, consequence=True)
                )
        return sorted(failures, key=lambda failure: (failure.consequence, failure.at))

    def collective_mismatch(self, finished: bool = True) -> str | None:
        """The first collective or message on which the ranks disagree."""
        return first_difference({log.rank: log.comm_log for log in self.logs}, finished)

    def secondary_failures(self, cause: RankFailure | None) -> list[str]:
        """One line for each thing that happened besides `cause`, with ranks that agree merged."""
        ranks_by_line: dict[str, list[int]] = {}
        failures = self.failures
        for failure in failures:
            if failure != cause:
                line = failure.summary.strip().partition("\n")[0][:200]
                if failure.consequence:
                    line = "(consequence) " + (line if failure.kind == "hang" else "lost the connection to a peer")
                ranks_by_line.setdefault(line, []).append(failure.rank)
        faulty = {failure.rank for failure in failures}
        for rank in self._gone():
            if rank not in faulty:
                ranks_by_line.setdefault("had finished", []).append(rank)
        return [f"{name_ranks(ranks)}: {line}" for line, ranks in ranks_by_line.items()]

    def _gone(self) -> list[int]:
        return [log.rank for log in self.logs if log.finished and not log.stopped]

    @staticmethod
    def _snapshots(logs: list[RankLog]) -> dict[int, tuple[CommState | None, tuple[str, ...]]]:
        return {log.rank: (log.comm_state, log.frames) for log in logs}


def _raised(rank: int, failure: FailureReport) -> RankFailure:
    consequence = lost_a_peer(failure.summary)
    return RankFailure(
        rank, "raised", failure.summary, failure.detail, failure.at, consequence, failure.payload, failure.expected
    )


def _crash(log: RankLog) -> RankFailure | None:
    if log.exited_at is None or log.stopped or (log.finished and log.status == 0):
        return None
    if log.status is None:
        summary = "was lost: its parent process died"
    elif log.status < 0:
        number = -log.status
        name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
        hint = "; out of memory?" if number == signal.SIGKILL else ""
        summary = f"died of {name} ({signal.strsignal(number)}{hint})"
    else:
        summary = f"exited with status {log.status} {'as it shut down' if log.finished else 'before it had finished'}"
    last_words = log.stderr[-2000:].decode(errors="replace").strip()
    detail = [*(["Python stack, innermost last:"] if log.frames else []), *(f"  {line}" for line in log.frames)]
    if last_words:
        detail += ["End of its stderr:", last_words]
    # Gloo and NCCL abort the process when a background thread loses a peer.
    consequence = log.status == -signal.SIGABRT and lost_a_peer(last_words)
    return RankFailure(log.rank, "crash", summary, "\n".join(detail), log.exited_at or 0, consequence)
