"""Every use of a private name of pytest."""

import argparse
import contextlib
import functools
import gc
import marshal
import sys
import warnings
from collections.abc import Iterable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any, TextIO

import pytest
from _pytest.assertion import rewrite
from _pytest.fixtures import FixtureFunctionDefinition, FixtureManager
from _pytest.runner import runtestprotocol
from _pytest.threadexception import collect_thread_exception, thread_exceptions
from _pytest.unraisableexception import collect_unraisable, unraisable_exceptions


def run_phases(item: pytest.Item) -> None:
    """Run setup, call and teardown once, whichever plugin would have taken the protocol over."""
    runtestprotocol(item, nextitem=None)


def report_stray_exceptions(config: pytest.Config) -> None:
    """Warn of, or raise, the exceptions of finalizers and threads, as pytest does when it exits."""
    gc.collect()
    if unraisable_exceptions in config.stash:
        collect_unraisable(config)
    if thread_exceptions in config.stash:
        collect_thread_exception(config)


def tear_down_until(item: pytest.Item, nextitem: pytest.Item | None) -> None:
    """Tear down the fixtures that `nextitem` does not need."""
    item.session._setupstate.teardown_exact(nextitem)


def new_folder(config: Any, name: str) -> Path:
    folder: Path = config._tmp_path_factory.mktemp(name)
    return folder


def move_temporary_folders(config: pytest.Config, folder: Path) -> None:
    if factory := getattr(config, "_tmp_path_factory", None):
        factory._basetemp = folder


def unhook(config: pytest.Config, names: Iterable[str]) -> None:
    """Remove every implementation of these hooks."""
    for name in names:
        hook = getattr(config.pluginmanager.hook, name)  # Before pytest 9.1, `config.hook` is a proxy.
        for implementation in hook.get_hookimpls():
            hook._remove_plugin(implementation.plugin)


def search_only_for_known_fixtures(config: pytest.Config) -> None:
    """Keep pytest from searching all that its plugins define for fixtures.

    That search is half of what a rank's pytest does, and a parent can do it once.
    """
    modules = [plugin for plugin in config.pluginmanager.get_plugins() if isinstance(plugin, ModuleType)]
    fixtures = {
        id(module): [name for name, value in vars(module).items() if isinstance(value, FixtureFunctionDefinition)]
        for module in modules
    }
    manager: Any = FixtureManager
    parse = manager.parsefactories

    def parsing(self: FixtureManager, *args: Any, **kwargs: Any) -> None:
        holder = args[0] if args else kwargs.get("holder")
        is_pytests_object = type(holder).__module__.startswith("_pytest.") and not isinstance(holder, pytest.Collector)
        names = fixtures.get(id(holder))
        if is_pytests_object or names == []:
            return
        is_narrowed = bool(names) and vars(holder).setdefault("__dir__", listing := lambda: names) is listing
        try:
            parse(self, *args, **kwargs)
        finally:
            if is_narrowed:
                del vars(holder)["__dir__"]

    manager.parsefactories = parsing


def rewritten_module(path: Path, config: pytest.Config) -> bytes | None:
    """A test module's code with its assertions rewritten, unless ranks will find that in `__pycache__`."""
    if not sys.dont_write_bytecode or config.getoption("assertmode") != "rewrite" or path.suffix != ".py":
        return None
    return _rewritten(path, path.stat().st_mtime_ns, config)


@functools.lru_cache(maxsize=8)
def _rewritten(path: Path, modified: int, config: pytest.Config) -> bytes | None:
    with warnings.catch_warnings(action="ignore"), contextlib.suppress(SyntaxError):  # Collection has shown both.
        return marshal.dumps(rewrite._rewrite_test(path, config)[1])
    return None


def use_rewritten_module(path: str, code: bytes) -> None:
    """Spare a rank the rewriting of its test's module."""
    module: Any = rewrite
    rewrite_test = module._rewrite_test
    module._rewrite_test = lambda file, config: (
        (file.stat(), marshal.loads(code)) if str(file) == path else rewrite_test(file, config)
    )


def keep_one_call(metafunc: pytest.Metafunc, call_id: str | None) -> None:
    """Drop all of a function's parameter sets but one."""
    metafunc._calls = [call for call in metafunc._calls if call.id == call_id]


def stop_rewriting_asserts(config: pytest.Config) -> None:
    hook: Any = config.pluginmanager.rewrite_hook
    if hook in sys.meta_path:
        sys.meta_path.remove(hook)


def redirect_terminal(config: pytest.Config, file: TextIO) -> TextIO:
    """Send the terminal reporter's output to `file`. Returns where it went before."""
    terminal = config.pluginmanager.get_plugin("terminalreporter")
    if terminal is None:
        return file
    previous: TextIO = terminal._tw._file
    terminal._tw._file = file
    return previous


def option_actions(config: pytest.Config) -> list[argparse.Action]:
    parser: Any = config._parser
    actions: list[argparse.Action] = (getattr(parser, "optparser", None) or parser._getparser())._actions
    return actions


@contextlib.contextmanager
def real_input(config: pytest.Config) -> Iterator[None]:
    """Between tests: give descriptor 0 back for a moment, which pytest's capture has replaced."""
    capture: Any = config.pluginmanager.get_plugin("capturemanager")
    if capture:
        capture.suspend_global_capture(in_=True)
    try:
        yield
    finally:
        if capture:
            capture.resume_global_capture()
            capture.suspend_global_capture()


@contextlib.contextmanager
def without_debugger(config: pytest.Config) -> Iterator[None]:
    """Meanwhile, `--pdb` and `--trace` open no prompt in this process."""
    options = vars(config.option)
    before = {name: options.get(name) for name in ("usepdb", "trace")}
    plugin = config.pluginmanager.unregister(name="pdbinvoke") if before["usepdb"] else None
    options.update(dict.fromkeys(before, False))
    try:
        yield
    finally:
        options.update(before)
        if plugin:
            config.pluginmanager.register(plugin, "pdbinvoke")
