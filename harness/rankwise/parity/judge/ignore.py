"""The tensors that the user has asked to leave out."""

import fnmatch
from collections.abc import Sequence
from dataclasses import dataclass

from rankwise.parity.judge.piece import Key
from rankwise.records.errors import UsageError


def _matches(pattern: str, key: Key) -> bool:
    """A shell pattern for the label, or for a run of the name's dotted parts: `counts` covers `router.counts`."""
    if pattern in (key.name, str(key)) or fnmatch.fnmatchcase(str(key), pattern):
        return True
    return fnmatch.fnmatchcase(f".{key.name}.", f"*.{pattern}.*")


@dataclass(frozen=True)
class Ignored:
    patterns: Sequence[str]

    def covers(self, key: Key) -> bool:
        return any(_matches(pattern, key) for pattern in self.patterns)

    def among(self, keys: Sequence[Key]) -> tuple[str, ...]:
        """It refuses a pattern that matches none of the keys, and patterns that leave none."""
        for pattern in self.patterns:
            if not any(_matches(pattern, key) for key in keys):
                some = ", ".join(map(str, sorted(keys, key=lambda key: key.kind == "grad")[:8]))
                raise UsageError(f"--ignore {pattern!r} matches no tensor (there are: {some})")
        if keys and all(map(self.covers, keys)):
            raise UsageError("--ignore leaves no tensor to compare")
        return tuple(str(key) for key in keys if self.covers(key))
