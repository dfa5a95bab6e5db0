import signal
import subprocess
import sys
import time

import pytest

from commands import RANKWISE, rankwise, with_json

PROGRAMS = {"good": "pass", "bad": "raise TypeError('unhashable type')", "other": "raise KeyError('unrelated')"}
PROGRAMS["unbuildable"] = "def"
BUILD = ["--build", f"{sys.executable} -m py_compile program.py"]


def git(folder, *arguments):
    command = ["git", "-c", "user.name=test", "-c", "user.email=test@example.invalid", *arguments]
    return subprocess.run(command, cwd=folder, check=True, capture_output=True, text=True).stdout.strip()


@pytest.fixture
def history(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    repository = tmp_path / "repository"

    def make(kinds):
        git(tmp_path, "init", "-q", "repository")
        commits = []
        for number, kind in enumerate(kinds.split()):
            log = f"open({str(tmp_path / 'ran')!r}, 'a').write('{number} ')"
            (repository / "program.py").write_text(f"{log}\n{PROGRAMS[kind]}\n")
            git(repository, "add", ".")
            git(repository, "commit", "-q", "-m", f"Change {number}")
            commits.append(git(repository, "rev-parse", "HEAD"))
        return repository, commits, ["--repo", repository, "--good", commits[0], "--bad", "HEAD"]

    return make


def test_other_failures_are_skipped_and_the_checkout_is_untouched(tmp_path, history):
    repository, commits, flags = history("good good unbuildable other other other good bad bad bad")
    (repository / "program.py").write_text("work in progress")
    before = sorted((path, path.stat().st_mtime_ns) for path in repository.rglob("*"))

    done, found = with_json(tmp_path, "bisect", *flags, *BUILD, "--", sys.executable, "program.py")

    assert (done.returncode, found["last_good"], found["first_bad"]) == (0, commits[6], commits[7])
    assert any("another way: KeyError" in why for why in found["skipped"].values())
    for text in ("DISABLED program (__main__)", "Platforms:", "TypeError: unhashable type", "program.py"):
        assert text in done.stdout
    assert sorted((path, path.stat().st_mtime_ns) for path in repository.rglob("*")) == before


def test_skipped_commits_next_to_the_fault_leave_it_undecided(tmp_path, history):
    _, commits, flags = history("good good unbuildable other bad")
    done, found = with_json(tmp_path, "bisect", *flags, *BUILD, "--", sys.executable, "program.py")
    assert (found["last_good"], found["undecided"], found["first_bad"]) == (commits[1], commits[2:4], commits[4])
    assert done.returncode == 1


@pytest.mark.parametrize(("kinds", "error"), [("good good", "the command passes"), ("bad bad", "is not good")])
def test_both_ends_are_checked(history, kinds, error):
    done = rankwise("bisect", *history(kinds)[2], "--", sys.executable, "program.py")
    assert done.returncode == 2
    assert error in done.stderr


def test_a_killed_run_resumes(tmp_path, history, descendants):
    _, commits, flags = history("good good good good good bad bad bad")
    wait = (
        f'[ "$(wc -w < {tmp_path}/ran)" != 3 ] || [ -e {tmp_path}/paused ] || {{ touch {tmp_path}/paused; sleep 600; }}'
    )
    arguments = [*map(str, flags), "--", "sh", "-c", f"{wait}; {sys.executable} program.py"]
    (tmp_path / "ran").touch()
    first = subprocess.Popen([*RANKWISE, "bisect", *arguments])
    while not (tmp_path / "paused").exists():
        assert first.poll() is None
        time.sleep(0.05)
    first.send_signal(signal.SIGKILL)
    first.wait()
    assert descendants.left_after(3) == []

    assert with_json(tmp_path, "bisect", *arguments)[1]["first_bad"] == commits[5]
    ran = (tmp_path / "ran").read_text().split()
    assert len(ran) == len(set(ran))
