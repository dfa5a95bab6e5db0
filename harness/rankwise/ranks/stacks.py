"""Describe a hang from the ranks' stack dumps and flight records."""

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
    """One line that says who waits for what, and the stacks. Ranks that are alike are merged in both."""
    someone_waits = any(state and state.pending for state, _ in running.values())
    ranks_by_state: dict[str, list[int]] = {}
    ranks_by_stack: dict[tuple[str, ...], list[int]] = {}
    for rank, (state, frames) in running.items():
        ranks_by_state.setdefault(_describe_state(state, someone_waits), []).append(rank)
        ranks_by_stack.setdefault(frames, []).append(rank)
    parts = []
    for words, ranks in ranks_by_state.items():
        if len(ranks) > 1 and words.startswith("is "):
            words = "are " + words.removeprefix("is ")
        parts.append(f"{name_ranks(ranks)} {words}")
    if finished:
        parts.append(f"{name_ranks(finished)} had finished")
    stacks = [
        "\n  ".join([f"Stack of {name_ranks(ranks)}, innermost last:", *(frames or ["(no answer)"])])
        for frames, ranks in ranks_by_stack.items()
    ]
    return "; ".join(parts), "\n".join(stacks)


def _describe_state(state: CommState | None, someone_waits: bool) -> str:
    if state is None:
        why = "stuck in native code, or stopped"
    elif state.pending:
        return f"is in {', then '.join(state.pending[:3])}"
    elif state.last:
        why = f"last collective: {state.last}"
    else:
        why = "no collective so far"
    return f"never arrived ({why})" if someone_waits else f"is still running ({why})"
