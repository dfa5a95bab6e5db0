import json
from pathlib import Path

import pytest

from junit import read_outcomes

FEATURES = Path(__file__).with_name("samples") / "features.py"


@pytest.mark.parametrize(
    "workers", [[], pytest.param(["-n", "2"], marks=pytest.mark.periodic)], ids=["serial", "xdist"]
)
def test_fixtures_classes_warnings_and_captured_output(pytester, workers):
    pytester.makepyfile(test_features=FEATURES.read_text())
    result = pytester.runpytest_subprocess("--junitxml=out.xml", "--ranks-backend=gloo", *workers)

    outcomes = read_outcomes(pytester.path / "out.xml")
    assert len(outcomes) == 13
    for name, (kind, text) in outcomes.items():
        assert kind == ("failure" if name.endswith("_fails") else "passed"), text
    assert "{'a': 1} != {'a': 0}" in outcomes["test_diff_fails"][1]
    assert "rank 1: UserWarning: strictly" in outcomes["test_warning_as_error_fails"][1]
    result.stdout.fnmatch_lines(["rankwise: gloo on the CPU (as --ranks-backend asks); ranks fork from a warm*"])
    result.stdout.fnmatch_lines(["*Captured stdout rank 0*", "printed by 0", "*stdout rank 1*", "printed by 1"])
    result.stdout.fnmatch_lines(["*Captured stderr rank 1*", "logged by 1"], consecutive=True)
    assert result.stdout.str().count("UserWarning: gently") == 1


@pytest.mark.periodic
def test_exitfirst_last_failed_and_live_output(pytester):
    pytester.makepyfile("""
        import pytest

        @pytest.mark.ranks(2)
        @pytest.mark.parametrize("case", range(3))
        def test_it(rank, case):
            print(f"case {case}", end="")
            assert (rank, case) != (1, 1)
    """)
    pytester.runpytest_subprocess("-x").assert_outcomes(passed=1, failed=1)
    again = pytester.runpytest_subprocess("--lf", "-s")
    again.assert_outcomes(failed=1)
    again.stdout.re_match_lines_random([r".*\[rank 0\] case 1$", r".*\[rank 1\] case 1$"])


@pytest.mark.periodic
@pytest.mark.parametrize("workers", ["-n0", "-n1"])
def test_coverage_counts_lines_that_only_one_rank_runs(pytester, workers):
    pytester.makepyfile(
        product="def pick(rank):\n    if rank:\n        return 1\n    return 0\n\ndef unused():\n    return 2",
        test_it="""
            import pytest, product

            @pytest.mark.ranks(2)
            def test_it(rank):
                assert product.pick(rank) == rank
        """,
    )
    pytester.runpytest_subprocess("--cov=product", "--cov-report=json", workers).assert_outcomes(passed=1)
    assert json.loads((pytester.path / "coverage.json").read_text())["files"]["product.py"]["missing_lines"] == [7]


@pytest.mark.periodic
def test_accepting_expectations_rewrites_each_once(pytester, monkeypatch):
    file = pytester.makepyfile('''
        import pytest
        from expecttest import assert_expected_inline

        @pytest.mark.ranks(3)
        @pytest.mark.parametrize("turn", range(2))
        def test_same(world_size, turn):
            assert_expected_inline(f"ranks\\n{world_size}\\n", """""")
            assert_expected_inline("second", """""")

        @pytest.mark.ranks(2)
        def test_different(rank):
            assert_expected_inline(f"mine is {rank}", """old""")
    ''')
    monkeypatch.setenv("EXPECTTEST_ACCEPT", "1")
    accepting = pytester.runpytest_subprocess()
    accepting.assert_outcomes(passed=2, failed=1)
    accepting.stdout.fnmatch_lines(["*want different texts*"])
    assert file.read_text().count("ranks\n3\n") == 1
    assert '"""old"""' in file.read_text()
    monkeypatch.delenv("EXPECTTEST_ACCEPT")
    pytester.runpytest_subprocess("-k", "same").assert_outcomes(passed=2)


def test_a_run_without_ranks_tests_does_not_import_torch(pytester):
    pytester.makepyfile("""
        import sys, pytest, rankwise

        def test_plain():
            assert "torch" not in sys.modules

        @pytest.mark.ranks(2)
        def test_deselected():
            raise AssertionError

        def test_fixture_without_marker(rank):
            raise AssertionError
    """)
    result = pytester.runpytest_subprocess("-k", "not deselected")
    result.assert_outcomes(passed=1, errors=1)
    result.stdout.fnmatch_lines(["*'rank' needs @pytest.mark.ranks*"])


def test_fixtures_of_plain_tests_are_torn_down_around_a_ranks_test(pytester):
    pytester.makepyfile(
        test_a="""
            import pathlib, pytest

            @pytest.fixture(scope="module")
            def resource():
                yield
                pathlib.Path("released").touch()

            def test_plain(resource): assert resource is None

            @pytest.mark.ranks(1)
            def test_ranks(rank): assert rank == 0
        """,
        test_b="import os\ndef test_later(): assert os.path.exists('released')",
    )
    pytester.runpytest_subprocess().assert_outcomes(passed=3)
