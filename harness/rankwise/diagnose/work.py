"""The work that the ranks do in a trial of `explain`. The controller imports this too, so torch is imported late."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rankwise.internals.compiler_parts import Part, lines_that_switch_off, report_parts
from rankwise.ranks.rank_context import RankContext
from rankwise.records.recipe import Recipe
from rankwise.runner.tasks import check_parity

if TYPE_CHECKING:
    from rankwise.parity.case import Case


@dataclass(frozen=True)
class CheckWithPartsOff:
    """A check with some parts of the compiler switched off. With `lists_parts`, it reports each part that it uses."""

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
    """The search for the first module that goes wrong in one iteration of one stage."""

    stage: str
    iteration: int
    moved_weights: bool

    def __call__(self, case: "Case", recipe: Recipe, context: RankContext) -> Any:
        from rankwise.parity.locate import locate
        from rankwise.parity.runs.moved import with_moved_weights

        case = with_moved_weights(case) if self.moved_weights else case
        return locate(case, recipe, context.device, self.stage, self.iteration)


@dataclass(frozen=True)
class CaseSummary:
    """What a reproducer must know of a case."""

    # The optional names that the case defines, and the paths of its model's blocks.
    hooks: set[str]
    blocks: list[str]


def summarize_case(case: "Case", recipe: Recipe, context: RankContext) -> CaseSummary:
    from rankwise.parity.runs.blocks import blocks

    hooks = {name for name in ("parallelize", "shard_inputs", "loss", "context") if getattr(case, name)}
    if case.tp_plan:
        hooks.add("TP_PLAN")
    return CaseSummary(hooks, [path for path, _, _ in blocks(case.new_model())])
