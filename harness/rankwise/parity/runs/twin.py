"""The twin: the recipe in eager, which is the run most like the compiled one."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch

from rankwise.internals.distributed import local_weights
from rankwise.judge.shard import Place, Shard
from rankwise.parity.iterations import Iteration
from rankwise.parity.runs.model import ModelRun
from rankwise.parity.storage.spill import TensorSpill


class Twin:
    """The twin's results. Most are kept from the parallel stage; only for others is the model built again."""

    def __init__(self, make: Callable[[], ModelRun], iterations: Sequence[Iteration], spill: TensorSpill) -> None:
        self._make = make
        self._iterations = iterations
        self._spill = spill
        # The blocks that each iteration enters, by its number.
        self.entered_blocks: dict[int, set[str]] = {}
        self._kept: dict[Iteration, dict[Place, Shard]] = {}
        self._run: ModelRun | None = None

    def remember(self, iteration: Iteration, shards: Sequence[Shard]) -> None:
        self._kept[iteration] = self._copied(shards)

    def shards(self, iteration: Iteration) -> dict[Place, Shard]:
        if iteration in self._kept:
            return self._kept[iteration]
        run = self._model()
        if not run.history.knows(iteration):  # Its buffers depend on the earlier iterations.
            for earlier in self._iterations[: iteration.number]:
                run.run(earlier)
        shards = self._copied(run.run(iteration))
        run.model.zero_grad()
        return shards

    def copy_weights_from(self, other: ModelRun) -> None:
        self._model().assign(local_weights(other.model))

    def drop_model(self) -> None:
        self._run = None

    def _model(self) -> ModelRun:
        if self._run is None:
            self._run = self._make()
        return self._run

    def _copied(self, shards: Sequence[Shard]) -> dict[Place, Shard]:
        copies = {}
        for shard in shards:
            values = self._spill.copy(shard.values) if isinstance(shard.values, torch.Tensor) else shard.values
            copies[shard.place] = replace(shard, values=values)
        return copies
