"""Runs at the start of every Python process of an audited command. It does nothing until that imports torch."""

import contextlib
import multiprocessing
import os
import sys
import zlib
from types import ModuleType

from rankwise.audit.agent.process import Process, rank_and_world_size
from rankwise.audit.runs import Run
from rankwise.audit.trace.messages import Refusal, TorchImported, tell
from rankwise.internals.generators import seed_rank
from rankwise.internals.imports import after_import
from rankwise.records.errors import UsageError
from rankwise.sandbox.protocol import PROBE
from rankwise.sandbox.shortcuts import take_shortcuts


def start() -> None:
    run = Run.of_this_process()
    _exit_outside_the_sandbox(run)
    take_shortcuts()
    after_import("torch", lambda torch: _on_torch(run, torch))


def _exit_outside_the_sandbox(run: Run) -> None:
    """A service that starts a task can pass on the environment, but not the filter."""
    try:
        os.close(os.open(PROBE, os.O_WRONLY))
    except OSError:
        text = (
            "the command has another service start Python, where audit cannot keep your files safe;"
            " run audit where the tasks run, as inside a scheduler's allocation"
        )
        with contextlib.suppress(OSError):
            tell(run, Refusal(text))
        print(f"rankwise: {text}", file=sys.stderr, flush=True)
        os._exit(2)


def _on_torch(run: Run, torch: ModuleType) -> None:
    process = Process(run)
    with process.own_work():
        rank, world_size = rank_and_world_size()
        if world_size > int(os.environ.get("LOCAL_WORLD_SIZE", world_size)):
            raise UsageError("audit works on one node, and this launch spans several")
        tell(run, TorchImported(rank, str(torch.__version__)))
        # One seed for all ranks would hide a missing broadcast. Spawned ranks have no number yet, but have a name.
        name = multiprocessing.current_process().name
        seed_rank(0 if name == "MainProcess" else zlib.crc32(name.encode()), rank)
        process.report_endings()

        from rankwise.audit.agent.patches import install

        install(process)
