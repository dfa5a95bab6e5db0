import pytest

from rankwise.ci.comparison import compare_runs
from rankwise.records.results import read_results
from stored_results import write_results


@pytest.fixture
def compare(tmp_path):
    def compare(before, after):
        """Whether `report` would fail, and the lists of changes that are not empty."""
        baseline = read_results(write_results(tmp_path / "before", before, day=0))
        changes = compare_runs([read_results(write_results(tmp_path / "after", after))], [baseline])
        return changes.needs_attention, {name for name, listed in vars(changes).items() if listed} - {"latest"}

    return compare


@pytest.mark.parametrize(
    ("before", "after", "fails", "change"),
    [
        ("passed", ["failed"], True, "newly_failing"),
        ("failed", ["failed"], False, "still_failing"),
        ("failed", ["passed"], False, "fixed"),
        ("passed", ["failed", "passed"], False, "flaky"),
        ("passed", ["skipped"], True, "newly_skipped"),
        ("passed", ["xfailed"], True, "newly_skipped"),
        ("passed", [], True, "vanished"),
    ],
)
def test_what_changed(compare, before, after, fails, change):
    assert compare([("t::a", before)], [("t::a", outcome) for outcome in after]) == (fails, {change})


def test_a_skip_by_the_disabled_list_fails_nothing(compare):
    assert compare([("t::a", "passed")], [("t::a", "skipped", {"disabled": True})]) == (False, {"newly_disabled"})


def test_a_whole_job_that_is_missing_has_vanished_but_an_upgrade_has_not(compare):
    both = [("t::a", "passed"), ("t::a", "passed", {"backend": "nccl"})]
    assert compare(both, both[:1]) == (True, {"vanished"})
    assert compare(both[:1], [("t::a", "passed", {"torch": "2.16.0"})]) == (False, set())


def test_a_run_that_was_cut_short_needs_attention_until_it_is_finished_or_replaced(compare):
    cut_short = ("t::a", "passed", {"remaining": 1})
    assert compare([], [cut_short]) == (True, {"unfinished"})
    assert compare([], [cut_short, ("t::b", "passed")]) == (False, set())
    assert compare([], [cut_short, ("t::a", "passed", {"run": "later"})]) == (False, set())
    assert compare([], [cut_short, ("t::z", "passed", {"run": "another shard"})]) == (True, {"unfinished"})


def test_an_error_without_ranks_is_fixed_by_its_retry_but_not_by_another_job(compare):
    error = ("t::a", "error", {"backend": None})
    assert compare([], [error, ("t::a", "passed")]) == (False, {"flaky"})
    assert compare([], [error, ("t::a", "passed", {"run": "another job"})]) == (True, {"newly_failing"})


@pytest.mark.parametrize("later", [{}, {"shard": "2/2"}, {"backend": "nccl"}, {"torch": "2.16.0"}], ids=str)
def test_a_collection_error_is_not_fixed_by_another_shard_or_job(compare, later):
    error = ("t.py", "error", {"backend": None, "shard": "1/2", "run": "first"})
    beside = ("u.py::a", "passed", {"shard": "1/2", "run": "first"})
    expected = (True, {"newly_failing"}) if later else (False, set())
    assert compare([], [error, beside, ("t.py::a", "passed", later | {"selection": "t.py"})]) == expected


@pytest.mark.parametrize(
    ("before", "after", "change"),
    [
        ("KeyError", "TypeError", "newly_failing"),
        ("mismatch in the compiled stage: grad a differs", "mismatch in the compiled stage: grad b", "newly_failing"),
        ("mismatch in the compiled stage", "mismatch in the compiled stage: grad a differs", "still_failing"),
        ("mismatch in the parallel stage", "mismatch in the compiled stage: grad a differs", "newly_failing"),
    ],
    ids=["another error", "another tensor", "signed by 0.1.0", "another stage"],
)
def test_a_new_cause_is_a_new_failure(compare, before, after, change):
    rows = [[("t::a", "failed", {"signature": signature})] for signature in (before, after)]
    assert compare(*rows) == (change == "newly_failing", {change})
