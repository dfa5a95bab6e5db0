"""Record a rank's weights, gradients, buffers and optimizer state. In a rerun, overwrite them with the first run's."""

from collections.abc import Collection, Iterator, Sequence

import torch

from rankwise.audit.agent.context import Context
from rankwise.audit.agent.models import Model
from rankwise.audit.agent.optimizers import Optimizers, state_of, tensors_of
from rankwise.audit.agent.overrides.follow import Follower
from rankwise.audit.agent.parameters import Parameter, Parameters, local_of, rounds_to
from rankwise.audit.agent.probes.fingerprints import moments, sample, sample_checksum
from rankwise.audit.runs import Compared, Confirm, First, Resume
from rankwise.audit.trace.events import Moments, StartingWeights, State
from rankwise.audit.trace.store import RecordedShard
from rankwise.capture import live
from rankwise.internals import deepspeed, distributed, training
from rankwise.judge.checksum import checksum
from rankwise.judge.shard import Box, Key, Shard
from rankwise.judge.yardstick import ShardStats
from rankwise.records.findings import TensorKind

# A resumed run's later weights are held against the first run's for so many steps.
_RESUMED_STEPS_KEPT = 2
_HEAD = 8


class Weights:
    def __init__(self, context: Context, parameters: Parameters) -> None:
        self.context = context
        self.spec = context.spec
        self.parameters = parameters
        self._is_first = isinstance(self.spec, First)
        self.follower: Follower | None = None
        self._started: set[str] = set()
        # For each buffer and each weight that no optimizer steps: what shows that it has changed.
        self._signatures: dict[str, tuple[int, str]] = {}

    def start(self, trained: Collection[Parameter], is_late: bool) -> None:
        """Record the parameters that are new since the last call."""
        context = self.context
        if context.lead and not self.follower:
            self.follower = Follower(context.lead.trace, self.spec)
        new = [parameter for parameter in self.parameters.all if parameter.names[0] not in self._started]
        if not new:
            return
        self._started.update(parameter.names[0] for parameter in new)
        for model in {parameter.model for parameter in new if parameter.model.has_fsdp1}:
            distributed.local_weights(model.root)  # The root would go on using its gathered copy.
        weights: list[RecordedShard] = []
        others: list[RecordedShard] = []
        all_moments: dict[tuple[Key, Box], Moments] = {}
        is_reference = self.spec.as_reference and isinstance(self.spec, Compared)
        needs_moments = self.spec.has_reference and (self._is_first or is_reference)
        for parameter, shards in self.parameters.read(new, TensorKind.WEIGHT):
            recorded = weights if parameter in trained else others
            recorded += (context.store.put_shard(shard, keep=self._is_first) for shard in shards)
            for shard in shards:
                if needs_moments and isinstance(shard.values, torch.Tensor) and shard.values.is_floating_point():
                    all_moments[shard.place] = moments(shard.values)
            if self.follower:
                self.follower.take_weights(0, shards)
                self.parameters.write_back(parameter, shards)
            self._has_changed(parameter.names[0], parameter.tensor)
        for shard in self._buffers({parameter.model for parameter in new}) if not is_late else ():
            others.append(context.store.put_shard(shard, keep=self._is_first))
            if self.follower and not self.spec.as_reference:
                self.follower.take_weights(0, [shard])  # An unseeded script may have drawn it.
        prefixes = frozenset(model.prefix for model in self.parameters.models if not model.is_trained)
        context.write(StartingWeights(weights, others, prefixes, all_moments, is_late))

    def changed_others(self, trained: Collection[Parameter]) -> list[RecordedShard]:
        """The buffers, and the weights that no optimizer steps, that differ from when they were last recorded."""
        untrained = [each for each in self.parameters.all if each not in trained]
        changed = [each for each in untrained if self._has_changed(each.names[0], each.tensor)]
        shards = [shard for _, own in self.parameters.read(changed, TensorKind.WEIGHT) for shard in own]
        for model in self.parameters.models:
            for name, buffer in model.buffers().items():
                if self._has_changed(name, buffer):
                    shards += _shards(Key(TensorKind.BUFFER, name), buffer)
        return [self.context.store.put_shard(shard, keep=self.spec.keeps_gradients) for shard in shards]

    def _has_changed(self, name: str, tensor: torch.Tensor) -> bool:
        if deepspeed.is_partitioned(tensor):
            return False
        signature = training.version_of(tensor), sample_checksum(local_of(tensor))
        has_changed = signature != self._signatures.get(name)
        self._signatures[name] = signature
        return has_changed

    def stale(self, trained: Collection[Parameter]) -> list[Parameter]:
        """The parameters that have not changed since the start, though their masters no longer round to them."""
        stale = []
        for parameter in trained if self._is_first else ():
            if parameter.master is not None:
                own, master = (sample(local_of(each)) for each in (parameter.tensor, parameter.master))
                _, at_start = self._signatures[parameter.names[0]]
                if checksum(own) == at_start and not rounds_to(master, own):
                    stale.append(parameter)
        return stale

    def heads(self, trained: Collection[Parameter]) -> dict[str, tuple[float, ...]]:
        if not self._is_first or self.context.process.progress.world_size == 1:
            return {}
        local = {parameter.names[0]: local_of(parameter.stepped) for parameter in trained}
        return {
            name: tuple(each.flatten()[:_HEAD].tolist()) for name, each in local.items() if each.is_floating_point()
        }

    def gradients(self, stepped: Sequence[Parameter]) -> list[RecordedShard]:
        step = self.context.step
        recorded = []
        for parameter, shards in self.parameters.read(stepped, TensorKind.GRAD):
            for shard in shards:
                is_wanted = not isinstance(self.spec, Confirm) or (step, shard.key.name) in self.spec.only
                recorded.append(self.context.store.put_shard(shard, is_wanted and self.spec.keeps_gradients))
            if self.follower and shards:
                self.follower.take_gradients(step, shards)
                self.parameters.write_back(parameter, shards)
        return recorded

    def after_step(self, stepped: Sequence[Parameter]) -> tuple[list[RecordedShard], list[ShardStats]]:
        """The new weights, and in a rerun how each update compares with the first run's."""
        step = self.context.step
        keeps = self._is_first or (isinstance(self.spec, Resume) and step <= _RESUMED_STEPS_KEPT)
        judges = isinstance(self.spec, Compared)
        recorded, updates = [], []
        for parameter, shards in self.parameters.read(stepped, TensorKind.WEIGHT):
            for shard in shards if keeps or judges else ():
                recorded.append(self.context.store.put_shard(shard, keeps))
                if self.follower and (stored := recorded[-1].tensor):
                    updates.append(self.follower.compare_update(step, shard, stored.checksum))
            if self.follower and shards:
                self.follower.take_weights(step, shards)
                if parameter.master is None:  # The script copies its masters back, and may fail to.
                    self.parameters.write_back(parameter, shards)
        return recorded, list(filter(None, updates))

    def state(self, trained: Collection[Parameter], optimizers: Optimizers, scaler: dict[str, float]) -> State:
        store = self.context.store
        others = [each for each in self.parameters.all if each not in trained]

        def recorded(parameters: Collection[Parameter]) -> list[RecordedShard]:
            read = self.parameters.read(parameters, TensorKind.WEIGHT)
            return [store.put_shard(shard) for _, shards in read for shard in shards]

        return State(
            recorded([each for each in self.parameters.all if each in trained]),
            [store.put_shard(shard) for shard in self._optimizer_state(optimizers)],
            recorded(others) + [store.put_shard(shard) for shard in self._buffers(self.parameters.models, True)],
            scaler,
        )

    def _optimizer_state(self, optimizers: Optimizers) -> Iterator[Shard]:
        for optimizer in optimizers:
            for tensor in tensors_of(optimizer):
                if not (parameter := self.parameters.by_id.get(id(tensor))):
                    continue
                if isinstance(optimizer, deepspeed.Engine):
                    state = optimizer.full_state(tensor)
                else:
                    state = dict(state_of(optimizer, tensor))
                for name, values in state.items():
                    yield from _shards(Key(TensorKind.OPTIMIZER_STATE, f"{name} of {parameter.names[0]}"), values)

    @staticmethod
    def _buffers(models: Collection[Model], only_persistent: bool = False) -> Iterator[Shard]:
        for model in models:
            for name, buffer in model.buffers(only_persistent).items():
                yield from _shards(Key(TensorKind.BUFFER, name), buffer)


def _shards(key: Key, tensor: torch.Tensor) -> list[Shard]:
    return live.shards_of(key, distributed.local_shard(tensor))
