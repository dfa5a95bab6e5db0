"""Make each stage of a planned check, with the references that it needs."""

import functools
from dataclasses import replace

from rankwise.parity.evidence import Evidence
from rankwise.parity.plan import Plan
from rankwise.parity.programs.calls import JoinedCalls, joined_calls
from rankwise.parity.programs.reference import Reference, References
from rankwise.parity.programs.twin import Twin
from rankwise.parity.referee import Referee
from rankwise.parity.setup import Setup, Version
from rankwise.parity.stage import CompiledStage, ParallelStage, ReferenceStage
from rankwise.records.recipe import Recipe


class Stages:
    """Stages share their references, so the plain model runs each turn once. With steps, each needs its own."""

    def __init__(self, setup: Setup, plan: Plan, referee: Referee, planned: References) -> None:
        self.setup, self.plan, self.referee = setup, plan, referee
        self.is_joined = setup.recipe.reference == "joined" and setup.world.layout.data_ranks > 1
        self._joined_calls = joined_calls(setup.calls.calls, setup.world) if self.is_joined else []
        # By whether they draw random numbers, and whether they are joined.
        self._made = {(True, False): planned}
        in_eager = functools.partial(setup.parallel, plan.recipe, None, compiles=False)
        self.twin = Twin(in_eager, setup.turns, setup.builder.shelf)

    def reference(self) -> ReferenceStage:
        (references,) = self._references(draws=True, joined=False)
        again = Reference(self.setup.scratch, self.setup.plain(Version()))
        return ReferenceStage(self.setup, self.plan, self.referee, again, references)

    def parallel(self, evidence: Evidence) -> ParallelStage:
        draws = not self.plan.recipe_changes_draws
        references = self._references(draws, self.is_joined)
        run = self.setup.parallel(self.plan.recipe, evidence, compiles=False, draws=draws)
        return ParallelStage(self.setup, self.plan, self.referee, run, references, self.twin)

    def compiled_recipes(self) -> list[tuple[Recipe, bool]]:
        """After the parallel stage: each way to compile, and whether it must prove that every block was compiled."""
        recipe, setup = self.plan.recipe, self.setup
        if setup.recipe.backend is None:
            return []
        if setup.done.compiles or not any(setup.world.everyone(setup.bypassed.compiled)):
            return [(recipe, True)]
        # The model calls compiled functions. Inside the recipe's regions, its backend would replace theirs.
        return [(replace(recipe, backend=None), False), (recipe, True)]

    def compiled(self, recipe: Recipe, evidence: Evidence) -> CompiledStage:
        references = self._references(draws=True, joined=self.is_joined and not self.plan.recipe_changes_draws)
        self.twin.start_over()
        run = self.setup.parallel(recipe, evidence, compiles=True)
        return CompiledStage(self.setup, self.plan, self.referee, run, references, self.twin)

    def _references(self, draws: bool, joined: bool) -> list[References]:
        for key in [key for key in self._made if self.setup.recipe.steps or (not key[0] and draws)]:
            for reference in self._made.pop(key).both:
                reference.forget()
        versions = Version(draws), self.plan.exact(draws)
        if (draws, False) not in self._made:
            own = (Reference(self.setup.scratch, self.setup.plain(version)) for version in versions)
            self._made[draws, False] = References(*own)
        if joined and (draws, True) not in self._made:
            self._made[draws, True] = References(*(self._joined(v, self._made[draws, False].working) for v in versions))
        return [self._made[draws, False], *([self._made[draws, True]] if joined else [])]

    def _joined(self, version: Version, by_rank: Reference) -> Reference:
        """The judge runs it, alone in its process group."""
        calls = JoinedCalls(self._joined_calls, 0, True, lambda turn, key: by_rank.table(turn).shapes(key))
        plain = self.setup.plain(version, calls, self.setup.world.solo_group())
        return Reference(self.setup.scratch, plain if self.setup.world.is_judge else None, is_joined=True)
