"""What the ranks of `rankwise ops` send to the controller, besides each trial's `Outcome`."""

from dataclasses import dataclass

from rankwise.operators.outcome import Outcome
from rankwise.operators.trials import Trial
from rankwise.records.verdict import Stage


@dataclass(frozen=True)
class Position:
    """A place in an operator's trials, from which new ranks can go on."""

    variant: int = 0
    trial: int = 0
    # How many earlier variants had trials. That is what --samples limits.
    variants_used: int = 0


@dataclass(frozen=True)
class TrialStarted:
    position: Position
    # None while the variant's trials are being chosen.
    trial: Trial | None


@dataclass(frozen=True)
class StageStarted:
    stage: Stage


@dataclass(frozen=True)
class RankRaised:
    """A rank sends this at once when it has an error. If it raised alone, its peers may never leave a collective."""

    outcome: Outcome


@dataclass(frozen=True)
class PeersAnswered:
    """The rank that raised has heard from all of its peers after all."""


@dataclass(frozen=True)
class Reduced:
    """The smallest trial so far that shows a failure, and what is known of its cause."""

    trial: Trial
    outcome: Outcome
    culprit: str | None = None
    needs_dynamic: bool = False
