"""Code of torch's that runs for a test where no Python tracer sees it."""

import sys
from collections.abc import Callable, Sequence
from types import CodeType
from typing import Any

from rankwise.internals.imports import after_import


def report_traced_code(report: Callable[[CodeType], None]) -> None:
    """From now on, report each function that Dynamo interprets in place of running it."""

    def patch(module: Any) -> None:
        translator = module.InstructionTranslatorBase
        initialize = translator.__init__

        def initializing(self: Any, *args: Any, **kwargs: Any) -> None:
            initialize(self, *args, **kwargs)
            report(self.f_code)

        translator.__init__ = initializing

    after_import("torch._dynamo.symbolic_convert", patch)


def is_inductors_cpu_probe(command: Sequence[object]) -> bool:
    """Whether this is the Python with which Inductor tries a vector instruction set. At most it imports torch."""
    module = sys.modules.get("torch._inductor.cpu_vec_isa")
    if module is None or list(command[:2]) != [sys.executable, "-c"]:
        return False
    return str(command[-1]).startswith(module.VecISA._avx_py_load.partition("__lib_path__")[0])


def run_backward_in_this_thread() -> None:
    """On a GPU it would run in a thread of autograd's own, which has no tracer."""
    after_import("torch", lambda torch: torch._C._set_multithreading_enabled(False))
