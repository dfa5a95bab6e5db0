import json

import pytest

from commands import assert_refused, rankwise
from rankwise.ci.disabled import read_issues, read_list, reenabled_issues

URL = "https://github.com/pytorch/pytorch/issues/113781"
KEY = "test_2d_fsdp_tp_ac_compile (__main__.TestDTensorCompileE2E)"
PASTED = """Skip to content
DISABLED test_2d_fsdp_tp_ac_compile (main.TestDTensorCompileE2E) #113781
Open
Platforms: linux, mac

This test fails on the main branch.
"""
TESTS = """
    import os, pytest

    class TestDTensorCompileE2ECPU:
        @pytest.mark.ranks(2)
        @pytest.mark.parametrize("fsdp", [1, 2])
        def test_2d_fsdp_tp_ac_compile(self, fsdp):
            assert os.path.exists("fixed"), "unhashable type"

        def test_2d_fsdp_tp_ac_compile_other(self):
            assert os.sep
"""


def test_the_life_of_a_disabled_test(pytester, monkeypatch):
    def run(name):
        return pytester.runpytest_subprocess("-rs", f"--ranks-results={name}")

    pytester.makepyfile(TESTS)
    run("red").assert_outcomes(failed=2, passed=1)

    pytester.makefile(".txt", issue=PASTED)
    imported = rankwise("disabled", "import", "issue.txt", "--list", "disabled.json")
    assert (imported.returncode, imported.stderr) == (0, "")
    assert json.loads((pytester.path / "disabled.json").read_text()) == {KEY: ["113781", URL, ["linux", "mac"]]}
    monkeypatch.setenv("DISABLED_TESTS_FILE", "disabled.json")
    monkeypatch.setenv("PR_BODY", "Fixes #1137810, and is related to #113781")
    skipping = run("off")
    skipping.assert_outcomes(skipped=2, passed=1)
    assert URL in skipping.stdout.str()
    assert rankwise("report", "off", "--against", "red").returncode == 0

    (pytester.path / "fixed").touch()
    monkeypatch.setenv("PR_BODY", "Hash lazily.\r\n\r\nFixes #113781")
    run("green").assert_outcomes(passed=3)
    assert "fixed (2)" in rankwise("report", "green", "--against", "off").stdout


@pytest.mark.parametrize(
    "saved",
    [
        "\ufeff" + PASTED.replace("\n", "\r\n"),
        PASTED.replace("DISABLED", "disabled").replace("Platforms: linux, mac", "PLATFORMS :  Linux ,MAC "),
        PASTED.replace(" ", "\xa0 ").replace("\n", "  \n  "),
        PASTED.replace("main.", "**main**.").replace("Platforms:", "**Platforms:**").replace(") #", ")\n#"),
        json.dumps([{"number": 113781, "title": f"DISABLED {KEY}", "body": "Platforms: linux, mac\r\n", "url": URL}]),
    ],
    ids=["windows", "case", "spaces", "markdown", "gh"],
)
def test_an_issue_reads_the_same_however_it_was_saved(tmp_path, saved):
    (tmp_path / "clean").write_text(PASTED)
    (tmp_path / "saved").write_bytes(saved.encode())
    assert read_issues(tmp_path / "saved", "pytorch/pytorch") == read_issues(tmp_path / "clean", "pytorch/pytorch")


def test_both_of_upstreams_list_forms(tmp_path):
    (tmp_path / "published").write_text(json.dumps({KEY: ["113781", URL, ["linux"]]}))
    checkout = json.dumps({f" {KEY} ": [URL, [" Linux"]]}, indent=1).replace("\n", "\r\n")
    (tmp_path / "checkout").write_bytes(b"\xef\xbb\xbf" + checkout.encode())
    assert read_list(tmp_path / "checkout") == read_list(tmp_path / "published")


def test_what_enables_a_test_again():
    environment = {"PR_BODY": f"closes #1, Resolved {URL}, prefixes #3", "COMMIT_MESSAGES": "FIXED #4"}
    assert reenabled_issues(environment | {"REENABLED_ISSUES": "5, 6"}) == {"1", "113781", "4", "5", "6"}


def test_mistakes_are_reported_and_disable_nothing(pytester):
    pytester.makepyfile("def test_here(): assert __name__\ndef test_elsewhere(): assert __name__")
    platforms = {"test_here": "linx", "test_elsewhere": "rocm", "test_gone": ""}
    issues = [{"number": 1, "title": f"DISABLED {name}", "body": f"Platforms: {on}"} for name, on in platforms.items()]
    pytester.makefile(".json", issues=json.dumps(issues), disabled=json.dumps({"test_kept (__main__.A)": [URL, []]}))
    imported = rankwise("disabled", "import", "issues.json", "--list", "disabled.json")
    result = pytester.runpytest_subprocess("--ranks-disabled=disabled.json", "-n", "2")
    result.assert_outcomes(passed=2)
    for output in (imported.stderr, result.stdout.str()):
        assert "did you mean linux?" in output
        assert "test_gone (__main__) matches no collected test" in output
        assert "test_elsewhere (__main__) matches" not in output
    assert json.loads((pytester.path / "disabled.json").read_text())["test_kept (__main__.A)"] == [URL, []]


def test_a_damaged_list_is_refused_and_kept(tmp_path):
    (tmp_path / "issue").write_text(PASTED)
    (tmp_path / "list").write_text("{broken")
    assert_refused(rankwise("disabled", "import", "issue", "--list", "list", cwd=tmp_path), "not valid JSON")
    assert (tmp_path / "list").read_text() == "{broken"


def test_rerunning_sorts_the_disabled_tests(pytester):
    pytester.makepyfile("""
        import pytest

        def test_enabled(): raise AssertionError
        def test_broken(): raise AssertionError
        def test_mended(): assert __name__

        @pytest.mark.ranks(1)
        def test_unsteady():
            with open("runs", "a") as runs:
                assert runs.write("x") and runs.tell() != 2
    """)
    rows = {f"test_{name} (__main__)": ["1", URL, []] for name in ("broken", "mended", "unsteady")}
    pytester.makefile(".json", disabled=json.dumps(rows))
    result = pytester.runpytest_subprocess(
        "--ranks-disabled=disabled.json", "--ranks-rerun-disabled", "--ranks-reruns=3"
    )
    result.assert_outcomes(passed=5, failed=4, deselected=1)
    result.stdout.fnmatch_lines(
        ["still failing: *broken (0 of 3*", "ready to enable: *mended (3 of 3*", "flaky: *unsteady (2 of 3*"]
    )


@pytest.mark.parametrize(
    "repo", ["me/it", "https://github.com/me/it/", "git@github.com:me/it.git", "github.com/me/it/issues"]
)
def test_a_repository_may_be_given_by_its_url(tmp_path, repo):
    (tmp_path / "issue").write_text("DISABLED test_x (__main__.T) #12")
    done = rankwise("disabled", "import", "issue", "--list", "list.json", "--repo", repo, cwd=tmp_path)
    assert done.stdout.split()[-1] == "https://github.com/me/it/issues/12"
