"""A debugger on a rank, through a real pseudo-terminal."""

import sys
import time

import pexpect
import pytest

periodic = pytest.mark.periodic
MARKED = """
    import time, pytest, torch, torch.distributed as dist

    pytestmark = pytest.mark.ranks(2, timeout=2)

    def test_both_stop(rank):
        secret = 40 + rank
        breakpoint()
        dist.barrier()

    def test_torchs_own(rank):
        dist.breakpoint(1)

    def test_fails(rank):
        time.sleep(0.5 * (1 - rank))
        reason = f"of rank {rank}"
        assert not reason

    def test_first_line(rank):
        dist.barrier()
"""
ADOPTED = """
    import torch.distributed as dist
    from torch.testing._internal.common_distributed import MultiProcessTestCase

    class Test(MultiProcessTestCase):
        world_size = 2

        def setUp(self):
            super().setUp()
            self._spawn_processes()

        def test_stops(self):
            dist.init_process_group("gloo", f"file://{self.file_name}", world_size=2, rank=self.rank)
            dist.breakpoint(1)
            reason = f"of rank {self.rank}"
            assert self.rank == 0
"""


@pytest.fixture
def at_a_terminal(pytester):
    children = []

    def start(source, *arguments):
        pytester.makepyfile(source)
        command = ["-m", "pytest", "--color=no", "--ranks-backend=gloo", *arguments]
        children.append(pexpect.spawn(sys.executable, command, encoding="utf-8", timeout=120))
        return children[-1]

    yield start
    for child in children:
        child.close(force=True)


def prompt(child):
    child.expect(r"\(rank (\d)\) ")
    return int(child.match[1])


def answer(child, line):
    child.sendline(line)
    prompt(child)
    return child.before


def status_of(child):
    child.expect(pexpect.EOF)
    child.close()
    return child.exitstatus


def test_ranks_take_turns_past_the_timeout_and_pdb_opens_on_the_first_failure(at_a_terminal, descendants):
    child = at_a_terminal(MARKED, "--pdb")
    seen = set()
    for turn in range(2):
        seen.add(rank := prompt(child))
        time.sleep(3 * (1 - turn))
        assert f"is {40 + rank}" in answer(child, "print('is', secret)")
        child.sendline("c")
    assert (seen, prompt(child)) == ({0, 1}, 1)
    child.sendline("c")
    assert (prompt(child), "rank 1 failed first" in child.before) == (1, True)
    assert "'of rank 1'" in answer(child, "p reason")
    child.sendline("q")
    assert (status_of(child), "2 passed" in child.before) == (pytest.ExitCode.INTERRUPTED, True), child.before
    assert not descendants.left_after(5)


@periodic
def test_trace_stops_every_rank_on_the_first_line(at_a_terminal):
    child = at_a_terminal(MARKED, "--trace", "-k", "test_first_line")
    for _ in range(2):
        prompt(child)
        assert "-> dist.barrier()" in child.before
        child.sendline("c")
    assert status_of(child) == 0, child.before


@periodic
def test_an_adopted_test_has_all_three_kinds_of_prompt(at_a_terminal):
    child = at_a_terminal(ADOPTED, "--ranks-adopt", "--trace", "--pdb")
    for _ in range(2):
        prompt(child)
        assert "-> dist.init_process_group" in child.before
        child.sendline("c")
    assert prompt(child) == 1
    child.sendline("c")
    assert (prompt(child), "'of rank 1'" in answer(child, "p reason")) == (1, True)
    child.sendline("c")
    assert (status_of(child), "(Pdb)" in child.before) == (1, False), child.before


@pytest.mark.parametrize(
    ("flags", "why"),
    [([], "pytest's input is no terminal"), pytest.param(["-n1"], "xdist's workers have no terminal", marks=periodic)],
)
def test_without_a_terminal_a_prompt_fails_the_test(pytester, flags, why):
    pytester.makepyfile(MARKED)
    result = pytester.runpytest_subprocess("-k", "stop or own", *flags)
    result.assert_outcomes(failed=2)
    result.stdout.fnmatch_lines([f"*rank 1 has stopped for a debugger, but {why}*"])


@periodic
def test_a_rerun_command_keeps_the_options_that_the_id_needs(pytester):
    pytester.makepyfile("import pytest\n@pytest.mark.ranks(1)\ndef test_it(): assert False")
    result = pytester.runpytest_subprocess("--count", "2", "-x", "--tb=short")
    result.stdout.re_match_lines([r"rerun: pytest '.*::test_it\[1-2\]' --count 2 --ranks-seed=\d+$"])


@periodic
def test_an_adopted_test_that_asks_for_eight_devices_gets_them(pytester):
    pytester.makepyfile("""
        import torch
        from torch.testing._internal.common_distributed import MultiProcessTestCase, skip_if_lt_x_gpu

        class Test(MultiProcessTestCase):
            world_size = property(lambda self: torch.accelerator.device_count())

            def setUp(self):
                super().setUp()
                self._spawn_processes()

            @skip_if_lt_x_gpu(8)
            def test_eight(self):
                assert self.world_size == 8

            @skip_if_lt_x_gpu(2)
            def test_then_four_again(self):
                assert self.world_size == 4
    """)
    pytester.runpytest_subprocess("--ranks-adopt", "--ranks-backend=gloo").assert_outcomes(passed=2)
