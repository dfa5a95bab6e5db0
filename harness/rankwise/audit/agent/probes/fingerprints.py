"""Small stand-ins for tensors: fingerprints of rows, projections of vectors, and checksums of samples."""

import functools

import torch

from rankwise.audit.trace.events import Moments
from rankwise.judge.checksum import checksum

PROJECTIONS = 8
_MAX_PROJECTED = 4096
_SAMPLE = 1024
_CHUNK = 1 << 20
# An odd number with well-mixed bits. Products wrap around.
MIXER = 0x2545F4914F6CDD1D


@functools.lru_cache(maxsize=16)
def _multipliers(count: int, device: torch.device) -> torch.Tensor:
    """Pseudo-random odd numbers, each of which depends on its position alone."""
    return _mixed(torch.arange(1, count + 1, device=device)) | 1


def _mixed(values: torch.Tensor) -> torch.Tensor:
    """A hash of each int64, which leaves zero as it is."""
    for _ in range(2):
        values = values * MIXER
        values = values ^ (values >> 29)
    return values


def _as_integers(tensor: torch.Tensor) -> torch.Tensor:
    """One of two scripts may have cast its data down, so floats count as bfloat16."""
    if tensor.is_complex():
        tensor = torch.view_as_real(tensor.resolve_conj())
    return tensor.bfloat16().view(torch.int16) if tensor.is_floating_point() else tensor


def row_fingerprints(batch: torch.Tensor) -> torch.Tensor:
    """An int64 for each row. Zeros at a row's end do not count, so the usual padding does not."""
    rows = _as_integers(batch.reshape(len(batch), -1)).reshape(len(batch), -1)
    multipliers = _multipliers(rows.shape[1], rows.device)
    parts = rows.split(max(_CHUNK // max(rows.shape[1], 1), 1))
    return torch.cat([(part.long() * multipliers).sum(1) for part in parts]).cpu()


def content_fingerprint(tensor: torch.Tensor) -> int:
    """A sum over the elements, so it adds up over ranks however they split them. Large tensors give 0."""
    return int(_mixed(_as_integers(tensor).long()).sum()) if tensor.numel() <= _CHUNK else 0


@functools.lru_cache(maxsize=64)
def _directions(width: int, device: torch.device) -> torch.Tensor:
    return (_multipliers(width * PROJECTIONS, device).float() / 2**63).view(width, PROJECTIONS)


def projections(vectors: torch.Tensor) -> torch.Tensor:
    """A few fixed projections of each row of a matrix. Rows that are close stay close, and others do not."""
    stride = -(-vectors.shape[1] // _MAX_PROJECTED)
    columns = vectors[:, ::stride].float().nan_to_num(0.0, 0.0, 0.0)
    return (columns @ _directions(columns.shape[1], columns.device)).cpu()


def sample(tensor: torch.Tensor) -> torch.Tensor:
    """About a thousand elements, evenly spread."""
    flat = tensor.detach().to_dense().reshape(-1)
    return flat[:: max(len(flat) // _SAMPLE, 1) | 1].clone(memory_format=torch.contiguous_format)


def sample_checksum(tensor: torch.Tensor) -> str:
    return checksum(sample(tensor))


def moments(tensor: torch.Tensor) -> Moments:
    sums = [0.0] * 4
    for chunk in tensor.detach().reshape(-1).split(_CHUNK >> 3):
        values = chunk.double()
        squares = values * values
        parts = (values.sum(), squares.sum(), squares @ values, squares @ squares)
        sums = [total + float(part) for total, part in zip(sums, parts, strict=True)]
    return Moments(tensor.numel(), tuple(sums))
