"""Wrong tests must not end green, and their healthy neighbours must."""

import re
from pathlib import Path

import pytest

from junit import read_outcomes
from rankwise.records.results import read_results

SAMPLES = Path(__file__).with_name("samples")
OWN_HARNESS = "derives from torch's MultiProcessTestCase.* --ranks-adopt; or derive from unittest.TestCase"
CAUSES = {
    "unseeded_weights_were_never_broadcast": r"(?s)assert False.*rerun: .* --ranks-seed=\d+",
    "unseeded_numbers_were_never_broadcast[python]": "assert False",
    "unseeded_numbers_were_never_broadcast[numpy]": "assert False",
    "the_parameter_asks_for_more_ranks[4]": "assert 4 != 4",
    "the_subclass_asks_for_more_ranks": "assert 4 == 2",
    "body_fails": OWN_HARNESS,
    "spawns": OWN_HARNESS,
    "other_rank_fails_later_in_its_own_way": "^rank 1: ValueError: not the expected failure",
    "third_rank_aborts_later": "^rank 2 died of SIGABRT",
    "other_ranks_deadlock_by_themselves": "^timed out after 4 s",
    "async_collective_on_one_rank": "#1 on the default group: rank 0 issued none; rank 1 issued all_reduce of 2",
    "async_redistribute_on_one_rank": "rank 0 issued all_reduce .*; rank 1 issued none",
    "async_collectives_differ_in_a_subgroup": "#2 on pair: rank 0 issued all_reduce .*; rank 2 issued barrier",
    "message_on_one_rank[isend]": "rank 0 sent a message on the default group that rank 1 never received",
    "message_on_one_rank[irecv]": "rank 0 asked for a message from rank 1 on the default group that was never sent",
    "finalizer_raises_in_a_cycle": "(?s)PytestUnraisableExceptionWarning.*ValueError: in a finalizer",
    "passes_only_when_tried_again_in_the_rank": "tried the test again within one rank",
}


def run(pytester, *arguments, **samples):
    for name, sample in samples.items():
        pytester.makepyfile(**{name: (SAMPLES / sample).read_text()})
    result = pytester.runpytest_subprocess("--junitxml=out.xml", "--ranks-backend=gloo", *arguments, timeout=280)
    return result, {name.removeprefix("test_"): row for name, row in read_outcomes(pytester.path / "out.xml").items()}


def test_each_wrong_test_fails_with_its_own_cause(pytester, hash_seeds_by_rank):
    # The healthy module is imported first, and its seeds must not reach the other one's ranks.
    strict = "-Werror::pytest.PytestUnraisableExceptionWarning"
    _, outcomes = run(pytester, strict, test_a="must_pass.py", test_b="must_not_pass.py")
    for name, cause in CAUSES.items():
        kind, text = outcomes.pop(name)
        assert kind == ("error" if cause == OWN_HARNESS else "failure"), name
        assert re.search(cause, text), text
    assert [kind for kind, _ in outcomes.values()] == ["passed"] * 4 + ["xfailed"], outcomes


DIFFERENCES = {
    "reduction": "rank 0 issued all_reduce (MAX) of 4 × Float; rank 1 issued all_reduce of 4 × Float",
    "gathered_dtype": "rank 0 issued all_gather of 8 × Float; rank 1 issued all_gather of 8 × Int",
    "exchanged_dtype": "rank 0 sent 2 × Float, and rank 1 expected 2 × Int",
    "exchanged_size": "rank 1 sent 2 × Float, and rank 0 expected 3 × Float",
    "message_size": "rank 0 sent a message of 2 × Float on the default group, and rank 1 expected 8 × Float",
    "long_ago": "#1 on the default group: rank 0 issued all_reduce of 4 × Float; rank 1 issued all_reduce of 4 × Int",
    "opposite_orders": "in different orders, which can deadlock NCCL",
    "left_out": "issued all_reduce of 1 × Float; rank 2 issued none",
}


def test_ranks_whose_collectives_differ_fail(pytester):
    _, outcomes = run(pytester, "--ranks-results=results.jsonl", test_a="collectives_differ.py")
    for name, words in DIFFERENCES.items():
        kind, text = outcomes.pop(name)
        assert (kind, words in text.splitlines()[0]) == ("failure", True), text
    assert [kind for kind, _ in outcomes.values()] == ["passed"] * 4, outcomes
    assert read_results(pytester.path / "results.jsonl")[-1].failing_rank == 2


def test_a_ranks_internal_error_is_shown(pytester):
    pytester.makeconftest("""
        import os
        def pytest_collection_modifyitems():
            assert "RANK" not in os.environ, "a hook broke"
    """)
    pytester.makepyfile("import pytest\n@pytest.mark.ranks(1)\ndef test_a(): pass")
    result = pytester.runpytest_subprocess()
    result.assert_outcomes(failed=1)
    result.stdout.fnmatch_lines(["*a plugin failed in this rank: *", "*a hook broke*"])
    result.stdout.no_fnmatch_line("*the test's id*")


DRAW = """
import pytest, torch
{}

@pytest.mark.ranks(2)
def test_{}(rank):
    print("drew", __name__, rank, torch.rand(1).item())
    assert rank == 0
"""


@pytest.mark.periodic
def test_a_seed_can_be_given_again_and_each_module_keeps_its_own(pytester, hash_seeds_by_rank):
    pytester.makepyfile(
        helper="import torch\ntorch.manual_seed(5)",
        tools="import torch\ndef set_seed(): torch.manual_seed(5)",
        test_a=DRAW.format("import helper", "first_importer"),
        test_b=DRAW.format("import helper", "second_importer"),
        test_c=DRAW.format("import tools\ntools.set_seed()", "same_seed"),
        test_d=DRAW.format("import tools", "unseeded"),
        **{"seeded/conftest": "import torch\ntorch.manual_seed(5)", "seeded/test_e": DRAW.format("", "by_conftest")},
    )

    def draws(text):
        return {(name, rank): value for name, rank, value in re.findall(r"^drew (\w+) (\d) (.*)", text, re.M)}

    first = pytester.runpytest_subprocess().stdout.str()
    unseeded = {key: value for key, value in draws(first).items() if key[0] == "test_d"}
    assert len(draws(first)) == 10
    assert len(set(draws(first).values())) == 1 + len(set(unseeded.values())) == 3
    again = pytester.runpytest_subprocess(*re.search(r"rerun: pytest (test_d.*)", first)[1].split())
    assert draws(again.stdout.str()) == unseeded


@pytest.mark.periodic
def test_spawned_ranks_import_their_libraries_too(pytester):
    pytester.makepyfile("""
        import os, sys, pytest
        FOUND_TORCH = "torch" in sys.modules

        @pytest.mark.ranks(2, spawn=True)
        def test_spawned(rank): assert (FOUND_TORCH, os.environ["RANK"]) == (False, str(rank))

        @pytest.mark.ranks(2)
        def test_forked(): assert FOUND_TORCH
    """)
    assert [kind for kind, _ in run(pytester)[1].values()] == ["passed", "passed"]


@pytest.mark.periodic
def test_timeouts_and_reruns_of_other_plugins(pytester):
    pytester.makepyfile(test_more="""
        import os, pytest

        def first_try(name):
            return not os.path.exists(name) and not open(name, "w").close()

        @pytest.mark.ranks(2)
        def test_flaky_on_ranks(rank):
            open(f"pid {os.getpid()}", "w").close()
            assert not (rank and first_try("ranks"))

        def test_flaky_and_plain(): assert not first_try("plain")

        @pytest.mark.ranks(2)
        @pytest.mark.flaky(reruns=1, only_rerun=["KeyError"])
        @pytest.mark.parametrize("error", [KeyError, ValueError])
        def test_filtered(error): raise error
    """)  # fmt: skip
    flags = ["--timeout=4", "--reruns=1", "--ranks-results=out.jsonl"]
    result, outcomes = run(pytester, *flags, test_plugins="with_other_plugins.py")
    assert re.search(r"(?s)^timed out after 4 s.*Stack of rank 1.*in test_too_slow", outcomes["too_slow"][1])
    assert outcomes["always_wrong_on_one_rank"][1].startswith("rank 1: AssertionError: the real cause")
    assert outcomes["wrong_in_every_fresh_process"][1].startswith("rank 1: assert (1 == 0 or 1 > 1)")
    assert (result.ret, outcomes["the_run_goes_on"][0]) == (1, "passed")
    tries = {}
    for stored in read_results(pytester.path / "out.jsonl"):
        tries.setdefault(stored.test.partition("::test_")[2], []).append(stored.outcome)
    assert tries["flaky_on_ranks"] == tries["flaky_and_plain"] == ["failed", "passed"]
    assert (tries["filtered[KeyError]"], tries["filtered[ValueError]"]) == (["failed"] * 2, ["failed"])
    assert len(list(pytester.path.glob("pid *"))) == 4


def test_hypothesis_gives_all_ranks_the_same_examples_and_they_must_reject_the_same(pytester, hash_seeds_by_rank):
    pytester.makepyfile("""
        import pytest, torch.distributed as dist
        from hypothesis import HealthCheck, assume, given, settings, strategies as st

        def gathered(value):
            dist.all_gather_object(values := [None, None], value)
            return values

        @pytest.mark.ranks(2)
        @settings(max_examples=20)
        @given(number=st.integers())
        def test_same(number):
            assert gathered(number) == [number, number]

        @pytest.mark.ranks(2, timeout=60)
        @given(number=st.integers(0, 1000))
        def test_wrong_on_one_rank(rank, number):
            assert gathered(number) == [number, number]
            assert not rank or number < 100, "too large"

        @pytest.mark.ranks(2)
        @pytest.mark.parametrize("by_rank", [0, 1], ids=["alike", "by_rank"])
        @settings(max_examples=10, suppress_health_check=list(HealthCheck))
        @given(number=st.integers())
        def test_assumes(rank, by_rank, number):
            assume((number + by_rank * rank) % 2)
            gathered(number)
    """)
    _, outcomes = run(pytester)
    assert [kind for kind, _ in outcomes.values()] == ["passed", "failure", "passed", "failure"]
    assert "`assume` depends on the rank" in outcomes["assumes[by_rank]"][1]
    assert re.search(r"(?s)^rank 1: AssertionError: too large.*number=\d{3}", outcomes["wrong_on_one_rank"][1])


@pytest.mark.periodic
@pytest.mark.parametrize("flag", ["--setup-only", "--setup-plan"])
def test_setup_alone(pytester, flag):
    pytester.makepyfile("import pytest\n@pytest.mark.ranks(2)\ndef test_it(rank): raise AssertionError")
    result = pytester.runpytest_subprocess(flag)
    result.assert_outcomes()
    result.stdout.fnmatch_lines(["*SETUP    S rank*"])
    assert result.ret == 0


@pytest.mark.periodic
def test_output_that_was_cut_says_so(pytester):
    pytester.makeconftest("from rankwise.ranks import supervisor\nsupervisor.KEPT_OUTPUT_BYTES = 1000")
    pytester.makepyfile("import pytest\n@pytest.mark.ranks(1)\ndef test_it(): assert print('x' * 2999)")
    pytester.runpytest_subprocess().stdout.fnmatch_lines(["[[]the first 2,000 bytes were cut]"])
