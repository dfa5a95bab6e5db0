"""Under Hypothesis, ranks must reject the same examples."""


def test_an_assumption_that_depends_on_the_rank_fails_the_test(pytester):
    pytester.makepyfile("""
        import pytest, torch, torch.distributed as dist
        from hypothesis import HealthCheck, assume, given, settings, strategies as st

        @pytest.mark.ranks(2)
        @pytest.mark.parametrize("by_rank", [0, 1], ids=["alike", "by_rank"])
        @settings(max_examples=10, suppress_health_check=list(HealthCheck))
        @given(st.integers())
        def test_it(by_rank, n):
            assume((n + by_rank * dist.get_rank()) % 2)
            dist.all_reduce(torch.ones(1))
    """)
    result = pytester.runpytest_subprocess("--ranks-backend=gloo")
    result.assert_outcomes(passed=1, failed=1)
    result.stdout.fnmatch_lines(["*`assume` depends on the rank*", "FAILED*test_it?by_rank?*"])
