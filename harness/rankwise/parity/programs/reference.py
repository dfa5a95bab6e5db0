"""The plain model's results for all data ranks, on disk."""

from collections.abc import Mapping
from dataclasses import dataclass

from rankwise.judge.shard import Key, Shard, Value
from rankwise.parity.errors import ModelError
from rankwise.parity.programs.plain import PlainRun
from rankwise.parity.scratch import Scratch
from rankwise.parity.table import Table
from rankwise.parity.turns import Turn
from rankwise.records.errors import UsageError


class Reference:
    """A program. Each data rank's lead runs the plain model, and the table holds the mean of their gradients.

    All ranks call every method. `plain` is None on those that run nothing.
    """

    def __init__(self, scratch: Scratch, plain: PlainRun | None, is_joined: bool = False) -> None:
        self.scratch, self.plain, self.is_joined = scratch, plain, is_joined
        self.objective: float | None = None
        self.warnings: list[str] = []
        # This rank's random state after each turn.
        self.random_states: dict[Turn, bytes] = {}
        self._tables: dict[Turn, Table] = {}

    def table(self, turn: Turn) -> Table:
        """The turn is run only the first time."""
        if turn not in self._tables:
            self._tables[turn] = self._record(turn, Table(self.scratch)).complete()
        return self._tables[turn]

    def attempt(self, turn: Turn) -> str | None:
        """As `table`, but an error of the model's is returned, on every rank."""
        table, obstacle = Table(self.scratch), None
        try:
            self._record(turn, table)
        except ModelError as error:
            obstacle = str(error).partition("\n")[0][:140]
        self._tables[turn] = table.complete()
        return next(filter(None, self.scratch.world.everyone(obstacle)), None)

    def _record(self, turn: Turn, table: Table) -> Table:
        if self.plain is None:
            return table
        try:
            weight = 1 if self.is_joined else 1 / self.scratch.world.layout.data_ranks
            self.plain.record(turn, table, weight, only_gradients=self.is_joined)
        except ModelError as error:
            what = "in float64" if self.plain.convert_weight else "in the working dtype"
            if error.is_out_of_memory:
                raise UsageError(
                    f"the reference ran out of memory {what}; use smaller inputs, or fewer layers"
                ) from error
            if self.is_joined:
                raise UsageError(f"the model fails on the joined inputs: {str(error).splitlines()[0]}") from error
            raise
        self.objective, self.warnings = self.plain.objective, self.plain.warnings
        self.random_states[turn] = self.plain.device.random_state()
        return table

    def run(self, turn: Turn) -> list[Shard]:
        self.forget()
        return self.table(turn).shards()

    def forget(self, only: Turn | None = None) -> None:
        """Once every rank is done with those tables."""
        for turn in [turn for turn in self._tables if only in (None, turn)]:
            self._tables.pop(turn).discard()
            self.random_states.pop(turn, None)

    def adopt(self, weights: Mapping[Key, Value]) -> None:
        if self.plain:
            self.plain.adopt(weights)


@dataclass(frozen=True)
class References:
    """Their distance is what rounding does."""

    working: Reference
    exact: Reference

    @property
    def both(self) -> tuple[Reference, Reference]:
        return self.working, self.exact
