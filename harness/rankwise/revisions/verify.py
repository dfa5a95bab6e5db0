"""Run tests on the installed torch and on a patched overlay, and say what the patch does to them."""

import tempfile
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from rankwise.ranks.machine import usable_cores
from rankwise.ranks.seeds import new_job_seed, new_run_seed
from rankwise.records.errors import UsageError
from rankwise.records.results import Result
from rankwise.revisions.changes import ChangesEverything, changed_statements
from rankwise.revisions.overlay import installed_torch
from rankwise.revisions.patch import Patch, apply_to_overlay
from rankwise.revisions.reach_map import ReachMap, digest_of, map_path
from rankwise.revisions.releases import cache_folder
from rankwise.revisions.side import Side, command_of
from rankwise.revisions.verification import ResultsByTest, Verification
from rankwise.revisions.workspace import Workspace


@dataclass(frozen=True)
class Request:
    """What the user asks of `verify-fix`. `text` is the patch, and `checkout` the working tree that has it."""

    text: str
    checkout: Path | None
    arguments: Sequence[str]
    repeat: int = 1
    affected: bool = False
    only_regressions: bool = False


class Verifier:
    """Makes the overlay and the two sides in the empty folder `work`."""

    def __init__(self, request: Request, work: Path, progress: Callable[[str], None]) -> None:
        self.request = request
        self.progress = progress
        self.is_pytest = command_of(request.arguments)[0] == "pytest"
        if request.affected and not self.is_pytest:
            raise UsageError("--affected picks among pytest's tests, and cannot be used with `rankwise ops`")
        self.overlay = work / "overlay"
        self.overlay.mkdir()
        self.patch = patch = apply_to_overlay(request.text, self.overlay, request.checkout)
        helpers_only = work / "helpers" if patch.test_helpers else None
        if helpers_only:  # Or a new test would fail before the patch for want of its helper, whatever the fix does.
            helpers_only.mkdir()
            patch.overlay(patch.test_helpers, helpers_only)
        sides = []
        for name, root in (("before", helpers_only), ("after", self.overlay)):
            (work / name).mkdir()
            # Each side has its own, so that what one's tests write does not reach the other.
            workspace = Workspace.make(patch, work / name / "tests")
            sides.append(Side(request.arguments, workspace, work / name, root, is_before=name == "before"))
        self.before, self.after = sides

    def run(self) -> Verification:
        request = self.request
        test_files = [*self.patch.test_helpers, *self.after.workspace.applied]
        found = Verification(
            self.patch, test_files, request.arguments, request.repeat, {}, {}, request.only_regressions
        )
        if self.is_pytest and (request.affected or request.only_regressions):
            found = self._with_a_map(found)
        else:
            # Both sides get the same hash seeds and random states, or luck could pass for a fix.
            seeds = _new_seeds(request.repeat)
            found = replace(found, before=self._runs(self.before, seeds), after=self._runs(self.after, seeds))
        if not (found.broken or (found.still_failing and not request.only_regressions)):
            return found
        with tempfile.NamedTemporaryFile(
            "w", encoding="utf-8", prefix="rankwise-after-", suffix=".log", delete=False
        ) as log:
            log.write(self.after.output)
        return replace(found, notes=(*found.notes, f"The tracebacks are in {log.name}"))

    def _runs(self, side: Side, seeds: Sequence[int], **gate: object) -> ResultsByTest:
        results: list[Result] = []
        for turn, seed in enumerate(seeds, 1):
            which = f" ({turn} of {len(seeds)})" if len(seeds) > 1 else ""
            self.progress(f"{side.folder.name}: running the tests{which}")
            results += side.run(seed, side.new_gate(**gate) if gate else None)
        return _by_test(results)

    def _with_a_map(self, found: Verification) -> Verification:
        request = self.request
        helpers = [(path, digest_of(self.overlay / path)) for path in self.patch.test_helpers]
        path = map_path(cache_folder() / "maps", request.arguments, request.affected, helpers)
        known = ReachMap.load(path)
        had_tests = bool(known.tests)
        first_time = "running the tests, and noting what each reaches for later runs"
        self.progress(f"before: {'running the tests that are new or have changed' if had_tests else first_time}")
        fresh = self.before.update(known, records_lines=request.affected) & known.tests.keys()
        known.save(path)
        selected, unreached, notes = set(known.tests), list[str](), []
        if request.affected:
            selected, unreached = self._affected(known)
            edited = tuple(self.after.workspace.applied)
            selected |= {
                test
                for test in known.tests
                if any(f"/{each}".endswith(f"/{test.partition('::')[0]}") for each in edited)
            }
            selected |= fresh if had_tests else set()
            notes.append(f"Affected: {len(selected)} of {len(known.tests)} tests")
        if reused := selected - fresh:
            notes.append(f"Reused: {len(reused)} results from before the patch")
        self.before.refuse_unpatched_tests(list(known.tests))
        results = [test.result for name, test in known.tests.items() if name in selected]
        before = _by_test([*results, *self.before.collection_errors])
        found = replace(found, before=before, notes=notes, unreached=unreached)
        if not before:
            return found
        left_out, seeds = known.tests.keys() - selected, [known.seed, *_new_seeds(request.repeat - 1)]
        for test, more in self._runs(self.before, seeds[1:], left_out=left_out).items():
            before.setdefault(test, []).extend(more)
        stops_early = request.affected and request.only_regressions and request.repeat == 1
        must_pass = {each.test for each in results if each.outcome == "passed" and stops_early}
        seconds = {each.test: each.seconds for each in results if request.affected}
        after = self._runs(self.after, seeds, left_out=left_out, seconds=seconds, must_pass=must_pass)
        if self.after.has_stopped_early and (not_run := before.keys() - after.keys()):
            notes.append(f"Stopped after the first regressions: {len(not_run)} tests did not run")
            before = {test: own for test, own in before.items() if test in after}
        return replace(found, before=before, after=after)

    def _affected(self, known: ReachMap) -> tuple[set[str], list[str]]:
        """The tests that the patch may change, and each `file:line` of it that none is known to reach."""
        tests, unreached = set[str](), []
        for file in _judged_files(self.patch):
            old, new = installed_torch().parent / file, self.overlay / file
            try:
                if not (file.endswith(".py") and old.is_file() and new.is_file()):
                    raise ChangesEverything
                statements = changed_statements(*(each.read_text("utf-8", "replace") for each in (old, new)))
            except ChangesEverything:
                tests |= known.tests.keys()
                continue
            for lines in statements:
                reaching = known.tests_known_to_reach(file, lines)
                tests |= reaching | known.tests_that_may_reach_anything
                unreached += [] if reaching else [f"{file}:{lines.start}"]
        return tests, list(dict.fromkeys(unreached))


def _judged_files(patch: Patch) -> list[str]:
    """The files in which the two sides differ."""
    return [file for file in patch.torch_files if file not in patch.test_helpers]


def _new_seeds(count: int) -> list[int]:
    return [new_job_seed(new_run_seed(usable_cores())) for _ in range(count)]


def _by_test(results: Iterable[Result]) -> ResultsByTest:
    by_test: ResultsByTest = {}
    for result in results:
        by_test.setdefault(result.test, []).append(result)
    return by_test
