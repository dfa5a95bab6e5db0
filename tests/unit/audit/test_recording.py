import pytest

from rankwise.audit.recording import read_trace
from rankwise.audit.runs import Run, RunSpec
from rankwise.audit.trace.messages import TrainingProgress
from rankwise.sandbox.protocol import Effects


@pytest.mark.parametrize(("steps", "backwards", "idle"), [(4, 4, ()), (0, 4, (1,)), (0, 0, ())])
def test_a_rank_that_runs_backward_and_never_steps_is_idle(tmp_path, steps, backwards, idle):
    progress = {
        10: TrainingProgress(0, 2, steps=4, backwards=4),
        11: TrainingProgress(1, 2, steps=steps, backwards=backwards),
    }
    assert read_trace(Run(RunSpec(), tmp_path), 1, progress, Effects()).idle_ranks == idle
