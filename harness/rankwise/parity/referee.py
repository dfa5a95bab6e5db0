"""Hold every rank's shards against a baseline, leaving out what the user has asked to ignore."""

from collections.abc import Iterable, Sequence

from rankwise.capture.ignore import Ignored
from rankwise.judge.baseline import Baseline
from rankwise.judge.compare import Comparison, compare
from rankwise.judge.patterns import row_errors, wrong_rows
from rankwise.judge.replicas import checksums, unequal_checksums
from rankwise.judge.rule import Level, Precision
from rankwise.judge.shard import Key, Shard
from rankwise.parity.world import World
from rankwise.records.patterns import Pattern


class Referee:
    """Its methods are collectives, and give every rank the same answer."""

    def __init__(self, world: World, ignore: Sequence[str]) -> None:
        self.world, self.ignored = world, Ignored(ignore)

    def compare(self, shards: Sequence[Shard], baseline: Baseline, precision: Precision | None) -> Comparison:
        shares = [share for share in baseline.all_stats(shards, precision) if not self.ignored.covers(share.key)]
        expected = [key for key in baseline.working if not self.ignored.covers(key)]
        return self.world.decided(shares, lambda by_rank: compare(by_rank, precision, expected))

    def rows_at_fault(self, comparison: Comparison, shards: Iterable[Shard], baseline: Baseline) -> dict[Key, Pattern]:
        """For the first tensor that disagrees, if only some of its rows do."""
        key = next((key for key, judged in comparison.items() if judged.measure.level > Level.AGREES), None)
        if key is None:
            return {}
        rank = comparison[key].ranks[0]
        own = [shard for shard in shards if shard.key == key and (key.kind.is_shared or rank == self.world.rank)]
        errors = [row_errors(shard, baseline.expected(shard)) for shard in own]
        pattern = self.world.decided(errors, lambda by_rank: wrong_rows(key, [e for theirs in by_rank for e in theirs]))
        return {key: pattern} if pattern else {}

    def unequal_replicas(self, shards: Sequence[Shard]) -> Comparison:
        """The shards that claim to be replicas, and are not equal bit for bit."""
        kept = [shard for shard in shards if not self.ignored.covers(shard.key)]
        return self.world.decided(checksums(kept), unequal_checksums)
