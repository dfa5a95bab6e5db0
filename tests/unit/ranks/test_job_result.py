"""Which failure of a job is the cause, from logs that are made by hand."""

import signal

import pytest
from expecttest import assert_expected_inline

from rankwise.ranks.job_result import JobResult, RankLog, Timeout
from rankwise.ranks.protocol import CommState, FailureReport, RankConfig
from rankwise.records.comm_log import CommLog

PEER_LOST = "RuntimeError: Connection closed by peer [127.0.0.1]:1"


def log(rank, **fields):
    """By default, of a rank that finished and exited cleanly."""
    config = RankConfig(rank, 4, rank, 4, "gloo", None, False, True, "", 1)
    return RankLog(config, **{"finished": True, "status": 0, "exited_at": 9.0} | fields)


def hung(rank, pending=()):
    state = CommState(pending, None, frozenset(), CommLog(), ("train.py", 1))
    return log(rank, finished=False, stopped=True, comm_state=state)


def causes(result):
    return [(failure.rank, failure.kind, failure.consequence) for failure in result.failures]


def test_ranks_that_finish_and_exit_cleanly_have_no_failure():
    assert JobResult((log(0), log(1))).failures == []


@pytest.mark.parametrize(
    "end",
    [{"status": -signal.SIGSEGV}, {"status": 3}, {"status": None}, {"finished": False}],
    ids=["signal", "status", "parent died", "status 0 too early"],
)
def test_any_other_exit_is_a_crash(end):
    assert causes(JobResult((log(0), log(1, **end)))) == [(1, "crash", False)]


def test_a_lost_connection_is_never_the_cause_however_early_it_is_reported():
    noticed = log(0, reported=[FailureReport(PEER_LOST, "", at=1)])
    aborted = log(1, status=-signal.SIGABRT, stderr=bytearray(PEER_LOST.encode()), exited_at=2)
    later = log(2, reported=[FailureReport("KeyError", "", at=4)])
    first = log(3, reported=[FailureReport("ValueError", "", at=3)])
    assert causes(JobResult((noticed, aborted, later, first))) == [
        (3, "raised", False),
        (2, "raised", False),
        (0, "raised", True),
        (1, "crash", True),
    ]


def test_a_stopped_rank_is_a_hang_of_its_own_only_after_a_timeout():
    logs = (log(0), hung(1))
    assert causes(JobResult(logs)) == [(1, "hang", True)]
    assert causes(JobResult(logs, Timeout(5, 2))) == [(1, "hang", False)]


def test_the_wording():
    waiting = ("all_reduce (#1 on the default group)",)
    hang = JobResult((hung(0, waiting), hung(1), hung(2, waiting), log(3)), Timeout(5, 2))
    crash = JobResult((hung(0, waiting), log(1, finished=False, status=-signal.SIGKILL), log(2), log(3)))
    lines = [hang.failures[0].headline, crash.failures[0].headline, *crash.secondary_failures(crash.failures[0])]
    assert_expected_inline(
        "\n".join(lines).replace("; rank", ";\nrank") + "\n",
        """\
timed out after 2 s: ranks 0, 2 are in all_reduce (#1 on the default group);
rank 1 never arrived (no collective so far);
rank 3 had finished
rank 1 died of SIGKILL (Killed; out of memory?)
rank 0: (consequence) was stopped in all_reduce (#1 on the default group)
ranks 2-3: had finished
""",
    )
