"""The wording of a crash and of a hang is pinned here."""

import signal

from expecttest import assert_expected_inline

from rankwise.records.comm_log import Collective, CommLog, CommState, Group
from rankwise.records.failures import StuckRank, describe_crash, describe_hang, main_thread_frames

DUMP = """Thread 0x01 (most recent call first):
  File "/lib/threading.py", line 3 in wait

Current thread 0x02 (most recent call first):
  File "/lib/torch/distributed/distributed_c10d.py", line 9 in all_reduce
  File "/home/train.py", line 5 in step
  File "/lib/rankwise/ranks/interpreter.py", line 1 in run
"""


def state(rank, operation, is_pending):
    group = Group("0", 0, "the default group", 3)
    log = CommLog({group: rank}, [Collective(group, "gloo", operation)])
    name = f"{operation} (#1)"
    return CommState((name,) if is_pending else (), None if is_pending else name, frozenset({0, 1, 2}), log)


def test_a_hang_names_the_pending_collectives_and_where_they_differ():
    frames = main_thread_frames(DUMP)
    stuck = {rank: StuckRank(frames, state(rank, "all_reduce", True)) for rank in (0, 1)}
    stuck |= {2: StuckRank((), state(2, "barrier", False)), 3: StuckRank((), None)}
    account = describe_hang(5, stuck, finished=[4])
    assert_expected_inline(
        "\n".join([*account.summary.split("; "), account.detail]),
        """\
timed out after 5 s: ranks 0-1 are in all_reduce (#1)
rank 2 never arrived (last collective: barrier (#1))
rank 3 never arrived (stuck in native code, or stopped)
rank 4 had finished
the ranks part at collective #1 on the default group: ranks 0-1 issued all_reduce
rank 2 issued barrier
Stack of ranks 0-1, innermost last:
  File "/home/train.py", line 5, in step
  File "/lib/torch/distributed/distributed_c10d.py", line 9, in all_reduce
Stack of ranks 2-3, innermost last:
  (no answer)""",
    )


def test_ranks_that_wait_for_nobody_are_still_running():
    summary = describe_hang(0.5, {0: StuckRank((), state(0, "barrier", False))}).summary
    assert_expected_inline(
        summary, """timed out after 0.5 s: rank 0 is still running (last collective: barrier (#1))"""
    )


def test_a_crash():
    account = describe_crash(-signal.SIGKILL, main_thread_frames(DUMP), "last words")
    assert_expected_inline(
        account.detail,
        """\
Python stack, innermost last:
  File "/home/train.py", line 5, in step
  File "/lib/torch/distributed/distributed_c10d.py", line 9, in all_reduce
End of its stderr:
last words""",
    )
    assert account.summary.startswith("died of SIGKILL")
    assert_expected_inline(describe_crash(3, ()).summary, """exited with status 3 before it had finished""")
