"""One stage: take a program through every turn, next to its references."""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from rankwise.capture import live
from rankwise.internals.distributed import clear_sharding_cache
from rankwise.judge.baseline import Baseline
from rankwise.judge.compare import Comparison, compare
from rankwise.judge.confirm import confirm
from rankwise.judge.rule import Level
from rankwise.judge.shard import Key, Shard, Value
from rankwise.parity.errors import model_code
from rankwise.parity.plan import Plan
from rankwise.parity.programs import training
from rankwise.parity.programs.model import ModelRun
from rankwise.parity.programs.program import Program
from rankwise.parity.programs.reference import Reference, References
from rankwise.parity.programs.twin import Twin
from rankwise.parity.referee import Referee
from rankwise.parity.setup import Setup
from rankwise.parity.table import Table
from rankwise.parity.turns import Turn
from rankwise.records.findings import TensorKind
from rankwise.records.patterns import Pattern


class StageRun:
    """What the three stages share. Where `references` overlap, the last one counts."""

    def __init__(
        self, setup: Setup, plan: Plan, referee: Referee, subject: Program, references: Sequence[References]
    ) -> None:
        self.setup, self.plan, self.referee = setup, plan, referee
        self.subject, self.references = subject, references
        self.precision = plan.precision
        # Of the last turn.
        self.shards: list[Shard] = []
        self.objective: float | None = None
        self.rows: dict[Key, Pattern] = {}

    def judge(self, turn: Turn, progress: Callable[[str], None]) -> Comparison:
        """Play a turn, and settle every suspect: afterwards a key agrees, or it is wrong."""
        comparison, baseline = self._play(turn)
        self.objective = self.subject.objective
        self.rows = self.referee.rows_at_fault(comparison, self.shards, baseline)
        self._after_first_play(turn, comparison)

        def replay(number: int) -> Comparison:
            progress("confirming a difference")
            again = replace(turn, round=number, low_precision=self.plan.low_precision) if number else turn
            result, _ = self._play(again)
            if number:
                self._forget(again)
            return result

        return confirm(comparison, replay)

    def _play(self, turn: Turn) -> tuple[Comparison, Baseline]:
        self.shards = []
        baseline = self._baseline(turn)
        self.shards = self.subject.run(turn)
        return self.referee.compare(self.shards, baseline, self.precision), baseline

    def _baseline(self, turn: Turn) -> Baseline:
        working: list[Any] = [references.working.table(turn) for references in self.references]
        exact: list[Any] = [references.exact.table(turn) for references in self.references]
        return Baseline(ChainMap(*reversed(working)), ChainMap(*reversed(exact)))

    def _after_first_play(self, turn: Turn, comparison: Comparison) -> None:
        pass

    def _forget(self, turn: Turn | None = None) -> None:
        for references in self.references:
            for reference in references.both:
                reference.forget(turn)

    def _adopt(self, weights: Table) -> None:
        """Healthy runs drift apart, so the next turn is judged at the subject's weights."""
        self._forget()
        for references in self.references:
            for reference in references.both:
                reference.adopt(weights)

    def step(self) -> Comparison:
        """Take an optimizer step with the last turn's gradients."""
        raise NotImplementedError

    def save_and_load(self) -> Comparison:
        return {}


class ReferenceStage(StageRun):
    """A second plain model against the first. Its own unsteadiness must not pass for rounding."""

    def __init__(self, setup: Setup, plan: Plan, referee: Referee, again: Reference, references: References) -> None:
        super().__init__(setup, plan, referee, again, [references])
        self.again, self.precision = again, replace(plan.precision, trusts_noise=False)
        self.steps: training.PlainSteps | None = None
        if setup.recipe.steps and again.plain:
            training.optimizer_for(again.plain.model)
            if setup.world.is_judge:
                self.steps = training.PlainSteps(training.current_weights(again.plain))
        self._turn: Turn | None = None

    def _baseline(self, turn: Turn) -> Baseline:
        self._turn = turn
        return replace(super()._baseline(turn), agrees_with=("working",))

    def step(self) -> Comparison:
        assert self._turn
        gradients = self.again.table(self._turn)
        stepped = self.steps.step(Shard.whole(key, gradients[key]) for key in gradients) if self.steps else {}
        weights = Table.of_shards(self.setup.scratch, list(stepped.values()))
        self._adopt(weights)
        self.again.adopt(weights)
        self.setup.world.meet()
        weights.discard()
        return {}


class ParallelStage(StageRun):
    """The recipe in eager against the references. It leaves its results to the `twin`, if they will serve there."""

    def __init__(
        self, setup: Setup, plan: Plan, referee: Referee, run: ModelRun, references: Sequence[References], twin: Twin
    ) -> None:
        super().__init__(setup, plan, referee, run, references)
        self.run, self.twin = run, twin
        self._weights: Table | None = None
        if setup.recipe.steps:
            self.optimizer = training.optimizer_for(run.model)
            self.plain_steps = training.PlainSteps(training.current_weights(run))

    def _after_first_play(self, turn: Turn, comparison: Comparison) -> None:
        assert self.run.evidence
        self.twin.entered[turn.number] = self.run.evidence.entered
        if self.setup.recipe.backend and not (self.setup.recipe.steps or self.plan.recipe_changes_draws):
            self.twin.remember(turn, [shard for shard in self.shards if self._is_worth_keeping(shard, comparison)])

    def _is_worth_keeping(self, shard: Shard, comparison: Comparison) -> bool:
        """For a large model's float32 gradient that is close to the reference's, the reference serves as well."""
        if self.plan.low_precision or not self.setup.builder.is_large or shard.key not in comparison:
            return True
        measure = comparison[shard.key].measure
        return shard.key.kind != TensorKind.GRAD or measure.noisy or measure.ratio > 0.25

    def unequal_replicas(self) -> Comparison:
        """Weights, and tables such as a fixed random projection. A count or a scalar may well be a rank's own."""
        with model_code():
            buffers = live.buffers(self.run.model)
        tables = [
            p
            for p in buffers
            if isinstance(p.values, torch.Tensor) and p.values.is_floating_point() and p.values.numel() > 1
        ]
        return self.referee.unequal_replicas([*training.current_weights(self.run), *tables])

    def zero_weights(self) -> set[str]:
        """A collective. The names of the weights that are zero on all ranks."""
        shards = training.current_weights(self.run)
        own = [(p.key.name, bool(p.values.any())) for p in shards if isinstance(p.values, torch.Tensor)]
        seen = [pair for theirs in self.setup.world.everyone(own) for pair in theirs]
        return {name for name, _ in seen} - {name for name, is_nonzero in seen if is_nonzero}

    def broken_ties(self) -> list[tuple[str, ...]]:
        with model_code():
            together = [set(held.names) for held in live.local_parameters(self.run.model)]
        return [names for names in self.setup.ties if not any(group >= set(names) for group in together)]

    def step(self) -> Comparison:
        """The weights must be what the same step gives on plain tensors, and the same on all replicas."""
        expected = self.plain_steps.step(self.shards)
        with model_code():
            self.optimizer.step()
            self.run.device.finish_step()
        weights = training.current_weights(self.run)
        table = Table.of_shards(self.setup.scratch, weights)
        self._adopt(table)
        comparison = self.referee.compare(weights, Baseline(table, table, expected, ()), None)
        between_replicas = self.referee.compare(weights, Baseline(table, table), None)
        self.plain_steps.follow(weights)
        if self._weights:
            self._weights.discard()
        self._weights = table
        return comparison | {key: j for key, j in between_replicas.items() if j.measure.level > Level.AGREES}

    def save_and_load(self) -> Comparison:
        setup, world = self.setup, self.setup.world
        folder = training.save(self.run, setup.scratch)
        buffers = world.to_judge(
            {shard.key.name: shard.values for shard in self.shards if shard.key.kind == TensorKind.BUFFER}
        )
        model = setup.builder.on_leads()
        comparison: Comparison = {}
        if model is not None and self._weights is not None and world.is_judge:
            weights = {key.name: value for key, value in self._weights.items()}
            comparison = self._compare_loaded(training.load(model, folder), weights, buffers)
        comparison = world.from_rank(0, comparison)
        setup.scratch.discard(folder)
        return comparison

    def _compare_loaded(
        self, loaded: Mapping[str, Value], weights: Mapping[str, Value], buffers: Sequence[Mapping[str, Value]]
    ) -> Comparison:
        """Buffers may be any one rank's."""
        attempts: list[Comparison] = []
        for theirs in buffers:
            state = {**(weights if not attempts else {}), **theirs}
            expected = {Key(TensorKind.SAVED, name): value for name, value in state.items() if name in loaded}
            expected = {key: value for key, value in expected.items() if not self.referee.ignored.covers(key)}
            shards = [Shard.whole(key, loaded[key.name]).cast_like(value) for key, value in expected.items()]
            attempts.append(compare([Baseline(expected, expected).all_stats(shards, None)], None))
        judged = {key: [attempt[key] for attempt in attempts if key in attempt] for key in attempts[0]}
        return {key: min(each, key=lambda j: (j.measure.level, j.measure.ratio)) for key, each in judged.items()}


class CompiledStage(ParallelStage):
    """The recipe compiled, against its twin in eager, and against the references if they draw the same numbers."""

    def _baseline(self, turn: Turn) -> Baseline:
        baseline = replace(super()._baseline(turn), twin=self.twin.shards(turn))
        clear_sharding_cache()
        return replace(baseline, agrees_with=()) if self.plan.recipe_changes_draws else baseline

    def _after_first_play(self, turn: Turn, comparison: Comparison) -> None:
        assert self.run.evidence
        self.run.evidence.end(turn, self.twin.entered.get(turn.number, set()))

    def _adopt(self, weights: Table) -> None:
        super()._adopt(weights)
        self.twin.adopt(self.run)
