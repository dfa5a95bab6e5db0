"""File locks through which the workers of one run share the machine. The kernel frees a dead worker's locks."""

import contextlib
import fcntl
import time
from collections.abc import Iterator
from pathlib import Path


@contextlib.contextmanager
def lease(folder: Path, kind: str, wanted: int, total: int) -> Iterator[list[int]]:
    """Hold `wanted` of the `total` slots of one kind, and give their numbers.

    Only the holder of the gate collects slots, and those who hold slots never wait, so nothing deadlocks or starves.
    """
    from filelock import FileLock, Timeout  # torch needs it too, so `doctor` must start without it.

    held: list[int] = []
    with contextlib.ExitStack() as locks:
        with FileLock(folder / f"{kind}.gate").acquire(poll_interval=0.01):
            while True:
                for slot in range(total):
                    if len(held) < wanted and slot not in held:
                        with contextlib.suppress(Timeout):
                            locks.enter_context(FileLock(folder / f"{kind}.{slot}", timeout=0))
                            held.append(slot)
                if len(held) == min(wanted, total):
                    break
                time.sleep(0.01)
        yield sorted(held)


@contextlib.contextmanager
def hold_keepalive(path: Path) -> Iterator[None]:
    """Hold the lock that keeps every xdist worker's ranks alive. They end when this block or this process does."""
    with path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def keepalive_is_released(path: str) -> bool:
    """Whether nobody is in `hold_keepalive` any longer."""
    try:
        with open(path) as file:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    except FileNotFoundError:
        pass
    return True
