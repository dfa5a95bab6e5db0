"""Whatever a run does to files is undone, and the run cannot tell."""

import os
import resource
import shlex
import subprocess
import sys
from pathlib import Path

import pytest

RANDOM_CHANGES = Path(__file__).with_name("random_changes.py")


@pytest.mark.parametrize(
    ("command", "files"),
    [
        ("echo x > last.pt", ["last.pt"]),
        ("echo x >> train.log; echo y >> train.log", ["train.log"]),
        ("echo x > tmp; mv tmp best.pt", ["best.pt"]),
        ("rm -r out", ["out/a", "out/deep/c"]),
        ("mv out old; mkdir out; echo x > out/a; echo y > old/a", ["old/a", "out/a"]),
        ("mv train.log old.log; echo x >> old.log", ["old.log", "train.log"]),
        ("ln best.pt hard; echo x 1<> hard; ln last.pt soft; rm last.pt", ["last.pt", "soft"]),
        ("ln -sfn out/deep latest; echo x > latest/c", ["latest", "out/deep/c"]),
        ("printf x | dd of=best.pt conv=notrunc 2>/dev/null", ["best.pt"]),
        ("sed -i s/real/fake/ best.pt", ["best.pt"]),
        ("touch best.pt; chmod 400 last.pt", ["best.pt", "last.pt"]),
        ("cp -a out copy; chmod -R a-w copy", ["copy/a", "copy/deep/c"]),
        ("exec 3< best.pt; echo x > /dev/fd/3", ["best.pt"]),
        ("mv out old; mkdir -p out/code/__pycache__; touch out/code/__pycache__/m.pyc", ["out/code/__pycache__/m.pyc"]),
        ("rm -rf $TMPDIR/*", []),
        ("mkfifo pipe; flock run.lock true; flock empty true", ["pipe", "run.lock"]),
        ("mkdir $TMPDIR/scratch; echo x > $TMPDIR/scratch/file; echo x > /dev/stderr", []),
        ("find . -mindepth 1 -delete", ["best.pt", "empty", "last.pt", "latest", "out/a", "out/deep/c", "train.log"]),
    ],
)
def test_each_kind_of_change_is_undone_and_listed(project, command, files):
    before = project.state()
    result = project.run(command)
    assert (project.state(), result["files"], result["conflicts"]) == (before, files, [])


def test_files_outside_the_working_folder_and_the_folder_itself(project):
    before = project.state()
    result = project.run("echo x >> ../elsewhere/train.log; cd ..; rm -r run")
    assert project.state() == before
    assert str(project.root / "elsewhere" / "train.log") in result["files"]


def test_a_file_on_another_file_system_is_kept_there(project):
    folder = Path("/dev/shm", f"rankwise-test-{os.getpid()}")
    folder.mkdir()
    try:
        (folder / "last.pt").write_text("real")
        inode = (folder / "last.pt").stat().st_ino
        project.run(f"mv best.pt {folder}/last.pt")
        assert ((folder / "last.pt").stat().st_ino, project.read("best.pt")) == (inode, "the real best.pt\n")
    finally:
        (folder / "last.pt").unlink()
        folder.rmdir()


@pytest.mark.parametrize(
    "code",
    [
        "f = open('train.log', 'a'); f.truncate(2)",
        "f = open('train.log', 'a'); os.remove('train.log'); f.truncate(2)",
        "f = os.open('train.log', os.O_WRONLY | os.O_APPEND); fcntl.fcntl(f, fcntl.F_SETFL, 0); os.write(f, b'x')",
        "f = os.open('.', os.O_TMPFILE | os.O_WRONLY); os.link(f'/proc/self/fd/{f}', 'new', src_dir_fd=f)",
        "os.mkdir('new'); socket.socket(socket.AF_UNIX).bind('new/socket'); os.mknod('new/file')",
        "sqlite3.connect('empty', isolation_level=None).execute('create table t(x)')",
        "open(os.fsdecode(b'caf\\xe9 \\n'), 'w').close(); shutil.copy2('best.pt', 'last.pt')",
    ],
)
def test_changes_by_less_usual_calls(project, code):
    before = project.state()
    result = project.run(shlex.join([sys.executable, "-c", f"import fcntl, os, shutil, socket, sqlite3; {code}"]))
    assert (project.state(), result["conflicts"], bool(result["files"])) == (before, [], True)


def test_each_run_starts_from_the_users_files_and_sees_its_own_changes(project):
    command = "cat last.pt; ls -A | xargs; (set -C; echo > run.lock); echo own > last.pt; cat last.pt"
    seen = ["the real last.pt", "best.pt empty last.pt latest out train.log", "own"]
    assert project.run(command, command)["outputs"] == [seen, seen]


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 300), marks=pytest.mark.periodic)], ids=len)
def test_random_changes_behave_as_without_an_audit_and_are_undone(project, twin, seeds):
    before = project.state()
    commands = [[sys.executable, "-S", str(RANDOM_CHANGES), str(seed)] for seed in seeds]
    result = project.run(*map(shlex.join, commands), *(shlex.join([*each, "links"]) for each in commands))
    assert (project.state(), result["conflicts"]) == (before, [])
    for command, (audited,) in zip(commands, result["outputs"], strict=False):
        assert twin(command[-1]).popen(command).communicate()[0].strip() == audited, command
        assert int(audited.split()[0]) > 5


def test_a_large_file_is_not_copied(project):
    os.truncate(project.folder / "last.pt", 1 << 40)
    os.truncate(project.folder / "train.log", 1 << 40)
    inode = (project.folder / "last.pt").stat().st_ino
    project.run("echo x >> train.log; echo x > last.pt", "echo x > new; mv new last.pt", "rm last.pt")
    assert [path.stat().st_size for path in (project.folder / "last.pt", project.folder / "train.log")] == [1 << 40] * 2
    assert (project.folder / "last.pt").stat().st_ino == inode


def test_caches_stay_but_hide_no_checkpoint(project):
    kept = ["__pycache__/a", "../home/.cache/huggingface/hub/a", "../tmp/torchinductor_me/a", "../named/a"]
    undone = ["../home/.cache/my-project/a", "../home/.cache/huggingface/a", "a"]
    project.environment |= {"TRITON_CACHE_DIR": "../named", "TORCH_EXTENSIONS_DIR": "."}
    project.environment["HF_DATASETS_CACHE"] = str(project.root / "elsewhere")
    writes = "; ".join(f"mkdir -p $(dirname {name}); echo x > {name}" for name in kept + undone)
    project.run(*[f"{writes}; echo x > ../elsewhere/train.log"] * 2)
    assert [name for name in kept + undone if (project.folder / name).exists()] == kept
    assert project.read("../elsewhere/train.log") == "the real ../elsewhere/train.log\n"


def test_a_folder_of_the_users_inside_a_cache(project):
    project.environment["TRITON_CACHE_DIR"] = str(project.folder / "out")
    project.run(*["touch out/deep/new; mv out/deep out/old; mkdir out/deep; echo x > out/deep/c; rm -r out/old"] * 2)
    assert (project.read("out/deep/c"), sorted(os.listdir(project.folder / "out"))) == (
        "the real out/deep/c\n",
        ["a", "deep"],
    )


def test_a_snapshot_may_hold_a_copy_of_the_store(project):
    before = project.state()
    project.run("echo x > last.pt; cp -r ../home snapshot; ls snapshot/.rankwise-audit-*/journal")
    assert project.state() == before


@pytest.mark.parametrize(("hard_limit", "status"), [(1000, 0), (200, 2)])
def test_more_open_files_than_one_process_may_have(project, hard_limit, status):
    before = project.state()
    code = "import os, time; files = [open(f'{os.getpid()}-{n}', 'w') for n in range(80)]; time.sleep(2)"
    command = f'echo x > last.pt; [ $(ulimit -Sn) = 100 ]; for i in 1 2 3; do {project.python} -c "{code}" & done; wait'
    run = project.start(command, before=lambda: resource.setrlimit(resource.RLIMIT_NOFILE, (100, hard_limit)))
    errors = run.communicate()[1]
    assert (run.returncode, "too many files open" in errors, project.state()) == (status, bool(status), before)


@pytest.mark.parametrize("lock", ["empty", "best.pt"])
def test_a_lock_that_another_program_holds_still_holds(project, lock):
    before = project.state()
    with subprocess.Popen(
        ["flock", lock, "sh", "-c", "echo; read x"], cwd=project.folder, stdin=-1, stdout=-1
    ) as holder:
        holder.stdout.readline()
        assert project.run(f"exec 3> {lock}; flock -n 3 || echo busy")["outputs"] == [["busy"]]
    assert project.state() == before
