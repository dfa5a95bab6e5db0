"""One self-contained HTML page for a set of results."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

from rankwise.ci.comparison import Changes, by_cause, setup_of
from rankwise.records.files import template
from rankwise.records.results import EMPTY_SHARD, OUTCOMES, Result

# A browser cannot show a table of 100,000 rows. Tests that ever failed come first, so they are the ones kept.
MAX_ROWS = 2000
MAX_RUNS = 30
MAX_PER_LIST = 200


def render_dashboard(stored: Sequence[Result], changes: Changes) -> str:
    runs: dict[str, list[Result]] = {}
    for result in sorted((each for each in stored if each.test != EMPTY_SHARD), key=lambda result: result.at):
        runs.setdefault(result.run, []).append(result)
    columns = [_column(results) for results in list(runs.values())[-MAX_RUNS:]]
    failed_or_lost = {result.test for results in runs.values() for result in results if result.failed}
    failed_or_lost |= {result.test for result in changes.vanished + changes.newly_skipped}
    tests = sorted(
        {test for column in columns for test in column["outcomes"]}, key=lambda t: (t not in failed_or_lost, t)
    )
    return template(__package__, "dashboard.html.jinja").render(
        changes=changes,
        totals=Counter(result.outcome for result in changes.latest),
        causes={"Newly failing": by_cause(changes.newly_failing), "Still failing": by_cause(changes.still_failing)},
        runs=columns,
        tallest=max((len(column["outcomes"]) for column in columns), default=1),
        tests=tests[:MAX_ROWS],
        hidden=max(len(tests) - MAX_ROWS, 0),
        outcomes=OUTCOMES,
        limit=MAX_PER_LIST,
    )


def _column(results: list[Result]) -> dict[str, Any]:
    outcomes = {result.test: result.outcome for result in results}
    return {
        "date": results[0].at[:16].replace("T", " "),
        "setup": max(map(setup_of, results), key=len),
        "outcomes": outcomes,
        "counts": Counter(outcomes.values()),
    }
