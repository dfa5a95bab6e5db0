from hypothesis import given
from hypothesis import strategies as st

from properties import seeded
from rankwise.records.results import RunShard


@seeded
@given(st.text(), st.integers(1, 9))
def test_each_test_is_in_exactly_one_shard(name, count):
    assert sum(RunShard(index, count).holds(name) for index in range(1, count + 1)) == 1
