"""Which tests of the suite reach which lines of torch, by coverage.py."""

import itertools
import os
import subprocess
import sys
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from coverage import Coverage

from rankwise.records.results import read_results

ROOT = Path(__file__).parents[1]
SETTINGS = Path(__file__).with_name("torch.coveragerc")


def measure(folder: Path, arguments: Sequence[str]) -> int:
    """Run tests, and add what they reach to what `folder` holds."""
    folder.mkdir(parents=True, exist_ok=True)
    coverage = ["--cov", f"--cov-config={SETTINGS}", "--cov-context=test", "--cov-append", "--cov-report="]
    command = [sys.executable, "-m", "pytest", *coverage, f"--ranks-results={folder / 'results.jsonl'}", *arguments]
    return subprocess.run(command, cwd=ROOT, env=os.environ | {"COVERAGE_FILE": str(folder / "coverage")}).returncode


class Reach:
    def __init__(self, folder: Path) -> None:
        self.coverage = Coverage(data_file=str(folder / "coverage"), config_file=str(SETTINGS))
        self.coverage.load()
        latest = {result.test: result for result in read_results(folder / "results.jsonl")}
        # Only a test that passes can catch anything.
        self.seconds = {test: result.seconds for test, result in latest.items() if result.outcome == "passed"}
        self.files = sorted(map(Path, self.coverage.get_data().measured_files()))

    def statements(self, file: Path) -> set[int]:
        """The first lines of those that can run on the CPU, whether or not a test reaches them."""
        return set(self.coverage.analysis2(str(file))[1])

    def tests_of(self, file: Path, lines: Sequence[int]) -> list[str]:
        """The quickest cell of each test comes first, then the second quickest of each, and so on."""
        contexts = self.coverage.get_data().contexts_by_lineno(str(file))
        tests = {context.rpartition("|")[0] for line in lines for context in contexts.get(line, ())}
        cells: dict[str, list[str]] = defaultdict(list)
        for test in sorted(tests & self.seconds.keys(), key=lambda test: (self.seconds[test], test)):
            cells[test.partition("[")[0]].append(test)
        return [test for turn in itertools.zip_longest(*cells.values()) for test in turn if test]
