"""What `explain` has found so far, as text, JSON and Markdown."""

import platform
import re
from dataclasses import asdict, dataclass, field
from typing import Any

from rankwise.diagnose.trials import CheckConfig
from rankwise.internals.compiler_parts import Part, lines_that_switch_off
from rankwise.records.known_bugs import describe_matches, matching_bugs
from rankwise.records.verdict import Location, Verdict


@dataclass
class Explanation:
    """All that is known of a failure. It fills up step by step, so an interrupted run still has something to say."""

    original: CheckConfig
    verdict: Verdict
    # The smallest check that still fails alike, the features that it needs, and what it could do without.
    smallest: CheckConfig
    needed: list[str] = field(default_factory=list)
    dropped: list[str] = field(default_factory=list)
    # The verdict with each backend.
    ladder: dict[str, str] = field(default_factory=dict)
    first_bad_backend: str | None = None
    culprit: Part | None = None
    # How the user's own recipe still fails with the culprit switched off.
    remaining_failure: str | None = None
    searched_parts: bool = False
    location: Location | None = None
    # The location in words, or why there is none.
    where: str | None = None
    passing_commands: list[str] = field(default_factory=list)
    reproducer: str | None = None
    reproducer_note: str | None = None
    # Why the search ended early, if it did.
    stopped: str | None = None
    trials: int = 0

    def as_json(self) -> dict[str, Any]:
        return self.verdict.as_json() | {
            "first_bad_backend": self.first_bad_backend,
            "culprit": self.culprit and str(self.culprit),
            "workaround": self.culprit and lines_that_switch_off(self.culprit),
            "smallest_command": None if self.verdict.passed else self.smallest.command,
            "ladder": self.ladder,
            "location": self.location and asdict(self.location),
            "passing_neighbours": self.passing_commands,
            "known_bugs": [bug.name for bug in matching_bugs(self.verdict)],
            "trials": self.trials,
            "stopped": self.stopped,
        }

    def sections(self) -> list[tuple[str, str]]:
        """The title and the text of each section that has something to say."""
        verdict = self.verdict
        if verdict.passed:
            return []
        lists = {"needs": self.needed, "does not need": self.dropped}
        features = [f"{title}: {', '.join(names)}" for title, names in lists.items() if names]
        backends = [
            f"{backend:<28}{result}{'   <- first bad backend' if backend == self.first_bad_backend else ''}"
            for backend, result in self.ladder.items()
        ]
        culprit = "none confirmed" if self.searched_parts else ""
        if self.culprit:
            culprit = f"{self.culprit}\nThe smallest command passes with it alone switched off, by these lines:\n\n"
            culprit += lines_that_switch_off(self.culprit).rstrip()
            if self.remaining_failure:
                culprit += f"\n\nYour own recipe then meets another failure: {self.remaining_failure}"
        sections = {
            "first to fail": f"rank {verdict.first_rank}" if verdict.first_rank is not None else "",
            "ranks": verdict.detail.strip() if verdict.verdict in ("hang", "crash") else "",
            "smallest failing command": "\n".join([self.smallest.command, *features]),
            "backends": "\n".join(backends),
            "culprit": culprit,
            "where": self.where or "",
            "known": "\n".join(describe_matches(verdict)),
            "passes today": "\n".join(self.passing_commands),
            "reproducer": self.reproducer_note or "",
            "stopped early": self.stopped or "",
        }
        return [(title, text) for title, text in sections.items() if text]

    def __str__(self) -> str:
        blocks = [f"{title}:\n  " + text.replace("\n", "\n  ") for title, text in self.sections()]
        return "\n".join([str(self.verdict), *blocks])

    def as_markdown(self) -> str:
        verdict = self.verdict
        versions = f"torch {verdict.torch}\nPython {platform.python_version()} on {platform.platform()}"
        parts = [("What happens", f"$ {self.original.command}\n{verdict}"), *self.sections()]
        if verdict.verdict == "error":
            parts.append(("Traceback", verdict.detail))
        if self.reproducer:
            parts.append(("Script", self.reproducer))
        parts.append(("Versions", f"{versions}\nprocess group: {verdict.ranks_backend}"))
        title = f"# {verdict.verdict}" + (f" in the {verdict.stage} stage" if verdict.stage else "")
        return "\n\n".join([title, *(f"## {name.capitalize()}\n\n{_fenced(text)}" for name, text in parts)]) + "\n"


def _fenced(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{text.strip()}\n{fence}"
