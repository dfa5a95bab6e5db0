"""Run the plain model on every call, and decide from that how the stages will judge it."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from rankwise.capture.live import parameter_names
from rankwise.internals.allocator import release_memory
from rankwise.internals.modes import Probe
from rankwise.judge.compare import findings_in
from rankwise.judge.rule import FULL, HALF, Precision
from rankwise.judge.shard import Key
from rankwise.judge.yardstick import Yardstick
from rankwise.parity.errors import ModelError
from rankwise.parity.factory import ModelFactory, PlainOptions
from rankwise.parity.harmful_casts import HarmfulCasts, find_harmful_casts
from rankwise.parity.iterations import Iteration, schedule
from rankwise.parity.judging import DistributedJudge
from rankwise.parity.runs.recipe import DoneByCase
from rankwise.parity.runs.reference import Reference, References
from rankwise.records.findings import TensorKind
from rankwise.records.recipe import Recipe
from rankwise.records.verdict import Stage


@dataclass(frozen=True)
class Behaviour:
    """What the plain model did on any rank."""

    is_random: bool
    communicates: bool
    uses_half_precision: bool
    # Whether its forward calls `torch.utils.checkpoint`.
    recomputes: bool
    # The outermost modules that have parameters, of which no rank has used any.
    never_ran: tuple[str, ...] = ()


@dataclass(frozen=True)
class Plan:
    """How the stages judge the model. It is the same on every rank."""

    behaviour: Behaviour
    done_by_case: DoneByCase
    # What is left of the user's recipe after what the case does itself.
    recipe: Recipe
    precision: Precision
    # Why the working dtype stands in for float64, if it does.
    why_no_float64: str | None
    # Whether float64 agreed so closely with the working dtype that it has served as the plain model's second run.
    is_known_deterministic: bool
    # If the recipe changes the random numbers, the parallel stage runs with randomness off.
    recipe_changes_draws: bool
    ignored: tuple[str, ...]
    harmful_casts: HarmfulCasts | None

    @property
    def low_precision(self) -> bool:
        return self.precision.rounding > FULL.rounding

    def exact_options(self, randomness: bool) -> PlainOptions:
        """The options for the exact reference: float64, or what stands in for it."""
        if self.why_no_float64:
            return _stand_in(randomness, self.low_precision)
        return PlainOptions(randomness, float64=True)


def _stand_in(randomness: bool, low_precision: bool) -> PlainOptions:
    return PlainOptions(randomness, stand_in=torch.bfloat16 if low_precision else torch.float32)


def _unused_modules(uses_by_rank: list[dict[str, bool]]) -> tuple[str, ...]:
    """Find the unused modules, given whether each rank has used each parameter."""

    def owners(name: str) -> list[str]:
        return list(itertools.accumulate(name.split(".")[:-1], lambda outer, inner: f"{outer}.{inner}"))

    ran = {owner for uses in uses_by_rank for name, is_used in uses.items() if is_used for owner in owners(name)}
    outermost = (next((owner for owner in owners(name) if owner not in ran), None) for name in uses_by_rank[0])
    return tuple(dict.fromkeys(filter(None, outermost)))


class Planner:
    """Makes the plan. The references that it runs for that serve the stages too."""

    def __init__(
        self, factory: ModelFactory, judge: DistributedJudge, enter: Callable[[Stage, Iteration], None]
    ) -> None:
        self.factory = factory
        self.setup = factory.setup
        self.world = factory.setup.world
        self.judge = judge
        self.enter = enter
        self.iterations = schedule(len(self.setup.calls.calls), not self.setup.recipe.eval, steps=0)
        if self.setup.recipe.steps:
            self.iterations.append(Iteration(len(self.iterations), 0, False, "evaluation"))

    def make(self) -> tuple[Plan, References]:
        """A collective."""
        policy = self.setup.precision_policy
        working = self.factory.reference(PlainOptions())
        behaviour = self._first_run(working)
        if written := self._written(working):
            self.factory.written = written
            working.forget()
            working = self.factory.reference(PlainOptions())
        keys = dict.fromkeys(key for iteration in self.iterations for key in working.table(iteration).all_keys)
        ignored = self.judge.ignored.among(list(keys))
        low_precision = behaviour.uses_half_precision or policy.is_low_precision
        precision = replace(HALF, mixed=policy.overall is None) if low_precision else FULL

        references = References(working, self.factory.reference(PlainOptions(float64=True)))
        why_no_float64 = self._why_no_float64(references, behaviour, precision)
        if why_no_float64:
            references.exact.forget()
            references = References(working, self.factory.reference(_stand_in(True, low_precision)))

        done = self.setup.facts.done_by_case
        done = replace(done, recomputes=done.recomputes or behaviour.recomputes)
        recipe = done.remainder(self.setup.recipe)
        plan = Plan(
            behaviour=behaviour,
            done_by_case=done,
            recipe=recipe,
            precision=precision,
            why_no_float64=why_no_float64,
            is_known_deterministic=not why_no_float64 and self._agree_within_the_floor(references, precision),
            recipe_changes_draws=behaviour.is_random and self._recipe_changes_draws(recipe, references, precision),
            ignored=ignored,
            harmful_casts=None if why_no_float64 else self._harmful_casts(references),
        )
        release_memory()
        return plan, references

    def _first_run(self, working: Reference) -> Behaviour:
        """Run the working reference under a probe."""
        probe = Probe()
        contexts = working.plain.contexts if working.plain else []
        contexts.append(lambda: probe)
        for iteration in self.iterations:
            self.enter("reference", iteration)
            try:
                working.table(iteration)
            except ModelError as error:
                if self.setup.gpu_shortage:  # On the GPU it may well be right.
                    raise self.setup.refusal_of_cpu(f"the model fails there ({str(error).splitlines()[0]})") from error
                raise
        contexts.pop()
        self.factory.input_casts.all_gather(self.world)
        own = Behaviour(probe.draws, probe.communicates, probe.half_precision, self.factory.bypassed.checkpointed > 0)
        by_rank = self.world.all_gather(own)
        names = parameter_names(working.plain.model) if working.plain else {}
        own_uses = {name: id(each) in probe.used for each, own in names.items() for name in own if each.numel()}
        return Behaviour(
            is_random=any(each.is_random for each in by_rank),
            communicates=any(each.communicates for each in by_rank),
            uses_half_precision=any(each.uses_half_precision for each in by_rank),
            recomputes=any(each.recomputes for each in by_rank),
            never_ran=self.world.all_reduce(own_uses, _unused_modules),
        )

    def _written(self, working: Reference) -> frozenset[Key]:
        written = frozenset[Key]().union(*self.world.all_gather(working.plain.also_changed if working.plain else set()))
        if written and self.setup.case.shard_inputs:
            sharded = self.factory.parallel(replace(self.setup.recipe, ac="none", data_parallel="none"), None, False)
            sliced = [key for iteration in self.iterations for key in sharded.sliced_inputs(iteration)]
            return written.difference(*self.world.all_gather(sliced))
        return written

    def _why_no_float64(self, references: References, behaviour: Behaviour, precision: Precision) -> str | None:
        """Run the float64 reference. The result says why it cannot serve, if it cannot."""
        if behaviour.is_random and self.setup.reference_device.torch_device.type == "cuda":
            return "on a GPU, the random numbers depend on the dtype"
        working, exact = references.working, references.exact
        for iteration in self.iterations:
            self.enter("reference", replace(iteration, label=f"{iteration.label} in float64"))
            if error := exact.try_to_run(iteration):
                return error
            if any(self.world.all_gather(working.random_states.get(iteration) != exact.random_states.get(iteration))):
                return "it draws other random numbers"
            outputs = [shard for shard in working.table(iteration).shards() if shard.key.kind == TensorKind.OUTPUT]
            yardstick = Yardstick({shard.key: shard.values for shard in outputs}, exact.table(iteration))
            comparison = self.judge.compare(outputs, yardstick, precision)
            if any((each.measure.noise or 0) > precision.max_float64_distance for each in comparison.values()):
                return "its outputs differ by more than rounding"
        return None

    def _agree_within_the_floor(self, references: References, precision: Precision) -> bool:
        # In a model that is partly float32, the lower of the two floors applies.
        strictest = FULL if precision.mixed else precision
        for iteration in self.iterations:
            working = references.working.table(iteration)
            exact = references.exact.table(iteration).shards()
            shards = [each if each.key.kind.is_gradient else each.cast_like(working.get(each.key)) for each in exact]
            if findings_in(
                self.judge.compare(shards, Yardstick(working, working, agrees_with=("working",)), strictest)
            ):
                return False
        return True

    def _recipe_changes_draws(self, recipe: Recipe, references: References, precision: Precision) -> bool:
        """Whether the model draws other random numbers under the recipe than the references do."""
        setup = self.setup
        if setup.gpu_shortage or not setup.device.draws_like_the_reference() or recipe.reference == "joined":
            return True
        if self.world.layout.ranks_per_batch == 1 and self.world.layout.ep == 1:
            return False
        # A sharded activation draws its own mask, and a replicated one the plain model's. Only a run can tell.
        sharded = self.factory.parallel(recipe, None, compiles=False)
        for iteration in self.iterations:
            self.enter("parallel", iteration)
            yardstick = Yardstick(references.working.table(iteration), references.exact.table(iteration))
            findings = findings_in(self.judge.compare(sharded.run(iteration), yardstick, precision))
            if any(finding.kind in (TensorKind.OUTPUT, TensorKind.BUFFER) for finding in findings):
                return True
        return False

    def _harmful_casts(self, references: References) -> HarmfulCasts | None:
        return find_harmful_casts(
            self.factory, self.judge, references, self.iterations, lambda iteration: self.enter("reference", iteration)
        )
