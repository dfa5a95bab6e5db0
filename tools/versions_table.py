"""Print the table of docs/torch-versions.md, from the suite's results on several torch versions.

python tools/versions_table.py RESULTS...
"""

import sys
from collections import Counter, defaultdict
from pathlib import Path

from packaging.version import Version

from rankwise.records.results import Result, read_results


def row(version: str, results: list[Result]) -> str:
    outcomes = Counter(result.outcome for result in results)
    counts = [outcomes["passed"], outcomes["skipped"], sum(result.failed for result in results), outcomes["xfailed"]]
    return f"| {version} | {' | '.join(map(str, counts))} |"


def main() -> None:
    latest: dict[str, dict[str, Result]] = defaultdict(dict)
    for path in sys.argv[1:]:
        for result in read_results(Path(path)):
            if result.backend:
                latest[Version(result.torch).public][result.test] = result
    print("| torch | pass | skip | fail | expected failures |\n|---|---|---|---|---|")
    for version in sorted(latest, key=Version):
        print(row(version, list(latest[version].values())))


if __name__ == "__main__":
    main()
