import json
import os
import sys

import pytest

from commands import assert_refused, rankwise_in_process
from rankwise.records.results import MAX_FILE_BYTES
from stored_results import STORED


@pytest.mark.parametrize("command", ["sweep", "ops"])
def test_a_case_that_no_longer_loads_leaves_a_mark(tmp_path, command):
    (tmp_path / "out").write_text(STORED.replace('"failed"', '"passed"'))
    (tmp_path / "case.py").write_text("def build(:")
    assert_refused(rankwise_in_process(command, "case.py", "--results=out", cwd=tmp_path), "syntax error")
    assert rankwise_in_process("report", tmp_path / "out").returncode == 1


@pytest.mark.parametrize("command", ["check missing.py", "check mlp --bogus", "explain x.py", "verify-fix", "bisect"])
def test_a_refused_command_leaves_no_earlier_verdict(tmp_path, command):
    (tmp_path / "out.json").write_text(json.dumps({"schema": 1, "verdict": "pass"}, indent=2))
    assert rankwise_in_process(*command.split(), "--json", "out.json", cwd=tmp_path).returncode == 2
    assert not (tmp_path / "out.json").exists()


def test_a_file_that_only_begins_like_a_verdict_stays(tmp_path):
    (tmp_path / "mine.json").write_text('{"verdict": "pass", "reviewer": "me"}')
    assert_refused(rankwise_in_process("bisect", "--json=mine.json", cwd=tmp_path), "cannot write mine.json")
    assert (tmp_path / "mine.json").exists()


def test_a_refused_report_leaves_no_earlier_page(tmp_path):
    (tmp_path / "out").write_text(STORED)
    for results, exists in (("out", True), ("missing", False)):
        rankwise_in_process("report", results, "--html=page.html", cwd=tmp_path)
        assert (tmp_path / "page.html").exists() == exists


def test_files_that_cannot_be_used_get_one_line(tmp_path):
    (tmp_path / "out").write_text(STORED)
    assert_refused(rankwise_in_process("report", tmp_path / "out", "--html", "/proc/page.html"), "cannot write")
    os.truncate(tmp_path / "out", MAX_FILE_BYTES)
    assert_refused(rankwise_in_process("report", tmp_path / "out"), "line 2: not a rankwise result")
    os.truncate(tmp_path / "out", 3 << 30)
    assert_refused(rankwise_in_process("report", tmp_path / "out"), "larger than 1 GiB")


def test_a_file_of_the_users_is_refused_and_an_earlier_verdict_goes_all_the_same(tmp_path):
    (tmp_path / "train.py").write_text("import torch")
    (tmp_path / "out.json").write_text('{"schema": 1, "verdict": "pass"}')
    done = rankwise_in_process("explain", "builtin:mlp", "--repro", "train.py", "--json=out.json", cwd=tmp_path)
    assert_refused(done, "cannot write train.py")
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"train.py": "import torch"}


def test_a_plot_without_matplotlib_is_refused_before_the_check(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib", None)
    done = rankwise_in_process("check", "builtin:mlp", "--steps=1", "--plot=plot.png", cwd=tmp_path)
    assert_refused(done, "needs matplotlib")
