"""What another program writes during an audit stays."""

import os

import pytest

REAL = "the real train.log\n"


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def replace(path, text):
    path.with_name("draft").write_text(text)
    path.with_name("draft").replace(path)


def test_files_that_only_the_other_program_changed(project):
    run = project.pause("echo x > last.pt; mkdir new; echo x > new/own")
    for name in ("best.pt", "other", "new/other"):
        (project.folder / name).write_text("other")
    assert project.resume(run)["conflicts"] == []
    assert [project.read(name) for name in ("best.pt", "other", "new/other")] == ["other"] * 3
    assert (project.read("last.pt"), os.listdir(project.folder / "new")) == ("the real last.pt\n", ["other"])


@pytest.mark.parametrize(
    ("before", "change", "after", "left"),
    [
        ("echo x > train.log", append, "true", "x\nother\n"),
        ("echo x > train.log", replace, "true", "other\n"),
        ("echo x > train.log", replace, "echo y > train.log", "other\n"),
        ("exec 3> train.log", append, "true", "other\n"),
        ("rm train.log", append, "true", "other\n"),
        ("mv train.log old", append, "true", "other\n"),
        ("echo x >> train.log", append, "echo y >> train.log", f"{REAL}x\nother\n"),
        ("exec 3>> train.log", append, "echo y >&3", f"{REAL}other\ny\n"),
        ("exec 3<> train.log; printf X >&3", append, "true", f"X{REAL[1:]}other\n"),
    ],
)
def test_a_file_that_both_changed_is_kept_in_both_versions(project, before, change, after, left):
    modified = (project.folder / "train.log").stat().st_mtime_ns
    run = project.pause(before, after)
    change(project.folder / "train.log", "other\n")
    result = project.resume(run)
    assert (project.read("train.log"), project.read("train.log.before-audit")) == (left, REAL)
    assert (project.folder / "train.log.before-audit").stat().st_mtime_ns == modified
    words = (
        "another program changed train.log too, so it stays as it is; the version from before is train.log.before-audit"
    )
    assert (result["conflicts"], words in result["errors"], "train.log" in result["files"]) == ([words], True, False)


@pytest.mark.parametrize("script", ["echo x > train.log", "exec 3>> train.log; echo x >&3"])
def test_a_log_that_a_real_run_holds_open_gets_only_that_runs_lines(project, script):
    with (project.folder / "train.log").open("a") as log:
        run = project.pause(script)
        print("other", file=log, flush=True)
        project.resume(run)
    assert project.read("train.log") == f"{REAL}other\n"


@pytest.mark.parametrize(
    ("script", "holds", "other", "left"),
    [
        ("exec 3>> train.log; echo x >&3", True, "other\n", "x\nother\n"),
        ("exec 3>> train.log; echo x >&3", True, "", ""),
        ("exec 3>> train.log; echo x >&3", False, "other\n", "x\nother\n"),
        ("echo x >> train.log", False, "other\n", "x\nother\n"),
    ],
)
def test_a_log_that_is_too_large_to_copy(project, script, holds, other, left):
    os.truncate(project.folder / "train.log", 17 << 20)
    with (project.folder / "train.log" if holds else project.root / "other.log").open("a") as log:
        run = project.pause(script, "echo y >> train.log" if script.startswith("echo") else "true", before=None)
        print(other, end="", file=log, flush=True)
        if not holds:
            append(project.folder / "train.log", other)
        project.resume(run)
    assert project.read("train.log")[17 << 20 :] == left
    assert [path.stat().st_size for path in project.folder.glob("*.before-audit")] == ([17 << 20] if other else [])


@pytest.mark.parametrize(("name", "redirection"), [("best.pt", "<>"), ("empty", ">>")])
def test_a_program_that_only_keeps_a_file_open_has_not_changed_it(project, name, redirection):
    before = project.state()
    holder = project.popen(["sh", "-c", f"exec 3{redirection}{name}; echo; exec sleep 600"])
    holder.stdout.readline()
    try:
        assert project.run(f"echo x 1{redirection}{name}")["conflicts"] == []
    finally:
        holder.kill()
        holder.communicate()
    assert project.state() == before


def test_a_new_file_that_the_other_program_wrote_too(project):
    run = project.pause("echo x > new")
    append(project.folder / "new", "other\n")
    assert project.resume(run)["conflicts"] == ["another program changed new too, so it stays as it is"]
    assert project.read("new") == "x\nother\n"


def test_many_of_the_scripts_own_writers_are_no_other_program(project):
    before = project.state()
    loop = "for i in $(seq 50); do echo x >> train.log; echo x > last.pt; touch best.pt; done"
    assert project.run(f"({loop}) & ({loop}) & {loop}; wait")["conflicts"] == []
    assert project.state() == before


def test_a_second_audit_in_the_folder_is_refused(project):
    before = project.state()
    run = project.pause("echo x > last.pt")
    assert "another audit is running" in project.refusal(project.start("echo y > best.pt"))
    assert project.read("last.pt") == "x\n"
    project.resume(run)
    assert project.state() == before
