"""The turns in which a check makes its calls."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Turn:
    """One call of the model. A turn is repeated in rounds, on slightly other numbers, to confirm a mismatch."""

    number: int
    call: int
    training: bool
    label: str
    step: int | None = None
    round: int = 0
    # Whether a round nudges by enough to show in half precision.
    low_precision: bool = False

    def seed(self, data_rank: int) -> int:
        return ((self.number * 100 + self.round) * 100 + data_rank) + 10_000

    def cotangent_seed(self, data_rank: int) -> int:
        """The same in every step on one call, so that training has an objective to descend."""
        return ((self.call * 100 + self.round) * 100 + data_rank) + 2**40


def schedule(calls: int, training: bool, steps: int) -> list[Turn]:
    if not steps:
        return [Turn(i, i, training, f"call {i + 1} of {calls}") for i in range(calls)]
    turns = [Turn(i, i % calls, True, f"step {i + 1} of {steps}", step=i + 1) for i in range(steps)]
    turns += [Turn(i, i, True, f"call {i + 1} of {calls}") for i in range(steps, calls)]
    return [*turns, Turn(len(turns), 0, False, f"evaluation after step {steps}")]
