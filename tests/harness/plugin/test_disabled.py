import json

import pytest

from commands import rankwise_in_process

URL = "https://github.com/pytorch/pytorch/issues/113781"
KEY = "test_2d_fsdp_tp_ac_compile (__main__.TestDTensorCompileE2E)"
ISSUE = f"DISABLED {KEY} #113781\nPlatforms: linux, mac"
TESTS = """
    import os, pytest

    class TestDTensorCompileE2ECPU:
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

    pytester.makefile(".txt", issue=ISSUE)
    imported = rankwise_in_process("disabled", "import", "issue.txt", "--list", "disabled.json")
    assert (imported.returncode, imported.stderr) == (0, "")
    assert json.loads((pytester.path / "disabled.json").read_text()) == {KEY: ["113781", URL, ["linux", "mac"]]}
    monkeypatch.setenv("DISABLED_TESTS_FILE", "disabled.json")
    monkeypatch.setenv("PR_BODY", "Fixes #1137810, and is related to #113781")
    skipping = run("off")
    skipping.assert_outcomes(skipped=2, passed=1)
    assert URL in skipping.stdout.str()
    assert rankwise_in_process("report", "off", "--against", "red").returncode == 0

    (pytester.path / "fixed").touch()
    monkeypatch.setenv("PR_BODY", "Hash lazily.\r\n\r\nFixes #113781")
    run("green").assert_outcomes(passed=3)
    assert "fixed (2)" in rankwise_in_process("report", "green", "--against", "off").stdout


def test_mistakes_are_reported_and_disable_nothing(pytester):
    pytester.makepyfile("def test_here(): assert __name__\ndef test_elsewhere(): assert __name__")
    platforms = {"test_here": "linx", "test_elsewhere": "rocm", "test_gone": ""}
    issues = [{"number": 1, "title": f"DISABLED {name}", "body": f"Platforms: {on}"} for name, on in platforms.items()]
    pytester.makefile(".json", issues=json.dumps(issues), disabled=json.dumps({"test_kept (__main__.A)": [URL, []]}))
    imported = rankwise_in_process("disabled", "import", "issues.json", "--list", "disabled.json")
    result = pytester.runpytest_subprocess("--ranks-disabled=disabled.json", "-n", "2")
    result.assert_outcomes(passed=2)
    for output in (imported.stderr, result.stdout.str()):
        assert "did you mean linux?" in output
        assert "test_gone (__main__) matches no collected test" in output
        assert "test_elsewhere (__main__) matches" not in output
    assert json.loads((pytester.path / "disabled.json").read_text())["test_kept (__main__.A)"] == [URL, []]


@pytest.mark.periodic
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


def test_reruns_alone_repeat_the_selected_tests(pytester):
    pytester.makepyfile("""
        import pytest

        def test_steady(): assert __name__
        def test_left_out(): raise AssertionError

        @pytest.mark.ranks(1)
        def test_unsteady():
            with open("runs", "a") as runs:
                assert runs.write("x") and runs.tell() != 2
    """)
    result = pytester.runpytest_subprocess("--ranks-reruns=3", "-k", "steady")
    result.assert_outcomes(passed=5, failed=1, deselected=1)
    result.stdout.fnmatch_lines(["0 of 3 failed: *test_steady", "1 of 3 failed: *test_unsteady"])
