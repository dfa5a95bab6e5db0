"""Right: both fail, since rank 0 dies while its interpreter shuts down."""

import ctypes
import os
import threading
import time

from two_ranks import TwoRanks


class TestShutdown(TwoRanks):
    def test_native_destructor_aborts(self):
        # Stands for a C++ static destructor that calls std::terminate.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc.abort, None, None)

    def test_background_writer_dies_after_the_test_body(self):
        # Stands for an asynchronous save that nobody waited for. Python joins such a thread at exit.
        def write():
            time.sleep(4)
            os._exit(3)

        threading.Thread(target=write).start()
