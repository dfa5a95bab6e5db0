"""A patched view of the installed torch: links to all of it, and copies of only the files that change."""

import importlib.util
import os
import shutil
import sys
from collections.abc import Iterable
from importlib.machinery import PathFinder
from pathlib import Path, PurePosixPath

from rankwise.internals.caches import compile_caches_in
from rankwise.records.errors import UsageError


def installed_torch() -> Path:
    """torch's folder. Finding it does not import it, which could write bytecode there."""
    # `python -m` puts the current folder first, which may be a checkout whose sources were never built.
    paths = sys.path[1:] if Path(sys.path[0]).absolute() == Path.cwd() else sys.path
    spec = PathFinder.find_spec("torch", paths) or importlib.util.find_spec("torch")
    if spec is None or spec.origin is None:
        raise UsageError("torch is not installed")
    return Path(spec.origin).parent


def make_overlay(root: Path, changing: Iterable[str]) -> None:
    """Make `root/torch`, in which the `changing` paths (such as `torch/nn/init.py`) may be written freely."""
    _mirror(installed_torch(), root / "torch", {PurePosixPath(path).parts[1:] for path in changing})


def _mirror(source: Path, target: Path, changing: set[tuple[str, ...]]) -> None:
    target.mkdir(parents=True)
    for entry in source.iterdir():
        below = {parts[1:] for parts in changing if parts[:1] == (entry.name,)}
        if entry.name == "__pycache__":
            stale = {PurePosixPath(parts[0]).stem for parts in changing if len(parts) == 1}
            (target / entry.name).mkdir()
            for compiled in entry.iterdir():
                if compiled.name.partition(".")[0] not in stale:
                    (target / entry.name / compiled.name).symlink_to(compiled)
        elif not below:
            (target / entry.name).symlink_to(entry)
        elif entry.is_dir():
            _mirror(entry, target / entry.name, below)
        else:
            shutil.copyfile(entry, target / entry.name)


def isolated_environment(caches: Path, overlay: Path | None = None) -> dict[str, str]:
    """The environment of a run with compile caches of its own, which writes no bytecode through the overlay's links."""
    environment = dict(os.environ, PYTHONDONTWRITEBYTECODE="1", **compile_caches_in(caches))
    if overlay:
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, [str(overlay), os.environ.get("PYTHONPATH")]))
    return environment
