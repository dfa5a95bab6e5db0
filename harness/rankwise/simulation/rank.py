"""Runs in a rank: become a simulated one."""

import os
import pickle
import sys
import threading
import time
from collections.abc import Callable, Sequence
from datetime import timedelta
from pathlib import Path
from typing import Any, TypeVar

import psutil
import torch.distributed as dist

from rankwise.internals import fake_group, hollow
from rankwise.internals.allocator import avoid_huge_pages
from rankwise.records.errors import UsageError
from rankwise.records.simulation import Cut, Traits
from rankwise.records.usage import size_words

T = TypeVar("T")
# A rank may always really use this much more than it started with. Beyond it, the ranks share half of what was free.
_ALLOWED_GROWTH = 1 << 30
_WATCH_SECONDS = 0.05
_current: list["SimulatedRank"] = []


def simulated_rank() -> "SimulatedRank | None":
    """This process, if it is one."""
    return _current[0] if _current else None


class SimulatedRank:
    """Making one replaces this process's kernels and makes its default group. There is no way back.

    The ranks that run exchange rankwise's own values through a file. Ranks that run later find there what the earlier
    ones have sent, and so catch up with them.
    """

    def __init__(self, rank: int, world_size: int, ranks: Sequence[int], folder: Path, timeout: timedelta) -> None:
        """`ranks` are those that run, or have run."""
        self.rank = rank
        self.ranks = tuple(ranks)
        self._store = dist.FileStore(str(folder / "exchange"), -1)
        self._store.set_timeout(timeout)
        self._exchanges = 0
        self._cuts: dict[tuple[str, int], Cut] = {}
        avoid_huge_pages()
        fake_group.join(rank, world_size)
        fake_group.watch_cuts(self._note_cut)
        hollow.replace_kernels()
        _current.append(self)

    def all_gather(self, value: T) -> list[T]:
        """The value of each of `ranks`."""
        self._exchanges += 1
        self._store.set(f"{self._exchanges}/{self.rank}", pickle.dumps(value))  # type: ignore[arg-type]
        return [pickle.loads(self._store.get(f"{self._exchanges}/{rank}")) for rank in self.ranks]

    def traits(self) -> Traits:
        guards: list[str] = []
        if "torch._dynamo" in sys.modules:
            from rankwise.internals.dynamo import failed_guards

            guards = [guard.partition("\n")[0] for guard in failed_guards()]
        return Traits(tuple(self._cuts.values()), tuple(guards))

    def _note_cut(self, mesh: Any, axis: int, length: int) -> None:
        if length % mesh.size(axis):
            group = mesh.get_group(axis)
            name = mesh.mesh_dim_names[axis] if mesh.mesh_dim_names else f"axis {axis}"
            key = group.group_name, length
            if key not in self._cuts:
                self._cuts[key] = Cut(name, tuple(dist.get_process_group_ranks(group)), length)
            self._cuts[key] = self._cuts.pop(key)

    def guard_memory(self, give_up: Callable[[UsageError], None]) -> None:
        """End this process if it really fills memory, as NumPy, a checkpoint or a custom kernel may."""
        process = psutil.Process()
        share = psutil.virtual_memory().available // (2 * len(self.ranks))
        limit = process.memory_info().rss + max(_ALLOWED_GROWTH, share)

        def watch() -> None:
            while process.memory_info().rss <= limit:
                time.sleep(_WATCH_SECONDS)
            give_up(
                UsageError(
                    f"a simulated rank has really filled {size_words(limit)} of memory, and was stopped. Only torch's"
                    " own kernels are hollow: load no weights, and make no large arrays with other libraries"
                )
            )
            os._exit(0)

        threading.Thread(target=watch, name="rankwise-memory", daemon=True).start()
