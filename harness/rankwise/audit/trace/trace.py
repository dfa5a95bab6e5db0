"""A `Trace`: what the ranks of one run did, step by step."""

import functools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, TypeVar

from rankwise.audit.runs import RunId, RunSpec
from rankwise.audit.trace.events import (
    Activity,
    Event,
    Features,
    Forward,
    StartingWeights,
    StepBegan,
    Stepped,
    TrainingEnded,
)
from rankwise.audit.trace.store import RecordedShard
from rankwise.judge.shard import Key
from rankwise.judge.yardstick import ShardStats
from rankwise.sandbox.uses import FileUse

_Event = TypeVar("_Event", bound=Event)
_Key = TypeVar("_Key")
_Value = TypeVar("_Value")


def grouped(pairs: Iterable[tuple[_Key, _Value]]) -> dict[_Key, list[_Value]]:
    """Each key's values. Both keep the order in which they come."""
    groups: dict[_Key, list[_Value]] = {}
    for key, value in pairs:
        groups.setdefault(key, []).append(value)
    return groups


@dataclass(frozen=True)
class Step:
    """One rank's step: the calls of all its optimizers, and what led up to them."""

    began: StepBegan
    calls: Sequence[Stepped] = ()

    @functools.cached_property
    def activity(self) -> Activity:
        return Activity.joined(call.activity for call in self.calls)

    @property
    def training_forwards(self) -> list[Forward]:
        return [forward for forward in self.activity.forwards if forward.with_gradients]

    @property
    def gradients(self) -> list[RecordedShard]:
        return [shard for call in self.calls for shard in call.gradients]

    @property
    def weights(self) -> list[RecordedShard]:
        """The weights that were stepped, as they were afterwards."""
        return [shard for call in self.calls for shard in call.weights]

    @property
    def updates(self) -> list[ShardStats]:
        return [stats for call in self.calls for stats in call.updates]

    @functools.cached_property
    def rates(self) -> dict[str, float]:
        return {name: rate for call in self.calls for name, rate in call.rates.items()}

    @property
    def overflowed(self) -> bool:
        return any(call.skipped or call.overflowed for call in self.calls)


@dataclass(frozen=True)
class Rank:
    """One rank's events."""

    events: Sequence[Event] = ()

    def all(self, kind: type[_Event]) -> list[_Event]:
        return [event for event in self.events if isinstance(event, kind)]

    def last(self, kind: type[_Event]) -> _Event | None:
        return next(reversed(self.all(kind)), None)

    @functools.cached_property
    def started(self) -> StartingWeights:
        parts = self.all(StartingWeights)
        return StartingWeights(
            [shard for part in parts for shard in part.weights],
            [shard for part in parts for shard in part.others],
            frozenset(name for part in parts for name in part.other_modules),
            {place: moments for part in parts for place, moments in part.moments.items()},
            is_late=any(part.is_late and part.weights for part in parts),
        )

    @functools.cached_property
    def steps(self) -> dict[int, Step]:
        calls = grouped((call.step, call) for call in self.all(Stepped))
        return {began.step: Step(began, calls[began.step]) for began in self.all(StepBegan) if began.step in calls}

    @property
    def features(self) -> Features:
        latest = self.last(TrainingEnded) or self.last(StepBegan)
        return latest.features if latest else Features()

    @functools.cached_property
    def activity(self) -> Activity:
        """All of it, also after the last step."""
        events = (event for event in self.events if isinstance(event, Stepped | TrainingEnded))
        return Activity.joined(event.activity for event in events)

    @functools.cached_property
    def training_passes(self) -> set[int]:
        """The numbers of the loader passes that fed a forward with gradients."""
        return {number for forward in self.activity.forwards if forward.with_gradients for number in forward.passes}

    def at(self, step: int) -> Step:
        return self.steps.get(step) or Step(StepBegan(step))

    def weights_after(self, step: int) -> list[RecordedShard]:
        """Every trained weight, as the given step left it. Step 0 is the start."""
        return _latest([self.started.weights, *(self.at(number).weights for number in range(1, step + 1))])

    def others_before(self, step: int) -> list[RecordedShard]:
        """Every buffer, and every weight that no optimizer holds, just before the given step."""
        return _latest([self.started.others, *(self.at(number).began.others for number in range(1, step + 1))])


def _latest(generations: Iterable[Sequence[RecordedShard]]) -> list[RecordedShard]:
    by_key: dict[Key, list[RecordedShard]] = {}
    for shards in generations:
        by_key |= grouped((shard.key, shard) for shard in shards)
    return [shard for shards in by_key.values() for shard in shards]


@dataclass(frozen=True, eq=False)
class Trace:
    # The ranks that took a step.
    ranks: Mapping[int, Rank]
    # The last step that counts. Every rank has taken it.
    last_step: int
    spec: RunSpec = field(default_factory=RunSpec)
    id: RunId = 0
    # The ranks that ran backward and took no step.
    idle_ranks: tuple[int, ...] = ()
    # Whether a second launch could load other graphs than this one compiled.
    keys_collide: bool = False
    written: Sequence[FileUse] = ()
    read: Sequence[FileUse] = ()

    @property
    def steps(self) -> range:
        return range(1, self.last_step + 1)

    @property
    def ended_by_itself(self) -> bool:
        return any(finished.by_itself for rank in self.ranks.values() for finished in rank.all(TrainingEnded))

    @functools.cached_property
    def features(self) -> Features:
        """What was in effect on any rank."""
        each = [rank.features for rank in self.ranks.values()] or [Features()]
        merged = {part.name: _merged([getattr(own, part.name) for own in each]) for part in fields(Features)}
        return Features(**merged)

    def at(self, step: int) -> dict[int, Step]:
        return {number: rank.at(step) for number, rank in self.ranks.items()}

    def joined(self, step: int) -> Step:
        """All ranks' calls in that step, one rank after the other. Its `began` is empty."""
        return Step(StepBegan(step), [call for own in self.at(step).values() for call in own.calls])

    def weights_after(self, step: int) -> list[RecordedShard]:
        return [shard for rank in self.ranks.values() for shard in rank.weights_after(step)]

    def every_step(self) -> Iterator[tuple[int, int, Step]]:
        """Each step's number, and each rank with its part in that step."""
        for step in self.steps:
            for number, rank in self.ranks.items():
                yield step, number, rank.at(step)

    def rates(self, step: int) -> dict[str, float]:
        """The learning rate of each parameter that was stepped."""
        return {name: rate for own in reversed(self.at(step).values()) for name, rate in own.rates.items()}

    @functools.cached_property
    def stepped_names(self) -> set[str]:
        """The parameters whose optimizer has stepped."""
        return {name for step in self.steps for name in self.rates(step)}

    def overflowed(self, step: int) -> bool:
        return any(own.overflowed for own in self.at(step).values())

    def is_of_other_module(self, name: str) -> bool:
        """Whether the tensor belongs to a module that is not trained, such as a moving average or a teacher."""
        return any(name.partition(".")[0] in rank.started.other_modules for rank in self.ranks.values())

    def only_ranks(self, numbers: Iterable[int]) -> "Trace":
        return replace(self, ranks={number: self.ranks[number] for number in numbers if number in self.ranks})


def _merged(values: list[Any]) -> Any:
    if isinstance(values[0], frozenset):
        return frozenset().union(*values)
    if isinstance(values[0], tuple):
        return tuple(dict.fromkeys(each for own in values for each in own))
    return max(values)
