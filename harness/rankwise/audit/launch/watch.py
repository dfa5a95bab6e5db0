"""Watch one run until its ranks have taken their steps, and say how it failed if it did."""

import contextlib
import os
import re
import signal
import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import psutil

from rankwise.audit.launch.inject import unrecorded_torch
from rankwise.audit.settings import messages
from rankwise.records.errors import InternalError, UsageError
from rankwise.records.failures import lost_a_peer, main_thread_frames
from rankwise.records.mesh import name_ranks
from rankwise.records.verdict import Kind

# After the ranks that train are done, or one has raised, the others get this long.
_GRACE_SECONDS = 5
_SEARCH_SECONDS = 0.5
_SHOWN_LINES = 30


@dataclass(frozen=True)
class ScriptFailed(Exception):
    kind: Kind
    message: str
    ranks: tuple[int, ...]
    detail: str


def output_of(folder: Path) -> str:
    with folder.with_suffix(".log").open("rb") as log:
        log.seek(max(log.seek(0, os.SEEK_END) - 20_000, 0))
        lines = log.read().decode(errors="replace").strip().splitlines()[-_SHOWN_LINES:]
    return "\n".join(["The end of the script's output:", *(f"  {line}" for line in lines)]) if lines else ""


def _crash(rank: int, status: int, output: str) -> ScriptFailed:
    how = f"died of {signal.Signals(-status).name}" if status < 0 else f"exited with status {status}"
    return ScriptFailed("crash", f"rank {rank} {how}", (rank,), output)


class Watch:
    def __init__(self, folder: Path, poll: Callable[[], int | None], progress: Callable[[int], None]) -> None:
        """`poll` gives the command's exit status, once it has one."""
        self.folder, self.poll, self.progress = folder, poll, progress
        self.step = 0
        self._searched_at = time.monotonic()

    def until_done(self, timeout: float) -> None:
        deadline, grace_ends = time.monotonic() + timeout, None
        while True:
            status = self.poll()
            for refusal in messages(self.folder, "refusal").values():
                raise UsageError(refusal["text"])
            training, done = messages(self.folder, "training"), messages(self.folder, "done")
            if len({facts["rank"] for facts in training.values()}) < len(training):
                raise UsageError("several processes train as the same rank; audit one training run at a time")
            all_done = bool(training) and training.keys() == done.keys()
            if all_done and len(done) >= max(facts["size"] for facts in training.values()):
                return
            troubled = bool(messages(self.folder, "error") or messages(self.folder, "internal"))
            grace_ends = (grace_ends or time.monotonic() + _GRACE_SECONDS) if all_done or troubled else None
            if status is not None or (grace_ends and time.monotonic() > grace_ends):
                return self._raise_any_failure(status, troubled)
            if time.monotonic() > deadline:
                raise self._hang(timeout)
            if not training:
                self._refuse_unrecorded_training()
            self._show_progress()
            time.sleep(0.05)

    def _refuse_unrecorded_training(self) -> None:
        """It would go on to its end."""
        if time.monotonic() > self._searched_at + _SEARCH_SECONDS:
            if cause := unrecorded_torch(self.folder):
                raise UsageError(cause)
            self._searched_at = time.monotonic()

    def _show_progress(self) -> None:
        step = min((facts["step"] for facts in messages(self.folder, "progress").values()), default=0)
        if step > self.step:
            self.step = step
            self.progress(step)

    def _ranks(self) -> dict[int, int]:
        known = messages(self.folder, "process") | messages(self.folder, "training")
        return {pid: facts["rank"] for pid, facts in known.items()}

    def _stacks(self, pid: int) -> str:
        file = self.folder / str(pid) / "stacks"
        return file.read_text(errors="replace") if file.exists() else ""

    def _raise_any_failure(self, status: int | None, troubled: bool) -> None:
        if not (status or troubled):
            return
        ranks, output = self._ranks(), output_of(self.folder)
        for pid, rank in ranks.items():
            if fatal := re.search(r"Fatal Python error: (.*)", self._stacks(pid)):
                stack = "\n  ".join(["Python stack, innermost last:", *main_thread_frames(self._stacks(pid))])
                raise ScriptFailed("crash", f"rank {rank} died: {fatal[1]}", (rank,), f"{stack}\n{output}")
        # A launcher raises too, but after its workers.
        errors = sorted(messages(self.folder, "error").items(), key=lambda pair: pair[1]["at"])
        causes = [(pid, e) for pid, e in errors if not lost_a_peer(e["text"]) and "ChildFailedError" not in e["text"]]
        for pid, error in causes:
            rank = ranks.get(pid, 0) if error["rank"] is None else error["rank"]
            if error["status"]:
                raise _crash(rank, error["status"], output)
            raise ScriptFailed("error", error["text"], (rank,), f"{error['detail']}\n{output}")
        for internal in messages(self.folder, "internal").values():
            if not lost_a_peer(internal["summary"]):
                raise InternalError.of(internal["summary"], internal["detail"])
        if not messages(self.folder, "training") and (not ranks or re.search("can't open file|^usage: ", output, re.M)):
            raise UsageError(f"the command ended with status {status} before it trained\n{output}".strip())
        # torchrun says which of its workers went first, and how.
        first = re.search(
            r"Root Cause.*?rank +: (\d+).*?exitcode +: (-?\d+)", "".join(e["text"] for _, e in errors), re.S
        )
        raise _crash(int(first[1]), int(first[2]), output) if first else _crash(0, status or 1, output)

    def _hang(self, timeout: float) -> ScriptFailed:
        ranks, alive = self._ranks(), {child.pid for child in psutil.Process().children(recursive=True)}
        stuck = (messages(self.folder, "training") or ranks).keys() - messages(self.folder, "done").keys()
        for pid in stuck & alive:
            with contextlib.suppress(ProcessLookupError):
                os.kill(pid, signal.SIGUSR2)
        time.sleep(0.5)
        stacks: dict[tuple[str, ...], list[int]] = {}
        for pid in sorted(stuck & alive):
            stacks.setdefault(main_thread_frames(self._stacks(pid))[-8:], []).append(ranks[pid])
        blocks = ["\n  ".join([f"Stack of {name_ranks(r)}, innermost last:", *frames]) for frames, r in stacks.items()]
        message = f"timed out after {timeout:g} s, in step {self.step + 1}"
        waiting = tuple(sorted({rank for group in stacks.values() for rank in group}))
        return ScriptFailed("hang", message, waiting, "\n".join([*blocks, output_of(self.folder)]))
