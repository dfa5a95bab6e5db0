"""A report for a bot: as JSON, and as Markdown in which a test's name or error stays text."""

import re
from collections import Counter
from collections.abc import Sequence
from typing import Any

from rankwise.ci.comparison import Changes, by_cause
from rankwise.records.results import OUTCOMES, Result

TITLE = "## rankwise report"
# GitHub refuses a job's summary of over 1 MiB.
_SHOWN_ROWS, _SHOWN_TESTS, _SHOWN_CHARACTERS = 50, 3, 400


def totals(changes: Changes) -> dict[str, int]:
    counts = Counter(result.outcome for result in changes.latest)
    return {outcome: counts[outcome] for outcome in OUTCOMES}


def totals_words(changes: Changes) -> str:
    return ", ".join(f"{count} {outcome}" for outcome, count in totals(changes).items() if count) or "no results"


def as_json(changes: Changes) -> dict[str, Any]:
    def failures(results: Sequence[Result]) -> list[dict[str, Any]]:
        keys = ("test", "signature", "message", "rerun", "torch", "backend")
        return [{key: getattr(result, key) for key in keys} for result in results]

    names = ("vanished", "newly_skipped", "newly_disabled", "flaky", "fixed", "unfinished")
    return {
        "schema": 1,
        "needs_attention": changes.needs_attention,
        "totals": totals(changes),
        "newly_failing": failures(changes.newly_failing),
        "still_failing": failures(changes.still_failing),
        **{name: [result.test for result in getattr(changes, name)] for name in names},
        "missing_shards": list(map(str, changes.missing_shards)),
        "usage_grown": changes.grown,
        "slower": [each._asdict() for each in changes.slower],
    }


def as_markdown(changes: Changes) -> str:
    sections = {}
    for title, failures in (("newly failing", changes.newly_failing), ("still failing", changes.still_failing)):
        sections[f"{title} ({len(failures)})"] = [
            f"{len(group)} × {_text(cause)} in {', '.join(_text(each.test) for each in group[:_SHOWN_TESTS])}"
            + (", and others" if group[_SHOWN_TESTS:] else "")
            for cause, group in by_cause(failures)
        ]
    sections |= {f"{title} ({len(rows)})": list(map(_text, rows)) for title, rows in changes.lists().items()}
    verdict = "**Needs attention:**" if changes.needs_attention else "Nothing needs attention:"
    parts = [TITLE, f"{verdict} {totals_words(changes)}"]
    for title, rows in sections.items():
        more = [f"and {len(rows) - _SHOWN_ROWS} more"] if rows[_SHOWN_ROWS:] else []
        parts += (
            [f"### {title.capitalize()}", "\n".join(f"- {row}" for row in rows[:_SHOWN_ROWS] + more)] if rows else []
        )
    return "\n\n".join(parts) + "\n"


def _text(text: str) -> str:
    """A code span, which nothing in it can end. There, a mention, a link or a tag does nothing."""
    line = "".join(each if each.isprintable() else " " for each in text[:_SHOWN_CHARACTERS])
    fence = "`" * (1 + max(map(len, re.findall("`+", line)), default=0))
    return f"{fence} {line} {fence}"
