"""For a Python inside the sandbox: keep its imports from being stopped at every look at an installed package.

Importing torch asks about such paths 25,000 times, and each stop takes ten times as long as the call.
"""

import functools
import importlib
import os
import posixpath
import stat
from collections.abc import Callable
from types import ModuleType

# The filter lets a look pass if it is relative to this descriptor, which an absolute path ignores.
UNSTOPPED = 0x7FFF_FFF0


def _for_installed(module: ModuleType, name: str, quick: Callable[[str], object]) -> None:
    usual = getattr(module, name)

    @functools.wraps(usual)
    def either(*arguments: object, **options: object) -> object:
        match arguments:
            case [str(path)] if path.startswith("/") and "/lib/python3" in path and not options:
                return quick(path)
        return usual(*arguments, **options)

    either.__module__ = module.__name__  # So that it can be pickled.
    setattr(module, name, either)


def _kind(path: str, follow: bool = True) -> int | None:
    try:
        return stat.S_IFMT(os.stat(path, dir_fd=UNSTOPPED, follow_symlinks=follow).st_mode)
    except OSError:
        return None


def take_shortcuts() -> None:
    """Only a name's kind is asked for in this way, which a placeholder shares. A module's size and time never are."""
    importer = importlib.import_module("importlib._bootstrap_external")
    realpath, path_stat = posixpath.realpath, importer._path_stat
    resolved_folder = functools.cache(lambda folder: posixpath.realpath(folder))

    def resolved(path: str) -> str:
        folder, name = os.path.split(path)
        is_plain = name not in ("", ".", "..") and _kind(path, follow=False) in (stat.S_IFREG, stat.S_IFDIR)
        return os.path.join(resolved_folder(folder), name) if is_plain else realpath(path)

    def status(path: str) -> object:
        return path_stat(path) if path.endswith(".py") else os.stat(path, dir_fd=UNSTOPPED)

    _for_installed(posixpath, "realpath", resolved)
    _for_installed(posixpath, "exists", lambda path: _kind(path) is not None)
    _for_installed(importer, "_path_stat", status)
    _for_installed(importer, "_path_isfile", lambda path: _kind(path) == stat.S_IFREG)
