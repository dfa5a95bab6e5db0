"""What one call allocates: at its peak, and in forward for backward."""

import contextlib
import itertools
import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import torch

from rankwise.internals import dynamo, memory_events
from rankwise.internals.memory_events import Allocation, Boundary, Watched
from rankwise.records.usage import Part

# The names of spans. What is allocated aside is rankwise's own, or the transport's.
FORWARD, ASIDE, COLLECTIVE, BLOCK = "rankwise: forward", "rankwise: aside", "rankwise: collective", "rankwise: block "
# How the names of FSDP's own spans begin.
_GATHERING = ("FSDP::all_gather", "FullyShardedDataParallel._pre_")
_REDUCING = ("FSDP::post_backward_reduce", "FullyShardedDataParallel._post_backward_hook")


def bytes_by_address(tensors: Iterable[torch.Tensor]) -> dict[int, int]:
    """The size of each storage behind this rank's tensors. Views and tied weights count once."""
    return {storage.data_ptr(): storage.nbytes() for tensor in tensors for storage in memory_events.storages(tensor)}


@dataclass(frozen=True)
class Allocated:
    """What a call has added to the memory that was there before it."""

    at_peak: Counter[Part]
    saved: int
    # The part of that which each block of the model has left.
    saved_by_block: Counter[str]


class Gauge(ABC):
    """Watches a device's allocator through one call: `watching` frames it, and `read` comes last."""

    @abstractmethod
    def watching(self) -> contextlib.AbstractContextManager[None]: ...

    @abstractmethod
    def span(self, name: str) -> contextlib.AbstractContextManager[None]: ...

    @abstractmethod
    def collective(
        self, tensors: Sequence[torch.Tensor], gathers_weights: bool
    ) -> contextlib.AbstractContextManager[None]: ...

    @property
    def has_reading(self) -> bool:
        return True

    @abstractmethod
    def read(self, outputs: dict[int, int], gradients: dict[int, int]) -> Allocated:
        """Both are `bytes_by_address`: of what forward returned, and of the gradients that the call has made."""


@dataclass(eq=False)
class _Block:
    """One block of memory, from the event that allocates it until the one that frees it."""

    address: int
    size: int
    begins: int
    part: Part
    module: str | None
    ends: int | None = None


@dataclass
class CpuGauge(Gauge):
    """Measures memory by the allocator's events, so it sees Inductor's buffers and FSDP's too."""

    _events: list[Allocation | Boundary] = field(default_factory=list)
    # The memory that each collective was given.
    _sent: list[list[Watched]] = field(default_factory=list)

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        # What the compiler allocates, such as copies of the random state, is gone before the graph runs.
        compiling = contextlib.ExitStack()
        with (
            _never_preempting(),
            memory_events.recording() as self._events,
            dynamo.around_compiling(lambda: compiling.enter_context(self.span(ASIDE)), compiling.close),
        ):
            yield

    def span(self, name: str) -> contextlib.AbstractContextManager[None]:
        return memory_events.span(name)

    def collective(
        self, tensors: Sequence[torch.Tensor], gathers_weights: bool
    ) -> contextlib.AbstractContextManager[None]:
        self._sent.append([Watched.of(storage) for tensor in tensors for storage in memory_events.storages(tensor)])
        return memory_events.span(COLLECTIVE)

    @property
    def has_reading(self) -> bool:
        """Very rarely, torch's profiler returns other threads' events alone."""
        return bool(self._events)

    def read(self, outputs: dict[int, int], gradients: dict[int, int]) -> Allocated:
        blocks = self._blocks(gradients)
        changes = [0] * (len(self._events) + 1)
        for block in blocks:
            changes[block.begins] += block.size
            changes[-1 if block.ends is None else block.ends] -= block.size
        held = list(itertools.accumulate(changes))
        at_peak = Counter[Part]()
        for block in _alive(blocks, held.index(max(held))):
            at_peak[block.part] += block.size
        end = Boundary(FORWARD, begins=False)
        left = _alive(blocks, self._events.index(end)) if end in self._events else []
        saved = [block for block in left if block.address not in outputs and block.part != "gathered weights"]
        by_block = Counter[str]()
        for block in saved:
            by_block[block.module or ""] += block.size
        return Allocated(at_peak, by_block.total(), by_block)

    def _blocks(self, gradients: Collection[int]) -> list[_Block]:
        blocks: list[_Block] = []
        live: dict[int, _Block] = {}
        spans: list[str] = []
        sent = iter(self._sent)
        # For a block that a collective has held: where that was, and whether the block is gone by now.
        last_sent: dict[_Block, tuple[int, bool]] = {}
        for index, event in enumerate(self._events):
            if isinstance(event, Boundary):
                if event.begins:
                    spans.append(event.name)
                elif event.name in spans:
                    spans.remove(event.name)
                for each in next(sent) if event == (COLLECTIVE, False) else ():
                    if each.address in live:
                        last_sent[live[each.address]] = index, each.is_freed
            elif event.size < 0:
                if block := live.pop(event.address, None):
                    block.ends = index
                    block.part = (
                        "gradients"
                        if any(name.startswith(_REDUCING) for name in spans) and block.part == "activations"
                        else block.part
                    )
            else:
                live.pop(event.address, None)
                if ASIDE not in spans and COLLECTIVE not in spans:
                    blocks.append(_Block(event.address, event.size, index, _part_in(spans), _module_in(spans)))
                    live[event.address] = blocks[-1]
        # Now and then Gloo's thread is the last to hold a block, and no event tells when it let go.
        for block, (index, is_freed) in last_sent.items():
            block.ends = index if block.ends is None and is_freed else block.ends
        for address in live.keys() & gradients:
            live[address].part = "gradients"
        return blocks


def _alive(blocks: Iterable[_Block], index: int) -> list[_Block]:
    return [block for block in blocks if block.begins <= index and (block.ends is None or index < block.ends)]


def _part_in(spans: list[str]) -> Part:
    if any(name.startswith(_GATHERING) for name in spans):
        return "gathered weights"
    return "gradients" if any(name.startswith(_REDUCING) for name in spans) else "activations"


def _module_in(spans: list[str]) -> str | None:
    return next((name.removeprefix(BLOCK) for name in reversed(spans) if name.startswith(BLOCK)), None)


@contextlib.contextmanager
def _never_preempting() -> Iterator[None]:
    """Keep this thread from preempting Gloo's when that wakes it. Gloo then drops its tensors before the model does."""
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(AttributeError, OSError):  # It takes Linux, and not every sandbox allows it.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


class CudaGauge(Gauge):
    """Measures memory by the CUDA allocator's counters. The peak is exact, and its parts are estimated."""

    def __init__(self, dropped: int) -> None:
        """`dropped` bytes are left from an earlier call, and the forward frees them. They must not offset its own."""
        self._dropped = dropped
        self._before = self._peak = 0
        # By how much the allocated memory has grown within each span.
        self._growth = Counter[str]()
        self._gathered: list[int] = []

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        self._before = torch.cuda.memory_allocated() - self._dropped
        torch.cuda.reset_peak_memory_stats()
        # The compiler's benchmarks have buffers of their own.
        with dynamo.around_compiling(self._note_peak, torch.cuda.reset_peak_memory_stats):
            yield
        self._note_peak()

    def _note_peak(self) -> None:
        self._peak = max(self._peak, torch.cuda.max_memory_allocated() - self._before)

    @contextlib.contextmanager
    def span(self, name: str) -> Iterator[None]:
        before = torch.cuda.memory_allocated()
        self._note_peak()
        yield
        if name == ASIDE:
            torch.cuda.reset_peak_memory_stats()
        if FORWARD not in self._growth:
            self._growth[name] += torch.cuda.memory_allocated() - before

    def collective(
        self, tensors: Sequence[torch.Tensor], gathers_weights: bool
    ) -> contextlib.AbstractContextManager[None]:
        if gathers_weights:
            self._gathered.append(max(map(memory_events.bytes_sent, tensors)))
        return contextlib.nullcontext()

    def read(self, outputs: dict[int, int], gradients: dict[int, int]) -> Allocated:
        at_peak = Counter[Part]()
        # FSDP holds the unit that runs, and the one that it has prefetched.
        at_peak["gathered weights"] = min(sum(sorted(self._gathered)[-2:]), self._peak)
        at_peak["gradients"] = min(sum(gradients.values()), self._peak - at_peak.total())
        at_peak["activations"] = self._peak - at_peak.total()
        saved = max(self._growth[FORWARD] + self._dropped - self._growth[ASIDE] - sum(outputs.values()), 0)
        by_block = {name.removeprefix(BLOCK): size for name, size in self._growth.items() if name.startswith(BLOCK)}
        return Allocated(at_peak, saved, Counter(by_block))
