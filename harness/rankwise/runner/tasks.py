"""Runs in a rank: load a case and do one thing with it."""

import traceback
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rankwise.ranks.rank_context import RankContext
from rankwise.records.errors import InternalError, UsageError
from rankwise.records.recipe import Recipe
from rankwise.records.verdict import Stage
from rankwise.runner.imports import note_imports
from rankwise.runner.source import CaseSource

if TYPE_CHECKING:
    from rankwise.parity.case import Case

Work = Callable[["Case", Recipe, RankContext], Any]
# The payload of a failure that is the model's, outside a check.
MODEL_RAISED = "the model raised"


@dataclass(frozen=True)
class Progress:
    """Where in a check a rank is. The last one sent says where a crash or a hang happened."""

    stage: Stage
    where: str


@dataclass(frozen=True)
class Announcement:
    """A line for the user."""

    text: str


@dataclass(frozen=True)
class ReturnValue:
    """What a task's `Work` returned."""

    value: Any


@dataclass(frozen=True)
class CaseTask:
    """The task that loads a case, and calls `work` with it."""

    source: CaseSource
    recipe: Recipe
    work: Work

    def __call__(self, context: RankContext) -> None:
        from rankwise.parity.engine import RankError
        from rankwise.parity.errors import ModelError

        context.init_process_group()
        note_imports(context.send)
        try:
            context.send(ReturnValue(self.work(self.source.load(), self.recipe, context)))
        except (UsageError, InternalError) as error:
            context.fail(str(error).partition("\n")[0], payload=error)
        except RankError as error:
            context.fail(error.verdict.message, at=error.at, payload=error.verdict)
        except ModelError as error:
            context.fail(str(error), traceback.format_exc(), payload=MODEL_RAISED)


def fill_defaults(case: "Case", recipe: Recipe, context: RankContext) -> Recipe:
    from rankwise.parity.defaults import with_default_mesh

    return with_default_mesh(case, recipe)


def check_parity(case: "Case", recipe: Recipe, context: RankContext) -> Any:
    from rankwise.parity.api import check_class

    def progress(stage: Stage, where: str) -> None:
        context.send(Progress(stage, where))

    check = check_class(recipe)(case, recipe, context.device, progress, lambda text: context.send(Announcement(text)))
    return check.run()
