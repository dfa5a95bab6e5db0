"""Runs in a rank: load a case and do one thing with it."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rankwise.ranks.member import Member
from rankwise.records.errors import InternalError, UsageError
from rankwise.records.recipe import Recipe
from rankwise.records.verdict import Stage
from rankwise.runner.imports import note_imports
from rankwise.runner.source import CaseSource

if TYPE_CHECKING:
    from rankwise.parity.case import Case

Work = Callable[["Case", Recipe, Member], Any]
# The payload of a failure that is the model's, outside a check.
MODEL_RAISED = "the model raised"


@dataclass(frozen=True)
class Position:
    stage: Stage
    where: str


@dataclass(frozen=True)
class Announcement:
    text: str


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
        from rankwise.parity.errors import ModelError

        member.join()
        note_imports(member.note)
        try:
            member.note(Answer(self.work(self.source.load(), self.recipe, member)))
        except (UsageError, InternalError) as error:
            member.fail(str(error).partition("\n")[0], payload=error)
        except RankError as error:
            member.fail(error.verdict.message, at=error.at, payload=error.verdict)
        except ModelError as error:
            member.fail(str(error), traceback.format_exc(), payload=MODEL_RAISED)


def settle_recipe(case: "Case", recipe: Recipe, member: Member) -> Recipe:
    from rankwise.parity.defaults import with_default_mesh

    return with_default_mesh(case, recipe)


def check_parity(case: "Case", recipe: Recipe, member: Member) -> Any:
    from rankwise.parity.engine import Check

    def progress(stage: Stage, where: str) -> None:
        member.note(Position(stage, where))

    return Check(case, recipe, member.device, progress, lambda text: member.note(Announcement(text))).run()
