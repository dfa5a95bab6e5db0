"""Wait for a save that the script makes in the background."""

import sys
import threading
import time

_MAX_SECONDS = 120
_POLL_SECONDS = 0.05


def wait_for_background_work(older: set[threading.Thread]) -> None:
    """Wait until every pool's worker is idle, and every other thread that began during training has ended."""
    deadline = time.monotonic() + _MAX_SECONDS
    while any(_is_working(thread, older) for thread in threading.enumerate()) and time.monotonic() < deadline:
        time.sleep(_POLL_SECONDS)


def _is_working(thread: threading.Thread, older: set[threading.Thread]) -> bool:
    frame = sys._current_frames().get(thread.ident or 0)
    if frame is None or thread is threading.current_thread() or thread.daemon:
        return False
    is_pool_worker = getattr(getattr(thread, "_target", None), "__module__", "") == "concurrent.futures.thread"
    return frame.f_code.co_name != "_worker" if is_pool_worker else thread not in older
