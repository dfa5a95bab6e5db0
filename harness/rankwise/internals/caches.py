"""Keep torch's graph caches on, as users have them, but in a new folder for each rank.

Shared ones would hand a rank another rank's graph by chance, and would hide a patch to torch. What a later launch
would load from them is put together on purpose. Built kernels stay shared.
"""

import contextlib
import functools
import hashlib
import os
import pickle
import shutil
import sys
from collections import defaultdict
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from rankwise.internals.imports import after_import
from rankwise.system.atomic import write_atomically

# Inductor's key is made of the graph that it compiles. AOTAutograd's is made before the DTensors are taken apart.
_INDUCTOR, _AUTOGRAD = "FxGraphCache", "AOTAutogradCache"
_MODULES = {_INDUCTOR: "torch._inductor.codecache", _AUTOGRAD: "torch._functorch._aot_autograd.autograd_cache"}
# The last one is in use.
_folders: list[Path] = []


def _digest(value: object) -> str:
    return hashlib.sha256(repr(value).encode()).hexdigest()[:24]


@functools.cache
def _redirect(name: str) -> None:
    def redirect(module: Any) -> None:
        cache = getattr(module, name)
        usual = cache._get_tmp_dir
        # Ranks that have been given caches of their own must not meet in a later launch either.
        cache._get_tmp_dir = staticmethod(lambda: str(_folders[-1] / name / _digest(usual())) if _folders else usual())
        if name == _AUTOGRAD:
            cache._write_to_local_cache = staticmethod(functools.partial(_write_entry, cache))

    after_import(_MODULES[name], redirect)


def _write_entry(cache: Any, key: str, content: bytes) -> None:
    """Name an entry by what it computes. torch's name holds the time too, and the first name is the one loaded."""
    entry = pickle.loads(content)
    graphs = [getattr(part, "fx_graph_cache_info", [None])[0] for part in (entry.compiled_fw, entry.compiled_bw)]
    # A stored mesh remembers its rank's place.
    owner = sys.modules["torch.distributed"].get_rank() if b"DeviceMesh" in content else None
    name = _digest([graphs, entry.aot_forward_graph_str, entry.aot_backward_graph_str, entry.guards_expr, owner])
    folder = Path(cache._get_tmp_dir_for_key(key))
    folder.mkdir(parents=True, exist_ok=True)
    write_atomically(folder / name, content)


def _entries(folder: Path) -> list[Path]:
    return [path.relative_to(folder) for path in sorted(folder.glob(f"{_AUTOGRAD}/*/*/[!.]*"))]


def has_entries(folder: Path) -> bool:
    return bool(_entries(folder))


def keys_collide(folders: Sequence[Path]) -> bool:
    """Whether any two compilations have one key for different graphs. Otherwise a later launch computes the same."""
    graphs = defaultdict(set)
    for entry in (entry for folder in folders for entry in _entries(folder)):
        graphs[entry.parent].add(entry.name)
    return any(len(names) > 1 for names in graphs.values())


def fill_for_second_launch(target: Path, own: Path, folders: Sequence[Path]) -> None:
    """Put all that the ranks have left into one rank's cache. It will prefer graphs that it did not compile itself."""
    for folder in folders:
        if (folder / _INDUCTOR).exists():
            shutil.copytree(folder / _INDUCTOR, target / _INDUCTOR, dirs_exist_ok=True)
        for entry in _entries(folder):
            (target / entry.parent).mkdir(parents=True, exist_ok=True)
            shutil.copyfile(folder / entry, target / entry.with_name(f"{int((own / entry).exists())}-{entry.name}"))


def use_graph_caches_in(folder: Path, with_inductors: bool = True) -> None:
    """From now on, keep the graph caches in `folder`."""
    _redirect(_AUTOGRAD)
    if with_inductors:
        _redirect(_INDUCTOR)
    _folders.append(folder)


@contextlib.contextmanager
def graph_caches_in(folder: Path) -> Iterator[None]:
    use_graph_caches_in(folder)
    try:
        yield
    finally:
        _folders.pop()


@functools.cache
def compile_on_one_thread() -> None:
    """Keep Inductor from starting its pool of compile workers, unless the user has asked for some."""

    def set_threads(config: Any) -> None:
        if "TORCHINDUCTOR_COMPILE_THREADS" not in os.environ:
            config.compile_threads = 1

    after_import("torch._inductor.config", set_threads)


def compile_caches_in(folder: Path) -> dict[str, str]:
    """The variables that move all of torch's compile caches, built kernels included."""
    return {"TORCHINDUCTOR_CACHE_DIR": str(folder / "inductor"), "TRITON_CACHE_DIR": str(folder / "triton")}
