"""The files come back however an audit ends, and an audit that could not bring them back does not start."""

import ctypes
import errno
import json
import os
import platform
import signal
import time

import psutil
import pytest

from rankwise.audit.launch.seccomp import MACHINES, install_filter

CHANGES = "echo x > last.pt; rm best.pt; echo x >> train.log; echo x > new; exec 3> out/a; echo half >&3"


def crash(run):
    """No process of the audit gets to do anything more."""
    processes = [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            if process.is_running() and process.name() != "sleep":
                process.send_signal(number)
    run.communicate()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_to_the_launcher(project, descendants, number):
    project.environment["RANKWISE_TEST_TAG"] = descendants.tag
    before = project.state()
    run = project.pause(f"(setsid sleep 600 &); {CHANGES}", before=lambda: signal.signal(2, signal.SIG_DFL))
    run.send_signal(number)
    run.communicate()
    assert (project.state(), descendants.left_after(5)) == (before, [])


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_to_the_keeper(project, number):
    before = project.state()
    run = project.pause(CHANGES)
    (keeper,) = psutil.Process(run.pid).children()
    keeper.send_signal(number)
    assert ("was killed" if number == signal.SIGKILL else "ended by a signal") in project.refusal(run)
    assert project.state() == before


def test_after_a_crash_the_next_audit_puts_the_files_back_before_it_starts(project):
    before = project.state()
    crash(project.pause(CHANGES))
    assert project.read("last.pt") == "x\n"
    result = project.run("cat last.pt")
    assert (project.state(), result["outputs"]) == (before, [["the real last.pt"]])
    assert "did not end; put back best.pt, last.pt, new, out/a, ready, train.log" in result["errors"]


def test_after_a_crash_in_the_middle_of_a_save(project):
    before = project.state()
    crash(project.pause("(while :; do echo x; done > last.pt &); sleep 1"))
    project.run("true")
    assert project.state() == before


def test_after_a_crash_while_a_file_was_being_made(project):
    before = project.state()
    crash(project.pause("true"))
    (journal,) = project.root.glob("home/.rankwise-audit-*/journal")
    lines = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join(line for line in lines if "ScriptWrote" not in line))
    assert "another program" not in project.run("true")["errors"]
    assert project.state() == before


def test_after_a_crash_an_empty_file_that_was_made_later_stays(project):
    crash(project.pause("true"))
    later = time.time() + 60
    os.utime(project.folder / "ready", (later, later))
    assert "another program changed ready too" in project.run("true")["errors"]
    assert project.read("ready") == ""


def test_after_a_crash_nothing_is_put_over_a_file_that_has_changed(project):
    crash(project.pause(CHANGES))
    names = ("last.pt", "best.pt", "out/a", "new")
    for name in names:
        (project.folder / name).write_text("newer")
    assert "another program changed last.pt too" in project.run("true")["errors"]
    assert [project.read(name) for name in names] == ["newer"] * 4
    assert [project.read(f"{name}.before-audit") for name in names[:3]] == [f"the real {n}\n" for n in names[:3]]
    assert project.read("train.log") == "the real train.log\n"


def test_after_a_restart_a_save_that_the_journal_did_not_see_end_is_the_scripts(project):
    before = project.state()
    crash(project.pause(CHANGES))
    (project.folder / "out/a").write_text("what had reached the disk")
    (journal,) = project.root.glob("home/.rankwise-audit-*/journal")
    first, rest = journal.read_text().split("\n", 1)
    kind, began = json.loads(first)
    journal.write_text(f'{json.dumps([kind, began | {"boot": "an earlier one"}])}\n{rest}["Creat')
    project.run("true")
    assert project.state() == before


def test_a_damaged_journal_loses_nothing(project):
    crash(project.pause(CHANGES))
    (journal,) = project.root.glob("home/.rankwise-audit-*/journal")
    journal.write_text("\0\0\n")
    assert f"take the originals that you need from {journal.parent}" in project.refusal(project.start("true"))
    assert next(journal.parent.glob("*-best.pt.kept")).read_text() == "the real best.pt\n"


def test_what_cannot_be_put_back_yet_waits_for_the_next_audit(project):
    run = project.pause("rm out/a")
    (project.folder / "out").chmod(0o555)
    (project.root / "go").touch()
    assert "cannot put back" in project.refusal(run)
    (project.folder / "out").chmod(0o755)
    project.run("true")
    assert project.read("out/a") == "the real out/a\n"


def test_a_change_that_cannot_be_kept_is_not_made(project):
    def small_disk():
        ctypes.CDLL(None).setrlimit(1, (ctypes.c_ulong * 2)(1 << 20, 1 << 20))

    (project.folder / "best.pt").write_bytes(b"real" * (1 << 20))
    before = project.state()
    errors = project.refusal(project.start("echo x > last.pt; echo x 1<> best.pt", before=small_disk))
    assert ("best.pt safe" in errors, os.strerror(errno.EFBIG) in errors, project.state()) == (True, True, before)


def test_a_kernel_without_the_filter_runs_nothing(project):
    before = project.state()
    run = project.start("echo x > last.pt", before=lambda: install_filter({}, [MACHINES[platform.machine()][1]]))
    assert ("cannot keep your files safe on this system" in project.refusal(run), project.state()) == (True, before)


def test_srun_in_a_wrapper_is_not_started(project):
    (project.root / "srun").write_text("#!/bin/sh\necho x > __pycache__\n")
    (project.root / "srun").chmod(0o755)
    before = project.state()
    assert "inside the allocation" in project.refusal(project.start("echo x > last.pt; ../srun python train.py"))
    assert project.state() == before


def test_a_python_that_another_service_starts_runs_nothing(project):
    run = project.pause("env -0 > environment")
    environment = dict(entry.split("=", 1) for entry in project.read("environment").split("\0") if entry)
    project.environment = environment
    task = project.popen(["sh", "-c", f"{project.python} -c \"open('best.pt', 'w')\""])
    assert "another service" in project.refusal(task)
    assert "another service" in project.refusal(run)
    assert project.read("best.pt") == "the real best.pt\n"
