"""What a check yields."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rankwise.audit.causes import Cause, Lack, Obstacle, Statement, say
from rankwise.audit.launch.failure import ScriptFailed
from rankwise.judge.shard import Key
from rankwise.records.findings import Finding, Reason
from rankwise.records.patterns import Pattern
from rankwise.records.verdict import Location


@dataclass(frozen=True)
class Passed:
    # What was looked at.
    reason: str


@dataclass(frozen=True)
class NotApplicable:
    """The script lacks what the check is about, or the user gave no reference."""

    why: Statement


@dataclass(frozen=True)
class Inconclusive:
    """The script has what the check is about, and the audit could not judge it. That is no pass."""

    why: Statement
    # Whether shortening the epochs could be the cause, so that the audit should be made again without.
    may_be_the_cut: bool = False
    # The run's failure, if that is the reason.
    failure: ScriptFailed | None = None


@dataclass(frozen=True)
class Problem:
    what: Statement
    step: int | None = None
    findings: Sequence[Finding] = ()
    # Those to blame, if the findings do not say.
    ranks: Sequence[int] = ()
    patterns: Sequence[Pattern] = ()
    hints: Sequence[Statement] = ()
    place: Location | None = None
    may_be_the_cut: bool = False
    # Whether the check goes on to problems that do not follow from this one, and need no further run.
    is_one_of_several: bool = False

    @property
    def cause(self) -> Cause:
        assert isinstance(self.what.cause, Cause)
        return self.what.cause

    @property
    def blamed_ranks(self) -> tuple[int, ...]:
        return tuple(sorted({*self.ranks, *(rank for finding in self.findings for rank in finding.ranks)}))


@dataclass(frozen=True)
class Caution:
    """A warning: something that is often meant, but worth knowing."""

    text: str


Result = Passed | Problem | Caution | NotApplicable | Inconclusive


def lacks(lack: Lack, **facts: object) -> NotApplicable:
    return NotApplicable(say(lack, **facts))


def cannot_tell(obstacle: Obstacle, may_be_the_cut: bool = False, **facts: object) -> Inconclusive:
    return Inconclusive(say(obstacle, **facts), may_be_the_cut)


@dataclass
class CannotCheck(Exception):
    """Ends a check from deep inside it."""

    result: NotApplicable | Inconclusive


def findings_for(ranks: Mapping[Key, Sequence[int]], reason: Reason) -> list[Finding]:
    """One for each tensor, from the ranks on which it is wrong."""
    return [Finding(key.kind, key.name, tuple(sorted(set(own))), reason) for key, own in ranks.items()]


def count(number: int, thing: str) -> str:
    return f"{number} {thing}{'' if number == 1 else 's'}"
