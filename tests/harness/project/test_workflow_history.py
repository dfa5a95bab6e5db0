"""The periodic workflow's choice of a baseline, and its one report on all shards."""

import os
import shutil
import subprocess
import sys

from commands import ROOT, rankwise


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


def test_joined_shards_are_one_run_and_a_killed_shard_fails_it(tmp_path):
    (tmp_path / "test_many.py").write_text("".join(f"def test_{number}(): pass\n" for number in range(12)))
    shards = [tmp_path / "shards" / str(number) for number in (1, 2)]
    for shard in shards:
        shard.mkdir(parents=True)
        flags = [f"--ranks-shard={shard.name}/2", f"--ranks-results={shard / 'current.jsonl'}"]
        subprocess.run([sys.executable, "-m", "pytest", "-q", *flags], cwd=tmp_path, check=True)
        (shard / "finished").touch()

    def joined():
        shutil.rmtree(tmp_path / "results", ignore_errors=True)
        script = ROOT / ".github" / "history.sh"
        subprocess.run([script, "join-shards"], cwd=tmp_path, env=os.environ | {"SHARDS": "2"}, check=True)
        done = rankwise("report", "results/current.jsonl", cwd=tmp_path)
        return (tmp_path / "results" / "finished").exists(), done.returncode, done.stdout + done.stderr

    assert joined()[:2] == (True, 0)
    for shard in shards:
        whole = (shard / "current.jsonl").read_text()
        (shard / "finished").unlink()
        (shard / "current.jsonl").write_text("".join(whole.splitlines(keepends=True)[:3])[:-9])
        is_finished, status, text = joined()
        assert (is_finished, status, "unfinished" in text) == (False, 1, True), text
        (shard / "current.jsonl").write_text(whole)
        (shard / "finished").touch()
