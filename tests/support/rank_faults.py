"""How each test in tests/harness/plugin/samples/faults.py must end."""

from commands import ROOT

SAMPLES = ROOT / "tests" / "harness" / "plugin" / "samples"
# The outcome, then patterns that the failure text must hold.
FAULTS = {
    "assert_while_peers_wait": ("failure", r"^rank 1: AssertionError: only this one", r"ranks 0, 2: \(consequence\)"),
    "first_failure_is_the_cause": ("failure", r"^rank 1: ValueError: error of 1", r"rank 0: ValueError: error of 0"),
    "failure_while_a_peer_sleeps": ("failure", r"^rank 1: assert 1 == 0", r"rank 0: \(consequence\) was stopped"),
    "segfault": ("failure", r"^rank 1 died of SIGSEGV", r"in test_segfault"),
    "segfault_in_teardown": ("failure", r"^rank 1 died of SIGSEGV", r"in segfault_afterwards"),
    "segfault_at_exit": ("failure", r"^rank 1 died of SIGSEGV"),
    "sigkill": ("failure", r"^rank 1 died of SIGKILL"),
    "exit_zero": ("failure", r"^rank 1 exited with status 0 before"),
    "sys_exit_zero": ("failure", r"^rank 1: SystemExit"),
    "pytest_exit": ("failure", r"^rank 1: .*enough"),
    "unpicklable_exception": ("failure", r"^rank 1: .*Local.*cannot travel"),
    "stack_overflow": ("failure", r"^rank 1: ValueError: too deep", r"Previous line repeated", "RecursionError"),
    "megabytes_of_output": ("failure", r"^rank 1: AssertionError: after the flood"),
    "leaves_children": ("passed",),
    "hang_in_different_collectives": ("failure", r"after 2 s: rank 0 is in all_reduce .*; rank 1 is in broadcast"),
    "hang_one_never_arrives": ("failure", r"ranks 0, 2 are in all_reduce.*rank 1 never arrived", "Stack of ranks 0, 2"),
    "hang_in_native_code": ("failure", r"rank 1 never arrived \(stuck in native", r"rank 1, .*\n.*in_native_code"),
    # Under NCCL its kernel never ends, so the rank is still in it at the timeout.
    "unmatched_collective": ("failure", r"rank 1 (issued|is in) all_?reduce"),
    "all_skip": ("skipped", "nobody wants to"),
    "one_skips_one_fails": ("failure", r"^rank 1: ValueError: real trouble", r"rank 0: skipped \(not me\)"),
    "one_skips_one_waits": ("failure", r"^rank 1 skipped \(not me\)"),
    "one_skips_one_makes_a_group": ("failure", r"^rank 1 skipped \(not me\)"),
    "one_skips_one_passes": ("failure", r"^rank 1 skipped \(not me\)"),
    "xfail_on_one_rank": ("xfailed", "known"),
    "xfail_with_another_error": ("failure", r"^rank 1: KeyError"),
    "strict_xpass": ("failure", r"XPASS\(strict\)"),
    "xfail_hides_no_crash": ("failure", r"^rank 1 died of SIGABRT"),
    "error_in_setup": ("error", r"rank 1: AssertionError: no set-up"),
    "error_in_teardown": ("error", r"rank 1: AssertionError: no teardown"),
    "parent_dies": ("failure", r"^rank 1 was lost: its parent process died", r"rank 0: \(consequence\) was stopped"),
    "the_next_one_runs": ("passed",),
}
