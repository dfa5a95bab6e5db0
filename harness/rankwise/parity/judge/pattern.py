"""Describe the pattern of a mismatch, where it has one."""

import math
import statistics
from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from rankwise.parity.judge.compare import Comparison
from rankwise.parity.judge.piece import Key, Piece
from rankwise.parity.judge.rule import Level
from rankwise.records.mesh import name_ranks, spans
from rankwise.records.verdict import Pattern

_PLURALS = {"grad": "gradients", "input grad": "input gradients"}
_SHOWN_SPANS = 60


def row_errors(piece: Piece, like: Piece) -> dict[int, float]:
    """The largest error in each of the piece's rows, by the row's number in the whole tensor."""
    seen, expected = piece.values, like.values
    if not (isinstance(seen, torch.Tensor) and isinstance(expected, torch.Tensor) and piece.shape == like.shape):
        return {}
    if seen.ndim < 2 or not seen.numel() or not seen.is_floating_point():
        return {}
    errors = (seen.detach().cpu() - expected).abs_().nan_to_num_(math.inf).flatten(1).amax(1)
    return dict(enumerate(errors.tolist(), piece.offset[0]))


def wrong_rows(key: Key, errors: Sequence[Mapping[int, float]]) -> Pattern | None:
    """From the row errors of all of one tensor's pieces."""
    worst = max((error for rows in errors for error in rows.values()), default=0.0)
    wrong = {row for rows in errors for row, error in rows.items() if error >= worst / 100}
    count = len({row for rows in errors for row in rows})
    if not worst or len(wrong) > count / 2:
        return None
    which = spans(wrong) if len(spans(wrong)) < _SHOWN_SPANS else f"{min(wrong)} to {max(wrong)}, with gaps"
    return Pattern("rows", f"only {len(wrong)} of the {count} rows of {key} are wrong: {which}")


def patterns_in(comparison: Comparison, axes: Mapping[str, int], agreed_before: int) -> list[Pattern]:
    """`agreed_before` is the number of calls that came out right."""
    wrong = {key: judged for key, judged in comparison.items() if judged.measure.level > Level.AGREES}
    patterns = [pattern for pattern in [_shared_factor(comparison, axes)] if pattern]
    confined = {judged.ranks for judged in wrong.values() if judged.in_some_shards}
    if len(confined) == 1 and all(judged.in_some_shards for key, judged in wrong.items() if key.is_shared):
        patterns.append(Pattern("shard", f"only the shards of {name_ranks(confined.pop())} are wrong"))
    if agreed_before:
        earlier = "the first call" if agreed_before == 1 else f"the first {agreed_before} calls"
        patterns.append(Pattern("later call", f"{earlier} agreed: is something kept from one call to the next?"))
    return patterns


def _shared_factor(comparison: Comparison, axes: Mapping[str, int]) -> Pattern | None:
    factors = {key: j.measure.factor for key, j in comparison.items() if j.measure.level and j.measure.factor}
    if not factors:
        return None
    kind = Counter(key.kind for key in factors).most_common(1)[0][0]
    factor = statistics.median_low(value for key, value in factors.items() if key.kind == kind)
    alike = [k for k, value in factors.items() if k.kind == kind and abs(value - factor) <= 0.05 * abs(factor - 1)]
    if len(alike) < 2:
        return None
    total = sum(key.kind == kind and judged.measure.is_tensor for key, judged in comparison.items())
    which = f"all {total}" if len(alike) == total else f"{len(alike)} of {total}"
    text = f"{which} {_PLURALS.get(kind, kind + 's')} are {factor:#.4g} times the reference's"
    for name, size in axes.items():
        if size > 1 and math.isclose(factor, size, rel_tol=0.01):
            return Pattern("factor", f"{text}: a sum over the {size} {name} ranks where a mean was meant?")
        if size > 1 and math.isclose(factor, 1 / size, rel_tol=0.01):
            return Pattern("factor", f"{text}: divided by the {size} {name} ranks once too often?")
    return Pattern("factor", text)
