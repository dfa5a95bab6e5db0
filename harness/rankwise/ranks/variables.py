"""Which environment variables a parent's libraries have read. A fork would not see those change."""

import os
from collections import deque
from collections.abc import Iterator, Mapping
from typing import Any

# Native code and the interpreter read these unseen.
_READ_NATIVELY = (
    *("TORCH_", "PYTORCH_", "ATEN_", "GLOG_", "THP_", "CUDA_", "HIP_", "ROCR_"),
    *("OMP_", "GOMP_", "KMP_", "MKL_", "OPENBLAS_", "ONEDNN_", "DNNL_", "LD_", "MALLOC_", "GLIBC_", "PYTHON"),
)
# The first is read when a group is made, parents are chosen by the second, and the others change no result.
_HARMLESS = ("TORCH_FR_BUFFER_SIZE", "PYTHONHASHSEED", "PYTEST_CURRENT_TEST", "COLUMNS")
_Environment: Any = type(os.environ)

# A variable's new value, or None if it is unset.
Changes = Mapping[str, str | None]


def is_read_natively(name: str) -> bool:
    return name.startswith(_READ_NATIVELY)


def changes_between(before: Mapping[str, str], after: Mapping[str, str]) -> dict[str, str | None]:
    return {name: after.get(name) for name in {*before, *after} if before.get(name) != after.get(name)}


def with_changes(environment: Mapping[str, str], changes: Changes) -> dict[str, str]:
    return {name: value for name, value in {**environment, **changes}.items() if value is not None}


def set_environment(environment: Mapping[str, str]) -> None:
    for name, value in changes_between(dict(os.environ), environment).items():
        if value is None:
            del os.environ[name]
        else:
            os.environ[name] = value


class ReadVariables:
    """A record of each variable that Python code reads, with its value at the first read, until `stop`."""

    def __init__(self) -> None:
        self.at_start = dict(os.environ)
        self.read: dict[str, str | None] = {}
        # What the libraries themselves have set.
        self.written: dict[str, str | None] = {}
        self._originals = _Environment.__getitem__, _Environment.__iter__
        look_up, iterate = self._originals
        # A copy of the environment, as for a child process, looks up each name in order. It depends on none of them.
        copying: deque[str] = deque()

        def recording_getitem(environment: Any, name: str) -> Any:
            if copying and copying[0] == name:
                copying.popleft()
            elif environment is os.environ and isinstance(name, str) and name not in self.read:
                self.read[name] = None
                self.read[name] = look_up(environment, name)
            return look_up(environment, name)

        def recording_iter(environment: Any) -> Iterator[str]:
            copying.clear()
            copying.extend(iterate(environment))
            return iter(list(copying))

        _Environment.__getitem__ = recording_getitem
        _Environment.__iter__ = recording_iter

    def stop(self) -> None:
        _Environment.__getitem__, _Environment.__iter__ = self._originals

    def stale_in(self, environment: Mapping[str, str]) -> list[str]:
        """The variables that the libraries would have seen differently in this environment."""
        native = filter(is_read_natively, {*environment, *self.at_start})
        seen = {name: self.at_start.get(name) for name in native} | self.read
        return sorted(
            name
            for name, value in seen.items()
            if environment.get(name) not in (value, self.written.get(name, value)) and name not in _HARMLESS
        )
