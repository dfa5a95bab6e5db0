"""The main module of every new interpreter: a parent, or a rank that cannot be a fork."""

import functools
import os
import pickle
import signal
import subprocess
import sys
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection
from pathlib import Path
from typing import TYPE_CHECKING, NoReturn

from rankwise.internals.imports import after_import
from rankwise.ranks.protocol import INSPECT_SIGNAL, RankStart, Startup
from rankwise.ranks.shutdown import skip_earlier_destructors
from rankwise.ranks.variables import ReadVariables, set_environment

if TYPE_CHECKING:
    from rankwise.ranks.rank_context import RankContext

# What an interpreter does first. It calls its argument, which returns only in a rank, and then runs that rank's task.
Entry = Callable[[Callable[[], "RankContext"]], object]
_NAME = "rankwise.ranks.interpreter"


def run_task(become_rank: Callable[[], "RankContext"]) -> NoReturn:
    """The default `Entry`: a rank calls its task with its `RankContext`."""
    become_rank().run_task()


def command(*arguments: str) -> list[str]:
    """The command line of a new interpreter that runs this module, with the flags of this one."""
    flags: list[str] = vars(subprocess)["_args_from_interpreter_flags"]()
    return [sys.executable, *flags, "-P", "-m", _NAME, *arguments]


def with_hash_seed(environment: Mapping[str, str], hash_seed: int) -> dict[str, str]:
    return {**environment, "PYTHONHASHSEED": str(hash_seed)}


def exec_new_interpreter(start: RankStart) -> NoReturn:
    """Replace this fork by a new interpreter, which is the same rank."""
    signal.signal(INSPECT_SIGNAL, signal.SIG_IGN)
    for descriptor in (start.messages, start.stacks, start.commands):
        os.set_inheritable(descriptor, True)
    file = Path(start.config.folder, f"start-{start.config.rank}")
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_bytes(pickle.dumps(start))
    os.chdir(start.startup.directory)
    os.execve(sys.executable, command("rank", str(file)), with_hash_seed(start.environment, start.config.hash_seed))


def _call_on_large_frame(entry: Entry, become_rank: Callable[[], "RankContext"]) -> None:
    entry(become_rank)


# CPython keeps frames in 16 KiB chunks, and maps and unmaps one whenever a call crosses a chunk's end. A compile does
# that thousands of times. A frame of just over 1 MiB gets a chunk of 2 MiB, whose rest then holds all deeper frames.
_call_on_large_frame.__code__ = _call_on_large_frame.__code__.replace(co_stacksize=140_000)


def _main(role: str, source: str) -> None:
    from rankwise.ranks.parent import Parent
    from rankwise.ranks.rank_context import RankContext

    become_rank: Callable[[], RankContext]
    if role == "rank":
        start: RankStart = pickle.loads(Path(source).read_bytes())
        startup = start.startup
        imports = start.job.imports
        set_environment(start.environment)
        after_import("torch", lambda torch: skip_earlier_destructors())
        become_rank = functools.partial(RankContext, start, None)
    else:
        control = Connection(int(source))
        startup, imports = control.recv()
        assert isinstance(startup, Startup)
        set_environment(startup.environment_in(imports))
        become_rank = Parent(control, startup, ReadVariables()).serve
    sys.path[:] = startup.path_in(imports)
    sys.argv[:] = startup.argv
    _call_on_large_frame(pickle.loads(startup.entry), become_rank)


if __name__ == "__main__":
    _main(*sys.argv[1:])
