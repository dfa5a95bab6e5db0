"""The account of a rank that crashed, and of ranks that hang. Every command words these here, and it needs no torch."""

import re
import signal
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rankwise.records.comm_log import CommLog, CommState, first_difference
from rankwise.records.mesh import name_ranks

_THREAD = re.compile(r"^(?:Current thread|Thread) 0x.*$", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\S+) in (.*)$', re.MULTILINE)
_HARNESS = re.compile(r"/(_pytest|pluggy)/|/rankwise/(ranks|plugin)/")
_PEER_IS_GONE = re.compile(
    r"gloo/transport/\S+\].*(Connection (closed|reset|refused)|Broken pipe|Socket (closed|unexpectedly closed))"
    r"|Connection (closed|reset) by peer \[|Gloo connectFullMesh failed"
    r"|ncclRemoteError|NCCL communicator was aborted|remote process exited",
    re.DOTALL,
)
_SHOWN_COLLECTIVES = 3


@dataclass(frozen=True)
class Account:
    """What happened, in one line and in full."""

    summary: str
    detail: str


@dataclass(frozen=True)
class StuckRank:
    """What a rank that was still running at a timeout said of itself."""

    # From `main_thread_frames`.
    frames: tuple[str, ...]
    # None if it did not answer.
    comm_state: CommState | None

    @property
    def pending(self) -> tuple[str, ...]:
        return self.comm_state.pending if self.comm_state else ()


def lost_a_peer(error: str) -> bool:
    """Whether an error's text only says that another rank has gone, and so is a consequence and not a cause."""
    return bool(_PEER_IS_GONE.search(error))


def main_thread_frames(dump: str) -> tuple[str, ...]:
    """The user's and torch's frames in a faulthandler dump, innermost last. A dump lists the main thread last."""
    frames: list[str] = []
    for path, line, function in _FRAME.findall(_THREAD.split(dump)[-1]):
        if not _HARNESS.search(path):
            frames.append(f'File "{path}", line {line}, in {function}')
        elif frames:
            break
    return tuple(reversed(frames))


def describe_crash(status: int | None, frames: Sequence[str], stderr: str = "", had_finished: bool = False) -> Account:
    """The account of a rank's death. Its summary continues "rank 1 ...".

    `status` is negative for a signal, as in `subprocess`, and None if it was lost with the rank's parent.
    """
    if status is None:
        summary = "was lost: its parent process died"
    elif status < 0:
        number = -status
        name = signal.Signals(number).name if number in set(signal.Signals) else f"signal {number}"
        hint = "; out of memory?" if number == signal.SIGKILL else ""
        summary = f"died of {name} ({signal.strsignal(number)}{hint})"
    else:
        summary = f"exited with status {status} {'as it shut down' if had_finished else 'before it had finished'}"
    lines = ["Python stack, innermost last:", *(f"  {frame}" for frame in frames)] if frames else []
    if stderr:
        lines += ["End of its stderr:", stderr]
    return Account(summary, "\n".join(lines))


def describe_hang(
    seconds: float,
    stuck: Mapping[int, StuckRank],
    finished: Sequence[int] = (),
    comm_logs: Mapping[int, CommLog] | None = None,
) -> Account:
    """The account of a timeout: who waits in which collective, where the ranks' collectives differ, and the stacks.

    `comm_logs` may hold the logs of ranks that have ended too. By default the stuck ranks' own are compared.
    """
    if comm_logs is None:
        comm_logs = {rank: state.comm_state.comm_log for rank, state in stuck.items() if state.comm_state}
    parts = _who_waits(stuck)
    if finished:
        parts.append(f"{name_ranks(finished)} had finished")
    if difference := first_difference(comm_logs, finished=False):
        parts.append(difference.words)
    return Account(f"timed out after {seconds:g} s: {'; '.join(parts)}", _merged_stacks(stuck))


def _who_waits(stuck: Mapping[int, StuckRank]) -> list[str]:
    someone_waits = any(state.pending for state in stuck.values())
    ranks_by_words: dict[str, list[int]] = {}
    for rank, state in stuck.items():
        if state.pending:
            words = f"in {', then '.join(state.pending[:_SHOWN_COLLECTIVES])}"
        else:
            words = f"{'never arrived' if someone_waits else 'still running'} ({_last_seen(state.comm_state)})"
        ranks_by_words.setdefault(words, []).append(rank)
    parts = []
    for words, ranks in ranks_by_words.items():
        needs_verb = stuck[ranks[0]].pending or not someone_waits
        verb = "are " if len(ranks) > 1 else "is "
        parts.append(f"{name_ranks(ranks)} {verb if needs_verb else ''}{words}")
    return parts


def _last_seen(comm_state: CommState | None) -> str:
    if comm_state is None:
        return "stuck in native code, or stopped"
    return f"last collective: {comm_state.last}" if comm_state.last else "no collective so far"


def _merged_stacks(stuck: Mapping[int, StuckRank]) -> str:
    ranks_by_stack: dict[tuple[str, ...], list[int]] = {}
    for rank, state in stuck.items():
        ranks_by_stack.setdefault(state.frames or ("(no answer)",), []).append(rank)
    return "\n".join(
        "\n  ".join([f"Stack of {name_ranks(ranks)}, innermost last:", *frames])
        for frames, ranks in ranks_by_stack.items()
    )
