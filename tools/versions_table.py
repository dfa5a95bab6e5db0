"""Write docs/torch-versions.md from the suite's results on several torch versions.

python tools/versions_table.py RESULTS... > docs/torch-versions.md
"""

import re
import sys
from collections import Counter, defaultdict
from pathlib import Path

from packaging.version import Version

from rankwise.records.results import Result, read_results

INTRODUCTION = """\
# What works on which torch

`tools/versions_table.py` generates this page from the results of
`pytest tests/distributed --ranks-results FILE` on each version (x86-64 Linux, CPU, Gloo). The column of 2.13.0 also has
the periodic tests. Operators are on [the page of bugs](torch-bugs.md).
A cell counts the tests that pass, and names the [known bug](torch-bugs.md) behind each expected failure.
"""


def row_of(test: str) -> str:
    name = test.rpartition("::")[2]
    if match := re.match(r"test_recipe\[(\w+)-(\w+)", name):
        return f"test_recipe: {match[1]}{', with TP' if 'tp' in match[2] else ''}"
    return "TestSymIntSpec" if "TestSymIntSpec" in test else name.partition("[")[0]


def cell(results: list[Result]) -> str:
    def why(result: Result) -> str:
        reason: str = (result.details or {}).get("reason", "xfailed")
        return reason.partition(":")[0] if result.outcome == "xfailed" else f"**{result.outcome}**"

    others = Counter(why(result) for result in results if result.outcome != "passed")
    passed = f"{len(results) - others.total()} of {len(results)}"
    return "; ".join([passed, *(f"{count} {reason}" for reason, count in others.items())])


def main() -> None:
    latest = {(r.test, Version(r.torch).public): r for path in sys.argv[1:] for r in read_results(Path(path))}
    table: dict[str, dict[str, list[Result]]] = defaultdict(lambda: defaultdict(list))
    for (test, version), result in sorted(latest.items()):
        if result.backend:
            table[row_of(test)][version].append(result)
    versions = sorted({version for _, version in latest}, key=Version)
    print(INTRODUCTION)
    print(f"| test | {' | '.join(versions)} |\n|---|{'---|' * len(versions)}")
    for row, results in table.items():
        print(f"| {row} | {' | '.join(cell(results[version]) for version in versions)} |")


if __name__ == "__main__":
    main()
