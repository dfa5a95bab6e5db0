"""Which tests of the suite reach which lines of torch, by coverage.py."""

import ast
import itertools
import os
import re
import subprocess
import sys
import tomllib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from coverage import Coverage

from rankwise.records.results import read_results
from rankwise.revisions.overlay import installed_torch

ROOT = Path(__file__).parents[1]
SETTINGS = Path(__file__).with_name("torch.coveragerc")
SITE = installed_torch().parent
# For each of torch's files, the patterns that choose its statements.
Area = dict[str, list[str]]
AREAS: dict[str, Area] = tomllib.loads(Path(__file__).with_name("mutant_areas.toml").read_text())


def measure(folder: Path, area: Area, arguments: Sequence[str]) -> int:
    """Run tests, and add what they reach to what `folder` holds."""
    folder.mkdir(parents=True, exist_ok=True)
    coverage = ["--cov", f"--cov-config={SETTINGS}", "--cov-context=test", "--cov-append", "--cov-report="]
    command = [sys.executable, "-m", "pytest", *coverage, f"--ranks-results={folder / 'results.jsonl'}", *arguments]
    variables = {"COVERAGE_FILE": str(folder / "coverage"), "REACH_FILES": ",".join(f"*/{file}" for file in area)}
    return subprocess.run(command, cwd=ROOT, env=os.environ | variables).returncode


def lines_of(source: str, patterns: Sequence[str]) -> set[int]:
    """All lines of the statements whose first line matches a pattern."""
    lines = source.splitlines()
    chosen: set[int] = set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.stmt) and any(re.search(pattern, lines[node.lineno - 1]) for pattern in patterns):
            chosen.update(range(node.lineno, (node.end_lineno or node.lineno) + 1))
    return chosen


class Reach:
    def __init__(self, folder: Path, area: Area) -> None:
        self.area = area
        self.coverage = Coverage(data_file=str(folder / "coverage"), config_file=str(SETTINGS))
        self.coverage.load()
        latest = {result.test: result for result in read_results(folder / "results.jsonl")}
        # Only a test that passes can catch anything.
        self.seconds = {test: result.seconds for test, result in latest.items() if result.outcome == "passed"}

    def statements(self, file: str) -> set[int]:
        """The first lines of those that can run on the CPU, whether or not a test reaches them."""
        statements = set(self.coverage.analysis2(str(SITE / file))[1])
        if patterns := self.area[file]:
            statements &= lines_of((SITE / file).read_text(encoding="utf-8"), patterns)
        return statements

    def show(self) -> None:
        """Print how many of each file's statements ran."""
        reached = total = 0
        for file in self.area:
            statements = self.statements(file)
            ran = statements.difference(self.coverage.analysis2(str(SITE / file))[3])
            print(f"{len(ran):>5} of {len(statements):>5}  {file}")
            reached += len(ran)
            total += len(statements)
        print(f"{reached:>5} of {total:>5}  {reached / total:.0%}")

    def tests_of(self, file: str, lines: Sequence[int]) -> list[str]:
        """The quickest cell of each test comes first, then the second quickest of each, and so on."""
        contexts = self.coverage.get_data().contexts_by_lineno(str((SITE / file).resolve()))
        tests = {context.rpartition("|")[0] for line in lines for context in contexts.get(line, ())}
        cells: dict[str, list[str]] = defaultdict(list)
        for test in sorted(tests & self.seconds.keys(), key=lambda test: (self.seconds[test], test)):
            cells[test.partition("[")[0]].append(test)
        return [test for turn in itertools.zip_longest(*cells.values()) for test in turn if test]
