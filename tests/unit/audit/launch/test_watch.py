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
