"""Hold one run against another. Both started each step from the first run's weights, and took its gradients."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace

import torch

from rankwise.audit.recording import Recording
from rankwise.audit.rows import count_unmatched
from rankwise.judge.baseline import Baseline, ShardStats
from rankwise.judge.compare import Comparison, compare, without_common_scaling
from rankwise.judge.rule import FULL, Precision
from rankwise.judge.shard import ABSENT, Key, Shard, Value
from rankwise.judge.sums import error_sums
from rankwise.records.errors import UsageError
from rankwise.records.findings import TensorKind

# Equal gradients give equal steps, but for the rounding in an optimizer's own kernels.
_UPDATES = replace(FULL, floor=1e-3, suspect_scaling=1e-3, caught_scaling=2e-3)
_REMEDY = (
    "Both commands must draw the same global batch. With accelerate, set use_seedable_sampler=True; with Lightning,"
    " set use_distributed_sampler=False and give it a DistributedSampler(shuffle=False); with torchtitan, use a data"
    " set of exactly one batch"
)


@dataclass(frozen=True)
class Pair:
    first: Recording
    subject: Recording
    reference: Recording
    # Whether the two ran the same command, so that each rank is held against itself.
    same_ranks: bool
    precision: Precision
    ignores: Callable[[Key], bool]

    def refuse_what_cannot_be_compared(self) -> None:
        if (taken := self.reference.last_step) < self.subject.last_step:
            raise UsageError(f"one run ended after {taken} steps, and the other took {self.subject.last_step}")
        own, theirs = ({key.name for key in run.whole(1, "grad") if not self.ignores(key)} for run in self._both)
        if own != theirs:
            only = [
                f"only {who} has {', '.join(sorted(names)[:3])}"
                for who, names in (("the command", own - theirs), ("the reference", theirs - own))
                if names
            ]
            raise UsageError(f"the names of the trained parameters do not match: {'; '.join(only)}")
        for step in range(1, self.subject.last_step + 1):
            rows, others = ([row for rank in run.ranks for row in run.at(step, rank).rows] for run in self._both)
            if rows and others and (count := count_unmatched(rows, others) + count_unmatched(others, rows)):
                advice = "The script must draw the same data each time" if self.same_ranks else _REMEDY
                raise UsageError(f"the two runs saw other data in step {step} ({count} rows are in only one). {advice}")

    @property
    def _both(self) -> tuple[Recording, Recording]:
        return self.subject, self.reference

    def gradients_and_buffers(self, step: int, noise: tuple[Recording, Recording] | None) -> Comparison:
        """`noise` is two runs that differ only by rounding. Without it, only the floor is allowed."""
        comparison: Comparison = {}
        for kind in ("grad", "buffer"):
            like = self.reference.whole(step, kind)
            working, nudged = (run.whole(step, kind) for run in noise) if noise else (like, like)
            shares = self._shares(step, kind, like, functools.partial(self._share, working, nudged))
            shares = without_common_scaling(shares, self.precision.suspect_scaling) if kind == "grad" else shares
            comparison |= compare(
                shares, self.precision, [key for key in reversed(list(like)) if not self.ignores(key)]
            )
        return comparison

    def _share(
        self, working: Mapping[Key, Value], nudged: Mapping[Key, Value], piece: Shard, peer: Shard
    ) -> ShardStats:
        return Baseline(working, nudged, {(piece.key, piece.box): peer}, ()).stats(piece, self.precision)

    def updates(self, step: int) -> Comparison:
        """What the step changed. Beside the weights themselves, a wrong learning rate would be tiny."""
        earlier = [self.first.whole(number, "weight") for number in reversed(range(step))]

        def share(piece: Shard, peer: Shard) -> ShardStats:
            key = Key(TensorKind.UPDATE, piece.key.name)
            before = piece.counterpart(next((whole[piece.key] for whole in earlier if piece.key in whole), ABSENT))
            parts = [
                p.values.double()
                for p in (piece, peer, before)
                if isinstance(p.values, torch.Tensor) and p.shape == piece.shape
            ]
            if len(parts) < 3 or not isinstance(piece.values, torch.Tensor):
                return ShardStats(key, piece.shape, piece.box, error_sums(piece, [peer], peer, peer, 0))
            own, theirs, start = parts
            # The weight's last place is the update's noise.
            blurred = theirs * (1 + torch.finfo(piece.values.dtype).eps / 4)
            value, like, noisy = (replace(piece, key=key, values=each - start) for each in (own, theirs, blurred))
            return ShardStats(key, piece.shape, piece.box, error_sums(value, [like], like, noisy, 0))

        return compare(self._shares(step, "weight", self.reference.whole(step, "weight"), share), _UPDATES)

    def _shares(
        self, step: int, kind: str, like: Mapping[Key, Value], share: Callable[[Shard, Shard], ShardStats]
    ) -> list[list[ShardStats]]:
        by_rank: list[list[ShardStats]] = [[] for _ in range(self.subject.ranks[-1] + 1)]
        for rank in self.subject.ranks:
            twin = self.reference.at(step, rank).pieces if self.same_ranks else {}
            for piece in self.subject.at(step, rank).of_kind(kind):
                if not self.ignores(piece.key):
                    peer = twin.get((piece.key, piece.box)) or piece.counterpart(like.get(piece.key, ABSENT))
                    by_rank[rank].append(share(piece, peer))
        return by_rank

    def other_rate(self, step: int) -> str:
        own, theirs = ({n: r for rank in run.ranks for n, r in run.at(step, rank).rates.items()} for run in self._both)
        for name, rate in own.items():
            if not math.isclose(rate, theirs.get(name, rate), rel_tol=1e-6):
                return f"the learning rate is {rate:.4g}, but {theirs[name]:.4g} in the reference"
        return "equal gradients gave another step: are the optimizer's settings the same?"
