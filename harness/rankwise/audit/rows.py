"""Fingerprints of the rows that a step consumed, whatever their order, their split and their padding."""

import zlib
from collections.abc import Iterable, Sequence
from typing import Any

import torch

from rankwise.internals.trees import tensors
from rankwise.judge.checksum import raw_bytes

# The checksums of a row as it is, and without what may be padding at either end.
Row = Sequence[int]


def rows_of(arguments: Any) -> list[Row]:
    """Of the first tensor in a model's arguments. One that needs a gradient is an earlier stage's output."""
    batch = next((tensor for _, tensor in tensors(arguments) if tensor.ndim), None)
    if batch is None or batch.requires_grad or type(batch) is not torch.Tensor or batch.is_meta:
        return []
    # One of two scripts may have cast its data down.
    batch = batch.cpu().bfloat16() if batch.is_floating_point() else batch.cpu().long()
    return [_fingerprint(row.reshape(len(row) if row.ndim else 1, -1)) for row in batch if row.any()]


def _fingerprint(row: torch.Tensor) -> Row:
    unlike_first, unlike_last = ((row != row[end]).any(1).nonzero().flatten() for end in (0, -1))
    forms = [row, row[unlike_first[0] :], row[: unlike_last[-1] + 1]] if len(unlike_first) else [row]
    return [zlib.crc32(raw_bytes(form.contiguous())) for form in forms]


def count_unmatched(rows: Iterable[Row], others: Iterable[Row]) -> int:
    """How many different ones of `rows` are not among `others`."""
    known = {checksum for row in others for checksum in row}
    return len({tuple(row) for row in rows if known.isdisjoint(row)})
