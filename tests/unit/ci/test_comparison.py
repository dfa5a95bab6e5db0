import pytest

from rankwise.ci.comparison import compare_runs
from rankwise.records.result_log import ResultLog
from rankwise.records.results import Result, RunShard, read_results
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
    other = ("u.py::b", "passed", {"shard": "2/2", "run": "second"})
    expected = (True, {"newly_failing"}) if later else (False, set())
    fails, changes = compare([], [error, beside, other, ("t.py::a", "passed", later | {"selection": "t.py"})])
    assert (fails, changes - {"missing_shards"}) == expected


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


def shards(tmp_path, *files):
    """The missing shards of files, each of which has a run for each of its shards."""
    results = []
    for number, own in enumerate(files):
        rows = [(f"t::{each[0]}", "passed", {"shard": each, "run": f"{number} {at}"}) for at, each in enumerate(own)]
        results.append(read_results(write_results(tmp_path / str(number), rows)))
    changes = compare_runs(results, [])
    assert changes.needs_attention == bool(changes.missing_shards)
    return changes.lists()["missing shards"]


def test_a_missing_shard_needs_attention(tmp_path):
    assert shards(tmp_path, ["1/3"], ["3/3"]) == ["2/3"]
    assert shards(tmp_path, ["1/2"], ["2/2"]) == []
    assert shards(tmp_path, ["1/2", "2/2"]) == []
    assert shards(tmp_path, ["1/2", "2/2", "1/2"]) == ["2/2"]
    assert shards(tmp_path, ["1/2", "1/2", "2/2"]) == []


def test_a_shard_that_got_no_test_is_not_missing(tmp_path):
    full, empty = (ResultLog(tmp_path / str(index), False, "2.13.0", RunShard(index, 2)) for index in (1, 2))
    full.append(Result("t::a", "passed", "2.13.0", full.run))
    empty.begin()
    empty.close()
    changes = compare_runs([read_results(full.path), read_results(empty.path)], [])
    assert (changes.needs_attention, [result.test for result in changes.latest]) == (False, ["t::a"])
