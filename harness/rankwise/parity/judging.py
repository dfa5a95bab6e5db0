"""Apply the judge across the ranks: each measures its own shards, and rank 0 adds up the results."""

from collections.abc import Iterable, Sequence

from rankwise.capture.ignore import Ignored
from rankwise.judge.compare import Comparison, compare
from rankwise.judge.patterns import row_errors, wrong_rows
from rankwise.judge.replicas import checksums, unequal_checksums
from rankwise.judge.rule import Precision
from rankwise.judge.shard import Key, Shard
from rankwise.judge.yardstick import Yardstick
from rankwise.parity.world import World
from rankwise.records.patterns import WrongRows


class DistributedJudge:
    """The judge as collectives, which give every rank the same answer. It leaves out what `--ignore` names."""

    def __init__(self, world: World, ignore: Sequence[str]) -> None:
        self.world = world
        self.ignored = Ignored(ignore)

    def compare(self, shards: Sequence[Shard], yardstick: Yardstick, precision: Precision | None) -> Comparison:
        stats = [each for each in yardstick.all_stats(shards, precision) if not self.ignored.covers(each.key)]
        expected_keys = [key for key in yardstick.working if not self.ignored.covers(key)]
        return self.world.all_reduce(stats, lambda by_rank: compare(by_rank, precision, expected_keys))

    def wrong_rows(self, comparison: Comparison, shards: Iterable[Shard], yardstick: Yardstick) -> dict[Key, WrongRows]:
        """The wrong rows of the first tensor that disagrees, if only some of its rows do."""
        key = next((key for key, judgement in comparison.items() if not judgement.agrees), None)
        if key is None:
            return {}
        takes_part = key.kind.is_shared or comparison[key].ranks[0] == self.world.rank
        errors = [row_errors(shard, yardstick.expected(shard)) for shard in shards if takes_part and shard.key == key]
        pattern = self.world.all_reduce(errors, lambda by_rank: wrong_rows(key, [e for own in by_rank for e in own]))
        return {key: pattern} if pattern else {}

    def unequal_replicas(self, shards: Sequence[Shard]) -> Comparison:
        """The tensors whose replicas are not equal bit for bit."""
        own = checksums(shard for shard in shards if not self.ignored.covers(shard.key))
        return self.world.all_reduce(own, unequal_checksums)
