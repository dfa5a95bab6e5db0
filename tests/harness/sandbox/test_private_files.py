"""Whatever a run does to files, it does in private, and it cannot tell."""

import os
import shlex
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
        ("mv out old; mkdir out; echo x > out/a; echo y > old/a", ["old/a", "old/deep/c", "out/a", "out/deep/c"]),
        ("mv train.log old.log; echo x >> old.log", ["old.log", "train.log"]),
        ("ln best.pt hard; echo x 1<> hard; ln last.pt soft; rm last.pt", ["hard", "best.pt", "last.pt", "soft"]),
        ("ln -sfn out/deep latest; echo x > latest/c", ["latest", "out/deep/c"]),
        ("printf x | dd of=best.pt conv=notrunc 2>/dev/null", ["best.pt"]),
        ("sed -i s/real/fake/ best.pt", ["best.pt"]),
        ("touch best.pt; chmod 400 last.pt", ["best.pt", "last.pt"]),
        ("cp -a out copy; chmod -R a-w copy", ["copy/a", "copy/deep/c"]),
        ("exec 3< best.pt; echo x > /dev/fd/3", ["best.pt"]),
        ("mkdir -p new/__pycache__; touch new/__pycache__/m.pyc", ["new"]),
        ("rm latest; mkdir latest; echo x > latest/a; chown 0 best.pt; chmod 700 out", ["latest/a"]),
        ("printf '#!/bin/sh\\necho > best.pt' > new; chmod +x new; ./new", ["best.pt", "new"]),
        ("rm -rf $TMPDIR/*", []),
        ("mkfifo pipe; flock run.lock true; flock empty true", ["pipe", "run.lock"]),
        ("mkdir $TMPDIR/scratch; echo x > $TMPDIR/scratch/file; echo x > /dev/stderr", []),
        ("find . -mindepth 1 -delete", ["best.pt", "empty", "last.pt", "latest", "out/a", "out/deep/c", "train.log"]),
    ],
)
def test_each_kind_of_change_is_private_and_listed(project, command, files):
    before = project.state()
    run = project.pause(command)
    assert project.touched(before) == []
    result = project.resume(run)
    assert (project.state(), result["files"], result["notes"]) == (before, sorted([*files, "ready"]), [])


def test_files_outside_the_working_folder_and_the_folder_itself(project):
    before = project.state()
    result = project.run("echo x >> ../elsewhere/train.log; cd ..; rm -r run")
    assert project.state() == before
    assert str(project.root / "elsewhere" / "train.log") in result["files"]


def test_a_file_on_another_file_system(project):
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
        "f = os.open('best.pt', 0); os.fchmod(f, 0); os.utime(f); os.setxattr(f, 'user.a', b''); os.mkdir('x')",
        "f = os.open('best.pt', 0); fcntl.ioctl(f, 0x40086602, (0x80040).to_bytes(8, 'little')); os.mkdir('x')",
        "os.close(os.open('best.pt', os.O_RDONLY | os.O_TRUNC)); os.truncate('last.pt', 1)",
        "sqlite3.connect('empty', isolation_level=None).execute('create table t(x)')",
        "open(os.fsdecode(b'caf\\xe9 \\n'), 'w').close(); shutil.copy2('best.pt', 'last.pt')",
    ],
)
def test_changes_by_less_usual_calls(project, code):
    before = project.state()
    result = project.run(project.code(code))
    assert (project.state(), result["notes"], bool(result["files"])) == (before, [], True)


def test_each_run_starts_from_the_users_files_and_sees_its_own_changes(project):
    command = "cat last.pt; ls -A | xargs; (set -C; echo > run.lock); echo own > last.pt; cat last.pt"
    seen = ["the real last.pt", "best.pt empty last.pt latest out train.log", "own"]
    assert project.run(command, command)["outputs"] == [seen, seen]


@pytest.mark.parametrize("seeds", [range(12), pytest.param(range(12, 300), marks=pytest.mark.periodic)], ids=len)
def test_random_changes_behave_as_without_an_audit_and_touch_nothing(project, twin, seeds):
    before = project.state()
    commands = [[sys.executable, "-S", str(RANDOM_CHANGES), str(seed)] for seed in seeds]
    result = project.run(*map(shlex.join, commands), *(shlex.join([*each, "all"]) for each in commands))
    assert (project.state(), result["notes"]) == (before, [])
    for command, (audited,) in zip(commands, result["outputs"], strict=False):
        assert twin(command[-1]).popen(command).communicate()[0].strip() == audited, command
        assert int(audited.split()[0]) > 5


def test_a_large_file_is_not_copied_to_be_replaced_and_keeps_its_holes(project):
    for name in ("last.pt", "train.log"):
        os.truncate(project.folder / name, 1 << 40)
    before = [(project.folder / name).stat() for name in ("last.pt", "train.log")]
    appends = "echo x >> train.log; head -n 1 train.log; tail -c 2 train.log; stat -c %s train.log"
    result = project.run(appends, "echo x > last.pt", "echo x > new; mv new last.pt", "touch -c last.pt; rm last.pt")
    assert result["outputs"][0] == ["the real train.log", "x", str((1 << 40) + 2)]
    assert [(project.folder / name).stat()[:7] for name in ("last.pt", "train.log")] == [each[:7] for each in before]


ORDINARY = {
    "an atomic save": """
        for text in ("one", "longer than the real last.pt was"):
            with open("last.tmp", "w") as file: file.write(text)
            os.replace("last.tmp", "last.pt")
            print(open("last.pt").read(), os.path.getsize("last.pt"), os.path.exists("last.tmp"))""",
    "an atomic save of a folder": """
        for step in range(3):
            os.mkdir("out.tmp"); open(f"out.tmp/{step}", "w").close()
            shutil.rmtree("out"); os.rename("out.tmp", "out")
            print(os.listdir("out"), os.listdir("latest"))""",
    "rotation": """
        for step in range(4):
            open(f"z{step}.pt", "w").close()
            for old in sorted(glob.glob("*.pt"))[:-2]: os.remove(old)
            print(sorted(glob.glob("*.pt")))""",
    "a rotating log": """
        import logging.handlers
        logging.basicConfig(handlers=[logging.handlers.RotatingFileHandler("train.log", maxBytes=40, backupCount=2)])
        for step in range(5):
            logging.error(step)
            print([(name, open(name).read()) for name in sorted(glob.glob("train.log*"))])""",
    "a link to the latest": """
        for step in range(2):
            os.mkdir(f"step{step}"); open(f"step{step}/a", "w").write(str(step))
            os.symlink(f"step{step}", "link"); os.replace("link", "latest")
            print(os.readlink("latest"), open("latest/a").read(), os.path.relpath(os.path.realpath("latest")))""",
    "a lock": """
        import filelock
        with filelock.FileLock("empty"), filelock.SoftFileLock("run.lock"):
            print(subprocess.call(["flock", "-n", "empty", "true"]), os.path.exists("run.lock"))
        print(os.path.exists("run.lock"))""",
    "a memory map": """
        import numpy
        numpy.memmap("best.pt")[:3] = 65
        print(open("best.pt").read())""",
    "a database": """
        for mode in ("delete", "wal", "wal"):
            database = sqlite3.connect("empty")
            database.execute(f"pragma journal_mode={mode}")
            database.executescript("create table if not exists t(x); insert into t values (1)")
            print(database.execute("select count(*) from t").fetchall(), sorted(glob.glob("empty*")))
            database.close()""",
    "a folder of many files": """
        os.mkdir("many")
        for number in range(1500): open(f"many/{number:040}", "w").close()
        print(len(set(os.listdir("many"))), len(os.listdir("many")), any(os.scandir("many")))
        subprocess.run(["rm", "-r", "many", "out"], check=True)
        print(sorted(os.listdir()))""",
    "a copy with all its attributes": """
        os.rename("best.pt", "old.pt"); shutil.copy2("old.pt", "old.pt.bak"); shutil.copy2("old.pt.bak", "last.pt")
        print(open("last.pt").readlines(), os.stat("last.pt").st_mtime == os.stat("old.pt").st_mtime)""",
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_script_sees_what_it_would_without_an_audit(project, twin, name):
    before, command = project.state(), project.code(ORDINARY[name])
    expected, errors = twin("twin").popen(["sh", "-c", command]).communicate()
    assert (bool(expected), errors) == (True, "")
    assert (project.run(command)["outputs"], project.state()) == ([expected.strip().splitlines()], before)


@pytest.mark.parametrize(
    ("command", "words"),
    [
        ("echo x > pipe", "write to {}/pipe"),
        ("rm best.pt; mkfifo best.pt", "make the pipe {}/best.pt"),
        ("rm latest; mkdir latest; cd latest", "change into {}/latest"),
        ("echo true > best.pt; chmod +x best.pt; ./best.pt", "run {}/best.pt"),
    ],
)
def test_what_cannot_be_private_is_refused_before_the_change(project, command, words):
    os.mkfifo(project.folder / "pipe")
    before = project.state()
    assert f"the script would {words.format(project.folder)}" in project.refusal(project.start(command))
    assert project.state() == before


def test_a_failure_on_a_private_path_is_not_blamed_on_the_script(project):
    failing = "import torch; os.remove('best.pt'); open({!r})"
    assert "give it an empty output folder" in project.refusal(project.start(project.code(failing.format("best.pt"))))
    other = project.start(project.code(failing.format("never there")))
    assert ("never there" in other.communicate()[1], other.returncode) == (True, 1)


def test_signals_fail_no_call(project):
    result = project.run(project.code(STORM))
    assert int(result["outputs"][0][0]) > 100


STORM = """
    signals = []
    signal.signal(signal.SIGALRM, lambda *_: signals.append(1))
    signal.setitimer(signal.ITIMER_REAL, 0.0002, 0.0002)
    for step in range(500):
        os.mkdir("a"); os.close(os.open("a/b", os.O_CREAT | os.O_EXCL)); os.rename("a/b", "last.pt"); os.stat("last.pt")
        os.rmdir("a")
    signal.setitimer(signal.ITIMER_REAL, 0)
    print(len(signals))
"""


def test_a_call_that_a_signal_makes_come_again_is_carried_out_once(project):
    """As before Linux 5.19, and with a keeper that is slow enough for the signal to come in the middle."""
    project.in_keeper("""
        import time
        from rankwise.sandbox import files, seccomp
        seccomp._FLAG_WAIT_KILLABLE = 0
        require = files.Files._require_writable_folder
        files.Files._require_writable_folder = lambda *arguments: (time.sleep(0.1), require(*arguments))""")
    code = """
        signal.signal(signal.SIGALRM, lambda *_: print("signal"))
        exclusive = lambda: os.open("b", os.O_CREAT | os.O_EXCL)
        for call in (lambda: os.mkdir("a"), exclusive, lambda: os.rename("b", "last.pt"), lambda: os.remove("last.pt")):
            signal.setitimer(signal.ITIMER_REAL, 0.03)
            call()"""
    assert project.run(project.code(code))["outputs"] == [["signal"] * 4]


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


def test_the_script_does_not_see_the_sandboxs_folders(project):
    assert project.run("echo x > last.pt; echo x > $TMPDIR/x; find .. -name '*rankwise*'; echo end")["outputs"] == [
        ["end"]
    ]


def test_a_working_folder_that_is_read_only(project):
    project.folder.chmod(0o555)
    before = project.state()
    result = project.run("echo x >> train.log; cat train.log; echo x > out/a; (echo x > new) 2>/dev/null || echo no")
    assert (result["outputs"], project.state()) == ([["the real train.log", "x", "no"]], before)
