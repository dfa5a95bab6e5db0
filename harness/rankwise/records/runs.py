"""Which of a file's results belong to one pass over the tests, and whether that pass was finished."""

from collections.abc import Iterable
from dataclasses import dataclass, field

from rankwise.records.results import Result, RunShard


@dataclass
class Pass:
    """One run with its resumptions, or the runs that each took another shard. It holds a test from one run only."""

    results: list[Result] = field(default_factory=list)
    # What each of its runs and their resumptions set out to do. None where that was not recorded.
    shards: list[RunShard | None] = field(default_factory=list)

    @property
    def latest(self) -> dict[str, Result]:
        return {result.test: result for result in self.results if not result.is_placeholder}

    @property
    def setup(self) -> tuple[str, str | None]:
        """Passes with the same setup should hold the same tests."""
        return self.results[0].torch, self.results[0].selection

    def admits(self, shard: RunShard | None, tests: Iterable[str] = ()) -> bool:
        if not self.latest.keys().isdisjoint(tests):
            return False
        if shard is None:
            return all(own is None for own in self.shards)
        return all(own and own.count == shard.count and own.index != shard.index for own in self.shards)

    def should_hold(self, test: str) -> bool:
        return any(shard is None or shard.holds(test) for shard in self.shards)

    def cut_short(self) -> list[Result]:
        """The last result of each part that died, unless later results have made up for the tests that it left."""
        # Where no shard was recorded, only the same run can make up for them.
        parts = {result.shard or result.run: result for result in self.results}
        found = [result for result in self.results if result.is_placeholder]
        for like in parts.values():
            owed, end = 0, like
            for result in self.results:
                same_part = (result.shard or result.run) == (like.shard or like.run)
                if result.is_placeholder or not (same_part or (like.shard and like.part.holds(result.test))):
                    continue
                owed -= 1
                if same_part and result.remaining > owed:
                    owed, end = result.remaining, result
            if owed > 0:
                found.append(end)
        return found


def passes(results: Iterable[Result]) -> list[Pass]:
    """Oldest first."""
    runs: dict[str, list[Result]] = {}
    for result in results:
        runs.setdefault(result.run, []).append(result)
    found: list[Pass] = []
    for run in runs.values():
        shard = run[0].part if run[0].shard else None
        if not (found and found[-1].admits(shard, (result.test for result in run))):
            found.append(Pass())
        found[-1].results += run
        found[-1].shards += dict.fromkeys(result.part if result.shard else None for result in run)
    return found
