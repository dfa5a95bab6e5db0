"""What changed between two sets of results."""

import statistics
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

from rankwise.records.results import ALL_TESTS, Result, RunShard
from rankwise.records.runs import RunGroup, group_runs, missing_shards
from rankwise.records.signature import same_cause
from rankwise.records.usage import growth

_SLOWER_TIMES, _SLOWER_SECONDS = 3, 5
# Each test's results on each torch version, oldest first.
History = dict[str, dict[str, list[Result]]]


def history_of(results: Iterable[Result]) -> History:
    history: History = {}
    ordered = sorted(results, key=lambda result: result.at)
    # A try that never got its ranks has no backend. It belongs with the same run's retry.
    retries = {(result.run, result.test): result for result in ordered if result.backend}
    for result in ordered:
        setup = setup_of(result if result.backend else retries.get((result.run, result.test), result))
        history.setdefault(result.test, {}).setdefault(setup, []).append(result)
    return history


def setup_of(result: Result) -> str:
    """The torch version and backend of a result."""
    return f"{result.torch} {result.backend or ''}".strip()


class Slower(NamedTuple):
    """A passing test that has slowed down, with its time in the baseline and now."""

    test: str
    seconds_before: float
    seconds: float


@dataclass
class Changes:
    """The newest result of each test, sorted by how it differs from the baseline."""

    latest: list[Result] = field(default_factory=list)
    newly_failing: list[Result] = field(default_factory=list)
    still_failing: list[Result] = field(default_factory=list)
    fixed: list[Result] = field(default_factory=list)
    flaky: list[Result] = field(default_factory=list)
    newly_skipped: list[Result] = field(default_factory=list)
    newly_disabled: list[Result] = field(default_factory=list)
    vanished: list[Result] = field(default_factory=list)
    # Each test whose usage has grown, and how.
    grown: list[str] = field(default_factory=list)
    slower: list[Slower] = field(default_factory=list)
    # The last result of each run that was cut short.
    unfinished: list[Result] = field(default_factory=list)
    missing_shards: list[RunShard] = field(default_factory=list)

    @property
    def needs_attention(self) -> bool:
        changed = self.newly_failing or self.newly_skipped or self.vanished or self.grown
        return bool(changed or self.unfinished or self.missing_shards)

    def lists(self) -> dict[str, list[str]]:
        """The lists by their titles, without the failures, which are shown by cause."""
        tests = {
            "unfinished runs, by their last test": self.unfinished,
            "vanished": self.vanished,
            "turned into skips": self.newly_skipped,
            "newly disabled": self.newly_disabled,
            "flaky": self.flaky,
            "fixed": self.fixed,
        }
        slower = [f"{test}: from {before:.1f} s to {now:.1f} s" for test, before, now in self.slower]
        names = {title: [result.test for result in results] for title, results in tests.items()}
        return (
            {"missing shards": list(map(str, self.missing_shards)), "usage grown": self.grown}
            | names
            | {"slower": slower}
        )


def compare_runs(current: Sequence[Sequence[Result]], baseline: Sequence[Sequence[Result]]) -> Changes:
    """Compare results with a baseline. Each side is a sequence of files, and each file a sequence of results."""
    files = [_File(results) for results in current]
    now = history_of(_without_fixed_collection_errors([result for file in files for result in file.current]))
    before = history_of(
        _without_fixed_collection_errors([result for results in baseline for result in _File(results).current])
    )
    changes = Changes(vanished=[result for file in files for result in file.vanished if result.test not in before])
    timed: dict[str, list[Slower]] = {}
    for test, setups in now.items():
        earlier = before.get(test, {})
        for setup, results in setups.items():
            past, last = earlier[setup][-1] if setup in earlier else _stand_in(results[-1], earlier), results[-1]
            _classify(results, past, changes)
            if past and past.outcome == last.outcome == "passed" and past.seconds > 0:
                timed.setdefault(setup, []).append(Slower(test, past.seconds, last.seconds))
    changes.slower = [each for own in timed.values() for each in _slower_than_the_others(own)]
    for test, setups in before.items():
        # A setup that another has replaced, as after an upgrade, is not missing.
        current_setups = now.get(test, {})
        replacements = len(current_setups.keys() - setups.keys())
        missing = [results[-1] for setup, results in setups.items() if setup not in current_setups]
        if len(missing) > replacements and _is_test(missing[replacements]):
            changes.vanished.append(missing[replacements])
    # A run that later ones have replaced test for test no longer counts.
    current_runs = {result.run for result in changes.latest}
    for group in (group for file in files for group in file.groups):
        is_current = any(result.run in current_runs for result in group.results)
        changes.unfinished += [last for last in group.unfinished() if is_current or last.is_placeholder]
    newest = (group for file in files for group in {each.setup: each for each in file.groups}.values())
    changes.missing_shards = missing_shards(
        group for group in newest if not group.latest or any(result.run in current_runs for result in group.results)
    )
    return changes


def _slower_than_the_others(timed: Sequence[Slower]) -> list[Slower]:
    """A slower machine slows all tests alike, so each is held against the median change."""
    usual = statistics.median_low(each.seconds / each.seconds_before for each in timed) if len(timed) > 1 else 1
    expected = ((each, usual * each.seconds_before) for each in timed)
    return [
        each for each, seconds in expected if each.seconds >= max(_SLOWER_TIMES * seconds, seconds + _SLOWER_SECONDS)
    ]


def _stand_in(result: Result, earlier: dict[str, list[Result]]) -> Result | None:
    """After an upgrade there is no result on the same torch. The newest on any serves, on this backend if possible."""
    newest = (results[-1] for results in earlier.values())
    return max(newest, key=lambda past: (past.backend == result.backend, past.at), default=None)


class _File:
    """One file's results, less those of tests that a later group of runs with the same setup no longer has."""

    def __init__(self, results: Sequence[Result]) -> None:
        self.groups = group_runs(results)
        gone: dict[tuple[str, str], Result] = {}
        previous: dict[object, RunGroup] = {}
        # Only what the last group has lost is reported.
        lost: dict[object, list[Result]] = {}
        for group in self.groups:
            present = group.latest
            if not group.unfinished():
                earlier = previous[group.setup].latest if group.setup in previous else {}
                lost[group.setup] = [
                    r for test, r in earlier.items() if test not in present and group.should_hold(test)
                ]
                gone |= {(result.torch, result.test): result for result in lost[group.setup]}
                previous[group.setup] = group
            previous.setdefault(group.setup, group)
            for result in present.values():
                gone.pop((result.torch, result.test), None)
        self.current = [r for r in results if r.is_of_a_test and (r.torch, r.test) not in gone]
        self.vanished = [r for missing in lost.values() for r in missing if (r.torch, r.test) in gone and _is_test(r)]


def _without_fixed_collection_errors(results: list[Result]) -> list[Result]:
    """Drop each collection error whose tests have since run: on the same torch, in its shard, and in no other job."""
    backends: dict[str, set[str]] = {}
    for result in results:
        backends.setdefault(result.run, set()).update(filter(None, [result.backend]))

    def fixes(later: Result, error: Result) -> bool:
        if later.at < error.at or later.torch != error.torch or later.run_shard not in (error.run_shard, ALL_TESTS):
            return False
        if backends[error.run] and backends[later.run] and backends[error.run].isdisjoint(backends[later.run]):
            return False
        # It may be one class of a file, beside which the others ran. Earlier releases did not say.
        collector = (error.details or {}).get("collector")
        if collector is None and later.run == error.run:
            return False
        name = error.test if collector is None else collector
        return "::" in later.test and (name in ("", ".") or later.test.startswith((f"{name}::", f"{name}/")))

    return [each for each in results if _is_test(each) or not any(fixes(later, each) for later in results)]


def _is_test(result: Result) -> bool:
    """Whether a result is a test's. A file that failed to collect is none: once fixed, its tests take its place."""
    return "::" in result.test or not result.failed


def _classify(results: list[Result], past: Result | None, changes: Changes) -> None:
    """Add one test's newest result to the lists that it belongs in. `past` is the baseline's."""
    last = results[-1]
    changes.latest.append(last)
    flaky = any(result.failed for result in results) and any(result.outcome == "passed" for result in results)
    if flaky:
        changes.flaky.append(last)
    if past and past.backend == last.backend and (figures := growth(past.usage, last.usage)):
        changes.grown.append(f"{last.test}: {'; '.join(figures)}")
    if last.failed:
        known = past is not None and past.failed and same_cause(past, last)
        (changes.still_failing if known else changes.newly_failing).append(last)
    elif past is None:
        return
    elif last.outcome == "passed":
        if not flaky and (past.failed or past.outcome == "xfailed" or past.disabled):
            changes.fixed.append(last)
    elif last.disabled:
        if past.outcome != "skipped":
            changes.newly_disabled.append(last)
    elif past.outcome not in (last.outcome, "skipped") and not (past.failed and last.outcome == "xfailed"):
        changes.newly_skipped.append(last)


def by_cause(failures: Iterable[Result]) -> list[tuple[str, list[Result]]]:
    """Group failures by signature, the largest group first."""
    groups: dict[str, list[Result]] = {}
    for result in failures:
        groups.setdefault(result.signature or "(no message)", []).append(result)
    return sorted(groups.items(), key=lambda group: -len(group[1]))
