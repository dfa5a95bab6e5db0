import pytest

from rankwise.audit.launch.watch import Pace


@pytest.mark.parametrize(("seconds", "steps"), [(0.01, 50), (2, 50), (3, 20), (8, 10), (15, 3), (3600, 3)])
def test_long_steps_are_fewer(seconds, steps):
    pace = Pace()
    for step in range(1, 51):
        pace.seconds = (step - 1) * seconds
        if pace.stop_at(step):
            break
    assert step == steps


def test_skipped_steps_do_not_count():
    pace = Pace()
    pace.seconds = 3600
    assert [pace.stop_at(step, skipped=min(step, 4)) for step in range(2, 8)] == [None] * 5 + [7]
