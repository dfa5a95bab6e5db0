import pytest

from rankwise.audit.agent.limit import require_disk, steps_within_budget
from rankwise.audit.runs import RunSpec
from rankwise.records.errors import UsageError


@pytest.mark.parametrize(("parameters", "rows", "steps"), [(10**6, 0, 50), (10**7, 0, 17), (10**8, 0, 3), (0, 4e8, 10)])
def test_the_default_steps_fit_the_disk_budget(parameters, rows, steps):
    assert steps_within_budget(4 * parameters, int(rows)) == steps


def test_records_that_will_not_fit_are_refused(tmp_path):
    require_disk(tmp_path, RunSpec(), 3, 1000, 0)
    with pytest.raises(UsageError, match="set TMPDIR to a larger disk"):
        require_disk(tmp_path, RunSpec(), 3, 10**15, 0)
