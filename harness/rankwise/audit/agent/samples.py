"""Store a loader's samples, and cut and join them again. They can be any objects."""

import io
import pickle
from collections.abc import Sequence
from typing import Any

import torch

from rankwise.audit.trace.store import Store, Stored
from rankwise.internals import training
from rankwise.judge.checksum import raw_bytes


class _Pickler(pickle.Pickler):
    """A row is often a view of the whole data set, which torch's own pickling would write each time."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is not torch.Tensor or value.layout != torch.strided or value.is_nested:
            return NotImplemented
        content = pickle.PickleBuffer(raw_bytes(value.cpu().contiguous()))
        return _tensor, (content, value.dtype, tuple(value.shape), value.device.type)


def _tensor(content: bytearray, dtype: torch.dtype, shape: tuple[int, ...], device: str) -> torch.Tensor:
    flat = torch.frombuffer(content, dtype=dtype) if content else torch.empty(0, dtype=dtype)
    return flat.view(shape).to(device)


def store_samples(store: Store, samples: Any, keep: bool) -> Stored | None:
    """Pickle a batch's samples into the store. It gives None if that fails, as on a full disk."""
    buffer = io.BytesIO()
    try:
        _Pickler(buffer, protocol=5).dump(samples)
        return store.put(torch.frombuffer(buffer.getbuffer(), dtype=torch.uint8), keep)
    except Exception:  # An object's own `__reduce__` may raise anything.
        return None


def load_samples(stored: Stored) -> Any:
    return pickle.loads(raw_bytes(stored.load()))


def count_rows(samples: Any, is_list_of_rows: bool) -> int:
    """Without automatic batching, a sample is itself a batch, and its tensors have the rows."""
    if is_list_of_rows and isinstance(samples, list):
        return len(samples)
    batch = next((leaf for leaf in training.tree_leaves(samples) if isinstance(leaf, torch.Tensor) and leaf.ndim), None)
    return 1 if batch is None else max(len(batch), 1)


def join_rows(parts: Sequence[tuple[Any, int, slice]], is_list_of_rows: bool) -> Any:
    """One batch from several. Each part is a batch, its number of rows, and those to take."""
    first, rows, taken = parts[0]
    if len(parts) == 1 and taken == slice(0, rows):
        return first
    if is_list_of_rows and isinstance(first, list):
        return [sample for samples, _, taken in parts for sample in samples[taken]]

    def join(*leaves: Any) -> Any:
        if isinstance(leaves[0], torch.Tensor) and leaves[0].shape[:1] == (rows,):
            return torch.cat([leaf[taken] for leaf, (_, _, taken) in zip(leaves, parts, strict=True)])
        return leaves[0]

    return training.tree_map(join, *(batch for batch, _, _ in parts))
