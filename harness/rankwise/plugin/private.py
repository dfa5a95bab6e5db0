"""Every use of a private name of pytest."""

import contextlib
import gc
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import pytest
from _pytest.runner import runtestprotocol
from _pytest.threadexception import collect_thread_exception, thread_exceptions
from _pytest.unraisableexception import collect_unraisable, unraisable_exceptions


def run_phases(item: pytest.Item) -> None:
    """Setup, call and teardown, once, whichever plugin would have taken the protocol over."""
    runtestprotocol(item, nextitem=None)


def report_stray_exceptions(config: pytest.Config) -> None:
    """What pytest does as it exits: warn of, or raise, the exceptions of finalizers and threads."""
    gc.collect()
    if unraisable_exceptions in config.stash:
        collect_unraisable(config)
    if thread_exceptions in config.stash:
        collect_thread_exception(config)


def tear_down_until(item: pytest.Item, nextitem: pytest.Item | None) -> None:
    item.session._setupstate.teardown_exact(nextitem)


def new_folder(config: Any, name: str) -> Path:
    folder: Path = config._tmp_path_factory.mktemp(name)
    return folder


def move_temporary_folders(config: pytest.Config, folder: Path) -> None:
    if factory := getattr(config, "_tmp_path_factory", None):
        factory._basetemp = folder


def unhook(config: pytest.Config, names: Iterable[str]) -> None:
    for name in names:
        hook = getattr(config.hook, name)
        for implementation in hook.get_hookimpls():
            hook._remove_plugin(implementation.plugin)


def stop_capturing(config: pytest.Config) -> None:
    """In a fork, whose descriptors 1 and 2 are its own: leave the capture files to the process that made them."""
    if capture := config.pluginmanager.get_plugin("capturemanager"):
        # Keep the old one alive: when collected, it would close descriptors that are in use again.
        capture.inherited = capture._global_capturing
        for target, stream in ((1, capture.inherited.out), (2, capture.inherited.err)):
            # Log handlers made during collection, such as torch's, still write to its files.
            with contextlib.suppress(AttributeError, OSError):
                os.dup2(target, stream.tmpfile.fileno())
        capture._method, capture._global_capturing = "no", None
        capture.start_global_capturing()


def silence_terminal(config: pytest.Config) -> None:
    if terminal := config.pluginmanager.get_plugin("terminalreporter"):
        terminal._tw._file = open(os.devnull, "w")  # noqa: SIM115
