"""A reference: the plain model's results for all data ranks, on disk."""

from collections.abc import Mapping
from dataclasses import dataclass

from rankwise.judge.shard import Key, Shard, Value
from rankwise.parity.errors import ModelError
from rankwise.parity.iterations import Iteration
from rankwise.parity.runs.plain import PlainRun
from rankwise.parity.storage.scratch import Scratch
from rankwise.parity.storage.table import TensorTable
from rankwise.records.errors import UsageError

_MAX_ERROR_LENGTH = 140


class Reference:
    """The plain model's results, with a table for each iteration. Every method is a collective.

    Each batch owner runs the model on its batch, and the table holds the mean of their gradients. `plain` is None on
    the ranks that run nothing.
    """

    def __init__(self, scratch: Scratch, plain: PlainRun | None, is_joined: bool = False) -> None:
        self.scratch = scratch
        self.plain = plain
        self.is_joined = is_joined
        self.objective: float | None = None
        self.warnings: list[str] = []
        # This rank's random state after each iteration.
        self.random_states: dict[Iteration, bytes] = {}
        self._tables: dict[Iteration, TensorTable] = {}

    def table(self, iteration: Iteration) -> TensorTable:
        """The results of an iteration. It is run only the first time."""
        if iteration not in self._tables:
            table = TensorTable(self.scratch)
            self._record(iteration, table)
            self._tables[iteration] = table.complete()
        return self._tables[iteration]

    def try_to_run(self, iteration: Iteration) -> str | None:
        """Run an iteration. If the model raises on any rank, all get the error's first line."""
        table = TensorTable(self.scratch)
        first_line = None
        try:
            self._record(iteration, table)
        except ModelError as error:
            first_line = str(error).partition("\n")[0][:_MAX_ERROR_LENGTH]
        self._tables[iteration] = table.complete()
        return next(filter(None, self.scratch.world.all_gather(first_line)), None)

    def run(self, iteration: Iteration) -> list[Shard]:
        """Run an iteration anew, as the model under test."""
        self.forget()
        return self.table(iteration).shards()

    def forget(self, only: Iteration | None = None) -> None:
        """Remove all tables, or one, once every rank is done with them."""
        for iteration in list(self._tables):
            if only in (None, iteration):
                self._tables.pop(iteration).discard()
                self.random_states.pop(iteration, None)

    def load_weights(self, weights: Mapping[Key, Value]) -> None:
        if self.plain:
            self.plain.load_weights(weights)

    def _record(self, iteration: Iteration, table: TensorTable) -> None:
        if self.plain is None:
            return
        weight = 1 if self.is_joined else 1 / self.scratch.world.layout.data_ranks
        try:
            self.plain.record(iteration, table, weight, only_gradients=self.is_joined)
        except ModelError as error:
            if error.is_out_of_memory:
                what = "in float64" if self.plain.convert_weight else "in the working dtype"
                message = f"the reference ran out of memory {what}; use smaller inputs, or fewer layers"
                raise UsageError(message) from error
            if self.is_joined:
                raise UsageError(f"the model fails on the joined inputs: {str(error).splitlines()[0]}") from error
            raise
        self.objective = self.plain.objective
        self.warnings = self.plain.warnings
        self.random_states[iteration] = self.plain.device.random_state()


@dataclass(frozen=True)
class References:
    """The reference in the working dtype, and the exact one. Their distance is the noise."""

    working: Reference
    exact: Reference

    def forget(self, only: Iteration | None = None) -> None:
        self.working.forget(only)
        self.exact.forget(only)

    def load_weights(self, weights: Mapping[Key, Value]) -> None:
        self.working.load_weights(weights)
        self.exact.load_weights(weights)
