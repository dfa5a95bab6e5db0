import difflib
import os
import subprocess
import tomllib

import pytest

from commands import ROOT, assert_refused, rankwise, with_json
from rankwise.revisions.overlay import installed_torch
from rankwise.revisions.patch import apply_to_overlay
from test_check import on_2_13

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
@pytest.mark.parametrize(
    "cells",
    [
        "aot_eager-fsdp2-on-sequence and not known_fix",
        pytest.param("test_2d_fsdp_tp_ac_compile", marks=pytest.mark.periodic),
    ],
)
def test_the_real_fix_mends_the_sequence_cells(tmp_path, cells):
    done, result = with_json(tmp_path, "verify-fix", "--patch", FIX, "--", HEADLINE, "-k", cells, cwd=ROOT)
    assert done.returncode == 0, done.stdout
    assert len(result["fixed"]) == (1 if "sequence" in cells else 6)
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
    assert_refused(rankwise("verify-fix", "--patch", "bad.patch", cwd=project), complaint)
