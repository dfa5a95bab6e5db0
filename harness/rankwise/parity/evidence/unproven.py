"""A claim of the recipe for which the evidence is missing."""

from dataclasses import dataclass

from rankwise.parity.iterations import Iteration
from rankwise.records.verdict import Kind


@dataclass(frozen=True)
class Unproven:
    """Why a pass would have been empty, and the verdict to give in its place."""

    kind: Kind
    message: str
    iteration: Iteration | None = None
