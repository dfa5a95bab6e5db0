"""One stage: take a version of the model through every turn, next to its references."""

import contextlib
import math
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import replace

import torch

from rankwise.internals.distributed import forget_sharding_decisions, local_weights
from rankwise.parity.compare import Comparison, compare
from rankwise.parity.jitter import jittered
from rankwise.parity.observation import Key, Observation, Turn
from rankwise.parity.reference import Reference
from rankwise.parity.rule import Level
from rankwise.parity.setup import Setup
from rankwise.parity.subject import Subject

# A suspect tensor is at fault if it is suspect again in 6 of 8 rounds.
TO_CONVICT, TO_ACQUIT = 6, 3


class Float64Unusable(Exception):
    """Raised on every rank."""


class StageRun:
    def __init__(self, setup: Setup, subject: Subject, twin: Subject | None, draws: bool) -> None:
        """`twin` is the eager counterpart of a compiled subject."""
        self.setup, self.subject, self.twin = setup, subject, twin
        self.eager = Reference(setup, lambda averaged: setup.plain(averaged, draws))
        self.exact = Reference(setup, lambda averaged: setup.exact(averaged, draws))
        self.twin_only = draws and setup.traits.sharding_changes_draws
        self.observed: Observation = {}

    @property
    def _subjects(self) -> list[Subject]:
        return [self.subject, *([self.twin] if self.twin else []), *self.eager.replicas, *self.exact.replicas]

    def judge(self, turn: Turn, progress: Callable[[str], None]) -> Comparison:
        """Play a turn, and settle every suspect: afterwards a key agrees, or it is wrong."""
        restore_buffers = self._save_buffers()
        comparison = self._play(turn)
        if watch := self.subject.watch:
            watch.end(turn, self.twin.watch.entered if self.twin and self.twin.watch else set())
        suspects = {key for key, judged in comparison.items() if judged.measure.level == Level.SUSPECT}
        if not suspects:
            return comparison
        if any(judged.measure.level == Level.WRONG for judged in comparison.values()):
            guilty = suspects
        else:
            progress("confirming a difference")
            guilty = self._confirm(turn, comparison, suspects, restore_buffers)
        for key in suspects:
            measure = comparison[key].measure
            if key in guilty:
                measure = replace(measure, level=Level.WRONG)
            else:  # An accident of rounding: it is listed, but its figures must not stand as the check's worst.
                measure = replace(measure, level=Level.AGREES, error=None, noisy=True)
            comparison[key] = replace(comparison[key], measure=measure)
        return comparison

    def _confirm(
        self, turn: Turn, first: Comparison, suspects: set[Key], restore_buffers: Callable[[], None]
    ) -> set[Key]:
        """An accident of rounding, such as a ReLU input that changes sign, goes away on nearby numbers."""
        flagged: Counter[Key] = Counter()
        for number in range(1, TO_CONVICT + TO_ACQUIT):
            restore_buffers()
            with self._jittered_weights(number):
                again = self._play(replace(turn, round=number))
            flagged.update(key for key in suspects if key in again and again[key].measure.level > Level.AGREES)
            if max(flagged.values(), default=0) >= TO_CONVICT:
                return {key for key in suspects if number - flagged[key] < TO_ACQUIT}
            if all(number - flagged[key] >= TO_ACQUIT for key in suspects):
                break
        # Rounding repeats itself on the same numbers. A fault that depends on the call's number does not.
        restore_buffers()
        replay = self._play(turn)
        return {
            key
            for key in suspects & replay.keys()
            if replay[key].measure.level == Level.AGREES
            and math.isclose(replay[key].size, first[key].size, rel_tol=1e-4)
        }

    def _play(self, turn: Turn) -> Comparison:
        setup, world = self.setup, self.setup.world
        call = setup.call(turn, world.data_rank)
        twin = [world.collect(self.twin.run(call, turn, world.data_rank))] if self.twin else []
        if self.twin:
            forget_sharding_decisions()
        self.observed = self.subject.run(call, turn, world.data_rank)
        views = world.collect(self.observed)
        eager = self.eager.by_rank(self.eager.run(turn))
        exact = self.exact.by_rank(self._run_exact(turn))
        peers = twin if self.twin_only else [*twin, eager, exact]
        precision = setup.precision
        if self.subject.watch is None:
            peers, precision = [eager], replace(precision, trusts_noise=False)
        comparison = world.from_judge(compare(views, peers, eager, exact, precision) if world.is_judge else {})
        outputs = [judged.measure.eager or 0 for key, judged in comparison.items() if key.kind == "output"]
        if not setup.traits.no_float64 and not turn.round and max(outputs, default=0) > precision.unlike:
            raise Float64Unusable("its outputs differ by more than rounding")
        return comparison

    def _run_exact(self, turn: Turn) -> list[Observation]:
        if self.setup.traits.no_float64:
            return self.exact.run(turn)
        observations, obstacle = [], None
        try:
            observations = self.exact.run(turn)
            if self.exact.random_states != self.eager.random_states:
                obstacle = "it draws other random numbers"
        except Exception as error:
            obstacle = f"{type(error).__name__}: {str(error).partition(chr(10))[0][:120]}"
        if obstacle := next(filter(None, self.setup.world.everyone(obstacle)), None):
            raise Float64Unusable(obstacle)
        return observations

    def _save_buffers(self) -> Callable[[], None]:
        restorers = [subject.save_buffers() for subject in self._subjects]

        def restore() -> None:
            for restorer in restorers:
                restorer()

        return restore

    @contextlib.contextmanager
    def _jittered_weights(self, salt: int) -> Iterator[None]:
        """Each version nudges its own weights, so that a difference between them survives."""
        half = self.setup.traits.half_precision
        stand_in = self.exact.replicas[:1] if self.setup.traits.no_float64 else []
        owners = [self.subject, *([self.twin] if self.twin else []), *self.eager.replicas[:1], *self.exact.replicas[:1]]
        saved = [[weight.clone() for weight in local_weights(owner.model)] for owner in owners]
        for owner in owners:
            source = self.eager.replicas[0] if owner in stand_in else None
            weights = local_weights(owner.model)
            if source:
                _assign(weights, [owner.convert(weight) for weight in local_weights(source.model)])
            else:
                _assign(weights, [jittered(weight, salt, half) for weight in weights])
        yield
        for owner, weights in zip(owners, saved, strict=True):
            _assign(local_weights(owner.model), weights)

    def adopt_weights(self, weights: dict[str, torch.Tensor]) -> None:
        """After an optimizer step: healthy runs drift apart, so the next turn is judged at the subject's weights."""
        self.eager.load(weights)
        self.exact.load(weights)
        if self.twin:
            _assign(local_weights(self.twin.model), local_weights(self.subject.model))


def _assign(targets: list[torch.Tensor], values: list[torch.Tensor]) -> None:
    for target, value in zip(targets, values, strict=True):
        target.copy_(value.cpu())  # A lazy device would make the two share one buffer.
