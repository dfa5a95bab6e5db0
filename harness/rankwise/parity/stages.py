"""Make each stage of a planned check, with the references that it needs."""

import functools
from dataclasses import dataclass, replace
from typing import NamedTuple

from rankwise.parity.evidence.evidence import Evidence
from rankwise.parity.factory import ModelFactory, PlainOptions
from rankwise.parity.judging import DistributedJudge
from rankwise.parity.plan import Plan
from rankwise.parity.runs.calls import JoinedCalls, joined_calls
from rankwise.parity.runs.recipe import DoneByCase
from rankwise.parity.runs.reference import Reference, References
from rankwise.parity.runs.twin import Twin
from rankwise.parity.stage import CompiledStage, ParallelStage, ReferenceStage
from rankwise.records.recipe import Recipe


@dataclass(frozen=True)
class CompiledRecipe:
    """One run of the compiled stage."""

    recipe: Recipe
    # Whether it must show that every block was compiled.
    needs_evidence: bool = True


def compiled_recipes(factory: ModelFactory, recipe: Recipe, done: DoneByCase) -> list[CompiledRecipe]:
    """The runs of the compiled stage, for what the case leaves of the recipe. They are known once eager has run."""
    if factory.setup.recipe.backend is None:
        return []
    if done.compiles or not any(factory.setup.world.all_gather(factory.bypassed.compiled)):
        return [CompiledRecipe(recipe)]
    # The model calls compiled functions. Inside the recipe's regions, its backend would replace theirs.
    return [CompiledRecipe(replace(recipe, backend=None), needs_evidence=False), CompiledRecipe(recipe)]


class _ReferenceKind(NamedTuple):
    randomness: bool
    is_joined: bool


class Stages:
    """Makes the stages. They share their references, except with optimizer steps, which change the weights."""

    def __init__(self, factory: ModelFactory, plan: Plan, judge: DistributedJudge, planned: References) -> None:
        """`planned` are the references that the planner has run."""
        self.factory = factory
        self.setup = setup = factory.setup
        self.plan = plan
        self.judge = judge
        self._is_joined = setup.recipe.reference == "joined" and setup.world.layout.data_ranks > 1
        self._joined_calls = joined_calls(setup.calls.calls, setup.world) if self._is_joined else []
        self._made = {_ReferenceKind(randomness=True, is_joined=False): planned}
        make_in_eager = functools.partial(factory.parallel, plan.recipe, None, compiles=False)
        self._twin = Twin(make_in_eager, setup.iterations, setup.builder.spill)

    def reference(self) -> ReferenceStage:
        (references,) = self._references(randomness=True, joined=False)
        return ReferenceStage(self.setup, self.plan, self.judge, self.factory.reference(PlainOptions()), references)

    def parallel(self, evidence: Evidence) -> ParallelStage:
        randomness = not self.plan.recipe_changes_draws
        references = self._references(randomness, self._is_joined)
        run = self.factory.parallel(self.plan.recipe, evidence, compiles=False, randomness=randomness)
        return ParallelStage(self.setup, self.plan, self.judge, run, references, self._twin)

    def compiled(self, recipe: Recipe, evidence: Evidence) -> CompiledStage:
        references = self._references(randomness=True, joined=self._is_joined and not self.plan.recipe_changes_draws)
        self._twin.drop_model()
        run = self.factory.parallel(recipe, evidence, compiles=True)
        return CompiledStage(self.setup, self.plan, self.judge, run, references, self._twin)

    def _references(self, randomness: bool, joined: bool) -> list[References]:
        """The references for each rank's own batch, and if asked for, those for the joined batches."""
        for kind in list(self._made):
            is_done_with = randomness and not kind.randomness
            if is_done_with or self.setup.recipe.steps:
                self._made.pop(kind).forget()
        working, exact = PlainOptions(randomness), self.plan.exact_options(randomness)
        by_rank = _ReferenceKind(randomness, is_joined=False)
        if by_rank not in self._made:
            self._made[by_rank] = References(self.factory.reference(working), self.factory.reference(exact))
        if not joined:
            return [self._made[by_rank]]
        in_one = _ReferenceKind(randomness, is_joined=True)
        if in_one not in self._made:
            own = self._made[by_rank].working
            self._made[in_one] = References(self._joined(working, own), self._joined(exact, own))
        return [self._made[by_rank], self._made[in_one]]

    def _joined(self, options: PlainOptions, by_rank: Reference) -> Reference:
        """A reference on the joined batches. Rank 0 runs it, alone in its process group."""
        world = self.setup.world
        calls = JoinedCalls(self._joined_calls, 0, True, lambda iteration, key: by_rank.table(iteration).shapes(key))
        plain = self.factory.plain_on_batch_owners(options, calls, world.solo_group())
        return Reference(self.setup.scratch, plain if world.is_rank_0 else None, is_joined=True)
