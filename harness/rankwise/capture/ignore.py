"""The tensors that the user has asked to leave out."""

import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass

from rankwise.judge.shard import Key
from rankwise.records.errors import UsageError
from rankwise.records.findings import TensorKind

_SHOWN_NAMES = 8


@dataclass(frozen=True)
class Ignored:
    """The patterns of `--ignore`."""

    patterns: Sequence[str]

    def covers(self, key: Key) -> bool:
        return any(_matches(pattern, key) for pattern in self.patterns)

    def among(self, keys: Sequence[Key]) -> tuple[str, ...]:
        """The labels of the keys that are left out. It refuses a pattern that matches none, and leaving out all."""
        for pattern in self.patterns:
            if not any(_matches(pattern, key) for key in keys):
                gradients_last = sorted(keys, key=lambda key: key.kind == TensorKind.GRAD)
                some = ", ".join(map(str, gradients_last[:_SHOWN_NAMES]))
                raise UsageError(f"--ignore {pattern!r} matches no tensor (there are: {some})")
        if keys and all(map(self.covers, keys)):
            raise UsageError("--ignore leaves no tensor to compare")
        return tuple(str(key) for key in keys if self.covers(key))


def _matches(pattern: str, key: Key) -> bool:
    """Match a shell pattern with the label, or with a run of the name's dotted parts: `counts` in `router.counts`."""
    if pattern in (key.name, str(key)) or fnmatch.fnmatchcase(str(key), pattern):
        return True
    return fnmatch.fnmatchcase(f".{key.name}.", f"*.{pattern}.*")
