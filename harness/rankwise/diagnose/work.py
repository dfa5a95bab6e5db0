"""Runs in a rank: the check, as one trial of `explain` varies it."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from rankwise.internals.compiler_parts import Part, lines_that_switch_off, report_parts
from rankwise.ranks.member import Member
from rankwise.records.recipe import Recipe
from rankwise.runner.tasks import check_parity

if TYPE_CHECKING:
    from rankwise.parity.case import Case


@dataclass(frozen=True)
class Trial:
    """Every rank gets the same one, so all make the same choices."""

    switched_off: tuple[Part, ...] = ()
    lists_parts: bool = False

    def __call__(self, case: "Case", recipe: Recipe, member: Member) -> Any:
        for part in self.switched_off:
            exec(lines_that_switch_off(part), {})
        if self.lists_parts:
            seen: set[Part] = set()

            def report(part: Part) -> None:
                if part not in seen:
                    seen.add(part)
                    member.note(part)

            report_parts(report)
        return check_parity(case, recipe, member)


@dataclass(frozen=True)
class Locate:
    stage: str
    turn: int

    def __call__(self, case: "Case", recipe: Recipe, member: Member) -> Any:
        from rankwise.parity.locate import locate

        return locate(case, recipe, member.device, self.stage, self.turn)


def defined_hooks(case: "Case", recipe: Recipe, member: Member) -> set[str]:
    hooks = {"TP_PLAN": case.tp_plan} | {
        name: getattr(case, name) for name in ("parallelize", "shard_inputs", "loss", "context")
    }
    return {name for name, hook in hooks.items() if hook}
