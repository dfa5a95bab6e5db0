"""Another program works on the same files during an audit, and notices nothing of it."""

import contextlib
import mmap
import os
import sqlite3

import pytest

REAL = "the real train.log\n"


def append(path, text):
    with path.open("a") as file:
        file.write(text)


def replace(path, text):
    path.with_name("draft").write_text(text)
    path.with_name("draft").replace(path)


@pytest.mark.parametrize(("change", "left"), [(append, f"{REAL}other\n"), (replace, "other\n")])
@pytest.mark.parametrize(
    "script",
    ["echo x > train.log", "rm train.log", "mv train.log old", "echo x >> train.log", "printf X 1<> train.log"],
)
def test_a_file_that_both_change_has_only_the_other_programs_change(project, script, change, left):
    run = project.pause(script, "echo y >> train.log")
    change(project.folder / "train.log", "other\n")
    assert (project.resume(run)["notes"], project.read("train.log")) == ([], left)


def test_a_memory_map_keeps_the_other_programs_writes(project):
    with (project.folder / "best.pt").open("r+b") as file, mmap.mmap(file.fileno(), 0) as memory:
        run = project.pause("printf X 1<> best.pt")
        memory[1:3] = b"!!"
        project.resume(run)
    assert project.read("best.pt") == "t!! real best.pt\n"


@pytest.mark.parametrize("is_open", [False, True])
def test_a_database_is_read_meanwhile_and_the_script_sees_its_rows(project, is_open):
    def connect():
        return contextlib.closing(sqlite3.connect(project.folder / "study.db", isolation_level=None))

    with connect() as database:
        database.executescript("pragma journal_mode=wal; create table t(x); insert into t values ('real')")
        if not is_open:
            database.close()
        code = """
            database = sqlite3.connect("study.db", isolation_level=None)
            database.execute("insert into t values ('script')")
            open("ready", "w")
            while not os.path.exists("../go"): time.sleep(0.02)
            print(database.execute("select * from t").fetchall())"""
        run = project.start(project.code(code))
        project.wait_for("ready", run)
        with connect() as reader:
            assert reader.execute("select * from t").fetchall() == [("real",)]
        assert project.resume(run)["outputs"] == [["[('real',), ('script',)]"]]
    with connect() as reader:
        assert reader.execute("pragma integrity_check").fetchall() == [("ok",)]
        assert reader.execute("select * from t").fetchall() == [("real",)]


@pytest.mark.parametrize("change", [append, replace])
@pytest.mark.parametrize("then", ["true", "echo y > new/a", "rm -r new", "mv new moved"])
def test_a_new_name_that_the_other_program_writes_too_is_that_programs(project, change, then):
    run = project.pause("mkdir new; echo x > new/a; echo x > new/own", then)
    change(project.folder / "new/a", "other\n")
    assert project.resume(run)["notes"] == ["another program has taken over the new file new/a, so it stays"]
    assert (os.listdir(project.folder / "new"), project.read("new/a")) == (["a"], "other\n")
    assert not (project.folder / "moved").exists()


@pytest.mark.parametrize("then", ["true", "rm job.log"])
def test_a_job_that_has_opened_its_log_and_written_nothing_yet_keeps_it(project, then):
    run = project.pause("echo x >> job.log", then)
    with (project.folder / "job.log").open("a") as log:
        project.resume(run)
        log.write("other\n")
    assert project.read("job.log") == "other\n"


def test_many_writers_of_the_script_share_one_copy(project):
    before = project.state()
    loop = "for i in $(seq 50); do echo x >> train.log; echo x > last.pt; touch best.pt; done"
    result = project.run(f"({loop}) & ({loop}) & {loop}; wait; wc -l < train.log")
    assert (result["outputs"], result["notes"], project.state()) == ([["151"]], [], before)


def test_two_audits_share_an_output_folder(project, twin):
    before, other = project.state(), twin("other")
    first = project.pause("echo first > last.pt", "cat last.pt")
    second = other.pause(f"echo second > {project.folder}/last.pt", f"cat {project.folder}/last.pt")
    assert (project.resume(first)["outputs"], other.resume(second)["outputs"]) == ([["first"]], [["second"]])
    assert project.state() == before


def test_a_second_audit_in_the_folder_is_refused(project):
    before = project.state()
    run = project.pause("echo x > last.pt", "cat last.pt")
    assert "another audit is running" in project.refusal(project.start("echo y > best.pt"))
    assert (project.resume(run)["outputs"], project.state()) == ([["x"]], before)
