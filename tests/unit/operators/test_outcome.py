from pathlib import Path

import pytest

from rankwise.operators.messages import PeersAnswered, RankRaised, StageStarted
from rankwise.operators.outcome import Outcome
from rankwise.operators.tester import outcome_of_lost_ranks
from rankwise.ranks.job_result import JobResult, RankLog, Timeout
from rankwise.ranks.protocol import RankConfig

RAISED = RankRaised(Outcome("error", "compiled", message="KeyError: 'planted'"))


def test_errors_that_differ_only_in_a_symbolic_size_are_one_cause():
    def untracked(size):
        return Outcome("error", message=f"RuntimeError: {size} (<class 'torch.SymInt'>, 1396)is not tracked with proxy")

    assert untracked("s52**2").is_like(untracked("4*s7*Max(1, (s9//2))"))
    assert not untracked("s52**2").is_like(Outcome("error", message="RuntimeError: s52**2 is negative"))


@pytest.mark.parametrize(
    ("messages", "kind", "ranks"),
    [([RAISED], "error", (1,)), ([RAISED, PeersAnswered()], "hang", (0, 1)), ([], "hang", (0, 1))],
    ids=["still waiting", "raised in an earlier trial", "never raised"],
)
def test_a_timeout_is_an_error_only_while_a_rank_that_raised_waits_for_its_peers(messages, kind, ranks):
    def log(rank, sent):
        return RankLog(RankConfig(rank, 2, rank, 2, "gloo", None, False, True, Path("unused"), 1), sent, stopped=True)

    outcome = outcome_of_lost_ranks(
        JobResult((log(0, [StageStarted("compiled")]), log(1, messages)), Timeout(0.0, 1.0))
    )
    assert (outcome.kind, outcome.stage, outcome.ranks, outcome.needs_new_ranks) == (kind, "compiled", ranks, True)
