"""The main module of every new interpreter: a parent, or a rank that cannot be a fork."""

import functools
import pickle
import sys
from collections.abc import Callable
from multiprocessing.connection import Connection
from pathlib import Path

from rankwise.internals.imports import after_import
from rankwise.ranks.parent import Parent
from rankwise.ranks.protocol import RankStart, Startup
from rankwise.ranks.rank_context import Entry, RankContext
from rankwise.ranks.reach import ALL_TESTS, LineTracer
from rankwise.ranks.shutdown import skip_earlier_destructors
from rankwise.ranks.variables import ReadVariables, set_environment


def _call_on_large_frame(entry: Entry, become_rank: Callable[[], RankContext]) -> None:
    entry(become_rank)


# CPython keeps frames in 16 KiB chunks, and maps and unmaps one whenever a call crosses a chunk's end. A compile does
# that thousands of times. A frame of just over 1 MiB gets a chunk of 2 MiB, whose rest then holds all deeper frames.
_call_on_large_frame.__code__ = _call_on_large_frame.__code__.replace(co_stacksize=140_000)


def _main(role: str, source: str) -> None:
    become_rank: Callable[[], RankContext]
    if role == "rank":
        start: RankStart = pickle.loads(Path(source).read_bytes())
        startup = start.startup
        imports = start.job.imports
        set_environment(start.environment)
        if startup.recording:
            LineTracer(startup.recording, watches_programs=True)
        after_import("torch", lambda torch: skip_earlier_destructors())
        become_rank = functools.partial(RankContext, start, None)
    else:
        control = Connection(int(source))
        startup, imports = control.recv()
        assert isinstance(startup, Startup)
        set_environment(startup.environment_in(imports))
        if startup.recording:
            LineTracer(startup.recording, watches_programs=False).begin(ALL_TESTS)
        become_rank = Parent(control, startup, ReadVariables()).serve
    sys.path[:] = startup.path_in(imports)
    sys.argv[:] = startup.argv
    _call_on_large_frame(pickle.loads(startup.entry), become_rank)


if __name__ == "__main__":
    _main(*sys.argv[1:])
