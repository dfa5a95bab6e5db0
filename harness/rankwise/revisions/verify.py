"""Run tests on the installed torch and on a patched overlay, and say whether the patch is a fix."""

import shlex
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from rankwise.ranks.machine import usable_cores
from rankwise.ranks.seeds import new_job_seed, new_run_seed
from rankwise.records.errors import UsageError
from rankwise.records.results import Result, read_results
from rankwise.records.usage import growth
from rankwise.revisions.commands import run_logged
from rankwise.revisions.overlay import installed_torch, isolated_environment
from rankwise.revisions.patch import Patch, apply_to_overlay
from rankwise.revisions.workspace import Workspace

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
        return bool(self.fixed) and not self.still_failing and not self.broken

    def summary(self) -> str:
        """The outcome in Markdown, for the pull request."""
        groups = {"fixed": self.fixed, "still failing": self.still_failing, "broken": self.broken}
        changed = [test for tests in groups.values() for test in tests]
        counts = ", ".join(f"{len(tests)} {name}" for name, tests in groups.items())
        verdict = "Fix verified" if self.verified else "Fix not verified"
        why = "" if self.fixed or self.still_failing else " No selected test failed before the patch."
        torch = next(iter(self.before.values()))[0].torch
        lines = [
            f"**{verdict}** on torch {torch}: {counts}, {len(self.before.keys() - set(changed))} unchanged.{why}",
            "",
            f"Patched: {', '.join(map(_code, self.patch.torch_files))}",
            *([f"On both sides: {', '.join(map(_code, self.test_files))}"] if self.test_files else []),
            *([f"Set aside: {', '.join(map(_code, self.set_aside))}"] if self.set_aside else []),
            f"Tests: {_code(shlex.join(_command(self.arguments)))}"
            + (f", {self.repeat} times" if self.repeat > 1 else ""),
        ]
        if changed:
            lines += ["", "| | test | before | after |", "|---|---|---|---|"]
        for name, tests in groups.items():
            for test in tests:
                after = ", ".join([_cell(self.after.get(test)), *(f"but {each}" for each in self._growth(test)[:1])])
                lines.append(f"| {name} | {_code(test)} | {_cell(self.before.get(test))} | {after} |")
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
    text: str, checkout: Path | None, arguments: Sequence[str], repeat: int, work: Path, progress: Callable[[str], None]
) -> Verification:
    """Run the tests before and after a patch. `text` is the patch, and `checkout` the working tree that has it."""
    overlay = work / "overlay"
    overlay.mkdir()
    patch = apply_to_overlay(text, overlay, checkout)
    helpers_only = work / "helpers" if patch.test_helpers else None
    if helpers_only:  # Or a new test would fail before the patch for want of its helper, whatever the fix does.
        helpers_only.mkdir()
        patch.overlay(patch.test_helpers, helpers_only)
    # Both sides get the same hash seeds and random states, or luck could pass for a fix.
    seeds = [new_job_seed(new_run_seed(usable_cores())) for _ in range(repeat)]
    sides: list[ResultsByTest] = []
    for name, root in (("before", helpers_only), ("after", overlay)):
        sides.append({})
        (work / name).mkdir()
        # Each side has its own, so that what one's tests write does not reach the other.
        workspace = Workspace.make(patch, work / name / "tests")
        for turn, seed in enumerate(seeds):
            progress(f"{name}: running the tests" + (f" ({turn + 1} of {repeat})" if repeat > 1 else ""))
            for result in _run_tests(arguments, workspace, work / name, seed, root, is_before=name == "before"):
                sides[-1].setdefault(result.test, []).append(result)
        _refuse_unpatched_tests(workspace, sides[-1])
    return Verification(patch, [*patch.test_helpers, *workspace.applied], arguments, repeat, *sides)


def _refuse_unpatched_tests(workspace: Workspace, side: ResultsByTest) -> None:
    """Refuse a run of test files that the patch changes but does not fit. It would judge other tests."""
    files = {test.partition("::")[0] for test in side}
    for path, error in workspace.refused:
        if path.exists() and any(str(path).endswith(f"/{file}") for file in files):
            raise UsageError(f"the patch does not apply to the tests here: {error}")


def _run_tests(
    arguments: Sequence[str], workspace: Workspace, folder: Path, seed: int, overlay: Path | None, is_before: bool
) -> list[Result]:
    """Run the tests once, on the torch in `overlay` or else on the installed one."""
    file = folder / f"{seed}.jsonl"
    # Expected failures and disabled tests must really run: they are what a fix is for.
    environment = isolated_environment(folder, overlay) | {"REENABLED_ISSUES": "*"}
    environment.pop("EXPECTTEST_ACCEPT", None)  # It would rewrite the tests until they pass.
    words = _command(arguments)
    is_pytest = words[0] == "pytest"
    if is_pytest:
        own = ["--runxfail", "-p", "rankwise.plugin.expected_failures", "--maxfail=0"]
        own += ["--continue-on-collection-errors", f"--override-ini=cache_dir={folder / 'cache'}"]
        command = [
            "pytest",
            f"--ranks-seed={seed}",
            *map(workspace.argument, words[1:]),
            *own,
            f"--ranks-results={file}",
        ]
    else:
        command = [*words, f"--results={file}"]
    directory = workspace.directory if is_pytest else Path.cwd()
    status, output = run_logged([sys.executable, "-m", *command], directory, environment, folder / "log")
    results = [result for result in read_results(file) if not result.is_placeholder] if file.exists() else []
    # `ops` has status 2 where torch declines every trial, and the patch may be the missing rule.
    is_declined = not is_pytest and all(result.outcome == "skipped" for result in results)
    # After the patch, a run that ends early is the patch's doing: its missing tests count against it.
    if is_before and (not results or (status not in (0, 1) and not is_declined)):
        last = [line for line in output.splitlines() if line.strip() and not line.startswith((" ", "="))][-1:]
        why = "selected no test" if status == 5 else f"ended with status {status}: {''.join(last)}"
        raise UsageError(f"before the patch, {words[0]} {why}")
    expected = str(overlay / "torch" if overlay else installed_torch())
    for result in results:
        if others := set(result.torch_paths) - {expected}:
            raise UsageError(f"{result.test} imported torch from {others.pop()}, not from {expected}")
    return results
