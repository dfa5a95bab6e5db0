"""Group the runs in a results file, and tell which of them did not finish."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from rankwise.records.results import ALL_TESTS, Result, RunShard


@dataclass
class RunGroup:
    """Runs that together go over the tests once: one run with its resumptions, or one run for each shard."""

    results: list[Result] = field(default_factory=list)
    # What each of its runs and their resumptions set out to do. None where that was not recorded.
    shards: list[RunShard | None] = field(default_factory=list)

    @property
    def latest(self) -> dict[str, Result]:
        """Each test's newest result."""
        return {result.test: result for result in self.results if result.is_of_a_test}

    @property
    def setup(self) -> tuple[str, str | None]:
        """The torch version and the selection. Groups with the same setup should hold the same tests."""
        return self.results[0].torch, self.results[0].selection

    def admits(self, shard: RunShard | None, tests: Iterable[str] = ()) -> bool:
        """Whether a later run, of this shard and with these tests, belongs to this group."""
        if not self.latest.keys().isdisjoint(tests):
            return False
        if shard is None:
            return all(own is None for own in self.shards)
        return all(own and own.count == shard.count and own.index != shard.index for own in self.shards)

    def should_hold(self, test: str) -> bool:
        """Whether a test falls into one of the shards that were run."""
        return any(shard is None or shard.holds(test) for shard in self.shards)

    def unfinished(self) -> list[Result]:
        """The last result of each shard that died, unless later results have made up for the tests that it left."""
        one_of_each_shard = {_shard_key(result): result for result in self.results}
        placeholders = [result for result in self.results if result.is_placeholder]
        return [*placeholders, *filter(None, map(self._last_if_unfinished, one_of_each_shard.values()))]

    def _last_if_unfinished(self, example: Result) -> Result | None:
        """The result after which the shard of `example` left tests that have not run since."""
        missing = 0
        last = example
        for result in self.results:
            is_same_shard = _shard_key(result) == _shard_key(example)
            is_its_test = bool(example.shard) and example.run_shard.holds(result.test)
            if not result.is_of_a_test or not (is_same_shard or is_its_test):
                continue
            missing -= 1
            if is_same_shard and result.remaining > missing:
                missing = result.remaining
                last = result
        return last if missing > 0 else None


def _shard_key(result: Result) -> str:
    """The result's shard. Where none was recorded, only the same run can make up for missing tests, so it is that."""
    return result.shard or result.run


def missing_shards(groups: Iterable[RunGroup]) -> list[RunShard]:
    """The shards that these groups lack between them, for each torch version and selection."""
    present: dict[tuple[object, int], set[int]] = {}
    for group in groups:
        if ALL_TESTS not in group.shards:  # A resume without the option has run the rest.
            for shard in filter(None, group.shards):
                present.setdefault((group.setup, shard.count), set()).add(shard.index)
    lacking = (
        RunShard(index, count)
        for (_, count), own in present.items()
        for index in range(1, count + 1)
        if index not in own
    )
    return list(dict.fromkeys(lacking))


def group_runs(results: Iterable[Result]) -> list[RunGroup]:
    """The groups of a file's runs, oldest first."""
    runs: dict[str, list[Result]] = {}
    for result in results:
        runs.setdefault(result.run, []).append(result)
    found: list[RunGroup] = []
    for run in runs.values():
        shard = run[0].run_shard if run[0].shard else None
        if not (found and found[-1].admits(shard, (result.test for result in run))):
            found.append(RunGroup())
        found[-1].results += run
        found[-1].shards += dict.fromkeys(result.run_shard if result.shard else None for result in run)
    return found
