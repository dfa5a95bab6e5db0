"""The caches, to which a script may add for good. docs/audit.md lists them."""

import os
import stat
import tempfile
from pathlib import Path

from rankwise.sandbox.view import status_of

# Not all of ~/.cache, HF_HOME or TORCH_HOME: people keep checkpoints there too.
_IN_HOME_OF = {
    "HF_HOME": ("huggingface", ("hub", "datasets", "xet", "modules", "assets")),
    "TORCH_HOME": ("torch", ("hub", "kernels")),
}
_IN_USER_CACHE = ("torch_extensions", "pip", "uv", "ccache", "matplotlib")
_NAMED_BY = (
    "TORCHINDUCTOR_CACHE_DIR",
    "TRITON_CACHE_DIR",
    "TORCH_EXTENSIONS_DIR",
    "CUDA_CACHE_PATH",
    "PYTHONPYCACHEPREFIX",
    "HF_HUB_CACHE",
    "HF_DATASETS_CACHE",
    "HF_XET_CACHE",
)
# These hold nothing of a user's, and their owners rewrite them all the time.
_DISPOSABLE = {"__pycache__", "ComputeCache"}


class Caches:
    """A cache's folder may be one that the user shares with other things, so the files that it had stay as they are."""

    def __init__(self, working_folder: Path) -> None:
        # What was not there when the script first named it, in any run.
        self._new: set[Path] = set()
        home, temporary = Path(os.path.expanduser("~")), Path(tempfile.gettempdir())
        user_cache = Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache")
        folders = [Path(os.environ.get("TRITON_HOME") or home, ".triton")]
        folders += [user_cache / name for name in _IN_USER_CACHE]
        folders += [Path(os.environ[variable]) for variable in _NAMED_BY if os.environ.get(variable)]
        for variable, (default, names) in _IN_HOME_OF.items():
            folders += [Path(os.environ.get(variable) or user_cache / default, name) for name in names]
        too_wide = [Path(os.path.realpath(folder)) for folder in (working_folder, home, temporary)]
        resolved = [os.path.realpath(os.path.expanduser(folder)) for folder in folders]
        narrow = [folder for folder in resolved if not any(each.is_relative_to(folder) for each in too_wide)]
        self._starts = (*(f"{folder}/" for folder in narrow), f"{os.path.realpath(temporary)}/torchinductor_")

    def may_change(self, path: str) -> bool:
        if not _DISPOSABLE.isdisjoint(path.split("/")):
            return True
        if not f"{path}/".startswith(self._starts):
            return False
        status = status_of(path)
        if status is None:
            self._new.add(Path(path))
        is_lock = status is not None and stat.S_ISREG(status.st_mode) and status.st_size == 0
        return is_lock or not self._new.isdisjoint([Path(path), *Path(path).parents])
