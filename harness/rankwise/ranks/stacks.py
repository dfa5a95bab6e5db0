"""Turn the ranks' stack dumps and flight records into an account of a hang."""

import re
from collections.abc import Mapping, Sequence

from rankwise.ranks.protocol import CommState
from rankwise.records.mesh import name_ranks

_THREAD = re.compile(r"^(?:Current thread|Thread) 0x.*$", re.MULTILINE)
_FRAME = re.compile(r'^  File "(.*)", line (\S+) in (.*)$', re.MULTILINE)
_HARNESS = re.compile(r"/(_pytest|pluggy)/|/rankwise/(ranks|plugin)/")


def main_thread_frames(dump: str) -> tuple[str, ...]:
    """The task's frames in a faulthandler dump, innermost last. The main thread is listed last."""
    frames: list[str] = []
    for path, line, function in _FRAME.findall(_THREAD.split(dump)[-1]):
        if not _HARNESS.search(path):
            frames.append(f'File "{path}", line {line}, in {function}')
        elif frames:
            break
    return tuple(reversed(frames))


def describe_hang(
    running: Mapping[int, tuple[CommState | None, tuple[str, ...]]], finished: Sequence[int]
) -> tuple[str, str]:
    """A one-line account of who waits for what, and the stacks, identical ones merged."""
    someone_waits = any(comm_state and comm_state.pending for comm_state, _ in running.values())
    states: dict[tuple[str, str, str], list[int]] = {}
    stacks: dict[tuple[str, ...], list[int]] = {}
    for rank, (comm_state, frames) in running.items():
        if comm_state and comm_state.pending:
            state = ("is", "are", f" in {', then '.join(comm_state.pending[:3])}")
        else:
            if comm_state is None:
                why = "stuck in native code, or stopped"
            else:
                why = f"last collective: {comm_state.last}" if comm_state.last else "no collective so far"
            state = ("", "", f"never arrived ({why})") if someone_waits else ("is", "are", f" still running ({why})")
        states.setdefault(state, []).append(rank)
        stacks.setdefault(frames, []).append(rank)
    parts = [f"{name_ranks(r)} {many if len(r) > 1 else one}{rest}" for (one, many, rest), r in states.items()]
    if finished:
        parts.append(f"{name_ranks(finished)} had finished")
    blocks = [
        "\n  ".join([f"Stack of {name_ranks(ranks)}, innermost last:", *(frames or ["(no answer)"])])
        for frames, ranks in stacks.items()
    ]
    return "; ".join(parts), "\n".join(blocks)
