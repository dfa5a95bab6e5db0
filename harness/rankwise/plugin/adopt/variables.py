"""Which environment variables are read at import. A fork has imported already, and would not see them change."""

import os
from collections.abc import Mapping
from typing import Any

import pytest

# Read by native code, or by modules that the parent imports after collection.
_READ_EARLY = (
    *("TORCH_LOGS", "TORCH_TRACE", "TORCH_COMPILE", "TORCHDYNAMO", "TORCHINDUCTOR", "TORCH_DISTRIBUTED_DEBUG"),
    *("TORCH_CPP_LOG_LEVEL", "CUDA_VISIBLE_DEVICES", "OMP_", "MKL_", "LD_", "PYTHON"),
)
# torch and pytest set the first two by themselves, and the last only wraps text.
_HARMLESS = ("TORCHINDUCTOR_CACHE_DIR", "PYTEST_CURRENT_TEST", "COLUMNS")


class ImportVariables:
    """Notes each variable that Python code reads until `stop`."""

    def __init__(self) -> None:
        self.read: set[str] = set()
        self.at_start = self.at_stop = dict(os.environ)
        look_up = type(os.environ).__getitem__

        def noting(environment: Any, name: str) -> Any:
            self.read.add(name)
            return look_up(environment, name)

        self._patch = pytest.MonkeyPatch()
        self._patch.setattr(type(os.environ), "__getitem__", noting)

    def stop(self) -> None:
        self._patch.undo()
        self.at_stop = dict(os.environ)

    def changed_in(self, environment: Mapping[str, str]) -> list[str]:
        def is_stale(name: str) -> bool:
            if name.startswith(_READ_EARLY):
                return environment.get(name) != self.at_start.get(name)
            return name in self.read and environment.get(name) != self.at_stop.get(name)

        return sorted(name for name in {*environment, *self.at_stop} if name not in _HARMLESS and is_stale(name))


VARIABLES = pytest.StashKey[ImportVariables]()
