"""Draw a training program from a seed. A seed means the same program under every version of torch."""

import math
import random
from collections.abc import Sequence

from rankwise.operators.training_programs.features import FEATURES, STEP_KINDS, Chosen, Value
from rankwise.operators.training_programs.program import PLAIN, TrainingProgram, TrainingStep, layouts


def generate(seed: int, number: int, mesh: tuple[int, ...]) -> TrainingProgram:
    """The program with this number. Of the mesh, only the number of ranks counts: a program has its own axes."""
    chance = random.Random(f"training/{seed}/{number}")

    def one_of(values: Sequence[Value], chosen: Chosen) -> str:
        return chance.choices(values, [value.weight * value.need(chosen) for value in values])[0].name

    def size() -> tuple[int, int]:
        return chance.randint(2, 5), chance.randint(2, 4)

    chosen: dict[str, str] = {}
    for feature, values in FEATURES.items():
        chosen[feature] = one_of(values, chosen)
    possible = layouts(chosen, math.prod(mesh))
    # An axis of one rank is legal, but shows less.
    (layout,) = chance.choices(possible, [4 ** sum(size > 1 for size in vars(each).values()) for each in possible])
    steps = tuple(TrainingStep(one_of(STEP_KINDS, chosen), size(), size()) for _ in range(chance.choice((2, 2, 3))))
    return TrainingProgram(tuple(pair for pair in chosen.items() if pair not in PLAIN.items()), layout, steps)
