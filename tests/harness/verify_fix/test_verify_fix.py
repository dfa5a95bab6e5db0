import difflib
import os
import shutil
import subprocess
import tomllib

import pytest

from commands import ROOT, assert_refused, rankwise, rankwise_in_process, with_json
from marks import on_2_13
from rankwise.revisions.overlay import installed_torch
from rankwise.revisions.patch import apply_to_overlay

REGRESSIONS = tomllib.loads((ROOT / "tools" / "regressions.toml").read_text())
FIX = ROOT / "examples" / "register-symbol-once.patch"
HEADLINE = "tests/distributed/test_dtensor_compile.py"
ADDS_A_MODULE = """\
diff --git a/torch/mended.py b/torch/mended.py
new file mode 100644
--- /dev/null
+++ b/torch/mended.py
@@ -0,0 +1 @@
+VALUE = 1
"""


def patch_for(name):
    file, old, new = (REGRESSIONS[name][key] for key in ("file", "old", "new"))
    source = (installed_torch().parent / file).read_text(encoding="utf-8")
    assert source.count(old) == 1
    before, after = source.splitlines(keepends=True), source.replace(old, new).splitlines(keepends=True)
    return "".join(difflib.unified_diff(before, after, f"a/{file}", f"b/{file}"))


def touching(path):
    return f"diff --git a/{path} b/{path}\n--- a/{path}\n+++ b/{path}\n@@ -1 +1 @@\n-no such line\n+new\n"


def fingerprint():
    stats = (os.stat(os.path.join(top, name)) for top, _, names in os.walk(installed_torch() / "fx") for name in names)
    return {(stat.st_ino, stat.st_mtime_ns) for stat in stats}


@on_2_13
@pytest.mark.periodic
def test_the_real_fix_mends_the_sequence_cells(tmp_path):
    selection = [HEADLINE, "-m", "periodic or not periodic", "-k", "test_2d_fsdp_tp_ac_compile and sequence"]
    done, result = with_json(tmp_path, "verify-fix", "--patch", FIX, "--", *selection, cwd=ROOT)
    assert done.returncode == 0, done.stdout
    assert len(result["fixed"]) == 6
    assert all(test.endswith("sequence]") for test in result["fixed"])
    assert "RecursionError" in done.stdout


@on_2_13
@pytest.mark.periodic
def test_an_eager_hash_breaks_the_headline_test_and_the_hash_tests(tmp_path):
    patch = tmp_path / "eager.patch"
    patch.write_text(patch_for("eager-spec-hash"))
    selection = "aot_eager-fsdp2-on-rows or without_a_hash"
    done, result = with_json(tmp_path, "verify-fix", "--patch", patch, "--", HEADLINE, "-k", selection, cwd=ROOT)
    rows = [line for line in done.stdout.splitlines() if line.startswith("| broken")]
    assert (done.returncode, len(result["broken"]), len(rows)) == (1, 3, 3)
    assert "test_2d_fsdp_tp_ac_compile" in rows[0]
    assert all("unhashable type" in row for row in rows), done.stdout


@on_2_13
def test_every_planted_regression_applies_without_touching_torch(tmp_path):
    before = fingerprint()
    for name, row in REGRESSIONS.items():
        (tmp_path / name).mkdir()
        apply_to_overlay(patch_for(name), tmp_path / name)
        assert row["new"] in (tmp_path / name / row["file"]).read_text()
        assert (tmp_path / name / "torch" / "lib").is_symlink()
        assert row["old"] in (installed_torch().parent / row["file"]).read_text()
    assert len(REGRESSIONS) >= 12
    assert fingerprint() == before


@pytest.fixture
def project(tmp_path):
    """Tests that see the patch without importing torch."""
    (tmp_path / "test_it.py").write_text("""
import importlib.util, os, pytest
PATCHED = os.path.exists(os.path.dirname(importlib.util.find_spec("torch").origin) + "/mended.py")

def test_mended(): assert PATCHED
@pytest.mark.xfail(strict=True)
def test_mended_xfail(): assert PATCHED
def test_mended_disabled(): assert PATCHED
def test_unrelated(): assert os.sep
def test_now_skips():
    if PATCHED: pytest.skip()
    raise KeyError
def test_now_fails_otherwise(): raise OSError if PATCHED else KeyError
def test_breaks(): assert not PATCHED
def test_breaks_into_skip():
    if PATCHED: pytest.skip()
def test_flaky():
    with open("runs", "a") as runs:
        assert runs.write("x") and runs.tell() == 3
""")
    (tmp_path / "disabled.json").write_text('{"test_mended_disabled (__main__)": ["1", "", []]}')
    (tmp_path / "fix.patch").write_bytes((touching("test/test_x.py") + ADDS_A_MODULE).replace("\n", "\r\n").encode())
    return tmp_path


def names(tests):
    return [test.partition("::test_")[2] for test in tests]


def test_only_a_pass_on_every_repeat_is_fixed(project):
    arguments = ["--patch", "fix.patch", "--repeat", 2, "--", "-x", "--ranks-disabled", "disabled.json"]
    done, result = with_json(project, "verify-fix", *arguments, cwd=project)
    assert names(result["fixed"]) == ["mended", "mended_xfail", "mended_disabled"]
    assert names(result["still_failing"]) == ["now_skips", "now_fails_otherwise", "flaky"]
    assert names(result["broken"]) == ["breaks", "breaks_into_skip"]
    assert (done.returncode, result["set_aside"]) == (1, ["test/test_x.py"])


def test_a_patch_that_changes_nothing_is_rejected(project):
    (project / "idle.patch").write_text(ADDS_A_MODULE.replace("mended", "idle"))
    assert rankwise("verify-fix", "--patch", "idle.patch", "--", "-k", "mended", cwd=project).returncode == 1
    needless = rankwise("verify-fix", "--patch", "fix.patch", "--", "-k", "unrelated", cwd=project)
    assert needless.returncode == 1
    assert "No selected test failed before" in needless.stdout


def test_a_checkouts_changes(project):
    checkout = project / "pytorch"
    (checkout / "torch").mkdir(parents=True)
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], [*identity, "commit", "-q", "--allow-empty", "-m", "Start"]):
        subprocess.run(["git", *command], cwd=checkout, check=True)
    (checkout / "torch" / "mended.py").write_text("VALUE = 1\n")
    assert rankwise("verify-fix", "--checkout", checkout, "--", "-k", "mended", cwd=project).returncode == 0


SEES_THE_PATCH = """\
import importlib.util, os, unittest
PATCHED = os.path.exists(os.path.dirname(importlib.util.find_spec("torch").origin) + "/mended.py")
"""
OLD_TESTS = SEES_THE_PATCH + "def test_old(): assert os.sep\n"
NEW_TEST = "def test_new():\n    open('test/written', 'w').close()\n    assert PATCHED\n"


def changing(path, old, new):
    lines = difflib.unified_diff(
        old.splitlines(True), new.splitlines(True), f"a/{path}" if old else "/dev/null", f"b/{path}"
    )
    return f"diff --git a/{path} b/{path}\n" + ("" if old else "new file mode 100644\n") + "".join(lines)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


@pytest.fixture
def checkout(tmp_path):
    """With sources of torch that cannot be imported, as before a build."""
    for path, text in {"test/test_old.py": OLD_TESTS, "torch/__init__.py": "raise ImportError"}.items():
        (tmp_path / "pytorch" / path).parent.mkdir(parents=True)
        (tmp_path / "pytorch" / path).write_text(text)
    return tmp_path / "pytorch"


def pull_request(checkout, *changes):
    (checkout.parent / "pr.diff").write_text(ADDS_A_MODULE + "".join(changes))
    return ["verify-fix", "--patch", checkout.parent / "pr.diff"]


def test_a_pull_requests_own_tests_run_on_both_sides_in_a_copy(checkout):
    added = changing("test/sub/test_added.py", "", SEES_THE_PATCH + NEW_TEST)
    command = pull_request(checkout, added, changing("test/test_old.py", OLD_TESTS, OLD_TESTS + NEW_TEST))
    before = contents(checkout)
    tests = ["test/sub/test_added.py::test_new", f"{checkout}/test/test_old.py"]
    done, result = with_json(checkout.parent, *command, "--", *tests, cwd=checkout)
    assert (done.returncode, names(result["fixed"]), result["set_aside"]) == (0, ["new", "new"], []), done.stdout
    assert contents(checkout) == before


@pytest.mark.parametrize("has_it", [False, True], ids=["old tests", "the author's tests"])
def test_the_tests_folder_may_be_the_current_one(checkout, has_it):
    new = OLD_TESTS + "def test_new(): assert PATCHED\n"
    command = pull_request(checkout, changing("test/test_old.py", OLD_TESTS, new))
    (checkout / "test" / "test_old.py").write_text(new if has_it else OLD_TESTS)
    done, result = with_json(checkout.parent, *command, "--", "test_old.py", cwd=checkout / "test")
    assert (done.returncode, names(result["fixed"])) == (0, ["new"]), done.stdout


def test_a_change_to_the_tests_alone_verifies_nothing(checkout):
    failing = OLD_TESTS.replace("os.sep", "not os.sep")
    (checkout / "test" / "test_old.py").write_text(failing)
    done = rankwise(*pull_request(checkout, changing("test/test_old.py", failing, OLD_TESTS)), cwd=checkout)
    assert (done.returncode, "No selected test failed before" in done.stdout) == (1, True), done.stdout


def test_a_new_test_that_lacks_only_its_helper_before_the_patch_verifies_nothing(checkout):
    helper = changing("torch/testing/_internal/helper.py", "", "VALUE = 1\n")
    test = "def test_new(): assert os.path.exists(os.path.dirname(ORIGIN) + '/testing/_internal/helper.py')\n"
    test = changing(
        "test/test_added.py", "", f"{SEES_THE_PATCH}ORIGIN = importlib.util.find_spec('torch').origin\n{test}"
    )
    done = rankwise(*pull_request(checkout, helper, test), cwd=checkout)
    assert (done.returncode, "No selected test failed before" in done.stdout) == (1, True), done.stdout
    (checkout.parent / "pr.diff").write_text(helper + test)
    assert rankwise("verify-fix", "--patch", checkout.parent / "pr.diff", cwd=checkout).returncode == 0


def test_selected_tests_that_the_patch_does_not_fit_are_refused(checkout):
    done = rankwise(*pull_request(checkout, touching("test/test_old.py")), cwd=checkout)
    assert_refused(done, "does not apply to the tests here: test/test_old.py")


def test_a_checkouts_new_test_is_part_of_its_changes(checkout, tmp_path):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for command in (["init", "-q"], ["add", "."], [*identity, "commit", "-q", "-m", "Start"]):
        subprocess.run(["git", *command], cwd=checkout, check=True)
    (checkout / "torch" / "mended.py").write_text("VALUE = 1\n")
    (checkout / "test" / "test_old.py").write_text(OLD_TESTS + NEW_TEST)
    (checkout / "test" / "test_added.py").write_text(SEES_THE_PATCH + NEW_TEST)
    (tmp_path / "elsewhere").mkdir()
    done, result = with_json(tmp_path, "verify-fix", "--checkout", checkout, cwd=tmp_path / "elsewhere")
    assert (done.returncode, names(result["fixed"])) == (0, ["new", "new"]), done.stdout


EXPECTED_FAILURES = """
import pytest

{mark}
class TestIt(unittest.TestCase):
    @unittest.expectedFailure
    def test_mended(self): assert PATCHED
    @unittest.expectedFailure
    def test_not_mended(self): assert not os.sep
    @unittest.expectedFailure
    def test_never_failed(self): assert os.sep
    def test_says_so(self): self.fail("Unexpected success")
"""


@pytest.mark.parametrize("mark", ["", "@pytest.mark.ranks(2)"], ids=["plain", "on ranks"])
def test_an_expected_failure_of_unittest_is_really_run(project, mark):
    (project / "test_it.py").write_text(SEES_THE_PATCH + EXPECTED_FAILURES.format(mark=mark))
    _, result = with_json(project, "verify-fix", "--patch", "fix.patch", cwd=project)
    outcomes = [names(result[key]) for key in ("fixed", "still_failing", "broken")]
    assert outcomes == [["mended"], ["not_mended", "says_so"], []]


TORCHS_CLASS = """
from torch.testing._internal.common_distributed import MultiProcessTestCase

class TestIt(MultiProcessTestCase):
    world_size = 2
    def setUp(self):
        super().setUp()
        self._spawn_processes()
    @unittest.expectedFailure
    def test_mended(self): assert PATCHED
"""


@pytest.mark.periodic
@pytest.mark.parametrize("flags", [[], ["--ranks-adopt"]], ids=["torch's way", "adopted"])
def test_an_expected_failure_in_one_of_torchs_classes_is_really_run(checkout, flags):
    command = pull_request(checkout, changing("test/test_added.py", "", SEES_THE_PATCH + TORCHS_CLASS))
    done, result = with_json(checkout.parent, *command, "--", "test/test_added.py", *flags, cwd=checkout)
    assert (done.returncode, names(result["fixed"])) == (0, ["mended"]), done.stdout


def test_a_rank_that_imports_another_torch_is_noticed(project):
    (project / "conftest.py").write_text(f"import sys\nsys.path.insert(0, {str(installed_torch().parent)!r})")
    (project / "test_it.py").write_text("import pytest\n@pytest.mark.ranks(1)\ndef test_it(rank): assert rank == 0")
    assert_refused(rankwise("verify-fix", "--patch", "fix.patch", cwd=project), "imported torch from")


@pytest.mark.parametrize(
    ("patch", "complaint"),
    [
        (ADDS_A_MODULE + touching("aten/src/ATen/Context.cpp"), "aten/src/ATen/Context.cpp"),
        (touching("torch/csrc/autograd/engine.h"), "torch/csrc/autograd/engine.h"),
        (touching("torch/nn/init.py"), "torch/nn/init.py"),
        (touching("torch/nowhere.py"), "torch/nowhere.py"),
        (touching("torch/../../escape.py"), "escape.py"),
        (touching("docs/index.md"), "nothing under torch/"),
        ("hello\n", "not a patch"),
    ],
    ids=["c++", "header", "stale", "missing", "outside", "docs", "prose"],
)
def test_refused_patches(project, patch, complaint):
    (project / "bad.patch").write_text(patch)
    assert_refused(rankwise_in_process("verify-fix", "--patch", "bad.patch", cwd=project), complaint)


LOADS_IN_ORDER = """
import torch.distributed as dist, torch.distributed.checkpoint as dcp
from two_ranks import TwoRanks

class Collective:
    def __init__(self, name): self.name = name
    def load_state_dict(self, state): pass
    def state_dict(self):
        dist.all_gather_object(names := [None, None], self.name)
        assert names[0] == names[1], "the ranks ask in another order"
        return {"value": 1}

class TestLoad(TwoRanks):
    def test_it(self):
        self.connect()
        state = {f"part {number}": Collective(number) for number in range(12)}
        dcp.save(state, checkpoint_id="saved")
        dcp.load(state, checkpoint_id="saved")
"""


@on_2_13
@pytest.mark.periodic
def test_a_set_in_the_checkpoint_loader_breaks_an_adopted_test(tmp_path, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    file = "torch/distributed/checkpoint/state_dict_loader.py"
    source = (installed_torch().parent / file).read_text(encoding="utf-8")
    before, after = (text.splitlines(True) for text in (source, source.replace("keys = sorted(", "keys = set(")))
    (tmp_path / "set.patch").write_text("".join(difflib.unified_diff(before, after, f"a/{file}", f"b/{file}")))
    (tmp_path / "test_load.py").write_text(LOADS_IN_ORDER)
    shutil.copy(ROOT / "tests/harness/plugin/samples/interpreters/two_ranks.py", tmp_path)
    done, result = with_json(
        tmp_path, "verify-fix", "--patch", "set.patch", "--", "--ranks-adopt", cwd=tmp_path, hash_seed=""
    )
    assert (result["broken"], "another order" in done.stdout) == (["test_load.py::TestLoad::test_it"], True)
