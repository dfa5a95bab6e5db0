"""One side of a verification: the tests on one torch, before or after the patch."""

import itertools
import pickle
import sys
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from rankwise.records.errors import UsageError
from rankwise.records.gate import OPTION, Gate
from rankwise.records.results import Result, read_results
from rankwise.revisions.commands import run_logged
from rankwise.revisions.overlay import installed_torch, isolated_environment
from rankwise.revisions.reach_map import ReachMap
from rankwise.revisions.workspace import Workspace

_OF_THE_SYSTEM = ("/proc/", "/sys/", "/dev/", "/etc/", "/usr/", "/run/")


def command_of(arguments: Sequence[str]) -> list[str]:
    return list(arguments) if list(arguments[:2]) == ["rankwise", "ops"] else ["pytest", *arguments]


class Side:
    """Runs the tests on the torch in `overlay`, or else on the installed one. `folder` is its own."""

    def __init__(
        self, arguments: Sequence[str], workspace: Workspace, folder: Path, overlay: Path | None, is_before: bool
    ) -> None:
        self.arguments = arguments
        self.workspace = workspace
        self.folder = folder
        self.overlay = overlay
        self.is_before = is_before
        # The output of all its runs.
        self.output = ""
        self.has_stopped_early = False
        # Of the last `update`. The map keeps none.
        self.collection_errors: list[Result] = []
        self._numbers = itertools.count()

    def new_gate(self, **fields: Any) -> Gate:
        (folder := self.folder / f"gate-{next(self._numbers)}").mkdir()
        return Gate(folder, **fields)

    def update(self, known: ReachMap, records_lines: bool) -> set[str]:
        """Run the tests that the map lacks, and give their names."""
        known.forget_stale(self.workspace.locate)
        gate = self.new_gate(left_out=set(known.tests), records_reach=True, records_lines=records_lines)
        results = self.run(known.seed, gate)
        if not gate.collected.exists():
            raise UsageError("before the patch, pytest collected no tests")
        if not known.learn(gate, results, self._users_path):
            return self.update(known, records_lines)
        self.collection_errors = [result for result in results if result.test not in known.tests]
        # Recording slows a test down. A failure that came of that would excuse a regression.
        if records_lines and (failed := {result.test for result in results if result.failed} & known.tests.keys()):
            for result in self.run(known.seed, self.new_gate(left_out=known.tests.keys() - failed)):
                if result.test in failed and not result.failed:
                    known.tests[result.test] = replace(known.tests[result.test], result=result, lines=None)
        return {result.test for result in results}

    def _users_path(self, file: str) -> str | None:
        path, workspace = Path(file), self.workspace
        if workspace.copy != workspace.original and path.is_relative_to(workspace.copy):
            return str(workspace.original / path.relative_to(workspace.copy))
        is_foreign = path.is_relative_to(self.folder.parent) or file.startswith(_OF_THE_SYSTEM)
        return None if is_foreign or path.is_relative_to(installed_torch()) or not path.is_file() else file

    def run(self, seed: int, gate: Gate | None = None) -> list[Result]:
        """Run the tests once."""
        file = self.folder / f"{next(self._numbers)}.jsonl"
        # Expected failures and disabled tests must really run: they are what a fix is for.
        environment = isolated_environment(self.folder, self.overlay) | {"REENABLED_ISSUES": "*"}
        environment.pop("EXPECTTEST_ACCEPT", None)  # It would rewrite the tests until they pass.
        words = command_of(self.arguments)
        is_pytest = words[0] == "pytest"
        command = self._pytest_command(seed, gate, file) if is_pytest else [*words, f"--results={file}"]
        directory = self.workspace.directory if is_pytest else Path.cwd()
        status, output = run_logged([sys.executable, "-m", *command], directory, environment, self.folder / "log")
        self.output += output
        self.has_stopped_early = bool(gate and gate.stopped.exists())
        results = [result for result in read_results(file) if not result.is_placeholder] if file.exists() else []
        # `ops` has status 2 where torch declines every trial, and the patch may be the missing rule.
        is_declined = not is_pytest and all(result.outcome == "skipped" for result in results)
        is_empty = not (results or (gate and gate.left_out))
        # After the patch, a run that ends early is the patch's doing: its missing tests count against it.
        if self.is_before and (is_empty or (status not in (0, 1) and not is_declined)):
            last = [line for line in output.splitlines() if line.strip() and not line.startswith((" ", "="))][-1:]
            why = "selected no test" if status == 5 else f"ended with status {status}: {''.join(last)}"
            raise UsageError(f"before the patch, {words[0]} {why}")
        expected = str(self.overlay / "torch" if self.overlay else installed_torch())
        for result in results:
            if others := set(result.torch_paths) - {expected}:
                raise UsageError(f"{result.test} imported torch from {others.pop()}, not from {expected}")
        self.refuse_unpatched_tests([result.test for result in results])
        return results

    def _pytest_command(self, seed: int, gate: Gate | None, results: Path) -> list[str]:
        own = ["--runxfail", "-p", "rankwise.plugin.expected_failures", "--maxfail=0", f"--ranks-results={results}"]
        own += ["--continue-on-collection-errors", f"--override-ini=cache_dir={self.folder / 'cache'}"]
        if gate:
            (gate.folder / "gate").write_bytes(pickle.dumps(gate))
            own += ["-p", "rankwise.plugin.gate", f"{OPTION}={gate.folder / 'gate'}", f"--basetemp={gate.folder / 't'}"]
        return ["pytest", f"--ranks-seed={seed}", *map(self.workspace.argument, self.arguments), *own]

    def refuse_unpatched_tests(self, tests: Sequence[str]) -> None:
        """Refuse a run of test files that the patch changes but does not fit. It would judge other tests."""
        files = {test.partition("::")[0] for test in tests}
        for path, error in self.workspace.refused:
            if path.exists() and any(str(path).endswith(f"/{file}") for file in files):
                raise UsageError(f"the patch does not apply to the tests here: {error}")
