import json

from rankwise.records.result_log import ResultLog
from rankwise.records.results import RunShard, read_results
from stored_results import STORED


def test_resuming_ignores_what_only_an_older_run_finished(tmp_path):
    rows = [("old", "a"), ("old", "b"), ("old", "c"), ("shard 1", "a"), ("shard 2", "b")]
    lines = (json.dumps(json.loads(STORED) | {"run": run, "test": test}) + "\n" for run, test in rows)
    (tmp_path / "out").write_text("".join(lines))
    assert list(ResultLog(tmp_path / "out", True, "2.13.0").earlier) == ["a", "b"]


def test_the_marker_of_release_0_1_still_stops_a_resume(tmp_path):
    (tmp_path / "out").write_text(STORED)
    (tmp_path / ".out.started").touch()
    assert ResultLog(tmp_path / "out", True, "2.13.0").earlier == {}


def test_shards_that_share_a_file_at_one_time_lose_nothing(tmp_path):
    (tmp_path / "old").write_text(STORED)
    (result,) = read_results(tmp_path / "old")
    logs = []
    for index in (1, 2):
        logs.append(ResultLog(tmp_path / "out", False, "2.13.0", RunShard(index, 2)))
        logs[-1].begin()
    for log in logs:
        log.append(result)
    assert [(r.test, r.shard) for r in read_results(tmp_path / "out")] == [("t.py::a", "1/2"), ("t.py::a", "2/2")]
