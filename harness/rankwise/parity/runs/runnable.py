"""What a stage needs of the thing that it tests."""

from typing import Protocol

from rankwise.judge.shard import Shard
from rankwise.parity.iterations import Iteration


class Runnable(Protocol):
    """A live model or a reference. Every rank runs the same iterations in the same order."""

    # From the last iteration: this rank's loss, if it has one, and what torch warned of.
    objective: float | None
    warnings: list[str]

    def run(self, iteration: Iteration) -> list[Shard]:
        """This rank's shards of the results. An iteration that is run again starts from the same buffers."""
