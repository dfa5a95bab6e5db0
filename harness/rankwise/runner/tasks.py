"""Runs in a rank: load a case and do one thing with it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rankwise.ranks.member import Member
from rankwise.records.errors import UsageError
from rankwise.records.recipe import Recipe
from rankwise.records.verdict import Stage
from rankwise.runner.source import CaseSource

if TYPE_CHECKING:
    from rankwise.parity.case import Case

Work = Callable[["Case", Recipe, Member], Any]


@dataclass(frozen=True)
class Position:
    stage: Stage
    where: str


@dataclass(frozen=True)
class Answer:
    value: Any


@dataclass(frozen=True)
class CaseTask:
    source: CaseSource
    recipe: Recipe
    work: Work

    def __call__(self, member: Member) -> None:
        from rankwise.parity.engine import RankError

        member.join()
        try:
            member.note(Answer(self.work(self.source.load(self.recipe), self.recipe, member)))
        except UsageError as error:
            member.fail(str(error), payload=error)
        except RankError as error:
            member.fail(error.verdict.message, at=error.at, payload=error.verdict)


def settle_recipe(case: "Case", recipe: Recipe, member: Member) -> Recipe:
    from rankwise.parity.engine import settle

    settled = settle(case, recipe)
    case.check_plan(case.new_model())
    return settled


def check_parity(case: "Case", recipe: Recipe, member: Member) -> Any:
    from rankwise.parity.engine import Check

    return Check(case, recipe, member.device, lambda stage, where: member.note(Position(stage, where))).run()
