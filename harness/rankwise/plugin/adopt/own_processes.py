"""Notice a test that starts its own ranks, as with `mp.spawn` or torchrun, so that it is not taken for adopted."""

import contextlib
import re
import subprocess
from collections.abc import Callable, Iterator
from multiprocessing.process import BaseProcess
from typing import Any
from unittest import mock

_LAUNCHER = re.compile(r"torchrun|torch\.distributed\.(run|launch)|mpirun|mpiexec")


@contextlib.contextmanager
def watching_process_starts(on_start: Callable[[], None]) -> Iterator[None]:
    """Call `on_start` whenever `multiprocessing` starts a process, or `subprocess` starts a launcher."""
    start = BaseProcess.start
    initialise = subprocess.Popen.__init__

    def starting(process: BaseProcess) -> None:
        on_start()
        start(process)

    def launching(process: Any, args: Any, *more: Any, **options: Any) -> None:
        if _LAUNCHER.search(str(args)):
            on_start()
        initialise(process, args, *more, **options)

    with mock.patch.object(BaseProcess, "start", starting), mock.patch.object(subprocess.Popen, "__init__", launching):
        yield
