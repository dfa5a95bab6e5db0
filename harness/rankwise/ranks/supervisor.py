"""Runs in the controller: watch one job until every rank has exited, and end those that will not."""

import contextlib
import functools
import signal
import time
from collections.abc import Callable, Iterator
from typing import Any

from rankwise.ranks.host import Host
from rankwise.ranks.job_result import JobResult, RankLog
from rankwise.ranks.protocol import (
    Chunk,
    CommState,
    Event,
    Exited,
    FailureReport,
    Finished,
    Job,
    Joined,
    Message,
    Skipped,
    TaskMessage,
    TimeLimit,
    unframe,
)

# After the first failure, the other ranks get this long to tear down and report.
GRACE_SECONDS = 3.0
START_SECONDS = 300.0
# Of each stream of each rank, the controller keeps the end.
KEPT_OUTPUT_BYTES = 32 << 20

OnOutput = Callable[[int, str, bytes], None]
OnMessage = Callable[[int, Any], None]


class Supervisor:
    def __init__(self, host: Host, job: Job, on_output: OnOutput | None, on_message: OnMessage | None) -> None:
        self.host = host
        self.job = job
        self.on_output = on_output
        self.on_message = on_message
        self.logs = {config.rank: RankLog(config) for config in job.configs}
        self.inboxes = {rank: bytearray() for rank in self.logs}
        self.troubled = False
        # When each time limit runs out, and its length. The job's own is under None, and a rank's under its number.
        self.limits: dict[int | None, tuple[float, float]] = {}

    @property
    def running(self) -> list[RankLog]:
        return [log for log in self.logs.values() if log.exited_at is None]

    def run(self) -> JobResult:
        self.start()
        return self.conclude()

    def start(self) -> None:
        with self._abandoning():
            self.host.send(self.job)

    def conclude(self) -> JobResult:
        with self._abandoning():
            return self._end(self.watch())

    def run_until(self, seconds: float, condition: Callable[[], bool]) -> JobResult | None:
        """For ranks that do one thing after another. None if the condition came to hold, and they live on."""
        with self._abandoning():
            if not self.wait(seconds, lambda: self.settled() or condition()):
                return self._end((time.time(), seconds))
            self.wait(0.01, lambda: False)  # Output comes through other pipes than notes.
            return self.conclude() if self.settled() or not condition() else None

    def _end(self, timeout: tuple[float, float] | None) -> JobResult:
        if self.running:
            self.inspect()
            self.stop()
        return JobResult(tuple(self.logs.values()), timeout)

    @contextlib.contextmanager
    def _abandoning(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.host.abandon()
            raise

    def watch(self) -> tuple[float, float] | None:
        """Wait for the ranks to end by themselves. Returns the time and length of a timeout."""
        logs = self.logs.values()
        if not self.wait(START_SECONDS, lambda: self.troubled or all(log.torch_path for log in logs)):
            return time.time(), START_SECONDS
        seconds = self.job.configs[0].timeout
        self.limits[None] = time.monotonic() + seconds, seconds
        stranded_at = None
        while self.running and not self.settled():
            limit = min(self.limits.values())
            if self.wait(min(1.0, limit[0] - time.monotonic()), functools.partial(self.has_news, limit)):
                continue
            if time.monotonic() >= limit[0]:
                return time.time(), limit[1]
            # NCCL never notices that a peer has left, and neither does a rank that waits to make a group.
            if any(log.skipped or log.reported for log in logs):
                self.ask()
                before, stranded_at = stranded_at, self.stranded_at()
                if stranded_at and stranded_at == before:
                    return None
        if all(log.finished for log in logs):
            self.host.send("release")
            if not self.wait(seconds, lambda: False):
                for log in self.running:
                    log.finished = False  # It hangs in a native destructor.
                return time.time(), seconds
        else:
            self.wait(GRACE_SECONDS, lambda: False)
        return None

    def stranded_at(self) -> list[object] | None:
        """Where the unfinished ranks stand, if each one waits for a rank that is out, directly or through others."""
        lost = {log.rank for log in self.logs.values() if log.is_out}
        unfinished = [log for log in self.running if not log.finished]
        for _ in unfinished:
            lost |= {log.rank for log in unfinished if log.blocked_on & lost}
        if not all(log.blocked_on & lost for log in unfinished):
            return None
        return [(log.rank, log.comm_state) for log in unfinished]

    def has_news(self, limit: tuple[float, float]) -> bool:
        return self.settled() or limit != min(self.limits.values())

    def settled(self) -> bool:
        return self.troubled or all(log.finished for log in self.logs.values())

    def ask(self) -> None:
        for log in self.running:
            log.comm_state = None
        self.host.send("ask")
        self.wait(1.5, lambda: self.settled() or all(log.comm_state for log in self.running))

    def inspect(self) -> None:
        for log in self.running:
            log.comm_state = None
            log.stacks.clear()
        self.host.send("inspect")
        self.wait(1.5, lambda: all(log.comm_state and log.stacks for log in self.running))
        self.wait(0.1, lambda: False)  # A stack arrives in many small writes.

    def stop(self) -> None:
        victims = self.running
        self.host.send("kill")
        if not self.wait(30, lambda: False):
            for event in self.host.abandon():
                self.record(event)
        for log in victims:
            if log.status in (-signal.SIGKILL, None):
                # A rank that had finished was only lingering for its peers.
                log.stopped, log.status = not log.finished, 0

    def wait(self, seconds: float, until: Callable[[], bool]) -> bool:
        """Record events until the condition holds or no rank is left. False if time ran out first."""
        deadline = time.monotonic() + seconds
        while self.running and not until():
            left = deadline - time.monotonic()
            if left <= 0:
                return False
            for event in self.host.poll(left):
                self.record(event)
        return True

    def record(self, event: Event) -> None:
        log = self.logs[event.rank]
        if isinstance(event, Exited):
            log.status, log.exited_at = event.status, event.at
            self.weigh_faults()
        elif isinstance(event, Chunk):
            if event.stream == "messages":
                self.inboxes[log.rank] += event.data
                for message in unframe(self.inboxes[log.rank]):
                    self.read(log, message)
                return
            kept: bytearray = getattr(log, event.stream)
            kept += event.data
            log.cut[event.stream] += max(len(kept) - KEPT_OUTPUT_BYTES, 0)
            del kept[:-KEPT_OUTPUT_BYTES]
            if self.on_output and event.stream != "stacks":
                self.on_output(log.rank, event.stream, event.data)

    def read(self, log: RankLog, message: Message) -> None:
        match message:
            case Joined(torch_path, spawn_reason):
                log.torch_path, log.spawn_reason = torch_path, spawn_reason
            case TaskMessage(payload):
                log.messages.append(payload)
                if self.on_message:
                    self.on_message(log.rank, payload)
            case FailureReport():
                log.reported.append(message)
                self.weigh_faults()
            case Skipped():
                log.skipped = True
            case TimeLimit(None):
                self.limits.pop(log.rank, None)
            case TimeLimit(seconds) if seconds:
                self.limits[log.rank] = time.monotonic() + seconds, seconds
            case CommState():
                log.comm_state, log.comm_log = message, message.comm_log
            case Finished(comm_log):
                log.finished, log.comm_log = True, comm_log

    def weigh_faults(self) -> None:
        """An expected failure is no trouble, and neither is what the other ranks then notice of it."""
        failures = JobResult(tuple(self.logs.values())).failures
        excused = any(failure.expected for failure in failures)
        self.troubled = any(not failure.expected and not (failure.consequence and excused) for failure in failures)
