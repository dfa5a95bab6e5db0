"""Hold every rank's pieces against a baseline, leaving out what the user has asked to ignore."""

from collections.abc import Iterable, Sequence

import torch

from rankwise.parity.capture.scratch import digest
from rankwise.parity.judge.compare import Baseline, Comparison, Judged, compare
from rankwise.parity.judge.ignore import Ignored
from rankwise.parity.judge.pattern import row_errors, wrong_rows
from rankwise.parity.judge.piece import Box, Key, Piece
from rankwise.parity.judge.rule import Level, Measure, Precision
from rankwise.parity.world import World
from rankwise.records.verdict import Pattern


class Referee:
    """Its methods are collectives, and give every rank the same answer."""

    def __init__(self, world: World, ignore: Sequence[str]) -> None:
        self.world, self.ignored = world, Ignored(ignore)

    def compare(self, pieces: Sequence[Piece], baseline: Baseline, precision: Precision | None) -> Comparison:
        shares = [share for share in baseline.shares(pieces, precision) if not self.ignored.covers(share.key)]
        expected = [key for key in baseline.working if not self.ignored.covers(key)]
        return self.world.decided(shares, lambda by_rank: compare(by_rank, precision, expected))

    def rows_at_fault(self, comparison: Comparison, pieces: Iterable[Piece], baseline: Baseline) -> dict[Key, Pattern]:
        """For the first tensor that disagrees, if only some of its rows do."""
        key = next((key for key, judged in comparison.items() if judged.measure.level > Level.AGREES), None)
        if key is None:
            return {}
        rank = comparison[key].ranks[0]
        own = [piece for piece in pieces if piece.key == key and (key.is_shared or rank == self.world.rank)]
        errors = [row_errors(piece, baseline.peers(piece)[0][0]) for piece in own]
        pattern = self.world.decided(errors, lambda by_rank: wrong_rows(key, [e for theirs in by_rank for e in theirs]))
        return {key: pattern} if pattern else {}

    def unequal_replicas(self, pieces: Sequence[Piece]) -> Comparison:
        """The pieces that claim to be replicas, and are not equal bit for bit."""
        kept = [piece for piece in pieces if not self.ignored.covers(piece.key)]
        digests = {(p.key, p.box): digest(p.values) for p in kept if isinstance(p.values, torch.Tensor)}
        return self.world.decided(digests, _unequal)


def _unequal(by_rank: list[dict[tuple[Key, Box], str]]) -> Comparison:
    holders: dict[tuple[Key, Box], dict[int, str]] = {}
    for rank, digests in enumerate(by_rank):
        for place, value in digests.items():
            holders.setdefault(place, {})[rank] = value
    ranks: dict[Key, set[int]] = {}
    for (key, _), theirs in holders.items():
        if len(set(theirs.values())) > 1:
            ranks.setdefault(key, set()).update(theirs)
    wrong = Measure(Level.WRONG, words="differs between its replicas")
    return {key: Judged(wrong, tuple(sorted(holding))) for key, holding in ranks.items()}
