"""Runs in a rank: the check, as one trial of `explain` varies it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rankwise.internals.compiler_parts import Part, lines_that_switch_off, report_parts
from rankwise.ranks.rank_context import RankContext
from rankwise.records.recipe import Recipe
from rankwise.runner.tasks import check_parity

if TYPE_CHECKING:
    from rankwise.parity.case import Case


@dataclass(frozen=True)
class Trial:
    """Every rank gets the same one, so all make the same choices."""

    switched_off: tuple[Part, ...] = ()
    lists_parts: bool = False

    def __call__(self, case: "Case", recipe: Recipe, context: RankContext) -> Any:
        for part in self.switched_off:
            exec(lines_that_switch_off(part), {})
        if self.lists_parts:
            seen: set[Part] = set()

            def report(part: Part) -> None:
                if part not in seen:
                    seen.add(part)
                    context.send(part)

            report_parts(report)
        return check_parity(case, recipe, context)


@dataclass(frozen=True)
class Locate:
    stage: str
    turn: int
    moved_weights: bool

    def __call__(self, case: "Case", recipe: Recipe, context: RankContext) -> Any:
        from rankwise.parity.locate import locate
        from rankwise.parity.runs.moved import with_moved_weights

        case = with_moved_weights(case) if self.moved_weights else case
        return locate(case, recipe, context.device, self.stage, self.turn)


@dataclass(frozen=True)
class Outline:
    # The optional names that the case defines, and the paths of its model's blocks.
    hooks: set[str]
    blocks: list[str]


def outline(case: "Case", recipe: Recipe, context: RankContext) -> Outline:
    from rankwise.parity.runs.blocks import blocks

    hooks = {name for name in ("parallelize", "shard_inputs", "loss", "context") if getattr(case, name)}
    if case.tp_plan:
        hooks.add("TP_PLAN")
    return Outline(hooks, [path for path, _, _ in blocks(case.new_model())])
