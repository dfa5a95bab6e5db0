"""What the engine needs to know of a trial, and of a fault that one shows."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Hashable, Iterator
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any, Generic, Protocol, Self, TypeVar

from rankwise.operators.engine.runner import TrialRunner
from rankwise.operators.options import OpsOptions
from rankwise.operators.outcome import Outcome
from rankwise.ranks.protocol import Backend
from rankwise.records.known_bugs import KnownBug
from rankwise.records.verdict import Verdict

NOT_REPEATED = "it did not show again on fresh ranks, so its script may pass: is there a race?"
_VERDICT_KEYS = ("verdict", "stage", "where", "ranks", "message", "findings", "notes")

Found = TypeVar("Found")
# A generator in the ranks. It yields what to run next, gets that one's outcome, and returns what it has found.
# The outcomes alone decide its course, so new ranks can be brought to where lost ones stopped.
Search = Generator[Callable[[TrialRunner], Outcome], Outcome, Found]


class Trial(Protocol):
    """An operator's sample under one choice of placements, or a program."""

    @property
    def size(self) -> tuple[int, ...]:
        """A measure by which, of the trials that fail alike, the smallest is chosen for reduction."""

    def run(self, runner: TrialRunner) -> Outcome: ...

    def until(self, failure: Outcome) -> Self:
        """The trial without what comes after its failure."""

    def simpler(self) -> Iterator[tuple[Hashable, Self]]:
        """Trials that each differ in one way, after the name of that change. A reduction tries each name once."""


AnyTrial = TypeVar("AnyTrial", bound=Trial)


@dataclass(frozen=True)
class Fault(ABC, Generic[AnyTrial]):
    """A trial that has failed. Once reduced, it stands for all that have its signature."""

    options: OpsOptions
    trial: AnyTrial
    outcome: Outcome
    # Trials without which it may not show, as with a stale entry in a cache.
    earlier: tuple[AnyTrial, ...] = ()
    # How many trials showed it.
    trials: int = 1
    # False if fresh ranks did not show it again, as with a race.
    is_repeatable: bool = True

    @property
    @abstractmethod
    def signature(self) -> str:
        """A text that is equal for one cause, whichever trial shows it."""

    @property
    @abstractmethod
    def likely_cause(self) -> Hashable:
        """A key that groups failures before they are reduced. Only one of each group is."""

    @property
    @abstractmethod
    def known_bug(self) -> KnownBug | None: ...

    @property
    @abstractmethod
    def description(self) -> list[str]:
        """The verdict's lines on the trial."""

    @abstractmethod
    def script(self, ranks_backend: Backend) -> str:
        """A script that needs only torch, and fails for as long as the fault is there."""

    @property
    def max_reductions(self) -> int | None:
        """How many simpler trials may be run."""
        return None

    @property
    def details(self) -> dict[str, Any]:
        """More keys for the JSON."""
        return {}

    def apart_from(self, cause: Self) -> AnyTrial | None:
        """If the trial holds all that a reduced cause needs: the nearest trial that does not."""
        return None

    def prepare(self, runner: TrialRunner) -> None:
        """Define on fresh ranks what the trial needs."""

    def diagnosed(self) -> Search[Self]:
        """The fault with what further runs tell of its cause."""
        yield from ()
        return self

    @property
    def verdict(self) -> Verdict:
        outcome = self.outcome
        assert outcome.kind != "unsupported"
        notes = self.description + ([] if self.is_repeatable else [NOT_REPEATED])
        if bug := self.known_bug:
            notes.append(f"looks like the known bug {bug.name} (torch {bug.versions}) {bug.link}".rstrip())
        return Verdict(
            outcome.kind,
            outcome.stage,
            outcome.where,
            ranks=outcome.ranks,
            message="\n".join(outcome.message.splitlines()[:2]),
            detail=outcome.detail,
            findings=outcome.findings,
            notes=tuple(notes),
            recipe={"mesh": str(self.options.mesh), "backend": self.options.backend},
            torch=version("torch"),
        )

    def as_json(self, ranks_backend: Backend) -> dict[str, Any]:
        verdict = self.verdict
        shared = {name: value for name, value in verdict.as_json().items() if name in _VERDICT_KEYS}
        own = {"signature": self.signature, "culprit": None, "trials": self.trials, "text": str(verdict)}
        return shared | own | {"script": self.script(ranks_backend)} | self.details
