from pathlib import Path

import pytest

from rankwise.operators.engine.driver import outcome_of_lost_ranks
from rankwise.operators.engine.runner import StageStarted
from rankwise.operators.outcome import Outcome
from rankwise.ranks.job_result import JobResult, RankLog, Timeout
from rankwise.ranks.protocol import RankConfig
from rankwise.records.errors import InternalError


def test_errors_that_differ_only_in_a_symbolic_size_are_one_cause():
    def untracked(size):
        return Outcome("error", message=f"RuntimeError: {size} (<class 'torch.SymInt'>, 1396)is not tracked with proxy")

    assert untracked("s52**2").is_like(untracked("4*s7*Max(1, (s9//2))"))
    assert not untracked("s52**2").is_like(Outcome("error", message="RuntimeError: s52**2 is negative"))


def timed_out_after(*messages):
    def log(rank):
        config = RankConfig(rank, 2, rank, 2, "gloo", None, False, True, Path("unused"), 1)
        return RankLog(config, [] if rank else list(messages), stopped=True)

    return JobResult((log(0), log(1)), Timeout(0.0, 1.0))


def test_a_timeout_is_a_hang_of_the_stage_that_was_running():
    outcome = outcome_of_lost_ranks(timed_out_after(Outcome("pass"), StageStarted("compiled")))
    assert (outcome.kind, outcome.stage, outcome.ranks, outcome.needs_new_ranks) == ("hang", "compiled", (0, 1), True)


@pytest.mark.parametrize("launches", [[False], [False, True]])
def test_lost_ranks_say_in_which_launch_they_were(launches):
    outcome = outcome_of_lost_ranks(timed_out_after(*(StageStarted("compiled", each) for each in launches)))
    assert outcome.in_second_launch == launches[-1]


@pytest.mark.parametrize("messages", [[], [StageStarted("parallel"), Outcome("pass")]])
def test_ranks_that_are_lost_outside_a_trial_are_no_fault_of_torch(messages):
    with pytest.raises(InternalError):
        outcome_of_lost_ranks(timed_out_after(*messages))
