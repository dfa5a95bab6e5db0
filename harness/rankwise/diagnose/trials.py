"""Run the trials of `explain` within a budget, and decide whether one shows the same failure."""

import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

from rankwise.diagnose.work import Trial
from rankwise.internals.compiler_parts import Part
from rankwise.records.errors import UsageError
from rankwise.records.recipe import Recipe
from rankwise.records.signature import verdict_signature
from rankwise.records.verdict import Verdict
from rankwise.runner.runner import Runner, VerdictError, second_timeout
from rankwise.runner.source import CaseSource
from rankwise.runner.tasks import Work


class OutOfBudget(Exception):
    pass


@dataclass(frozen=True)
class Setting:
    """All that a `check` command fixes."""

    source: CaseSource
    recipe: Recipe

    def having(self, **changes: Any) -> "Setting":
        return replace(self, recipe=replace(self.recipe, **changes))

    @property
    def command(self) -> str:
        return self.source.command("check", self.recipe)


def same_failure(original: Verdict, other: Verdict | None) -> bool:
    """The same verdict in the same stage, with the same error or the same first wrong tensor."""
    if other is None or (other.verdict, other.stage) != (original.verdict, original.stage):
        return False
    if original.findings:
        return other.findings[0].label == original.findings[0].label
    return verdict_signature(other) == verdict_signature(original)


class Trials:
    def __init__(self, runner: Runner, budget: float) -> None:
        self.runner = runner
        self.deadline = time.monotonic() + budget
        self.show: Callable[[str], None] = runner.progress
        runner.progress = lambda text: None
        self.count = 0
        self.parts: dict[Setting, list[Part]] = {}
        self._known: dict[tuple[Setting, tuple[Part, ...]], Verdict | None] = {}

    def first(self, setting: Setting) -> Verdict:
        """Unlike in a later trial, a wrong call is the user's here."""
        verdict = self._known[setting, ()] = self._check(setting, (), setting.command)
        return verdict

    def check(self, setting: Setting, why: str, switched_off: tuple[Part, ...] = ()) -> Verdict | None:
        """None if the case cannot be run that way."""
        if (setting, switched_off) not in self._known:
            try:
                self._known[setting, switched_off] = self._check(setting, switched_off, why)
            except UsageError:
                self._known[setting, switched_off] = None
        return self._known[setting, switched_off]

    def _check(self, setting: Setting, switched_off: tuple[Part, ...], why: str) -> Verdict:
        lists_parts = not switched_off and setting.recipe.backend not in ("eager", "aot_eager")
        try:
            verdict: Verdict = self.ask(setting, Trial(switched_off, lists_parts), why)
        except VerdictError as failure:
            verdict = failure.verdict
        if lists_parts:
            self.parts[setting] = list(dict.fromkeys(note for note in self.runner.messages if isinstance(note, Part)))
        return verdict

    def ask(self, setting: Setting, work: Work, why: str) -> Any:
        self.count += 1
        left = self.seconds_left()
        self.show(f"trial {self.count}: {why}")
        # One try of the second's length stands for both, where the budget has no room for two.
        longer = second_timeout(self.runner.timeout)
        timeout = 0 if left >= self.runner.timeout + longer else min(left, longer)
        try:
            return self.runner.call(setting.source, setting.recipe, work, timeout=timeout)
        except VerdictError as failure:
            if failure.verdict.verdict == "hang" and left < self.runner.timeout:
                raise OutOfBudget from None  # It was cut short, so nobody knows whether it hung.
            raise

    def seconds_left(self) -> float:
        if (left := self.deadline - time.monotonic()) <= 0:
            raise OutOfBudget
        return left
