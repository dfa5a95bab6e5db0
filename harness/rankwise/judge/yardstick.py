"""A yardstick: the runs that a rank's shards are compared with."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from rankwise.judge.rule import FULL, Precision
from rankwise.judge.shard import ABSENT, Box, Key, Place, Shard, Value
from rankwise.judge.sums import ErrorSums, error_sums


@dataclass(frozen=True)
class ShardStats:
    """All that `compare` needs to know of one shard. It is small enough to send to another rank."""

    key: Key
    shape: tuple[int, ...]
    box: Box
    sums: ErrorSums
    is_slice: bool = False


@dataclass(frozen=True)
class Yardstick:
    """Two references, whose distance is the noise, and perhaps a twin. Of whole tensors, only slices are read.

    `working` is the reference in the working dtype. `exact` is the one in float64, or any run that differs from
    `working` by rounding alone. If both are the same object there is no noise, and only the floor is allowed.
    """

    working: Mapping[Key, Value]
    exact: Mapping[Key, Value]
    # This rank's shards from a run that is more like the judged one than the references are.
    twin: Mapping[Place, Shard] | None = None
    # The references that a shard may agree with, besides the twin. The others still give the noise.
    agrees_with: tuple[Literal["working", "exact"], ...] = ("working", "exact")

    def stats(self, shard: Shard, precision: Precision | None) -> ShardStats:
        peers, working, exact = self._counterparts(shard)
        sums = error_sums(shard, peers, working, exact, fill_tolerance=(precision or FULL).floor)
        return ShardStats(shard.key, shard.shape, shard.box, sums, shard.is_slice)

    def all_stats(self, shards: Sequence[Shard], precision: Precision | None) -> list[ShardStats]:
        """The stats of one rank's shards, and of each tensor of its batch that only the reference has."""
        present = {shard.key for shard in shards}
        lacking = [Shard(key, ABSENT) for key in self.working if key not in present and not key.kind.is_shared]
        return [self.stats(shard, precision) for shard in (*shards, *lacking)]

    def expected(self, shard: Shard) -> Shard:
        """The same part of the most similar run."""
        peers, _, _ = self._counterparts(shard)
        return peers[0]

    def _counterparts(self, shard: Shard) -> tuple[list[Shard], Shard, Shard]:
        working = shard.counterpart_in(self.working)
        exact = working if self.exact is self.working else shard.counterpart_in(self.exact)
        peers = [working if name == "working" else exact for name in self.agrees_with]
        if self.twin is not None:
            peers.insert(0, self.twin.get(shard.place, working))
        return peers, working, exact
