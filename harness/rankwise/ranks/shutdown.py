"""Runs in a rank: end as an interpreter does, so that what goes wrong then is seen, but leave torch itself standing.

Taking torch's modules and native state apart would cost several times what a small test does.
"""

import atexit
import contextlib
import ctypes
import gc
import io
import itertools
import logging
import multiprocessing.util
import sys
import threading
import weakref
from typing import Any, NoReturn

from rankwise.internals.imports import is_library

# It keeps the GIL, as an interpreter that exits does. Threads that were left running then stay where they are.
_libc = ctypes.PyDLL(None)
# In a fork: the name of the last module that its parent has imported.
_last_inherited: list[str] = []


def forget_earlier_exit_handlers() -> None:
    """Drop the exit handlers that a fork has inherited. They would clean up what later ranks still need."""
    atexit._clear()
    _last_inherited.append(next(reversed(sys.modules)))
    # These three register once, on behalf of all their later users.
    finalize: Any = weakref.finalize
    for entry in finalize._registry.values():
        entry.atexit = False
    finalize._registered_with_atexit = False
    atexit.register(logging.shutdown)
    atexit.register(vars(multiprocessing.util)["_exit_function"])
    skip_earlier_destructors()


def skip_earlier_destructors() -> None:
    """Keep the native exit handlers that are registered so far from running.

    libc runs them from the last to the first, so the one added here ends the process before their turn comes.
    """
    if hasattr(_libc, "on_exit"):
        _libc.on_exit(_libc._exit, None)


def join_threads_and_run_handlers() -> None:
    vars(threading)["_shutdown"]()
    atexit._run_exitfuncs()
    _flush_files()


def _release_projects_objects() -> None:
    """Free the globals of the user's modules, so that their finalizers run."""
    # A parent has only libraries. To look at each would copy a page of its memory.
    newest = list(itertools.takewhile(lambda entry: entry[0] not in _last_inherited, reversed(sys.modules.items())))
    for namespace in [vars(module) for name, module in newest if not is_library(name, module)]:
        # Last made, first gone: a finalizer still finds the modules that were imported above its object.
        for key in reversed([key for key in namespace if not key.startswith("__")]):
            namespace.pop(key, None)
    gc.collect()


def _flush_files() -> None:
    """Flush the files that this rank opened. The parent's are frozen, so `gc` does not list them."""
    made_here = [
        each for each in gc.get_objects() if type(each) in (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
    ]
    for file in filter(None, (*made_here, sys.stdout, sys.stderr, sys.__stdout__)):
        with contextlib.suppress(OSError, ValueError, RuntimeError):
            file.flush()


def finalize_and_exit() -> NoReturn:
    # Looking these up calls the user's audit hooks, which need their globals.
    flush_streams, exit_process = _libc.fflush, _libc.exit
    _release_projects_objects()
    flush_streams(None)
    exit_process(0)
    raise AssertionError("exit returned")
