"""Runs in the controller: watch one job until every rank has exited, and end those that will not."""

import contextlib
import functools
import signal
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from rankwise.ranks.host import Host
from rankwise.ranks.job_result import JobResult, RankLog, Timeout
from rankwise.ranks.protocol import (
    Chunk,
    Event,
    Exited,
    FailureReport,
    Finished,
    Job,
    Joined,
    Message,
    Prompt,
    Skipped,
    TaskMessage,
    TimeLimit,
    unframe,
)
from rankwise.records.comm_log import CommState

# After the first failure, the other ranks get this long to tear down and report.
GRACE_SECONDS = 3.0
START_SECONDS = 300.0
# Of each stream of each rank, the controller keeps the end.
KEPT_OUTPUT_BYTES = 32 << 20

OnOutput = Callable[[int, str, bytes], None]
OnMessage = Callable[[int, Any], None]


class _Deadline(NamedTuple):
    """When a time limit runs out, by `Supervisor.now`, and how long it was."""

    at: float
    seconds: float


class Supervisor:
    """The controller's side of one job. It records what the ranks send, and keeps their time."""

    def __init__(
        self,
        host: Host,
        job: Job,
        on_output: OnOutput | None,
        on_message: OnMessage | None,
        on_prompt: Callable[[Prompt], None],
    ) -> None:
        self.host = host
        self.job = job
        self.on_output = on_output
        self.on_message = on_message
        self.logs = {config.rank: RankLog(config) for config in job.configs}
        self.inboxes = {rank: bytearray() for rank in self.logs}
        self.has_failed = False
        self.on_prompt = on_prompt
        self.at_prompts: set[int] = set()
        self.seconds_at_prompts = 0.0
        # The job's own is under None, and a rank's under its number.
        self.deadlines: dict[int | None, _Deadline] = {}

    @property
    def running(self) -> list[RankLog]:
        return [log for log in self.logs.values() if log.exited_at is None]

    def now(self) -> float:
        """The job's own clock, which stands still while a debugger's prompt is open."""
        return time.monotonic() - self.seconds_at_prompts

    def run(self) -> JobResult:
        self.start()
        return self.finish()

    def start(self) -> None:
        with self._abandon_on_error():
            self.host.send(self.job)

    def finish(self) -> JobResult:
        """Wait for a job that has started to end, and stop the ranks that are left."""
        with self._abandon_on_error():
            return self._end(self.watch())

    def run_until(self, seconds: float, condition: Callable[[], bool]) -> JobResult | None:
        """Wait until `condition` holds, and return None with the ranks alive. If they end first, return the result."""
        with self._abandon_on_error():
            if not self.wait(seconds, lambda: self.is_over() or condition()):
                return self._end(Timeout(time.time(), seconds))
            self.wait(0.01)  # Output comes through other pipes than messages.
            return self.finish() if self.is_over() or not condition() else None

    def _end(self, timeout: Timeout | None) -> JobResult:
        if self.running:
            self.inspect()
            self.stop()
        return JobResult(tuple(self.logs.values()), timeout)

    @contextlib.contextmanager
    def _abandon_on_error(self) -> Iterator[None]:
        try:
            yield
        except BaseException:
            self.host.abandon()
            raise

    def watch(self) -> Timeout | None:
        """Wait for the ranks to end by themselves. Returns the timeout, if one ran out first."""
        logs = self.logs.values()
        if not self.wait(START_SECONDS, lambda: self.has_failed or all(log.torch_path for log in logs)):
            return Timeout(time.time(), START_SECONDS)
        seconds = self.job.configs[0].timeout
        self.deadlines[None] = _Deadline(self.now() + seconds, seconds)
        last_deadlock = None
        while self.running and not self.is_over():
            deadline = min(self.deadlines.values())
            if self.wait(min(1.0, deadline.at - self.now()), functools.partial(self.has_changed, deadline)):
                continue
            if self.now() >= deadline.at:
                return Timeout(time.time(), deadline.seconds)
            # NCCL never notices that a peer has left, and neither does a rank that waits to make a group.
            if any(log.skipped or log.reported for log in logs):
                self.query()
                deadlock = self.deadlock()
                if deadlock and deadlock == last_deadlock:
                    return None
                last_deadlock = deadlock
        if not all(log.finished for log in logs):
            self.wait(GRACE_SECONDS)
            return None
        self.host.send("release")
        if self.wait(seconds):
            return None
        for log in self.running:
            log.finished = False  # It hangs in a native destructor.
        return Timeout(time.time(), seconds)

    def deadlock(self) -> list[object] | None:
        """The state of the unfinished ranks, if each waits for a rank that has left, directly or through others."""
        lost = {log.rank for log in self.logs.values() if log.has_left}
        unfinished = [log for log in self.running if not log.finished]
        for _ in unfinished:
            lost |= {log.rank for log in unfinished if log.blocked_on & lost}
        if not all(log.blocked_on & lost for log in unfinished):
            return None
        return [(log.rank, log.comm_state) for log in unfinished]

    def has_changed(self, deadline: _Deadline) -> bool:
        """Whether the job is over, or `deadline` is no longer the next one."""
        return self.is_over() or deadline != min(self.deadlines.values())

    def is_over(self) -> bool:
        """Whether the outcome is decided: a rank has failed, or all have finished."""
        return self.has_failed or all(log.finished for log in self.logs.values())

    def query(self) -> None:
        """Get each running rank's `CommState`."""
        for log in self.running:
            log.comm_state = None
        self.host.send("query")
        self.wait(1.5, lambda: self.is_over() or all(log.comm_state for log in self.running))

    def inspect(self) -> None:
        """Get each running rank's stacks, and then its `CommState`."""
        for log in self.running:
            log.comm_state = None
            log.stacks.clear()
        self.host.send("inspect")
        self.wait(1.5, lambda: all(log.stacks for log in self.running))
        self.wait(0.1)  # A stack arrives in many small writes.
        # Only now: a dump reads all threads without the GIL, and can crash on the one that is answering a query.
        self.host.send("query")
        self.wait(1.5, lambda: all(log.comm_state for log in self.running))

    def stop(self) -> None:
        """Kill the ranks that are still running."""
        killed = self.running
        self.host.send("kill")
        if not self.wait(30):
            for event in self.host.abandon():
                self.record(event)
        for log in killed:
            if log.status in (-signal.SIGKILL, None):
                # A rank that had finished was only lingering for its peers.
                log.stopped = not log.finished
                log.status = 0

    def wait(self, seconds: float, until: Callable[[], bool] = lambda: False) -> bool:
        """Record events until the condition holds or no rank is left. False if time ran out first."""
        deadline = self.now() + seconds
        while self.running and (self.at_prompts or not until()):
            before = self.now()
            if before >= deadline and not self.at_prompts:
                return False
            events = self.host.poll(1 if self.at_prompts else deadline - before)
            if self.at_prompts:
                self.seconds_at_prompts += self.now() - before
            for event in events:
                self.record(event)
        return True

    def record(self, event: Event) -> None:
        log = self.logs[event.rank]
        if isinstance(event, Exited):
            self.at_prompts.discard(log.rank)
            log.status = event.status
            log.exited_at = event.at
            self.update_has_failed()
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
                log.torch_path = torch_path
                log.spawn_reason = spawn_reason
            case TaskMessage(payload):
                log.messages.append(payload)
                if self.on_message:
                    self.on_message(log.rank, payload)
            case FailureReport():
                log.reported.append(message)
                self.update_has_failed()
            case Skipped():
                log.skipped = True
            case TimeLimit(None):
                self.deadlines.pop(log.rank, None)
            case TimeLimit(seconds) if seconds:
                self.deadlines[log.rank] = _Deadline(self.now() + seconds, seconds)
            case Prompt(state):
                (self.at_prompts.add if state == "opened" else self.at_prompts.discard)(log.rank)
                self.on_prompt(message)
            case CommState():
                log.comm_state = message
                log.comm_log = message.comm_log
            case Finished(comm_log, traits):
                log.traits = traits
                log.finished = True
                log.comm_log = comm_log

    def update_has_failed(self) -> None:
        """Work out `has_failed`. An expected failure does not count, nor does what other ranks notice of it."""
        failures = JobResult(tuple(self.logs.values())).failures
        excused = any(failure.expected for failure in failures)
        self.has_failed = any(not failure.expected and not (failure.consequence and excused) for failure in failures)
