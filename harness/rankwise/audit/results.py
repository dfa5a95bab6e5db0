"""What a check yields."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from rankwise.audit.causes import Cause, Statement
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
class NotChecked:
    # Why, and what would let the check run.
    reason: str
    # Whether the audit is no pass without it: the user asked for it, or the script could not be followed.
    is_needed: bool = False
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

    @property
    def cause(self) -> Cause:
        return self.what.cause

    @property
    def blamed_ranks(self) -> tuple[int, ...]:
        return tuple(sorted({*self.ranks, *(rank for finding in self.findings for rank in finding.ranks)}))


@dataclass(frozen=True)
class Caution:
    """A warning: something that is often meant, but worth knowing."""

    text: str


Result = Passed | NotChecked | Problem | Caution


class CannotCheck(Exception):
    """Ends a check from deep inside it."""

    def __init__(self, reason: str, is_needed: bool = False, may_be_the_cut: bool = False) -> None:
        super().__init__(reason)
        self.result = NotChecked(reason, is_needed, may_be_the_cut)


def findings_for(ranks: Mapping[Key, Sequence[int]], reason: Reason) -> list[Finding]:
    """One for each tensor, from the ranks on which it is wrong."""
    return [Finding(key.kind, key.name, tuple(sorted(set(own))), reason) for key, own in ranks.items()]


def count(number: int, thing: str) -> str:
    return f"{number} {thing}{'' if number == 1 else 's'}"
