"""Runs in the controller: watch one job until every rank has exited, and end those that will not."""

import signal
import time
from collections.abc import Callable
from typing import Any

from rankwise.ranks.ending import Ending, RankLog
from rankwise.ranks.host import Host
from rankwise.ranks.protocol import (
    Activity,
    Chunk,
    Event,
    Exited,
    Failure,
    Finished,
    Joined,
    Message,
    Note,
    Start,
    Withdrew,
    unframe,
)

# After the first failure, the other ranks get this long to tear down and report.
GRACE_SECONDS = 3.0
START_SECONDS = 300.0
# Of each stream of each rank, the controller keeps the end.
KEPT_OUTPUT_BYTES = 32 << 20

OnOutput = Callable[[int, str, bytes], None]
OnNote = Callable[[int, Any], None]


class Supervisor:
    def __init__(self, host: Host, job: Start, on_output: OnOutput | None, on_note: OnNote | None) -> None:
        self.host = host
        self.job = job
        self.on_output = on_output
        self.on_note = on_note
        self.logs = {seat.rank: RankLog(seat) for seat in job.seats}
        self.inboxes = {rank: bytearray() for rank in self.logs}
        self.troubled = False

    @property
    def running(self) -> list[RankLog]:
        return [log for log in self.logs.values() if log.exited_at is None]

    def run(self) -> Ending:
        try:
            self.host.send(self.job)
            timeout = self.watch()
            if self.running:
                self.inspect()
                self.stop()
        except BaseException:
            self.host.abandon()
            raise
        return Ending(tuple(self.logs.values()), timeout)

    def watch(self) -> tuple[float, float] | None:
        """Wait for the ranks to end by themselves. Returns the time and length of a timeout."""
        logs = self.logs.values()
        if not self.wait(START_SECONDS, lambda: self.troubled or all(log.torch_path for log in logs)):
            return time.time(), START_SECONDS
        seconds = self.job.seats[0].timeout
        deadline = time.monotonic() + seconds
        stranded = 0
        while stranded < 2 and not self.wait(min(1.0, deadline - time.monotonic()), self.settled):
            if time.monotonic() >= deadline:
                return time.time(), seconds
            # NCCL never notices that a peer has left, and neither does a rank that waits to make a group.
            if any(log.withdrew and log.exited_at for log in logs):
                self.inspect()
                stranded = stranded + 1 if any(log.waits_for_peers for log in self.running) else 0
        if all(log.finished for log in logs):
            self.host.send("release")
            self.wait(START_SECONDS, lambda: False)
        else:
            self.wait(GRACE_SECONDS, lambda: False)
        return None

    def settled(self) -> bool:
        return self.troubled or all(log.finished for log in self.logs.values())

    def inspect(self) -> None:
        for log in self.running:
            log.activity = None
            log.stacks.clear()
        self.host.send("inspect")
        self.wait(1.5, lambda: all(log.activity and log.stacks for log in self.running))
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
            self.troubled |= not (log.finished and log.status == 0)
        elif isinstance(event, Chunk):
            if event.stream == "messages":
                self.inboxes[log.rank] += event.data
                for message in unframe(self.inboxes[log.rank]):
                    self.read(log, message)
                return
            kept: bytearray = getattr(log, event.stream)
            kept += event.data
            del kept[:-KEPT_OUTPUT_BYTES]
            if self.on_output and event.stream != "stacks":
                self.on_output(log.rank, event.stream, event.data)

    def read(self, log: RankLog, message: Message) -> None:
        match message:
            case Joined(torch_path):
                log.torch_path = torch_path
            case Note(payload):
                log.notes.append(payload)
                if self.on_note:
                    self.on_note(log.rank, payload)
            case Failure():
                log.failures.append(message)
                self.troubled = True
            case Withdrew():
                log.withdrew = True
            case Activity():
                log.activity = message
            case Finished():
                log.finished = True
