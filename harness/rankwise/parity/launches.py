"""The first launch of a job compiles. Later ones load from a cache that the ranks of a node share."""

import contextlib
from collections.abc import Iterator
from pathlib import Path

from rankwise.internals import caches
from rankwise.internals.collectives import logger
from rankwise.internals.dynamo import strict_compiler
from rankwise.parity.storage.scratch import Scratch


class Launches:
    """The compiler's state for each launch: `first`, and if that `could_differ`, `second`. All are collectives."""

    def __init__(self, scratch: Scratch) -> None:
        self._world = scratch.world
        self._first, self._second = (scratch.new_folder() / str(scratch.world.rank) for _ in range(2))
        # For each launch so far, how many collectives the compiler itself has issued on this rank.
        self._issued: list[int] = []

    def first(self) -> contextlib.AbstractContextManager[list[str]]:
        return self._compiler(self._first)

    def could_differ(self) -> bool:
        self._world.barrier()
        may_wait = self._issued[0] and caches.has_entries(self._first)
        return any(self._world.all_gather(may_wait or caches.keys_collide(self._left_on_this_node())))

    def second(self) -> contextlib.AbstractContextManager[list[str]]:
        caches.fill_for_second_launch(self._second, self._first, self._left_on_this_node())
        return self._compiler(self._second)

    def compilers_collectives(self) -> tuple[int, int]:
        """How many the compiler issued in the first launch and in the second, on the rank where they differ most."""
        cold, warm = max(self._world.all_gather(self._issued), key=lambda own: abs(own[0] - own[1]))
        return cold, warm

    def _left_on_this_node(self) -> list[Path]:
        return sorted(self._first.parent.iterdir())

    @contextlib.contextmanager
    def _compiler(self, folder: Path) -> Iterator[list[str]]:
        before = logger().while_compiling
        with strict_compiler(folder) as limit_hits:
            yield limit_hits
        self._issued.append(logger().while_compiling - before)
