"""The CPU allocator's events, from torch's profiler. It is asked for no operator, so it costs little."""

import contextlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch._C import _autograd, _profiler
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from rankwise.internals.modes import without_modes

_WHOLE = "rankwise: recording"


class Allocation(NamedTuple):
    """A block that was allocated, or with a negative size, freed."""

    address: int
    size: int


class Boundary(NamedTuple):
    """Where a `span` or a `record_function` begins or ends."""

    name: str
    begins: bool


def is_profiling() -> bool:
    return _autograd._profiler_enabled()


@contextlib.contextmanager
def span(name: str) -> Iterator[None]:
    """As `record_function`, but it passes no dispatcher, so no mode or tracer sees it."""
    handle = _autograd._record_function_with_args_enter(name)
    try:
        yield
    finally:
        _autograd._record_function_with_args_exit(handle)


@contextlib.contextmanager
def recording() -> Iterator[list[Allocation | Boundary]]:
    """After the block, the list holds this thread's events in order. It is empty if the profiler has lost them."""
    activities = {_profiler.ProfilerActivity.CPU}
    config = _profiler.ProfilerConfig(
        _profiler.ProfilerState.KINETO, False, True, False, False, False, _profiler._ExperimentalConfig()
    )
    events: list[Allocation | Boundary] = []
    _autograd._prepare_profiler(config, activities)
    _autograd._enable_profiler(config, activities, {_profiler.RecordScope.USER_SCOPE})  # type: ignore[call-arg]
    try:
        with span(_WHOLE):
            yield events
    finally:
        result: Any = _autograd._disable_profiler()
    events += _in_order(list(_flattened(result.experimental_event_tree())))


def _flattened(nodes: Iterable[Any]) -> Iterator[Any]:
    pending = list(nodes)
    while pending:
        yield (node := pending.pop())
        pending += node.children


def _in_order(nodes: list[Any]) -> list[Allocation | Boundary]:
    thread = next((node.start_tid for node in nodes if node.name == _WHOLE), None)
    timed: list[tuple[int, Allocation | Boundary]] = []
    for node in (node for node in nodes if node.start_tid == thread):
        if node.tag == _profiler._EventType.Allocation:
            timed.append((node.start_time_ns, Allocation(node.extra_fields.ptr, node.extra_fields.alloc_size)))
        elif node.tag == _profiler._EventType.TorchOp:
            timed += [(node.start_time_ns, Boundary(node.name, True)), (node.end_time_ns, Boundary(node.name, False))]
    return [event for _, event in sorted(timed, key=lambda pair: pair[0])]


def storages(tensor: torch.Tensor) -> Iterator[torch.UntypedStorage]:
    """This rank's memory behind a tensor, whatever wraps it."""
    if is_traceable_wrapper_subclass(tensor):
        inner = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        yield from (storage for each in inner if isinstance(each, torch.Tensor) for storage in storages(each))
    elif tensor.is_sparse:
        yield from (storage for each in (tensor._indices(), tensor._values()) for storage in storages(each))
    elif tensor.layout == torch.strided and not (tensor.is_meta or torch.nn.parameter.is_lazy(tensor)):
        with without_modes():
            # A subclass that keeps its data to itself has a storage with no memory.
            own = [tensor.untyped_storage()] if tensor.data_ptr() else []
        yield from own


def bytes_sent(tensor: torch.Tensor) -> int:
    return tensor._indices().nbytes + tensor._values().nbytes if tensor.is_sparse else tensor.nbytes


@dataclass(frozen=True)
class Watched:
    """A storage that this does not keep alive."""

    address: int
    reference: StorageWeakRef

    @classmethod
    def of(cls, storage: torch.UntypedStorage) -> "Watched":
        return cls(storage.data_ptr(), StorageWeakRef(storage))

    @property
    def is_freed(self) -> bool:
        return bool(self.reference.expired())
