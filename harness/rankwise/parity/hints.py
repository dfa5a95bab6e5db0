"""Say what may explain a mismatch."""

from collections.abc import Sequence

from rankwise.judge.shard import Key
from rankwise.parity.stage import ParallelStage, StageRun
from rankwise.parity.wording import Message
from rankwise.records.clues import Clue
from rankwise.records.findings import TensorKind
from rankwise.records.patterns import CommonFactor, Pattern
from rankwise.records.verdict import Stage


def hints_on(
    run: StageRun, stage: Stage, wrong: set[Key], patterns: Sequence[Pattern], known_clues: set[Clue]
) -> tuple[list[str], set[Clue]]:
    """Lines for the user, and all clues to known bugs."""
    setup = run.setup
    clues = set(known_clues)
    wrong_gradients = {key.name for key in wrong if key.kind == TensorKind.GRAD}
    broken_ties = run.broken_ties() if isinstance(run, ParallelStage) else []
    ties = [names for names in broken_ties if wrong_gradients.intersection(names)]
    if wrong <= {Key(TensorKind.GRAD, name) for names in ties for name in names}:
        clues.add(Clue.BROKEN_TIE)
    if ties and Clue.UNTIED_BY_PLAN not in clues:
        clues.add(Clue.UNTIED_BY_SHARDING)
    lines = [Message.BROKEN_TIE.format(names=" and ".join(names)) for names in ties]
    if setup.facts.builds_differ and stage == "parallel" and setup.is_fsdp:
        lines.append(Message.BUILDS_DIFFER)
    if setup.recipe.reference != "joined" and any(_is_a_sum(each, setup.world.layout.data_ranks) for each in patterns):
        lines.append(Message.SUM_ON_PURPOSE)
    return lines, clues


def _is_a_sum(pattern: Pattern, data_ranks: int) -> bool:
    return isinstance(pattern, CommonFactor) and pattern.tensor_kind == TensorKind.GRAD and pattern.is_about(data_ranks)
