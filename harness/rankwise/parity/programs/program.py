"""What a stage asks of the thing that it judges."""

from typing import Protocol

from rankwise.judge.shard import Shard
from rankwise.parity.turns import Turn


class Program(Protocol):
    """Every rank runs the same turns in the same order."""

    # Of the last turn: this rank's loss, if it has one, and what torch warned of.
    objective: float | None
    warnings: list[str]

    def run(self, turn: Turn) -> list[Shard]:
        """A turn that has been run before starts from the same buffers as it did then."""
