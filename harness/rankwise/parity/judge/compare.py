"""Add up what the ranks measured of one turn, and apply the rule to each tensor."""

import functools
import math
import operator
import statistics
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, replace

from rankwise.parity.judge.moments import Moments, moments_of
from rankwise.parity.judge.piece import ABSENT, Box, Key, Piece, Value
from rankwise.parity.judge.rule import FULL, Level, Measure, Precision, measure
from rankwise.records.verdict import Finding


@dataclass(frozen=True)
class Share:
    """What one rank says of one piece."""

    key: Key
    shape: tuple[int, ...]
    box: Box
    moments: Moments


@dataclass(frozen=True)
class Baseline:
    """What a rank holds its pieces against. The two references are whole tensors, of which it reads its own slices."""

    working: Mapping[Key, Value]
    exact: Mapping[Key, Value]
    # This rank's pieces from a run that is nearer in kind than the references, by key and box.
    twin: Mapping[tuple[Key, Box], Piece] | None = None
    # Which of the references a value may agree with. Those that it may not still give the noise.
    agrees_with: tuple[str, ...] = ("working", "exact")

    def peers(self, piece: Piece) -> tuple[list[Piece], Piece, Piece]:
        working = piece.counterpart(self.working.get(piece.key, ABSENT))
        exact = working if self.exact is self.working else piece.counterpart(self.exact.get(piece.key, ABSENT))
        peers = [{"working": working, "exact": exact}[name] for name in self.agrees_with]
        if self.twin is not None:
            peers.insert(0, self.twin.get((piece.key, piece.box), working))
        return peers, working, exact

    def shares(self, pieces: Sequence[Piece], precision: Precision | None) -> list[Share]:
        """Also of each value that the reference has for this rank's data, and the pieces lack."""
        present = {piece.key for piece in pieces}
        lacking = [Piece(key, ABSENT) for key in self.working if key not in present and not key.is_shared]
        return [self.share(piece, precision) for piece in (*pieces, *lacking)]

    def share(self, piece: Piece, precision: Precision | None) -> Share:
        moments = moments_of(piece, *self.peers(piece), fill_tolerance=(precision or FULL).floor)
        return Share(piece.key, piece.shape, piece.box, moments)


@dataclass(frozen=True)
class Judged:
    """A key's worst measure, and the ranks on which it does not agree."""

    measure: Measure
    ranks: tuple[int, ...]
    # Whether the reference is anything but zero on some rank.
    nonzero: bool = False
    # Whether the error lies in some ranks' shards, and the other shards are right.
    in_some_shards: bool = False

    def finding(self, key: Key) -> Finding:
        m = self.measure
        return Finding(key.kind, key.name, self.ranks, m.error, m.allowed, m.eager, m.words, m.factor)


Comparison = dict[Key, Judged]
# The shares that together make one whole tensor, each with its rank.
_Copy = list[tuple[int, Share]]


def compare(
    by_rank: Sequence[Sequence[Share]],
    precision: Precision | None,
    expected: Iterable[Key] = (),
    least_size: float = 0.0,
    all_shared: bool = False,
) -> Comparison:
    """Each replica of a tensor is judged by itself, so that the healthy ones do not dilute a wrong one.

    A tensor that vanishes is held against `least_size` at the least. With `all_shared`, no rank has data of its own.
    """
    copies: dict[Key, list[_Copy]] = {key: [] for key in expected}
    for key, found in _copies(by_rank, all_shared).items():
        copies[key] = found
    totals = {key: [_total(copy) for copy in found] for key, found in copies.items()}
    kind_sizes: dict[str, float] = {}
    for key, sums in totals.items():
        kind_sizes[key.kind] = max([kind_sizes.get(key.kind, least_size), *(m.rms(m.like_squares) for m in sums)])

    comparison: Comparison = {}
    for key, found in copies.items():
        if not found:
            comparison[key] = Judged(Measure(Level.WRONG, words="is absent, but eager has it"), (*range(len(by_rank)),))
            continue
        measures = [measure(total, precision, kind_sizes[key.kind]) for total in totals[key]]
        worst = replace(max(measures, key=lambda m: (m.level, m.ratio)), noisy=any(m.noisy for m in measures))
        wrong = [copy for copy, m in zip(found, measures, strict=True) if m.level > Level.AGREES]
        holders = {rank for copy in wrong for rank, _ in copy}
        culprits = {rank for copy in wrong for rank in _ranks_with_the_error(copy)}
        comparison[key] = Judged(worst, tuple(sorted(culprits)), any(m.size for m in measures), culprits < holders)
    return comparison


def _copies(by_rank: Sequence[Sequence[Share]], all_shared: bool) -> dict[Key, list[_Copy]]:
    """The n-th ranks to hold each box make up the n-th copy."""
    copies: dict[Key, list[_Copy]] = {}
    holders: Counter[tuple[Key, Box]] = Counter()
    for rank, shares in enumerate(by_rank):
        for share in shares:
            found = copies.setdefault(share.key, [])
            is_empty_shard = 0 in share.box.extent and 0 not in share.shape
            number = 0 if is_empty_shard else holders[share.key, share.box]
            if not (share.key.is_shared or all_shared):
                number = len(found)
            holders[share.key, share.box] += 1
            if number == len(found):
                found.append([])
            found[number].append((rank, share))
    return copies


def _total(copy: _Copy) -> Moments:
    total: Moments = functools.reduce(operator.add, (share.moments for _, share in copy))
    needed = math.prod(copy[0][1].shape)
    if total.form != "other" and total.elements != needed:
        return Moments("other", f"has shards of {total.elements} elements in all, not {needed}")
    return total


def _ranks_with_the_error(copy: _Copy) -> set[int]:
    """A rank is cleared if its shard's RMS error is under a hundredth of the worst shard's."""
    shards = [(rank, share.moments) for rank, share in copy]
    if any(m.form != "floats" or m.odd_here or m.odd_there for _, m in shards):
        return {rank for rank, _ in shards}
    errors = [(rank, m.rms(min(m.error_squares))) for rank, m in shards]
    worst = max(error for _, error in errors)
    return {rank for rank, error in errors if error >= worst / 100}


def without_common_factor(by_rank: Sequence[Sequence[Share]], limit: float) -> list[list[Share]]:
    """Take out a scaling that all tensors share, as clipping by a rounded norm gives, if it is within `limit`."""
    floats = [s.moments for shares in by_rank for s in shares if s.moments.form == "floats" and s.moments.like_squares]
    bias = statistics.median(m.error_along_like[0] / m.like_squares for m in floats) if floats else 0.0
    bias = bias if abs(bias) <= limit else 0.0
    return [[replace(share, moments=share.moments.less_scaling(bias)) for share in shares] for shares in by_rank]


def findings_in(comparison: Comparison) -> list[Finding]:
    return [judged.finding(key) for key, judged in comparison.items() if judged.measure.level > Level.AGREES]
