"""What autograd keeps to itself: the forward line behind an error in backward, and a tensor's version."""

import contextlib
import re
import sys
from collections.abc import Callable, Iterator
from types import FrameType
from unittest import mock

import torch
import torch.fx.traceback as fx_traceback

ANOMALY_WARNING = "Error detected in "
_MARK = "forward line: "


@contextlib.contextmanager
def noting_forward_lines(is_users: Callable[[str], bool]) -> Iterator[None]:
    """Anomaly mode, without its check for NaN, and with the user's innermost line in place of a whole stack."""
    format_stack = fx_traceback.format_stack

    def innermost_line() -> list[str]:
        if fx_traceback.has_preserved_node_meta():  # The compiler has its own use for it.
            return format_stack()
        frame: FrameType | None = sys._getframe(1)
        while frame and not is_users(frame.f_code.co_filename):
            frame = frame.f_back
        return [f"{_MARK}{frame.f_code.co_filename}:{frame.f_lineno}\n"] if frame else []

    if torch.is_anomaly_enabled():
        yield
        return
    # Between graphs, Dynamo would trace this function too, and count a graph break.
    with mock.patch.object(fx_traceback, "format_stack", torch.compiler.disable(innermost_line)):
        torch.set_anomaly_enabled(True, False)
        try:
            yield
        finally:
            torch.set_anomaly_enabled(False)


def forward_line_in(warning: str) -> tuple[str, int] | None:
    """The file and line in the warning with which the engine announces a node's failure."""
    match = re.search(rf"{_MARK}(.*):(\d+)$", warning, re.MULTILINE)
    return (match[1], int(match[2])) if match else None


def writes_so_far(tensor: torch.Tensor) -> int:
    return 0 if tensor.is_inference() else tensor._version
