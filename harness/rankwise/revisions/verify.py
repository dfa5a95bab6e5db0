"""Run tests on the installed torch and on a patched overlay, and say whether the patch is a fix."""

import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rankwise.records.errors import UsageError
from rankwise.records.results import Result, read_results
from rankwise.revisions.commands import run_logged
from rankwise.revisions.overlay import installed_torch, isolated_environment
from rankwise.revisions.patch import Applied, apply_to_overlay

# Each test's results, one for each repetition in which it ran.
Side = dict[str, list[Result]]


@dataclass(frozen=True)
class Verification:
    applied: Applied
    arguments: Sequence[str]
    repeat: int
    before: Side
    after: Side

    def _failed_before(self, test: str) -> bool:
        return any(result.failed or result.outcome == "xfailed" for result in self.before.get(test, ()))

    def _passes_after(self, test: str) -> bool:
        # A file that failed to collect is mended if the tests in it pass.
        inside = [name for name in self.after if name.startswith(f"{test}::")] if test not in self.after else [test]
        outcomes = [[result.outcome for result in self.after[name]] for name in inside]
        return bool(inside) and all(each == ["passed"] * self.repeat for each in outcomes)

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
                return not self._passes_after(test)
            return any(result.failed for result in self.after.get(test, ()))

        return [test for test in self.before | self.after if not self._failed_before(test) and is_broken(test)]

    @property
    def verified(self) -> bool:
        return bool(self.fixed) and not self.still_failing and not self.broken

    def summary(self) -> str:
        """In Markdown, for the pull request."""
        groups = {"fixed": self.fixed, "still failing": self.still_failing, "broken": self.broken}
        changed = [test for tests in groups.values() for test in tests]
        counts = ", ".join(f"{len(tests)} {name}" for name, tests in groups.items())
        verdict = "Fix verified" if self.verified else "Fix not verified"
        why = "" if self.fixed or self.still_failing else " No selected test failed before the patch."
        torch = next(iter(self.before.values()))[0].torch
        lines = [
            f"**{verdict}** on torch {torch}: {counts}, {len(self.before.keys() - set(changed))} unchanged.{why}",
            "",
            f"Patched: {', '.join(map(_code, self.applied.files))}",
            *([f"Set aside: {', '.join(map(_code, self.applied.set_aside))}"] if self.applied.set_aside else []),
            f"Tests: {_code(shlex.join(_command(self.arguments)))}"
            + (f", {self.repeat} times" if self.repeat > 1 else ""),
        ]
        if changed:
            lines += ["", "| | test | before | after |", "|---|---|---|---|"]
        for name, tests in groups.items():
            lines += [
                f"| {name} | {_code(t)} | {_cell(self.before.get(t))} | {_cell(self.after.get(t))} |" for t in tests
            ]
        return "\n".join(lines)


def _command(arguments: Sequence[str]) -> list[str]:
    return list(arguments) if list(arguments[:2]) == ["rankwise", "ops"] else ["pytest", *arguments]


def _code(text: str) -> str:
    return "`" + text.replace("`", "'").replace("|", "\\|").replace("\n", " ") + "`"


def _cell(results: list[Result] | None) -> str:
    if not results:
        return "did not run"
    worst = next((result for result in results if result.outcome != "passed"), results[0])
    times = f" {sum(r.outcome == worst.outcome for r in results)} of {len(results)}" if len(results) > 1 else ""
    return worst.outcome + times + (f": {_code(worst.signature[:90])}" if worst.signature else "")


def verify_fix(
    patch: str, arguments: Sequence[str], repeat: int, work: Path, progress: Callable[[str], None]
) -> Verification:
    overlay = work / "overlay"
    overlay.mkdir()
    applied = apply_to_overlay(patch, overlay)
    sides: list[Side] = []
    for name, root in (("before", None), ("after", overlay)):
        sides.append({})
        for turn in range(repeat):
            progress(f"{name}: running the tests" + (f" ({turn + 1} of {repeat})" if repeat > 1 else ""))
            for result in _run_tests(arguments, work / name, turn, root):
                sides[-1].setdefault(result.test, []).append(result)
    return Verification(applied, arguments, repeat, *sides)


def _run_tests(arguments: Sequence[str], folder: Path, turn: int, overlay: Path | None) -> list[Result]:
    folder.mkdir(exist_ok=True)
    file = folder / f"{turn}.jsonl"
    # Expected failures and disabled tests must really run: they are what a fix is for.
    environment = isolated_environment(folder, overlay) | {"REENABLED_ISSUES": "*"}
    own = ["--runxfail", "--maxfail=0", "--continue-on-collection-errors", f"--ranks-results={file}"]
    words = _command(arguments)
    command = [sys.executable, "-m", *words, *(own if words[0] == "pytest" else [f"--results={file}"])]
    status, output = run_logged(command, Path.cwd(), environment, folder / "log")
    results = read_results(file) if file.exists() else []
    # On the overlay, a run that ends early is the patch's doing: its missing tests count against it.
    if not overlay and (status not in (0, 1) or not results):
        last = [line for line in output.splitlines() if line.strip() and not line.startswith((" ", "="))][-1:]
        why = "selected no test" if status == 5 else f"ended with status {status}: {''.join(last)}"
        raise UsageError(f"before the patch, {words[0]} {why}")
    expected = str(overlay / "torch" if overlay else installed_torch())
    for result in results:
        if strays := set(result.torch_paths) - {expected}:
            raise UsageError(f"{result.test} imported torch from {strays.pop()}, not from {expected}")
    return results
