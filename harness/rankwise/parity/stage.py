"""The three stages. Each runs one version of the model through the iterations, beside its references."""

from collections import ChainMap
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import torch

from rankwise.capture import live
from rankwise.internals.distributed import clear_sharding_cache
from rankwise.judge.compare import Comparison, compare
from rankwise.judge.confirm import confirm, large_suspects
from rankwise.judge.shard import Key, Shard, Value
from rankwise.judge.yardstick import Yardstick
from rankwise.parity.errors import model_code
from rankwise.parity.iterations import Iteration
from rankwise.parity.judging import DistributedJudge
from rankwise.parity.plan import Plan
from rankwise.parity.runs import training
from rankwise.parity.runs.model import ModelRun
from rankwise.parity.runs.reference import Reference, References
from rankwise.parity.runs.runnable import Runnable
from rankwise.parity.runs.twin import Twin
from rankwise.parity.setup import Setup
from rankwise.parity.storage.table import TensorTable
from rankwise.records.findings import TensorKind
from rankwise.records.patterns import WrongRows

# A gradient that uses less than this fraction of its allowed error is as good as the reference's own.
_CLOSE_TO_THE_REFERENCE = 0.25


class StageRun:
    """What the three stages share. Their methods are collectives."""

    def __init__(
        self, setup: Setup, plan: Plan, judge: DistributedJudge, tested: Runnable, references: Sequence[References]
    ) -> None:
        """Where several of the `references` have a tensor, the last one counts."""
        self.setup = setup
        self.plan = plan
        self.judge = judge
        self.tested = tested
        self.references = references
        self.precision = plan.precision
        # The results of the last iteration.
        self.shards: list[Shard] = []
        self.objective: float | None = None
        self.wrong_rows: dict[Key, WrongRows] = {}
        self._large_suspects: tuple[int | None, set[Key]] = None, set()

    def run_iteration(self, iteration: Iteration, progress: Callable[[str], None]) -> Comparison:
        """Run an iteration, compare it, and confirm any suspect."""
        comparison, yardstick = self._run_and_compare(iteration)
        self.objective = self.tested.objective
        self.wrong_rows = self.judge.wrong_rows(comparison, self.shards, yardstick)
        self._after_first_run(iteration, comparison)

        def repeat(round_number: int) -> Comparison:
            progress("confirming a difference")
            if round_number == 0:
                return self._run_and_compare(iteration)[0]
            nudged = replace(iteration, round=round_number, low_precision=self.plan.low_precision)
            result, _ = self._run_and_compare(nudged)
            for references in self.references:
                references.forget(nudged)
            return result

        # The same call again would bring the same accident.
        call, recurring = self._large_suspects
        self._large_suspects = iteration.call, large_suspects(comparison)
        return confirm(comparison, repeat, recurring if call != iteration.call else ())

    def optimizer_step(self) -> Comparison:
        """Take a step with the last iteration's gradients, and judge the new weights."""
        raise NotImplementedError

    def save_and_load(self) -> Comparison:
        """Save a checkpoint, load it into the plain model, and judge what arrives."""
        return {}

    def _run_and_compare(self, iteration: Iteration) -> tuple[Comparison, Yardstick]:
        self.shards = []  # Their memory is freed before the references run.
        yardstick = self._yardstick(iteration)
        self.shards = self.tested.run(iteration)
        return self.judge.compare(self.shards, yardstick, self.precision), yardstick

    def _yardstick(self, iteration: Iteration) -> Yardstick:
        working: list[Any] = [references.working.table(iteration) for references in self.references]
        exact: list[Any] = [references.exact.table(iteration) for references in self.references]
        return Yardstick(ChainMap(*reversed(working)), ChainMap(*reversed(exact)))

    def _after_first_run(self, iteration: Iteration, comparison: Comparison) -> None:
        """A hook that runs before any round of confirmation."""

    def _continue_from(self, weights: TensorTable) -> None:
        """Give the references the tested model's weights, since even healthy runs drift apart over the steps."""
        for references in self.references:
            references.forget()
        for references in self.references:
            references.load_weights(weights)


class ReferenceStage(StageRun):
    """Compares a second plain model with the first, to find one that is not deterministic."""

    def __init__(
        self, setup: Setup, plan: Plan, judge: DistributedJudge, second: Reference, references: References
    ) -> None:
        super().__init__(setup, plan, judge, second, [references])
        self.second = second
        self.precision = replace(plan.precision, trusts_noise=False)
        self._optimizer: training.PlainOptimizer | None = None
        if setup.recipe.steps and second.plain:
            training.trainable_parameters(second.plain.model)  # It refuses a model that has none.
            if setup.world.is_rank_0:
                self._optimizer = training.PlainOptimizer(training.current_weights(second.plain))
        self._last_iteration: Iteration | None = None

    def optimizer_step(self) -> Comparison:
        assert self._last_iteration
        table = self.second.table(self._last_iteration)
        gradients = (Shard.whole(key, table[key]) for key in table)
        stepped = self._optimizer.step(gradients) if self._optimizer else {}
        weights = TensorTable.of_shards(self.setup.scratch, list(stepped.values()))
        self._continue_from(weights)
        self.second.load_weights(weights)
        self.setup.world.barrier()
        weights.discard()
        return {}

    def _yardstick(self, iteration: Iteration) -> Yardstick:
        self._last_iteration = iteration
        return replace(super()._yardstick(iteration), agrees_with=("working",))


class ParallelStage(StageRun):
    """Compares the recipe in eager with the references. It leaves its results to the `twin`, for the next stage."""

    def __init__(
        self,
        setup: Setup,
        plan: Plan,
        judge: DistributedJudge,
        run: ModelRun,
        references: Sequence[References],
        twin: Twin,
    ) -> None:
        super().__init__(setup, plan, judge, run, references)
        self.run = run
        self.twin = twin
        self._weights: TensorTable | None = None
        if setup.recipe.steps:
            self._optimizer = training.adamw(training.trainable_parameters(run.model))
            self._plain_optimizer = training.PlainOptimizer(training.current_weights(run))

    def unequal_replicas(self) -> Comparison:
        """The weights and buffers whose replicas differ. Counts and scalars may be a rank's own, and are left out."""
        with model_code():
            buffers = live.buffers(self.run.model)
        return self.judge.unequal_replicas([*training.current_weights(self.run), *filter(_is_float_array, buffers)])

    def zero_weights(self) -> set[str]:
        """The names of the weights that are zero on all ranks."""
        shards = training.current_weights(self.run)
        own = [(shard.key.name, bool(shard.values.any())) for shard in shards if isinstance(shard.values, torch.Tensor)]
        seen = [pair for theirs in self.setup.world.all_gather(own) for pair in theirs]
        return {name for name, _ in seen} - {name for name, is_nonzero in seen if is_nonzero}

    def broken_ties(self) -> list[tuple[str, ...]]:
        """The names of each parameter that is tied in the plain model, and not in this one."""
        with model_code():
            tied = [set(parameter.names) for parameter in live.local_parameters(self.run.model)]
        return [names for names in self.setup.facts.ties if not any(group >= set(names) for group in tied)]

    def optimizer_step(self) -> Comparison:
        """The new weights must be what the same step gives on plain tensors, and must agree between replicas."""
        expected = self._plain_optimizer.step(self.shards)
        with model_code(), self.run.meter.step(self.run.model, self._optimizer):
            self._optimizer.step()
            self.run.device.finish_step()
        weights = training.current_weights(self.run)
        table = TensorTable.of_shards(self.setup.scratch, weights)
        self._continue_from(table)
        comparison = self.judge.compare(weights, Yardstick(table, table, twin=expected, agrees_with=()), None)
        # Not bit for bit: tp ranks each compute a replicated weight's gradient, and a GPU's atomics round freely.
        between_replicas = self.judge.compare(weights, Yardstick(table, table), None)
        self._plain_optimizer.load_weights(weights)
        if self._weights:
            self._weights.discard()
        self._weights = table
        return comparison | {key: judgement for key, judgement in between_replicas.items() if not judgement.agrees}

    def save_and_load(self) -> Comparison:
        setup, world = self.setup, self.setup.world
        if setup.slices:
            return {}
        folder = training.save(self.run, setup.scratch)
        own_buffers = {shard.key.name: shard.values for shard in self.shards if shard.key.kind == TensorKind.BUFFER}
        buffers_by_rank = world.gather(own_buffers)
        model = setup.builder.build_on_batch_owners()
        comparison: Comparison = {}
        if model is not None and self._weights is not None and world.is_rank_0:
            weights = {key.name: value for key, value in self._weights.items()}
            comparison = self._compare_loaded(training.load(model, folder), weights, buffers_by_rank)
        comparison = world.broadcast(comparison)
        setup.scratch.discard(folder)
        return comparison

    def _compare_loaded(
        self, loaded: Mapping[str, Value], weights: Mapping[str, Value], buffers_by_rank: Sequence[Mapping[str, Value]]
    ) -> Comparison:
        """Compare a loaded state with the live one. Each buffer may be that of any one rank."""

        def compared_with(state: Mapping[str, Value]) -> Comparison:
            saved = {Key(TensorKind.SAVED, name): value for name, value in state.items() if name in loaded}
            expected = {key: value for key, value in saved.items() if not self.judge.ignored.covers(key)}
            shards = [Shard.whole(key, loaded[key.name]).cast_like(value) for key, value in expected.items()]
            return compare([Yardstick(expected, expected).all_stats(shards, None)], None)

        first, *others = buffers_by_rank
        best = compared_with({**weights, **first})
        for buffers in others:
            for key, judgement in compared_with(buffers).items():
                if key in best:
                    best[key] = min(best[key], judgement, key=lambda each: (each.measure.level, each.measure.ratio))
        return best

    def _after_first_run(self, iteration: Iteration, comparison: Comparison) -> None:
        assert self.run.evidence
        self.twin.entered_blocks[iteration.number] = self.run.evidence.entered_blocks
        if self.setup.recipe.backend and not (self.setup.recipe.steps or self.plan.recipe_changes_draws):
            self.twin.remember(iteration, [shard for shard in self.shards if self._twin_needs(shard, comparison)])

    def _twin_needs(self, shard: Shard, comparison: Comparison) -> bool:
        """False for a large model's float32 gradient that is so close to the reference's that this serves as well."""
        if self.plan.low_precision or not self.setup.builder.is_large or shard.key not in comparison:
            return True
        measure = comparison[shard.key].measure
        return shard.key.kind != TensorKind.GRAD or measure.noisy or measure.ratio > _CLOSE_TO_THE_REFERENCE


class CompiledStage(ParallelStage):
    """Compares the compiled recipe with its twin in eager, and with the references if they draw the same numbers."""

    def _yardstick(self, iteration: Iteration) -> Yardstick:
        yardstick = replace(super()._yardstick(iteration), twin=self.twin.shards(iteration))
        clear_sharding_cache()  # The twin's decisions must not carry over.
        return replace(yardstick, agrees_with=()) if self.plan.recipe_changes_draws else yardstick

    def _after_first_run(self, iteration: Iteration, comparison: Comparison) -> None:
        assert self.run.evidence and self.run.evidence.compilation
        self.run.evidence.compilation.end(iteration, self.twin.entered_blocks.get(iteration.number, set()))

    def _continue_from(self, weights: TensorTable) -> None:
        super()._continue_from(weights)
        self.twin.copy_weights_from(self.run)


def _is_float_array(shard: Shard) -> bool:
    return isinstance(shard.values, torch.Tensor) and shard.values.is_floating_point() and shard.values.numel() > 1
