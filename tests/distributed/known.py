"""Expected failures. Each is a torch bug from known_bugs.toml, and holds only for its versions and its error."""

import functools
import inspect
import re

import pytest
import torch

from rankwise import ParityError
from rankwise.parity.errors import describe_error, torch_frames
from rankwise.records.known_bugs import known_bugs


class OnThisRank:
    """A condition that pytest tests in the rank, which alone knows its device."""

    def __init__(self, bug, dtype):
        self.bug, self.dtype = bug, dtype

    def __bool__(self):
        return self.bug.affects(torch.__version__, "cuda" if torch.cuda.is_initialized() else "cpu", self.dtype)


def shows(bug, error):
    if isinstance(error, ParityError):
        return bug.shows_in(error.verdict)
    if words := bug.assertion or bug.excess:
        return isinstance(error, AssertionError) and bool(re.search(words, str(error)))
    return bug.is_error(describe_error(error), torch_frames(error))


def known_bug(name, dtype="float32"):
    bug = known_bugs()[name]
    return pytest.mark.xfail(
        OnThisRank(bug, dtype),
        reason=f"{name}: {bug.title}",
        raises=pytest.RaisesExc(Exception, check=functools.partial(shows, bug)),
        strict=True,
    )


def fix_symbolic_sequence():
    """In this rank, apply examples/register-symbol-once.patch, which mends tp-symbolic-sequence."""
    from torch.fx.experimental import proxy_tensor

    source, line = inspect.getsource(proxy_tensor.set_proxy_slot), "if isinstance(obj.node.expr, sympy.Symbol)"
    # A torch that is already patched stays as it is.
    fixed = source.replace(f"{line}:", f"{line} and obj.node.expr not in tracer.sympy_expr_tracker:")
    exec(f"from __future__ import annotations\n{fixed}", vars(proxy_tensor), defined := {})
    proxy_tensor.set_proxy_slot.__code__ = defined["set_proxy_slot"].__code__
