"""The user's files that ranks import, so that a stored result can be told from a stale one."""

import functools
import hashlib
import sys
import traceback
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from importlib.machinery import ExtensionFileLoader, SourceFileLoader
from pathlib import Path
from typing import Any

from rankwise.system.origins import Origin, origin_of


@dataclass(frozen=True)
class Imported:
    """One of the user's files that a rank has imported, and its SHA-256."""

    path: str
    digest: str


def note_imports(report: Callable[[Imported], None]) -> None:
    """From now on, report each of the user's files as it is loaded, since the rank may crash on what is in it."""

    def reporting(load: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(load)
        def reporting_load(loader: Any, *args: Any) -> Any:
            path = Path(loader.path).absolute()
            if origin_of(str(path)) is Origin.USER and not _is_generated():
                report(Imported(str(path), _digest(path)))
            return load(loader, *args)

        return reporting_load

    # The loaders also see a module that is loaded by its path, and never enters `sys.modules`.
    for kind, method in ((SourceFileLoader, "get_code"), (ExtensionFileLoader, "create_module")):
        setattr(kind, method, reporting(getattr(kind, method)))


def _is_generated() -> bool:
    """Whether the module that is being loaded is a compiler's kernel."""
    callers = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(sys._getframe()))
    importer = next((name for name in callers if name != __name__ and "importlib" not in name), "")
    return importer.startswith(("torch._inductor.", "triton."))


def imported_files(messages: Iterable[object]) -> dict[str, str]:
    """The digest of each file that the ranks' messages report."""
    return {each.path: each.digest for each in messages if isinstance(each, Imported)}


def are_unchanged(imports: Mapping[str, str]) -> bool:
    return all(_digest(Path(path)) == digest for path, digest in imports.items())


def _digest(path: Path) -> str:
    try:
        with path.open("rb") as file:
            return hashlib.file_digest(file, "sha256").hexdigest()
    except OSError:
        return "unreadable"
