"""What a patch has fixed and broken, from the tests' results before and after it."""

import shlex
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from importlib.metadata import version

from rankwise.records.results import Result
from rankwise.records.usage import growth
from rankwise.revisions.patch import Patch
from rankwise.revisions.side import command_of

_CELL_WIDTH = 100
# Each test's results, one for each repetition in which it ran.
ResultsByTest = dict[str, list[Result]]


@dataclass(frozen=True)
class Verification:
    """The tests' results before and after a patch."""

    patch: Patch
    # The patch's test files that both sides had.
    test_files: Sequence[str]
    arguments: Sequence[str]
    repeat: int
    before: ResultsByTest
    after: ResultsByTest
    only_regressions: bool = False
    # What to say of the tests that did not run, and the changed lines that no test reaches.
    notes: Sequence[str] = ()
    unreached: Sequence[str] = ()

    def _failed_before(self, test: str) -> bool:
        return any(result.failed or result.outcome == "xfailed" for result in self.before.get(test, ()))

    def _passes_after(self, test: str) -> bool:
        passes = ["passed"] * self.repeat
        skips = ["skipped"] * self.repeat
        if test in self.after:
            return [result.outcome for result in self.after[test]] == passes
        # A file that failed to collect is fixed if a test in it passes, and the others pass or skip.
        inside = [[r.outcome for r in results] for name, results in self.after.items() if name.startswith(f"{test}::")]
        return passes in inside and all(outcomes in (passes, skips) for outcomes in inside)

    def _growth(self, test: str) -> list[str]:
        pairs = zip(self.before.get(test, ()), self.after.get(test, ()), strict=False)
        return next(filter(None, (growth(before.usage, after.usage) for before, after in pairs)), [])

    @property
    def set_aside(self) -> list[str]:
        return [path for path in self.patch.paths if path not in (*self.patch.torch_files, *self.test_files)]

    @property
    def fixed(self) -> list[str]:
        return [test for test in self.before if self._failed_before(test) and self._passes_after(test)]

    @property
    def still_failing(self) -> list[str]:
        return [test for test in self.before if self._failed_before(test) and not self._passes_after(test)]

    @property
    def broken(self) -> list[str]:
        def is_broken(test: str) -> bool:
            if any(result.outcome == "passed" for result in self.before.get(test, ())):
                return not self._passes_after(test) or bool(self._growth(test))
            return any(result.failed for result in self.after.get(test, ()))

        return [test for test in self.before | self.after if not self._failed_before(test) and is_broken(test)]

    @property
    def verified(self) -> bool:
        return not self.broken and (self.only_regressions or (bool(self.fixed) and not self.still_failing))

    def summary(self) -> str:
        """The outcome in Markdown, for the pull request."""
        groups = {"fixed": self.fixed, "still failing": self.still_failing, "broken": self.broken}
        changed = [test for tests in groups.values() for test in tests]
        counts = ", ".join(f"{len(tests)} {name}" for name, tests in groups.items())
        verdict = "Fix verified" if self.verified else "Fix not verified"
        why = "" if self.fixed or self.still_failing else " No selected test failed before the patch."
        if self.only_regressions:
            verdict, why = "No regression" if self.verified else "Regression", ""
        torch = next((results[0].torch for results in self.before.values()), version("torch"))
        lines = [
            f"**{verdict}** on torch {torch}: {counts}, {len(self.before.keys() - set(changed))} unchanged.{why}",
            "",
            f"Patched: {', '.join(map(_code, self.patch.torch_files))}",
            *([f"On both sides: {', '.join(map(_code, self.test_files))}"] if self.test_files else []),
            *([f"Set aside: {', '.join(map(_code, self.set_aside))}"] if self.set_aside else []),
            f"Tests: {_code(shlex.join(command_of(self.arguments)))}"
            + (f", {self.repeat} times" if self.repeat > 1 else ""),
            *self.notes,
            *([f"No test reaches: {', '.join(map(_code, self.unreached))}"] if self.unreached else []),
        ]
        if changed:
            lines += ["", "| | test | before | after |", "|---|---|---|---|"]
        for name, tests in groups.items():
            for test in tests:
                after = ", ".join([_cell(self.after.get(test)), *(f"but {each}" for each in self._growth(test)[:1])])
                lines.append(f"| {name} | {_code(test)} | {_cell(self.before.get(test))} | {after} |")
        return "\n".join(lines)


def _code(text: str) -> str:
    return "`" + text.replace("`", "'").replace("|", "\\|").replace("\n", " ") + "`"


def _cell(results: list[Result] | None) -> str:
    if not results:
        return "did not run"
    worst = next((result for result in results if result.outcome != "passed"), results[0])
    times = f" {sum(r.outcome == worst.outcome for r in results)} of {len(results)}" if len(results) > 1 else ""
    cause = textwrap.shorten(
        worst.signature or "", _CELL_WIDTH, placeholder=" ...", break_long_words=False, break_on_hyphens=False
    )
    return worst.outcome + times + (f": {_code(cause)}" if cause else "")
