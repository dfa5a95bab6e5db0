"""Keep torch's graph caches on, as users have them, but in a new folder for each rank.

Shared ones could hand a rank another rank's graph, and would hide a patch to torch. Built kernels stay shared.
"""

import contextlib
import functools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rankwise.internals.imports import after_import

_CACHES = {
    "torch._inductor.codecache": "FxGraphCache",
    "torch._functorch._aot_autograd.autograd_cache": "AOTAutogradCache",
}
# The last one is in use.
_folders: list[Path] = []


@functools.cache
def _redirect() -> None:
    def redirect(name: str, module: Any) -> None:
        cache = getattr(module, name)
        shared = cache._get_tmp_dir
        cache._get_tmp_dir = staticmethod(lambda: str(_folders[-1] / name) if _folders else shared())

    for module, name in _CACHES.items():
        after_import(module, functools.partial(redirect, name))


def use_graph_caches_in(folder: Path) -> None:
    """From now on, keep the graph caches in `folder`."""
    _redirect()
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
