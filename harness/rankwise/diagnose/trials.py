"""The trials of `explain`: checks of changed recipes, within a budget of time."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from rankwise.diagnose.work import CheckWithPartsOff
from rankwise.internals.compiler_parts import Part
from rankwise.records.clues import Clue
from rankwise.records.errors import UsageError
from rankwise.records.recipe import Recipe
from rankwise.records.signature import verdict_signature
from rankwise.records.verdict import Verdict
from rankwise.runner.runner import CaseRunner, VerdictError, second_timeout
from rankwise.runner.source import CaseSource
from rankwise.runner.tasks import Work


class OutOfBudget(Exception):
    """The time of `--budget` has run out."""


@dataclass(frozen=True)
class CheckConfig:
    """A case and a recipe: all that one `check` command fixes."""

    source: CaseSource
    recipe: Recipe

    def with_recipe(self, **changes: Any) -> "CheckConfig":
        return replace(self, recipe=replace(self.recipe, **changes))

    def with_calls(self, *numbers: int) -> "CheckConfig":
        return replace(self, source=replace(self.source, calls=numbers))

    @property
    def command(self) -> str:
        return self.source.command("check", self.recipe)


def same_failure(original: Verdict, other: Verdict | None) -> bool:
    """Whether both have the same verdict in the same stage, with the same error or the same first wrong tensor."""
    if other is None or (other.verdict, other.stage) != (original.verdict, original.stage):
        return False
    if (Clue.SHARED_CACHE in original.clues) != (Clue.SHARED_CACHE in other.clues):
        return False
    if original.findings:
        return other.findings[0].label == original.findings[0].label
    return verdict_signature(other) == verdict_signature(original)


class Trials:
    """Runs trials on fresh ranks, counts them, and runs no check twice."""

    def __init__(self, runner: CaseRunner, budget: float) -> None:
        self.runner = runner
        self.deadline = time.monotonic() + budget
        # The user sees one line for each trial, in place of the trial's own progress.
        self.show: Callable[[str], None] = runner.progress
        runner.progress = lambda text: None
        self.count = 0
        # The parts of the compiler that each check has used.
        self.parts_used: dict[CheckConfig, list[Part]] = {}
        self._verdicts: dict[tuple[CheckConfig, tuple[Part, ...]], Verdict | None] = {}

    def first(self, config: CheckConfig) -> Verdict:
        """Run the user's own check. Unlike a later trial, it may end in a `UsageError`."""
        verdict = self._check(config, (), config.command)
        self._verdicts[config, ()] = verdict
        return verdict

    def check(self, config: CheckConfig, why: str, switched_off: tuple[Part, ...] = ()) -> Verdict | None:
        """The verdict of a changed check, or None if the case cannot be run that way."""
        if (config, switched_off) not in self._verdicts:
            try:
                self._verdicts[config, switched_off] = self._check(config, switched_off, why)
            except UsageError:
                self._verdicts[config, switched_off] = None
        return self._verdicts[config, switched_off]

    def run(self, config: CheckConfig, work: Work, why: str) -> Any:
        """Do any work on the ranks as one trial, and give its result."""
        self.count += 1
        left = self.seconds_left()
        self.show(f"trial {self.count}: {why}")
        # The runner tries again after a timeout. Where the budget has no room for that, one longer try stands for both.
        longer = second_timeout(self.runner.timeout)
        timeout = 0 if left >= self.runner.timeout + longer else min(left, longer)
        try:
            return self.runner.call(config.source, config.recipe, work, timeout=timeout)
        except VerdictError as failure:
            if failure.verdict.verdict == "hang" and left < self.runner.timeout:
                raise OutOfBudget from None  # It was cut short, so nobody knows whether it hung.
            raise

    def seconds_left(self) -> float:
        left = self.deadline - time.monotonic()
        if left <= 0:
            raise OutOfBudget
        return left

    def _check(self, config: CheckConfig, switched_off: tuple[Part, ...], why: str) -> Verdict:
        lists_parts = not switched_off and config.recipe.backend not in ("eager", "aot_eager")
        try:
            verdict: Verdict = self.run(config, CheckWithPartsOff(switched_off, lists_parts), why)
        except VerdictError as failure:
            verdict = failure.verdict
        if lists_parts:
            parts = (message for message in self.runner.messages if isinstance(message, Part))
            self.parts_used[config] = list(dict.fromkeys(parts))
        return verdict
