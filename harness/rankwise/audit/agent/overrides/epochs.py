"""Shorten epochs, by leaving batches out just before the last one.

It is done in torch's `BatchSampler`, on which the frameworks build. So every length that they compute agrees with it.
"""

import itertools
from collections.abc import Callable, Iterator, Sized
from typing import Any

from torch.utils.data import BatchSampler, DataLoader, IterableDataset

from rankwise.audit.agent.context import Context
from rankwise.audit.agent.process import rank_and_world_size

# The batches that are left out are still drawn, so that the sampler ends as it would have.
_MAX_CUTTABLE_ROWS = 50_000_000
# Evaluation keeps one to two times so many rows. The usual batch sizes divide it, so all commands keep the same ones.
_EVALUATION_ROWS = 192
# A rank's sampler may be longer than its share of the epoch by this fraction, since it is padded.
_PADDING = 0.02
_DROPPED = "_rankwise_dropped"


def samplers_of(loader: DataLoader[Any]) -> Iterator[Any]:
    """The loader's sampler, and each that the one before wraps."""
    sampler: Any = loader.sampler if loader.batch_sampler is None else loader.batch_sampler
    seen = set()
    while sampler is not None and id(sampler) not in seen:
        seen.add(id(sampler))
        yield sampler
        inner = [getattr(sampler, name, None) for name in ("batch_sampler", "sampler")]
        sampler = next((each for each in inner if each is not None), None)


def _batch_sampler(loader: DataLoader[Any]) -> BatchSampler | None:
    """torch's own, if the loader's batches come from one whose length is known."""
    if isinstance(loader.dataset, IterableDataset):
        return None
    for sampler in samplers_of(loader):
        if isinstance(sampler, BatchSampler) and type(sampler).__len__ is BatchSampler.__len__:
            is_sized = isinstance(sampler.sampler, Sized) and len(sampler.sampler) <= _MAX_CUTTABLE_ROWS
            return sampler if is_sized and type(sampler).__iter__ is BatchSampler.__iter__ else None
    return None


class Epochs:
    def __init__(self, context: Context) -> None:
        self.context = context
        self.cut = context.spec.cut

    def cuttable_batches(self, loader: DataLoader[Any]) -> int | None:
        return len(loader) if _batch_sampler(loader) else None

    def is_cut(self, loader: DataLoader[Any]) -> bool:
        return bool(getattr(_batch_sampler(loader), _DROPPED, 0))

    def before_pass(self, loader: DataLoader[Any]) -> None:
        """Shorten a loader that is first used for evaluation, in the midst of training."""
        sampler = _batch_sampler(loader) if self.cut else None
        if sampler is None or hasattr(sampler, _DROPPED) or not self.context.step or not self.context.is_evaluating():
            return
        rows = len(sampler.sampler)  # type: ignore[arg-type]
        shares = max(round(len(loader.dataset) / max(rows, 1)), 1)  # type: ignore[arg-type]
        dropped_rows = (rows * shares // _EVALUATION_ROWS - 1) * _EVALUATION_ROWS
        # accelerate deals these batches out to the ranks, each of which must lose as many.
        dealt_to = 1 if sampler is loader.batch_sampler else rank_and_world_size()[1]
        rounds = min(dropped_rows // (shares * sampler.batch_size), len(sampler) - 2 * dealt_to) // dealt_to
        setattr(sampler, _DROPPED, max(rounds, 0) * dealt_to)

    def make_loader(self, original: Callable[..., None], loader: DataLoader[Any], *args: Any, **kwargs: Any) -> None:
        """The training's loader is cut at once, since the script may ask for its length."""
        original(loader, *args, **kwargs)
        sampler = _batch_sampler(loader)
        assert self.cut
        if sampler is None or hasattr(sampler, _DROPPED):
            return
        rows = len(sampler.sampler)  # type: ignore[arg-type]
        shares = max(round(self.cut.rows / max(rows, 1)), 1)
        is_that_epoch = abs(rows * shares - self.cut.rows) <= self.cut.slack + _PADDING * self.cut.rows
        batches, rest = divmod(self.cut.dropped, shares * sampler.batch_size)
        if is_that_epoch and not rest and batches < len(sampler) and rank_and_world_size()[1] % shares == 0:
            setattr(sampler, _DROPPED, batches)


def shortened_length(original: Callable[..., int], sampler: BatchSampler) -> int:
    dropped: int = getattr(sampler, _DROPPED, 0)
    return original(sampler) - dropped


def shortened_batches(original: Callable[..., Iterator[list[int]]], sampler: BatchSampler) -> Iterator[list[int]]:
    batches = original(sampler)
    dropped = getattr(sampler, _DROPPED, 0)
    if dropped:
        yield from itertools.islice(batches, len(sampler) - 1)
    yield from itertools.islice(batches, dropped, None)
