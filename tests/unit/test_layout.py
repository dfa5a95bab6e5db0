"""The rules of CONTRIBUTING.md for where tests go."""

import multiprocessing
import os
import re
import subprocess

import pytest

from commands import ROOT

TESTS = ROOT / "tests"


@pytest.mark.parametrize(
    "start",
    [lambda: subprocess.run(["true"]), lambda: os.system("true"), lambda: multiprocessing.Process().start()],
    ids=["subprocess", "system", "multiprocessing"],
)
def test_a_unit_test_cannot_start_a_process(start):
    with pytest.raises(pytest.fail.Exception, match="starts no process"):
        start()


def test_no_test_module_imports_another():
    imports_a_test = re.compile(r"^(from|import) [\w.]*\btest_\w+", re.MULTILINE)
    assert [path for path in TESTS.rglob("*.py") if imports_a_test.search(path.read_text())] == []


def test_each_folder_of_unit_tests_mirrors_a_package():
    folders = {path.parent.relative_to(TESTS / "unit") for path in (TESTS / "unit").rglob("test_*.py")}
    assert [folder for folder in folders if not (ROOT / "harness" / "rankwise" / folder).is_dir()] == []
