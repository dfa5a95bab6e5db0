"""The periodic workflow's choice of a baseline."""

import os
import shutil
import subprocess

from commands import ROOT


def test_each_run_is_held_against_the_one_before_even_when_it_runs_again(tmp_path):
    results = tmp_path / "results"

    def baseline_of(run):
        shutil.rmtree(results, ignore_errors=True)
        options = {"cwd": tmp_path, "env": os.environ | {"GITHUB_RUN_ID": str(run)}, "check": True}
        subprocess.run([ROOT / ".github" / "history.sh", "choose-baseline"], **options)
        given = [(file.name, file.read_text()) for file in results.iterdir()]
        (results / "current.jsonl").write_text(str(run))
        subprocess.run([ROOT / ".github" / "history.sh", "add"], **options)
        return given

    assert baseline_of(4) == baseline_of(4) == []
    for run in (*range(5, 12), 11, 10):
        assert baseline_of(run) == [("baseline.jsonl", str(run - 1))]
    assert sorted(int(file.stem) for file in (tmp_path / "history").iterdir()) == list(range(5, 12))
