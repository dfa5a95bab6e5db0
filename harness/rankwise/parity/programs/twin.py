"""The recipe in eager, as the compiled stage's nearest peer."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from rankwise.internals.distributed import local_weights
from rankwise.judge.shard import Place, Shard
from rankwise.parity.programs.model import ModelRun
from rankwise.parity.scratch import Shelf
from rankwise.parity.turns import Turn

Shards = dict[Place, Shard]


class Twin:
    """It answers from what the parallel stage gave. Only for any other turn is the model built again."""

    def __init__(self, make: Callable[[], ModelRun], turns: Sequence[Turn], shelf: Shelf) -> None:
        self.make, self.turns, self.shelf = make, turns, shelf
        # The blocks that each turn enters.
        self.entered: dict[int, set[str]] = {}
        self._kept: dict[Turn, Shards] = {}
        self._run: ModelRun | None = None

    def remember(self, turn: Turn, shards: Sequence[Shard]) -> None:
        self._kept[turn] = self._copied(shards)

    def _copied(self, shards: Sequence[Shard]) -> Shards:
        copies = (
            replace(p, values=self.shelf.copy(p.values)) if isinstance(p.values, torch.Tensor) else p for p in shards
        )
        return {shard.place: shard for shard in copies}

    def shards(self, turn: Turn) -> Shards:
        if turn in self._kept:
            return self._kept[turn]
        run = self._alive()
        for earlier in self.turns[: turn.number] if not run.history.knows(turn) else ():
            run.run(earlier)
        shards = self._copied(run.run(turn))
        run.model.zero_grad()
        return shards

    def _alive(self) -> ModelRun:
        self._run = self._run or self.make()
        return self._run

    def adopt(self, other: ModelRun) -> None:
        self._alive().assign(iter(local_weights(other.model)))

    def start_over(self) -> None:
        self._run = None
