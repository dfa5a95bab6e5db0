"""The user's files stay however an audit ends, and an audit that could not keep them does not start."""

import ctypes
import errno
import json
import os
import platform
import shutil
import signal

import psutil
import pytest

from rankwise.sandbox.seccomp import MACHINES, install_filter

CHANGES = "echo x > last.pt; rm best.pt; echo x >> train.log; mkdir more; echo x > more/new; echo x > new"
CHANGES += "; exec 3> out/a; echo half >&3"


def crash(run):
    """No process of the audit gets to do anything more."""
    processes = [psutil.Process(run.pid), *psutil.Process(run.pid).children(recursive=True)]
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            if process.is_running() and process.name() != "sleep":
                process.send_signal(number)
    run.communicate()


def heed_signals():
    """Under nohup, or in the background, the audit would inherit that these are ignored."""
    for number in (signal.SIGINT, signal.SIGHUP):
        signal.signal(number, signal.SIG_DFL)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, signal.SIGKILL], ids=lambda number: number.name)
def test_a_signal_to_the_launcher(project, descendants, number):
    project.environment["RANKWISE_TEST_TAG"] = descendants.tag
    before = project.state()
    run = project.pause(f"(setsid sleep 600 &); {CHANGES}", before=heed_signals)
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


def test_after_a_crash_only_new_names_remain_and_the_next_audit_removes_them(project):
    before = project.state()
    crash(project.pause(f"{CHANGES}; (while :; do echo x > tmp; mv tmp last.pt; done &); sleep 0.5"))
    assert (project.touched(before), project.read("new")) == ([], "")
    result = project.run("cat last.pt; ls | xargs")
    assert result["outputs"] == [["the real last.pt", "best.pt empty last.pt latest out train.log"]]
    assert ("was killed; removed what it had made: more/new, new, ready" in result["errors"], project.state()) == (
        True,
        before,
    )


def test_after_a_crash_while_a_file_was_being_made(project):
    before = project.state()
    crash(project.pause("true"))
    (ledger,) = project.folder.glob(".rankwise-sandbox-*/ledger")
    *lines, last = ledger.read_text().splitlines(keepends=True)
    assert "ready" in last
    ledger.write_text("".join([*lines, last[:20]]))
    project.run("true")
    assert project.state() == before


def test_after_a_crash_what_another_program_has_written_stays(project):
    crash(project.pause(CHANGES))
    for name in ("last.pt", "new", "more/other"):
        (project.folder / name).write_text("newer")
    (project.folder / "ready").unlink()
    (project.folder / "ready").touch()
    project.run("true")
    assert [project.read(name) for name in ("last.pt", "new", "more/other", "ready")] == [*["newer"] * 3, ""]


def test_a_copy_of_the_folder_does_not_end_the_audit_in_the_original(project, twin):
    run = project.pause("echo own > last.pt", "cat last.pt")
    other = twin("copy")
    shutil.copytree(project.folder, other.folder, symlinks=True, dirs_exist_ok=True, ignore=lambda *_: ["latest"])
    other.run("true")
    assert project.resume(run)["outputs"] == [["own"]]


def test_no_rename_and_no_link_is_needed(project):
    """With project quotas or mapped owners, a rename between folders fails as if they were on two disks."""
    project.in_keeper("""
        import errno, os
        def refuse(*arguments, **options):
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        os.rename = os.link = refuse""")
    before = project.state()
    result = project.run(f"{CHANGES}; mv new last.pt; mv train.log out/old; cat last.pt out/old")
    assert (result["outputs"], project.state()) == ([["x", "the real train.log", "x"]], before)


@pytest.mark.parametrize("where", ["home", "tmp", "run", "."])
def test_originals_that_release_0_2_0_has_left_stop_the_audit(project, where):
    store = project.root / where / ".rankwise-audit-0-0123456789ab"
    store.mkdir()
    began = json.dumps(["Began", {"host": "a", "boot": "b", "records": "/none"}])
    (store / "journal").write_text(f"{began}\n")
    project.run("true")
    (store / "1-last.pt.kept").write_text("the original")
    step = {"path": f"{project.folder}/last.pt", "kept": f"{store}/1-last.pt.kept", "before": [1, 2, 3]}
    (store / "journal").write_text(f'{began}\n{json.dumps(["SetAside", step])}\n["Cre')
    before = project.state()
    errors = project.refusal(project.start("touch ../__pycache__"))
    assert (f"{step['path']} is at {step['kept']}. To get them back" in errors, project.state()) == (True, before)


@pytest.mark.parametrize(
    "command",
    [
        "head -c 9M /dev/zero > last.pt",
        "head -c 9M /dev/zero > new 2>/dev/null || true",
        "head -c 9M /dev/zero > new 2>/dev/null || { rm new; exit 1; }",
    ],
)
def test_a_full_disk_is_no_fault_of_the_script(project, command):
    """The keeper is told that the disk has 8 MiB."""
    project.in_keeper("""
        import os, pathlib
        from rankwise.sandbox import disks
        used = lambda: sum(path.stat().st_size for path in pathlib.Path().glob(".rankwise-*/*"))
        disks.free_bytes = lambda folder: (8 << 20) - used()""")
    before = project.state()
    assert "is full, which is no fault of the script" in project.refusal(project.start(command))
    assert project.state() == before


def test_a_write_that_fails_for_want_of_room_is_no_fault_of_the_script(project):
    assert "a disk is full" in project.refusal(project.start(project.code("os.write(os.open('/dev/full', 1), b'x')")))


def test_a_change_whose_copy_does_not_fit_is_not_made(project):
    def small_disk():
        ctypes.CDLL(None).setrlimit(1, (ctypes.c_ulong * 2)(1 << 20, 1 << 20))

    (project.folder / "best.pt").write_bytes(b"real" * (1 << 20))
    before = project.state()
    errors = project.refusal(project.start("echo x > last.pt; echo x 1<> best.pt", before=small_disk))
    assert (
        "best.pt, and cannot get a private copy" in errors,
        os.strerror(errno.EFBIG) in errors,
        project.state(),
    ) == (True, True, before)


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
    run = project.pause("mkdir __pycache__; env -0 > __pycache__/environment")
    environment = dict(entry.split("=", 1) for entry in project.read("__pycache__/environment").split("\0") if entry)
    project.environment = environment
    task = project.popen(["sh", "-c", f"{project.python} -c \"open('best.pt', 'w')\""])
    assert "another service" in project.refusal(task)
    assert "another service" in project.refusal(run)
    assert project.read("best.pt") == "the real best.pt\n"
