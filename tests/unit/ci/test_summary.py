"""The report for a bot, closed issues, and results files that are too large to hold."""

import json
import tracemalloc

import pytest
from markdown_it import MarkdownIt

from commands import rankwise_in_process
from rankwise.ci.comparison import compare_runs
from rankwise.ci.disabled import read_issues, read_list, update_list
from rankwise.records.errors import UsageError
from rankwise.records.result_log import ResultLog
from rankwise.records.results import Result, as_line, read_results

HOSTILE = "t::a`` <img src=x> @everyone [link](http://x) | **b**\n# c`"


def test_users_text_stays_text(tmp_path):
    results = tmp_path / "results.jsonl"
    results.write_bytes(as_line(Result(HOSTILE, "failed", "2.13", "run", signature=HOSTILE)))
    for _ in range(2):  # The second time, it replaces its own outputs.
        done = rankwise_in_process(
            "report", results, "--json", tmp_path / "out.json", "--markdown", tmp_path / "out.md"
        )
        assert done.returncode == 1, done.stderr
    found = json.loads((tmp_path / "out.json").read_text())
    assert (found["needs_attention"], found["totals"]["failed"], found["newly_failing"][0]["test"]) == (
        True,
        1,
        HOSTILE,
    )
    row = [token for token in MarkdownIt().parse((tmp_path / "out.md").read_text()) if token.children][-1]
    assert [each.type for each in row.children] == ["text", "code_inline", "text", "code_inline"]
    assert row.children[-1].content == HOSTILE.replace("\n", " ")


def test_a_test_is_slower_only_against_the_others():
    seconds = {"a": (10, 20), "b": (10, 20), "c": (10, 20), "twice": (10, 40), "tiny": (0.1, 3), "slow": (2, 13)}
    before, now = (
        [Result(test, "passed", "2.13", f"run {side}", seconds=own[side]) for test, own in seconds.items()]
        for side in range(2)
    )
    changes = compare_runs([now], [before])
    assert (changes.slower, changes.needs_attention) == ([("slow", 2, 13)], False)


def test_only_a_closed_issue_removes_its_entry(tmp_path):
    def listed_after(*issues):
        rows = [
            {"number": number, "title": f"DISABLED {test} (__main__.T)", "body": "", "state": state}
            | {"url": f"https://github.com/a/b/issues/{number}"}
            for test, number, state in issues
        ]
        (tmp_path / "issues.json").write_text(json.dumps(rows))
        update_list(tmp_path / "list.json", *read_issues(tmp_path / "issues.json", "a/b")[:2])
        return {entry.test: entry.number for entry in read_list(tmp_path / "list.json")[0]}

    listed_after(("test_a", 1, "OPEN"), ("test_b", 2, "OPEN"), ("test_c", 3, "OPEN"), ("test_d", 4, "OPEN"))
    later = ("test_a", 1, "CLOSED"), ("test_c", 9, "CLOSED"), ("test_d", 4, "CLOSED"), ("test_d", 5, "OPEN")
    assert listed_after(*later, ("test_e", 6, "CLOSED")) == {"test_b": "2", "test_c": "3", "test_d": "5"}


def test_appending_holds_no_earlier_result_in_memory(tmp_path):
    path = tmp_path / "results.jsonl"
    path.write_bytes(b"".join(as_line(Result(f"test {number}", "passed", "2.13", "old")) for number in range(5000)))
    ResultLog(path, resume=False, torch="2.13")  # What it imports is no part of the figure.
    tracemalloc.start()
    ResultLog(path, resume=False, torch="2.13").append(Result("new", "passed", "2.13", "new"))
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert (peak < path.stat().st_size / 10, len(read_results(path))) == (True, 5001)


def test_running_out_of_memory_is_no_verdict(tmp_path, monkeypatch):
    def exhausted(path):
        raise MemoryError

    monkeypatch.setattr("rankwise.records.results.each_result", exhausted)
    with pytest.raises(UsageError, match="out of memory while reading"):
        read_results(tmp_path / "results.jsonl")
