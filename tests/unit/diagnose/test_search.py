import math

from hypothesis import given
from hypothesis import strategies as st

from properties import seeded
from rankwise.diagnose.search import find_culprit


@seeded
@given(st.data(), st.integers(1, 500))
def test_the_search_takes_logarithmically_many_trials(data, count):
    culprit, trials = data.draw(st.integers(0, count - 1)), set()

    def cures(group):
        trials.add(group)
        return culprit in group

    assert find_culprit(range(count), cures) == culprit
    assert len(trials) <= math.ceil(math.log2(count)) + 2


def test_the_search_never_guesses():
    assert find_culprit(range(9), lambda group: False) is None
    assert find_culprit(range(9), lambda group: {2, 7} <= set(group)) is None
    assert find_culprit(range(9), lambda group: None if 1 in group else 6 in group) == 6
