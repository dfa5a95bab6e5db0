"""The iterations of a check: which call the model gets, in which order, and under which seed."""

from dataclasses import dataclass

# Each part of a seed gets two decimal digits. The offsets keep the two kinds of seed apart, and from the case's own.
_SEED_BASE = 100
_MODEL_SEEDS = 10_000
_COTANGENT_SEEDS = 2**40


@dataclass(frozen=True)
class Iteration:
    """One forward of the model on one of the case's calls, and in training one backward."""

    number: int
    call: int
    training: bool
    label: str
    # The number of the optimizer step that follows it, if one does.
    step: int | None = None
    # The round of confirmation. From 1 on, the weights and the inputs are nudged.
    round: int = 0
    # Whether that nudge must be large enough to show in half precision.
    low_precision: bool = False

    def seed(self, data_rank: int) -> int:
        """The seed for the model's own random numbers."""
        return self._seed(self.number, data_rank) + _MODEL_SEEDS

    def cotangent_seed(self, data_rank: int) -> int:
        """The seed for the outputs' gradients. It depends on the call alone, so that training has a fixed objective."""
        return self._seed(self.call, data_rank) + _COTANGENT_SEEDS

    def _seed(self, number: int, data_rank: int) -> int:
        return (number * _SEED_BASE + self.round) * _SEED_BASE + data_rank


def schedule(calls: int, training: bool, steps: int) -> list[Iteration]:
    """One iteration for each call. With `steps`: the steps, any calls that they left out, and an evaluation."""
    if not steps:
        return [Iteration(i, i, training, f"call {i + 1} of {calls}") for i in range(calls)]
    iterations = [Iteration(i, i % calls, True, f"step {i + 1} of {steps}", step=i + 1) for i in range(steps)]
    iterations += [Iteration(i, i, True, f"call {i + 1} of {calls}") for i in range(steps, calls)]
    return [*iterations, Iteration(len(iterations), 0, False, f"evaluation after step {steps}")]
