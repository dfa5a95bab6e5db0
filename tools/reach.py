"""Which tests of the suite reach which lines of torch, from the map that `verify-fix --affected` keeps."""

import ast
import contextlib
import itertools
import re
import tempfile
import tomllib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from coverage import Coverage

from rankwise.revisions.overlay import installed_torch
from rankwise.revisions.reach_map import ReachMap
from rankwise.revisions.side import Side
from rankwise.revisions.workspace import Workspace

ROOT = Path(__file__).parents[1]
SETTINGS = Path(__file__).with_name("torch.coveragerc")
SITE = installed_torch().parent
# For each of torch's files, the patterns that choose its statements.
Area = dict[str, list[str]]
AREAS: dict[str, Area] = tomllib.loads(Path(__file__).with_name("mutant_areas.toml").read_text())
MAP = "tests.map"


def measure(folder: Path, arguments: Sequence[str]) -> None:
    """Run those of the tests that the map in `folder` lacks."""
    known = ReachMap.load(folder / MAP)
    with tempfile.TemporaryDirectory() as work, contextlib.chdir(ROOT):
        (own := Path(work, "before")).mkdir()
        Side(arguments, Workspace(ROOT, ROOT), own, None, is_before=True).update(known, records_lines=True)
    known.save(folder / MAP)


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
        self.map = ReachMap.load(folder / MAP)
        results = (test.result for test in self.map.tests.values())
        # Only a test that passes can catch anything.
        self.seconds = {result.test: result.seconds for result in results if result.outcome == "passed"}

    def statements(self, file: str) -> set[int]:
        """The first lines of those that can run on the CPU, whether or not a test reaches them."""
        statements = set(Coverage(data_file=None, config_file=str(SETTINGS)).analysis2(str(SITE / file))[1])
        if patterns := self.area[file]:
            statements &= lines_of((SITE / file).read_text(encoding="utf-8"), patterns)
        return statements

    def show(self) -> None:
        """Print how many of each file's statements ran."""
        reached = total = 0
        for file in self.area:
            statements = self.statements(file)
            ran = [line for line in statements if self.map.tests_known_to_reach(file, [line])]
            print(f"{len(ran):>5} of {len(statements):>5}  {file}")
            reached += len(ran)
            total += len(statements)
        print(f"{reached:>5} of {total:>5}  {reached / total:.0%}")

    def tests_of(self, file: str, lines: Sequence[int]) -> list[str]:
        """The quickest cell of each test comes first, then the second quickest of each, and so on."""
        tests = self.map.tests_known_to_reach(file, lines)
        cells: dict[str, list[str]] = defaultdict(list)
        for test in sorted(tests & self.seconds.keys(), key=lambda test: (self.seconds[test], test)):
            cells[test.partition("[")[0]].append(test)
        return [test for turn in itertools.zip_longest(*cells.values()) for test in turn if test]
