import pytest

from rankwise.judge.compare import Judgement
from rankwise.judge.confirm import confirm
from rankwise.judge.rule import Level, Measure
from rankwise.judge.shard import Key
from rankwise.judge.tally import Tally
from rankwise.records.findings import TensorKind

KEY, OTHER = Key(TensorKind.GRAD, "w"), Key(TensorKind.GRAD, "v")
LEVELS = {".": Level.AGREES, "?": Level.SUSPECT, "X": Level.WRONG}


def judgement(mark):
    return Judgement(Measure(LEVELS[mark], error=0.5 if mark == "." else 2.0, allowed=1.0, noise=0.1, size=0.0), (0,))


@pytest.mark.parametrize(
    ("by_round", "rounds", "level"),
    [
        ("???????", [1, 2, 3, 4, 5, 6], Level.WRONG),
        ("?..??????", [1, 2, 3, 4, 5, 6, 7, 8], Level.WRONG),
        ("?...", [1, 2, 3, 0], Level.AGREES),
        ("??????...", [1, 2, 3, 4, 5, 6, 7, 8, 0], Level.AGREES),
        ("....", [1, 2, 3, 0], Level.WRONG),
    ],
    ids=["always", "hidden twice", "an accident", "five accidents", "comes and goes"],
)
def test_a_suspect_is_decided_by_its_repeats(by_round, rounds, level):
    asked = []

    def repeat(number):
        asked.append(number)
        return {KEY: judgement(by_round[number])}

    assert confirm({KEY: judgement("?")}, repeat)[KEY].measure.level == level
    assert asked == rounds


def test_nothing_is_repeated_beside_a_tensor_that_is_wrong_anyway():
    assert confirm({KEY: judgement("?"), OTHER: judgement("X")}, pytest.fail)[KEY].measure.level == Level.WRONG


def test_a_cleared_suspect_is_tallied_as_noisy_and_not_as_the_worst():
    tally = Tally()
    tally.add(confirm({KEY: judgement("?"), OTHER: judgement(".")}, lambda n: {KEY: judgement("." if n else "?")}))
    assert (tally.tensors, tally.too_noisy, tally.worst.name, tally.worst_ratio) == (2, ("grad w",), "v", 0.5)
    assert tally.zero_gradients == [KEY, OTHER]


def test_a_suspect_that_the_repeats_lack_is_not_cleared():
    assert confirm({KEY: judgement("?")}, lambda number: {})[KEY].measure.level == Level.WRONG
