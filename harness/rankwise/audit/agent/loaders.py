"""Record the samples that data loaders fetch, before they are collated, and replay them."""

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import torch
from torch.utils.data import DataLoader, IterableDataset, RandomSampler, SubsetRandomSampler, WeightedRandomSampler

from rankwise.audit.agent.context import Context
from rankwise.audit.agent.overrides.epochs import Epochs, samplers_of
from rankwise.audit.agent.overrides.replay import Cursor
from rankwise.audit.agent.probes.randomness import global_states
from rankwise.audit.agent.samples import count_rows, join_rows, load_samples, store_samples
from rankwise.audit.runs import First, Rerun
from rankwise.audit.trace.events import Fetch, LoaderPass, Shuffle
from rankwise.audit.trace.store import Store, Stored
from rankwise.internals import training

# Only training is replayed. A pass's samples are no longer kept after so many batches of evaluation, or after so many
# bytes with no backward.
_KEPT_BATCHES_OF_EVALUATION = 2
_MAX_BYTES_WITHOUT_BACKWARD = 1 << 30
_ITERATION = "rankwise_iteration"


@dataclass(frozen=True)
class _Fetched:
    """A batch on its way from the collate function to the iterator. Pinning would turn a tuple into a list."""

    batch: Any
    is_collated: bool
    rows: int
    indices: tuple[int, ...]
    samples: Stored | None
    collate_drew: bool

    def pin_memory(self) -> "_Fetched":
        return replace(self, batch=training.pinned(self.batch)) if self.is_collated else self


@dataclass
class _Collate:
    """Stands in for a loader's collate function. A worker gets a copy."""

    function: Callable[[Any], Any]
    is_list_of_rows: bool
    store: Store
    # While this file exists, samples are only summarised. The workers see it too. None if they never are kept.
    stop_file: Path | None
    # Whether to leave collating to the iterator, which may put other samples in.
    defers: bool
    indices: tuple[int, ...] = ()

    def __call__(self, samples: Any) -> _Fetched:
        with training.without_torch_function():
            stored = store_samples(self.store, samples, self.stop_file is not None and not self.stop_file.exists())
        rows = count_rows(samples, self.is_list_of_rows)
        if self.defers:
            return _Fetched(samples, False, rows, self.indices, stored, False)
        before = global_states()
        batch = self.function(samples)
        return _Fetched(batch, True, rows, self.indices, stored, global_states() != before)


@dataclass
class _Iteration:
    """What the agent keeps on a loader's iterator."""

    loader: DataLoader[Any]
    collate: _Collate
    # Both are set with the first batch of each pass.
    current: LoaderPass | None = None
    cursor: Cursor | None = None
    batches: int = 0
    # The bytes that were fetched since the backward of that number.
    unused_bytes: int = 0
    backwards: int = 0


class Loaders:
    def __init__(self, context: Context, epochs: Epochs) -> None:
        self.context = context
        self.epochs = epochs
        self._numbers = itertools.count(1)

    @contextlib.contextmanager
    def _inside(self) -> Iterator[None]:
        before = self.context.loader.is_inside
        self.context.loader.is_inside = True
        try:
            with self.context.other_draws.accounted_for():
                yield
        finally:
            self.context.loader.is_inside = before

    def iterate(self, original: Callable[..., Any], loader: DataLoader[Any]) -> Any:
        with self._inside():
            return original(loader)

    def make_iterator(self, original: Callable[..., None], iterator: Any, loader: DataLoader[Any]) -> None:
        self.epochs.before_pass(loader)
        original(iterator, loader)
        # A loader inside another's data set gives that one its samples.
        if self.context.loader.is_fetching or torch.utils.data.get_worker_info():
            return
        spec = self.context.spec
        defers = isinstance(spec, Rerun) and not loader.num_workers
        stop_file = self.context.run.own_folder() / f"unkept-{next(self._numbers)}" if isinstance(spec, First) else None
        make = functools.partial(_Collate, store=self.context.store, stop_file=stop_file, defers=defers)
        setattr(iterator, _ITERATION, _Iteration(loader, training.replace_collate(iterator, loader, make)))

    def reset(self, original: Callable[..., None], iterator: Any, *args: Any, **kwargs: Any) -> None:
        """With persistent workers, one iterator serves every pass."""
        if iteration := getattr(iterator, _ITERATION, None):
            iteration.current = None
            if iteration.collate.stop_file:
                iteration.collate.stop_file.unlink(missing_ok=True)
        original(iterator, *args, **kwargs)

    def next_batch(self, original: Callable[..., Any], iterator: Any) -> Any:
        iteration: _Iteration | None = getattr(iterator, _ITERATION, None)
        if iteration is None:
            return original(iterator)
        if iteration.current is None:
            self._begin_pass(iteration)
        assert iteration.current
        with self._inside():
            self.context.loader.is_fetching = True
            try:
                fetched = original(iterator)
            except StopIteration:
                self.context.activity.fetches.append(Fetch(iteration.current, 0))
                raise
            finally:
                self.context.loader.is_fetching = False
            return self._hand_over(iteration, fetched)

    def _begin_pass(self, iteration: _Iteration) -> None:
        loader = iteration.loader
        is_sized = not isinstance(loader.dataset, IterableDataset) and hasattr(loader.dataset, "__len__")
        with self.context.process.own_work():
            iteration.current = LoaderPass(
                next(self._numbers),
                self.context.step,
                len(loader.dataset) if is_sized else None,  # type: ignore[arg-type]
                _shuffle_of(loader),
                self.epochs.cuttable_batches(loader),
                self.epochs.is_cut(loader),
                loader.num_workers,
                torch.is_grad_enabled(),
            )
            iteration.cursor = self.context.replay.cursor_for(iteration.current) if self.context.replay else None
            iteration.batches = 0

    def _stop_keeping_if_unused(self, iteration: _Iteration, fetched: _Fetched) -> None:
        assert iteration.current
        backwards = self.context.process.progress.backwards
        if backwards != iteration.backwards:
            iteration.backwards = backwards
            iteration.unused_bytes = 0
        iteration.batches += 1
        iteration.unused_bytes += fetched.samples.nbytes if fetched.samples else 0
        trains = self.context.pass_trains.get(iteration.current.number, iteration.current.with_gradients)
        is_evaluation = not trains and iteration.batches > _KEPT_BATCHES_OF_EVALUATION
        is_unused = is_evaluation or iteration.unused_bytes > _MAX_BYTES_WITHOUT_BACKWARD
        stop_file = iteration.collate.stop_file
        if is_unused and stop_file and not stop_file.exists():
            stop_file.touch()

    def _hand_over(self, iteration: _Iteration, fetched: _Fetched) -> Any:
        context = self.context
        assert iteration.current
        number = iteration.current.number
        self._stop_keeping_if_unused(iteration, fetched)
        context.fresh_passes.append(number)
        context.latest_indices = fetched.indices
        context.process.tick()

        before = global_states()
        is_replayed, batch = _batch_to_use(iteration, fetched)
        drew = fetched.collate_drew or global_states() != before
        fetch = Fetch(iteration.current, fetched.rows, fetched.indices, fetched.samples, drew, is_replayed)
        context.activity.fetches.append(fetch)
        return batch


def _batch_to_use(iteration: _Iteration, fetched: _Fetched) -> tuple[bool, Any]:
    """Whether the batch has the followed run's samples, and the collated batch."""
    collate = iteration.collate
    taken = iteration.cursor.take(fetched.rows) if iteration.cursor else None
    offered = [(portion.content.checksum, portion.rows) for portion, _ in taken or ()]
    is_the_same = fetched.samples is not None and offered == [(fetched.samples.checksum, fetched.rows)]
    if taken and not is_the_same:
        # The samples may be of a class that this script lacks, or of a form that its collate function does not take.
        with contextlib.suppress(Exception), torch.random.fork_rng(devices=[], enabled=fetched.is_collated):
            parts = [(load_samples(portion.content), portion.rows, rows) for portion, rows in taken]
            return True, collate.function(join_rows(parts, collate.is_list_of_rows))
    return is_the_same, fetched.batch if fetched.is_collated else collate.function(fetched.batch)


def note_indices(original: Callable[..., Any], fetcher: Any, index: Any) -> Any:
    if isinstance(fetcher.collate_fn, _Collate):
        indices = index if isinstance(index, list) else [index]
        fetcher.collate_fn.indices = tuple(indices) if all(isinstance(each, int) for each in indices) else ()
    return original(fetcher, index)


def _shuffle_of(loader: DataLoader[Any]) -> Shuffle:
    """The innermost sampler decides: Lightning wraps the user's in a DistributedSampler."""
    shuffle = Shuffle.SEEDED if getattr(loader.dataset, "shuffle", None) is True else Shuffle.NONE
    for sampler in samplers_of(loader):
        is_random = isinstance(sampler, RandomSampler | SubsetRandomSampler | WeightedRandomSampler)
        if getattr(sampler, "shuffle", None) is True or (is_random and hasattr(sampler, "set_epoch")):
            shuffle = Shuffle.SEEDED
        elif is_random:
            shuffle = Shuffle.RANDOM
    return shuffle
