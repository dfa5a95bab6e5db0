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
def noting_starts(note: Callable[[], None]) -> Iterator[None]:
    start, initialise = BaseProcess.start, subprocess.Popen.__init__

    def starting(process: BaseProcess) -> None:
        note()
        start(process)

    def launching(process: Any, args: Any, *more: Any, **options: Any) -> None:
        if _LAUNCHER.search(str(args)):
            note()
        initialise(process, args, *more, **options)

    with mock.patch.object(BaseProcess, "start", starting), mock.patch.object(subprocess.Popen, "__init__", launching):
        yield
